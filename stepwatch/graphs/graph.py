"""The little that a step needs of a graph, and CUDA's way to give it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch


class Graph(Protocol):
    def warmup(self) -> AbstractContextManager[None]:
        """Run the block for real, in the way that its capture needs."""

    def capture(self) -> AbstractContextManager[None]:
        """Run the block's Python, and keep its operations without running them."""

    def replay(self) -> None:
        """Run those operations, on the same memory."""

    def free(self) -> None:
        """Give up the operations and their memory, whoever refers to this. It may capture again."""


class CudaGraph:
    """Warms up and captures on one side stream, since autograd remembers a parameter's stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()

    @contextmanager
    def warmup(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)

    @contextmanager
    def capture(self) -> Iterator[None]:
        # Entering waits for the device, once, which a user's sync debug mode should let pass.
        sync_debug_mode = torch.cuda.get_sync_debug_mode()
        # In the default error mode, a DataLoader's pin-memory thread would break the capture.
        graph = torch.cuda.graph(
            self._graph, stream=self._stream, capture_error_mode="thread_local"
        )
        # The outer stream is put back even if the end of a broken capture raises.
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.current_stream()):
            if sync_debug_mode:
                torch.cuda.set_sync_debug_mode(0)
            try:
                with graph:
                    yield
            finally:
                if sync_debug_mode:
                    torch.cuda.set_sync_debug_mode(sync_debug_mode)

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            self._graph.replay()

    def free(self) -> None:
        self._graph.reset()
        self._graph = torch.cuda.CUDAGraph()


def graph_for(device: torch.device) -> Graph | None:
    return CudaGraph(device) if device.type == "cuda" else None
