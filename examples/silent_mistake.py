"""An ordinary training script, with a mistake that neither torch nor the loss shows."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
inputs = torch.randn(1200, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(-1)
train = DataLoader(TensorDataset(inputs[:1000], labels[:1000]), batch_size=20, shuffle=True)
held_out = DataLoader(TensorDataset(inputs[1000:], labels[1000:]), batch_size=100)

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for epoch in range(1, 5):
    for x, y in train:  # The mistake: there is no model.train() before this loop.
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    model.eval()
    with torch.no_grad():
        correct = sum((model(x).argmax(-1) == y).sum().item() for x, y in held_out)
    print(f"epoch {epoch}: accuracy {correct / len(held_out.dataset):.0%}")
