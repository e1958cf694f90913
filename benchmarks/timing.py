"""Timing several contenders so that a slow spell of the machine favours none of them."""

import multiprocessing
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

Contender = Callable[[], float]  # Does its work, and returns the seconds that count.


@dataclass(frozen=True)
class Bench:
    """How to measure."""

    quick: bool = False
    cpu_time: bool = False

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def start_method(self) -> str:
        """Return how to start a process. Those of a quick run share their imports."""
        if not self.quick:
            return "spawn"
        multiprocessing.set_forkserver_preload(["benchmarks.workloads", "torch._dynamo"])
        return "forkserver"

    def now(self) -> float:
        return time.process_time() if self.cpu_time else time.perf_counter()

    def seconds(self, work: Callable[[], object], calls: int = 1) -> float:
        """Return what one call takes, on average over so many."""
        start = self.now()
        for _ in range(calls):
            work()
        return (self.now() - start) / calls

    def timed(self, work: Callable[[], object], calls: int = 1) -> Contender:
        return lambda: self.seconds(work, calls)

    def race(self, *contenders: Contender, rounds: int) -> list[float]:
        """Run the contenders in turns, after a round to warm up, and return each one's best."""
        laps = [[run() for run in contenders] for _ in range(1 + self.size(rounds, 1))]
        return [min(times) for times in zip(*laps[1:], strict=True)]
