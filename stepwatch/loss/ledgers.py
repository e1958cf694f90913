"""Choosing a device's ledger, and checking a GPU's before it is trusted."""

from functools import cache

import torch
from torch import Tensor

from stepwatch.core.progress import DIVISOR
from stepwatch.loss.float_ledger import FloatLedger
from stepwatch.loss.ledger import Ledger
from stepwatch.metrics.kernels.choice import fused_kernel_name, passes_self_check


def ledger_for(device: torch.device) -> Ledger:
    name = fused_kernel_name(device)
    if name == "triton" and _triton_works(device):
        return _triton_ledger(device)
    return FloatLedger(device) if name == "numba" else Ledger(device)


def _triton_ledger(device: torch.device) -> Ledger:
    from stepwatch.loss.triton_ledger import TritonLedger

    return TritonLedger(device)


@cache
def _triton_works(device: torch.device) -> bool:
    def check() -> None:
        if not torch.equal(_rehearsal(_triton_ledger(device)), _rehearsal(Ledger(device))):
            raise ArithmeticError("its sums of the loss differ from torch's")

    return passes_self_check("triton", device, check)


def _rehearsal(ledger: Ledger) -> Tensor:
    """Return all that a step leaves, with an empty microbatch and every kind of misuse."""
    total, gradient = (torch.full((), x, dtype=torch.float32).to(ledger.device) for x in (7.1, 3))
    found = []
    for weight in (0, 0.7, total.long()):
        entry, mean = ledger.open(total, weight)
        ledger.count(entry, gradient, 2, total)
        ledger.compare(entry, gradient, total, gradient, 1e-6)
        ledger.settle(ledger.window[DIVISOR], 2, 3)
        found += [entry, mean, ledger.factor.clone(), ledger.window.clone()]
        found += [ledger.pass_back(entry, total, 3, p, relative=p >= 0) for p in (-1, 0, 1)]
    found += [ledger.take(0), ledger.buffer]
    return torch.cat([each.double().flatten() for each in found])
