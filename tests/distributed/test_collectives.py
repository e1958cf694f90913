"""The number of collectives does not grow with the tensors, the statistics or the callbacks."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from tests.distributed.test_placements import NoStep, module_of, spread, values_of
from tests.support.loops import watch
from tests.support.ranks import on_ranks


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # DTensor comes back with operations on plain tensors.
        self.count += "c10d" in op.namespace and "wait" not in str(op) and "wrap" not in str(op)
        return op(*args, **(kwargs or {}))


def per_step(mesh, tensors, callbacks, placement, gradient_placement=None):
    """Return the collectives of a step with no report, and those that a report adds."""
    model = module_of({f"p{n}": spread(values_of((3, 4)), mesh, [placement]) for n in tensors})
    optimizer, counts = NoStep(model.parameters()), []
    options = {"model": model, "optimizer": optimizer, "report_every": 2, "sinks": []}
    with LoopAdapter([sw.MicrobatchLoss(), *callbacks], **options) as loop:
        steps = loop.epoch(range(3))
        next(steps)
        for _ in range(2):
            for parameter in model.parameters():
                parameter.grad = spread(values_of((3, 4)), mesh, [gradient_placement or placement])
            with Collectives() as collectives:
                sw.weighted_loss(torch.ones((), requires_grad=True), 3).backward()
                sw.gradients_ready()
                optimizer.step()
                optimizer.zero_grad()
                next(steps)
            counts.append(collectives.count)
    return counts[0], counts[1] - counts[0]


def _counts(rank):
    mesh = init_device_mesh("cpu", (2,))
    for tensors in (range(1), range(6)):
        many = [watch(source) for source in ("param", "grad", "update")]
        for callbacks in ([sw.GradientStats()], many):
            step, report = per_step(mesh, tensors, callbacks, Shard(1))
            assert step == 1 and 2 <= report <= 3
        twice = [sw.GradientStats(), sw.GradientStats(name="again")]
        assert per_step(mesh, tensors, twice, Replicate(), Partial()) == (2, 3)
        drift = [sw.GradientStats(), watch("param", ["replica_drift"])]
        assert per_step(mesh, tensors, drift, Replicate()) == (2, 3)


def test_a_step_takes_one_collective_and_a_report_at_most_three():
    on_ranks(2, _counts)
