"""Where each of DeepSpeed's optimizers keeps the gradients and the master weights."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwatch.integrations.deepspeed_engine.support import refusal, require
from stepwatch.integrations.host import GradientSource, Portion


class EngineGradients(GradientSource):
    """For stage 0 in float32, where all is as in torch.

    Attributes:
        final: Whether the engine has reduced the gradients of the update's last backward pass.
    """

    needs: tuple[str, ...] = ()  # Of the engine's optimizer.

    def __init__(self, engine: Any) -> None:
        self._engine, self._optimizer = engine, engine.optimizer
        require(self._optimizer, *self.needs)
        self.final, self.skips_overflows = False, engine.fp16_enabled()
        # At stage 3, a parameter has no shape between its uses, which autograd's nodes would keep.
        self.follows_autograd = engine.zero_optimization_stage() < 3
        self._scale: tuple[float, Tensor] | None = None
        self._unscaled: dict[Tensor, Tensor] | None = None

    def groups(self) -> Sequence[Sequence[Tensor]]:
        """Return the model's parameters behind each group of the torch optimizer."""
        return [group["params"] for group in self._optimizer.param_groups]

    def portions(self) -> dict[Tensor, Portion]:
        return {}

    def stored(self, parameter: Any) -> Tensor | None:
        """Return the gradient as the engine has it."""
        return parameter.grad

    def read(self, parameter: Tensor) -> Tensor | None:
        return self.stored(parameter) if self._unscaled is None else self._unscaled.get(parameter)

    def finish(self) -> None:
        """Hear that the engine is about to step."""
        self.final = True

    def are_final(self) -> bool:
        return self.final

    def max_norm(self) -> float | None:
        has_clipped = self._optimizer is self._engine.basic_optimizer
        return None if has_clipped else self._engine.gradient_clipping() or None

    def loss_scale(self) -> Tensor | None:
        if not self.skips_overflows:
            return None
        scale = self._optimizer.loss_scale
        if self._scale is None or self._scale[0] != scale:
            self._scale = scale, torch.full((), float(scale), device=self._engine.device)
        return self._scale[1]

    def carried_scale(self) -> float:
        is_scaled = self.skips_overflows and self._unscaled is None
        return float(self._optimizer.loss_scale) if is_scaled else 1.0

    def unscale(self) -> None:
        """Into copies, since float16 would lose the small values that the scale is there for."""
        if (scale := self.carried_scale()) != 1:
            found = {p: self.stored(p) for p in chain.from_iterable(self.groups())}
            self._unscaled = {
                p: g.to(torch.float32, copy=True).div_(scale)
                for p, g in found.items()
                if g is not None
            }

    def rescale(self) -> None:
        """Hand the engine what the callbacks have left in the copies."""
        copies, self._unscaled = self._unscaled, None
        for parameter, copy in (copies or {}).items():
            if (gradient := self.stored(parameter)) is not None:
                gradient.copy_(copy.mul_(self.carried_scale()))

    def drop(self, parameters: Sequence[Tensor]) -> None:
        """The engine goes through its step all the same, and expects gradients."""
        for gradient in map(self.read, parameters):
            if gradient is not None:
                gradient.zero_()


class _UnfusedHalves(EngineGradients):
    """Stage 0 in bfloat16."""

    needs = "fp16_groups", "fp32_groups"

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._masters = dict(zip(chain(*self.groups()), chain(*self._all_masters()), strict=True))

    def groups(self) -> Sequence[Sequence[Tensor]]:
        return self._optimizer.fp16_groups

    def weights(self, parameter: Tensor) -> Tensor:
        return self._masters.get(parameter, parameter)

    def _all_masters(self) -> Sequence[Sequence[Tensor]]:
        return self._optimizer.fp32_groups


class _FusedHalves(_UnfusedHalves):
    """The same with `FusedAdam`."""

    needs = "fp16_groups", "fp32_groups_flat"

    def _all_masters(self) -> Sequence[Sequence[Tensor]]:
        return [
            list(map(Tensor.view_as, flat.detach().split([p.numel() for p in group]), group))
            for flat, group in zip(self._optimizer.fp32_groups_flat, self.groups(), strict=True)
        ]


