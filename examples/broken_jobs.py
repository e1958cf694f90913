"""Breaks one small job in each way that a guard catches, and shows what the guard says.

python examples/broken_jobs.py              # all of them
python examples/broken_jobs.py nan stall    # some
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter

# The number of ranks, and what goes wrong.
FAULTS = {
    "empty": (1, "the loader has no batch"),
    "nan": (2, "rank 1 gets a NaN in its third batch"),
    "divergence": (1, "the optimizer begins to climb the loss at step 40"),
    "short": (1, "the data ends after 5 of 80 steps"),
    "unused": (1, "a parameter never gets a gradient"),
    "uneven": (2, "rank 1 has two batches only"),
    "stall": (2, "rank 1 sleeps for ever in step 3"),
    "killed": (2, "rank 1 is killed in step 3"),
}


def load(fault, rank):
    count = {("empty", 0): 0, ("short", 0): 5, ("uneven", 1): 2}.get((fault, rank), 80)
    batches = list(torch.randn(count, 32, 4))
    if (fault, rank) == ("nan", 1):
        batches[2][0, 0] = torch.nan
    return batches


def train(fault, rank):
    torch.manual_seed(rank)
    model = nn.Linear(4, 1)
    if fault == "unused":
        model.spare = nn.Parameter(torch.zeros(1))
    if dist.is_initialized():
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    callbacks = [
        sw.MicrobatchLoss(),
        sw.EmptyDataloaderGuard(threshold=1),
        sw.NonFiniteGuard(),
        sw.SpikeGuard(),
        sw.ExpectationGuard(min_steps=80, gradients=True),
        sw.UnevenDataGuard(),
        sw.StallGuard(timeout=3),
    ]
    with LoopAdapter(callbacks, model=model, optimizer=optimizer, sinks=[]) as loop:
        for step, x in enumerate(loop.epoch(load(fault, rank)), 1):
            if (fault, rank, step) == ("stall", 1, 3):
                time.sleep(3600)
            if (fault, rank, step) == ("killed", 1, 3):
                time.sleep(1)
                os.kill(os.getpid(), signal.SIGKILL)
            if (fault, step) == ("divergence", 40):
                optimizer.param_groups[0]["maximize"] = True
            target = x.sum(1, keepdim=True) + torch.randn(len(x), 1)
            sw.weighted_loss((model(x) - target).square().sum(), len(x)).backward()
            optimizer.step()
            optimizer.zero_grad()


def run_rank(fault, rank, size, folder):
    if rank:  # It would say the same as rank 0.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if size > 1:
        store = dist.FileStore(os.path.join(folder, "store"), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    try:
        train(fault, rank)
    except RuntimeError as error:
        notes = getattr(error, "__notes__", [])
        sys.exit("\n".join([f"{type(error).__name__}: {error}", *notes]))


def show(fault):
    context = multiprocessing.get_context("fork")
    size, story = FAULTS[fault]
    print(f"\n=== {fault}: {story}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=run_rank, args=(fault, rank, size, folder))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    print(f"exit codes: {[process.exitcode for process in ranks]}", flush=True)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - FAULTS.keys():
        sys.exit(f"There is no fault {min(unknown)!r}. Choose from {', '.join(FAULTS)}.")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # torch and stepwatch both load much at first use. The ranks are forks, which inherit it.
    torch.optim.SGD(nn.Linear(1, 1).parameters())
    sw.GradientStats()
    for fault in sys.argv[1:] or FAULTS:
        show(fault)
