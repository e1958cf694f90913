"""The base of every metric here: float64 state that stays where it was allocated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric


def wide_device(device: torch.device) -> torch.device:
    """Return the device on which to keep float64 values about tensors on `device`."""
    return torch.device("cpu") if device.type == "mps" else device


def on_wide_device(tensor: Tensor) -> Tensor:
    """Return the tensor detached, on a device that has float64."""
    return tensor.detach().cpu() if tensor.is_mps else tensor.detach()


def widen(tensor: Tensor) -> Tensor:
    """Return a detached float64 copy, or a complex128 one."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return on_wide_device(tensor).to(wide, copy=True)


class Accumulator(Metric):
    """A `Metric` that a CUDA graph can capture and `torch.compile` can trace.

    torchmetrics assigns new tensors to its states on reset, sync and load, and counts updates in
    Python. A graph replay sees neither. Here an assignment to a state is a copy into its storage,
    and nothing is counted or cached.
    """

    is_differentiable = False
    full_state_update = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "compute_with_cache": False})
        self._device = wide_device(self._device)

    def has_data(self) -> Tensor:
        """Return, as a tensor, whether `compute` has anything to go by."""
        raise NotImplementedError

    @property
    def update_called(self) -> bool:
        return True

    def _add_cell(self, name: str, identity: Tensor, fold: str | Callable[..., Tensor]) -> None:
        vars(self).pop(name, None)
        with torch.inference_mode(False):
            self.add_state(name, widen(identity).to(self.device), fold, persistent=True)

    def __setattr__(self, name: str, value: Any) -> None:
        state = vars(self).get(name)
        if state is None or name not in vars(self).get("_defaults", ()):
            super().__setattr__(name, value)
        elif state.shape != value.shape:
            raise ValueError(
                f"The state {name} of {type(self).__name__} has shape {tuple(state.shape)}, and "
                f"cannot take a value of shape {tuple(value.shape)}."
            )
        elif value is not state:
            state.copy_(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # torch.multiprocessing unpickles into shared memory, where ranks would add to one tensor.
        with torch.inference_mode(False):
            vars(self).update({name: state[name].clone() for name in self._defaults})

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        return functools.wraps(update)(functools.partial(update))

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Self:
        """Follow a move to another device, but never a change of dtype."""
        self._device = wide_device(fn(torch.zeros(1, device=self.device)).device)
        with torch.inference_mode(False):
            for name, default in self._defaults.items():
                assert isinstance(default, Tensor)
                self._defaults[name] = default.to(self._device)
                vars(self)[name] = vars(self)[name].to(self._device)
        return self
