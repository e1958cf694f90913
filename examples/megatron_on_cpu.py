"""Lets Megatron Core train without a GPU, for its example, tests and benchmark."""

import contextlib
import functools
import os

import torch


def patch() -> None:
    """Give Megatron the CPU wherever it asks for CUDA. It holds until the process ends."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    def on_cpu(create):
        @functools.wraps(create)
        def created(*args, **kwargs):
            if kwargs.get("device") == "cuda":
                kwargs["device"] = "cpu"
            return create(*args, **kwargs)

        return created

    def cuda_type(tensor, *args, original=torch.Tensor.type, **kwargs):
        found = original(tensor, *args, **kwargs)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.current_stream = torch.cpu.current_stream
    torch.cuda.synchronize = lambda *_: None
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.type = cuda_type
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
