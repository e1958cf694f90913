"""Two stand-in devices, which compute on the CPU and refuse to mix as two GPUs do."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

FIRST, LAST = torch.device("lazy:0"), torch.device("lazy:1")  # Autograd needs no driver for these.


class _OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=device)
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        found = [each.device for each in tensors if each.ndim or not each.is_cpu]
        copies = "copy_" in operator.name() or kwargs.get("device")
        if len(set(found)) > 1 and not copies and operator.overloadpacket.__name__ != "index":
            raise RuntimeError(f"{operator} mixes the devices {set(found)}.")
        device = kwargs.get("device") or next(iter(found), torch.device("cpu"))
        kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") else {}
        args, kwargs = tree_map_only(cls, lambda each: each.values_on_cpu, (args, kwargs))
        given = {id(getattr(each, "values_on_cpu", each)): each for each in tensors}

        def placed(values):
            if id(values) in given:
                return given[id(values)]
            return values if device.type == "cpu" else cls(values, device)

        return tree_map_only(torch.Tensor, placed, operator(*args, **kwargs))

    def tolist(self):
        return self.values_on_cpu.tolist()

    def __deepcopy__(self, memo):
        return self.clone()


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _OnDevice.__torch_dispatch__(operator, types, args, kwargs)


@contextmanager
def two_devices():
    tensor = torch.tensor

    def from_data(data, *, device="cpu", **options):  # It reaches no dispatch mode.
        return tensor(data, **options).to(device)

    with (
        patch("torch.is_autocast_enabled", return_value=False),  # It lacks these devices.
        patch("torch.tensor", from_data),
        patch.object(
            _OnDevice,
            "new_tensor",
            lambda t, x: from_data(x, device=t.device, dtype=t.dtype),
            create=True,
        ),
        _Factories(),
    ):
        yield
