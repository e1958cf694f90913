"""Counts the values that would have to come back from a device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += torch.Tag.data_dependent_output in op.tags
        return op(*args, **(kwargs or {}))