class _Fragment(NamedTuple):
    """The `run` of a flattened parameter that is a group's nth `piece` here, from `start`."""

    group: int
    piece: int
    start: int
    run: slice


class _Fragments(EngineGradients):
    """Stages 1 and 2, where a rank has one run of each group's flattened parameters.

    DeepSpeed's own `_hp_mapping` is no guide: it misses the order of `round_robin_gradients`.
    """

    needs: tuple[str, ...] = (
        "bit16_groups",
        "round_robin_bit16_groups",
        "round_robin_bit16_offsets",
        "single_partition_of_fp32_groups",
        "averaged_gradients",
    )

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._fragments: dict[Tensor, _Fragment] = {}
        for number, master in enumerate(self._masters()):
            self._cut(number, first=engine.data_parallel_group.rank() * len(master))

    def groups(self) -> Sequence[Sequence[Tensor]]:
        return self._optimizer.bit16_groups

    def portions(self) -> dict[Tensor, Portion]:
        runs = dict.fromkeys(chain(*self.groups()), slice(0, 0))
        runs |= {parameter: fragment.run for parameter, fragment in self._fragments.items()}
        group = self._engine.data_parallel_group
        return {parameter: Portion(run=run, run_group=group) for parameter, run in runs.items()}

    def stored(self, parameter: Any) -> Tensor | None:
        if (fragment := self._fragments.get(parameter)) is None:
            return None
        gradients = self._optimizer.averaged_gradients.get(fragment.group)
        return None if gradients is None else gradients[fragment.piece]

    def weights(self, parameter: Any) -> Tensor:
        if (fragment := self._fragments.get(parameter)) is None:
            return parameter
        group, _, start, run = fragment
        return self._masters()[group].detach().narrow(0, start, run.stop - run.start)

    def _masters(self) -> Sequence[Tensor]:
        return self._optimizer.single_partition_of_fp32_groups

    def _offsets(self, group: int) -> Iterable[tuple[Tensor, int]]:
        """Return where each parameter begins in the whole group's buffer, in that order."""
        order = self._optimizer.round_robin_bit16_groups[group]
        return zip(order, self._optimizer.round_robin_bit16_offsets[group], strict=True)

    def _cut(self, group: int, first: int) -> None:
        last, pieces, covered = first + len(self._masters()[group]), 0, first
        for parameter, offset in self._offsets(group):
            end = offset + parameter.numel()
            if first <= offset < last or offset < first < end:
                start, stop = max(offset, first), min(end, last)
                pieces += start > covered  # Padding is a piece of its own.
                run = slice(start - offset, stop - offset)
                self._fragments[parameter] = _Fragment(group, pieces, start - first, run)
                pieces, covered = pieces + 1, stop


class _Accumulated(_Fragments):
    """Stage 1 with bfloat16 weights and float32 gradients, of which each rank has all."""

    needs = (
        "bf16_groups",
        "fp32_groups_flat_partition",
        "fp32_groups_gradients",
        "fp32_groups_gradients_flat",
    )

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        wholes = chain(*self._optimizer.fp32_groups_gradients)
        of = dict(zip(chain(*self.groups()), wholes, strict=True))
        self._views = {p: of[p][fragment.run] for p, fragment in self._fragments.items()}

    def groups(self) -> Sequence[Sequence[Tensor]]:
        return self._optimizer.bf16_groups

    def stored(self, parameter: Any) -> Tensor | None:
        return self._views.get(parameter)

    def multiply(self, parameters: Sequence[Tensor], factor: Tensor) -> bool:
        """Also the other ranks' runs, from which each rank works out the norm for itself."""
        for flat in self._optimizer.fp32_groups_gradients_flat:
            flat.mul_(factor)
        return True

    def drop(self, parameters: Sequence[Tensor]) -> None:
        self._optimizer.clear_hp_grads()

    def _masters(self) -> Sequence[Tensor]:
        return self._optimizer.fp32_groups_flat_partition

    def _offsets(self, group: int) -> Iterable[tuple[Tensor, int]]:
        parameters = self.groups()[group]
        return zip(parameters, accumulate(map(Tensor.numel, parameters), initial=0), strict=False)


