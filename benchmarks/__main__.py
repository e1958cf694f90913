"""Measures stepwatch and its peers in turns, and prints their ratios beside the targets."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

import torch

from benchmarks import table
from benchmarks.timing import Bench

# A row's module is imported only if it runs, so that no row needs another's peers.
ROWS = {
    "large": "gradients",
    "small": "gradients",
    "portable": "gradients",
    "scratch": "gradients",
    "overhead": "overhead",
    "loss": "loss",
    "step": "step",
    "watch": "watch",
    "health": "health",
    "noise": "noise",
    "skip": "skip",
    "megatron": "megatron",
    "report": "report",
    "tensors": "scaling",
    "steps": "scaling",
    "ranks": "ranks",
    "deepspeed": "deepspeed",
    "gpu": "gpu",
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--threads", type=int, default=1, help="torch's threads; by default 1")
    parser.add_argument("--quick", action="store_true", help="toy sizes, to see that it all runs")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count CPU time, for one thread on a busy machine"
    )
    options = parser.parse_args(arguments)
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    if options.threads < 1:
        parser.error(f"--threads must be 1 or more, not {options.threads}.")
    has_gpu = torch.cuda.is_available()
    if "gpu" in options.rows and not has_gpu:
        parser.error("the gpu row needs a CUDA device, and torch finds none.")

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    bench = Bench(options.quick, options.cpu_time)
    print(table.heading(bench), flush=True)
    for row in options.rows or [row for row in ROWS if row != "gpu" or has_gpu]:
        try:
            for figure in getattr(import_module(f"benchmarks.{ROWS[row]}"), row)(bench):
                print(table.line(figure, judged=not bench.quick), flush=True)
        except ModuleNotFoundError as error:
            sys.exit(f"The {row} row needs {error.name}. Run: pip install -e '.[dev]'")


if __name__ == "__main__":
    main()
