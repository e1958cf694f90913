"""What watching adds to a step of a model so small that only the fixed costs show."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import nn

from benchmarks.table import Figure, cost
from benchmarks.timing import Bench
from benchmarks.training import STEPS, Lap, Training, bare, by_hand, watched

Form = Callable[[Training], AbstractContextManager[Lap]]


def overhead(bench: Bench) -> Iterator[Figure]:
    forms: dict[str, Form] = {
        "bare": bare,
        "hand": by_hand,
        "hooks": partial(by_hand, extra="outputs"),
        "foreach": partial(by_hand, extra="updates"),
        "defaults": watched,
        "outputs": partial(watched, extra="outputs"),
        "moments": partial(watched, extra="moments"),
        "unscheduled": partial(watched, extra="unscheduled"),
        "updates": partial(watched, extra="updates"),
    }
    steps = {name: partial(_step, bench, form) for name, form in forms.items()}
    steps["corrected"] = partial(_step, bench, watched, weight=3)  # A power of two needs none.
    plain, *times = bench.race(*steps.values(), rounds=15)
    added = {name: time - plain for name, time in zip(list(steps)[1:], times, strict=True)}
    for work, ours, peer, theirs, at_most in (
        ("default callbacks", "defaults", "loss and `get_total_norm` by hand", "hand", 2),
        ("defaults, with gradients to correct", "corrected", "the same by hand", "hand", None),
        ("and each output's `rms` and `absmax`", "outputs", "that and forward hooks", "hooks", 2),
        ("and `std` and `kurtosis` too", "moments", "without those two", "outputs", 1.5),
        ("outputs watched, but not due", "unscheduled", "default callbacks", "defaults", None),
        ("defaults and `update_ratio`", "updates", "by hand, with `_foreach`", "foreach", None),
    ):
        yield cost(f"Small model, {work}", added[ours], peer, added[theirs], at_most)


def small_model(weight: int = 4) -> Training:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(24)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(4, 16)
    return Training(model, model, optimizer, lambda: (model(batch).square().sum(), weight))


def _step(bench: Bench, form: Form, weight: int = 4) -> float:
    return step_time(bench, partial(form, small_model(weight)))


def step_time(
    bench: Bench, form: Callable[[], AbstractContextManager[Lap]], rounds: int = 5
) -> float:
    with form() as lap:
        return bench.race(bench.timed(lap), rounds=rounds)[0] / STEPS