class _Partitions(EngineGradients):
    """Stage 3, where each parameter is padded and cut into equal runs."""

    needs = (
        "fp16_groups",
        "sub_group_to_group_id",
        "averaged_gradients",
        "fp32_partitioned_groups_flat",
        "_fill_missing_grad_partitions",
    )

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._places: dict[Tensor, tuple[int, int, int]] = {}
        for number, group in enumerate(self._optimizer.fp16_groups):
            offsets = list(accumulate((p.partition_numel() for p in group), initial=0))
            self._places |= {p: (number, n, offsets[n]) for n, p in enumerate(group)}
        every = chain((p for p in engine.parameters() if hasattr(p, "ds_tensor")), self._places)
        self._runs: dict[Any, slice] = {p: self._run_of(p) for p in every}
        self._views: dict[Tensor, tuple[Tensor, Tensor | None]] = {}  # Padded, and not.

    def groups(self) -> Sequence[Sequence[Tensor]]:
        groups: list[list[Tensor]] = [[] for _ in self._engine.basic_optimizer.param_groups]
        for number, parameters in enumerate(self._optimizer.fp16_groups):
            groups[self._optimizer.sub_group_to_group_id[number]] += parameters
        return groups

    def portions(self) -> dict[Tensor, Portion]:
        group = self._engine.data_parallel_group
        return {
            p: Portion(run=run, run_group=group, shape=tuple(p.ds_shape))
            for p, run in self._runs.items()
        }

    def stored(self, parameter: Any) -> Tensor | None:
        if (place := self._places.get(parameter)) is None:
            return None
        if (gradients := self._optimizer.averaged_gradients.get(place[0])) is None:
            return None
        padded, known = gradients[place[1]], self._views.get(parameter)
        if known is None or known[0] is not padded:
            size = self._size(parameter)
            known = self._views[parameter] = padded, padded[:size] if size else None
        return known[1]

    def weights(self, parameter: Any) -> Tensor:
        if (place := self._places.get(parameter)) is not None:
            flat = self._optimizer.fp32_partitioned_groups_flat[place[0]].detach()
            return flat.narrow(0, place[2], self._size(parameter))
        if parameter in self._runs:
            return parameter.ds_tensor.detach()[: self._size(parameter)]
        return parameter

    def finish(self) -> None:
        if not self.final:  # A parameter that no pass reached still has an earlier step's gradient.
            self._optimizer._fill_missing_grad_partitions()
        super().finish()

    def _run_of(self, parameter: Any) -> slice:
        group = self._engine.data_parallel_group
        if parameter.ds_process_group.size() != group.size():
            raise refusal("parameters that zero.Init has split over a group of their own")
        width, total = parameter.partition_numel(), parameter.ds_numel
        return slice(min(width * group.rank(), total), min(width * (group.rank() + 1), total))

    def _size(self, parameter: Tensor) -> int:
        return self._runs[parameter].stop - self._runs[parameter].start


_BY_OPTIMIZER: dict[str, type[EngineGradients]] = {
    "FP16_UnfusedOptimizer": _UnfusedHalves,
    "FP16_Optimizer": _FusedHalves,
    "DeepSpeedZeroOptimizer": _Fragments,
    "BF16_Optimizer": _Accumulated,
    "DeepSpeedZeroOptimizer_Stage3": _Partitions,
}


def gradients_of(engine: Any) -> EngineGradients:
    if engine.optimizer is engine.basic_optimizer:
        return EngineGradients(engine)
    if (name := type(engine.optimizer).__name__) == "DeepSpeedZeRoOffload":
        raise refusal("an engine that was made for inference, as by evaluate() before train()")
    if name not in _BY_OPTIMIZER:
        raise refusal(f"the optimizer {name}")
    return _BY_OPTIMIZER[name](engine)
