"""A small language model meets corrupt batches, with and without `SkipSpikes`.

    python examples/skip_spikes.py runs
    stepwatch report runs/with.jsonl runs/without.jsonl

It learns the bytes of Python's own help text. A few batches come from a damaged file, in which
all bits of a byte but the last are set.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter

WIDTH, CONTEXT, ROWS = 48, 32, 16
TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, batch):
        """Return the summed loss of predicting each next byte, and their number."""
        x, targets = self.embedding(batch[:, :-1]) + self.positions.weight, batch[:, 1:].flatten()
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets, reduction="sum"), len(targets)


def batches(steps, corrupt):
    for step in range(1, steps + 1):
        starts = torch.randint(len(TEXT) - CONTEXT, (ROWS, 1))
        batch = TEXT[starts + torch.arange(CONTEXT + 1)]
        yield batch | 0xFE if step in corrupt else batch


def train(log, skip, steps=300, corrupt=(150, 151, 152, 230, 231)):
    """Write the log, and return the mean loss of the last 20 steps."""
    torch.manual_seed(0)
    model, memory = LanguageModel(), sw.MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, fused=True)
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(by="layer")]
    if skip:
        callbacks.append(sw.SkipSpikes())
    Path(log).unlink(missing_ok=True)  # The sink would add to it.
    sinks = [memory, sw.JsonlSink(log)]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=sinks) as loop:
        for batch in loop.epoch(batches(steps, corrupt)):
            sw.weighted_loss(*model(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return sum([row["train/loss"] for row in memory.rows if "train/loss" in row][-20:]) / 20


def main(folder="runs"):
    for name, skip in (("without", False), ("with", True)):
        log = Path(folder, f"{name}.jsonl")
        print(f"{log}: the loss ends at {train(log, skip):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
