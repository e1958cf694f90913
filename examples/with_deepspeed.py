"""ZeRO stage 3 with exact losses and gradients, on a CPU too.

python examples/with_deepspeed.py
torchrun --standalone --nproc-per-node 2 examples/with_deepspeed.py
"""

import os

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stepwatch as sw
from stepwatch.integrations.deepspeed import DeepSpeedAdapter

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
}


def make_engine():
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        os.environ["LOCAL_RANK"] = "0"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16), nn.Tanh(), nn.Linear(16, 20))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]


def batches(count):
    """Each has another number of tokens, so a mean of their means would be off."""
    torch.manual_seed(dist.get_rank())
    sequences = [torch.randint(20, (length,)) for length in torch.randint(1, 40, (count,))]
    return [(tokens, (tokens + 1) % 20) for tokens in sequences]


def main():
    engine = make_engine()
    with DeepSpeedAdapter(engine=engine) as loop:
        for tokens, labels in loop.epoch(batches(80)):
            logits = engine(tokens.to(engine.device))
            total = F.cross_entropy(logits, labels.to(engine.device), reduction="sum")
            engine.backward(sw.weighted_loss(total, len(labels)))
            engine.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
