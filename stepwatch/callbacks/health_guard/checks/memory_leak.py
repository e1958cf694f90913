"""Autograd graphs that outlive their steps, and memory that grows without them."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from stepwatch.callbacks.device_memory import bytes_in_use
from stepwatch.callbacks.health_guard.check import Check, Verdict
from stepwatch.callbacks.health_guard.evidence import Facts
from stepwatch.callbacks.health_guard.loops import is_acting, reads_dataset
from stepwatch.compat.autograd import BACKWARD_ENTRY, nodes_behind
from stepwatch.compat.ops import compiled_only_inline, never_a_frame
from stepwatch.compat.patches import wrap_method
from stepwatch.compat.trees import tensors_in
from stepwatch.curves.memory import LEAST_IN_PROCESS, LEAST_ON_DEVICE, MUCH, MUCH_AT_END, Growth
from stepwatch.distributed.devices import accelerator_of

_GRAPHS = 14  # Alive at once. A loop may rightly keep those of the last few steps.
_NODES = 64  # Those nearest to the loss, which include the outputs'.
_YOUNG, _YOUNG_EVERY = 64, 4  # A run's first steps are read more often, for short jobs.
_CACHED = 256  # Times a batch's bytes: what a dataset's cache may take in its first epoch.
_SAID = {
    "graphs": "The autograd graph of each step since step {since:.0f} is still alive{where}, so "
    "memory grows with every step. Keep loss.item() or outputs.detach() where you add up or "
    "collect them, and detach a hidden state before the next step.",
    "bytes": "Memory has grown steadily since step {since:.0f}{where}, by {size:,.0f} MiB. Look "
    "for a list, a dict or a hook that keeps a tensor of each step, or an average of the weights "
    "that is updated outside no_grad().",
}


class _Tag:
    """Only the nodes of one step's graph hold it, so it lives as long as any of them."""


class MemoryLeak(Check):
    name = "memory_leak"

    def start(self) -> None:
        self._device = accelerator_of(self.state.main_device)
        self._tag: _Tag | None = None
        self._tags: list[tuple[int, weakref.ref[_Tag]]] = []  # With their steps.
        self._follows_graphs, self._acts, self._batch_size = True, False, 0
        self._first_epoch: int | None = None
        self._growth = Growth()
        wrap_method(self.state.cleanup, torch.autograd, BACKWARD_ENTRY, self._run_backward)

    def on_epoch_start(self) -> None:
        self._acts |= is_acting(self.state, self.first_step)

    def on_microbatch_start(self) -> None:
        state = self.state
        if state.phase != "train" or state.progress.microbatches != 1:
            return
        self._tags = [each for each in self._tags if each[1]() is not None]
        step = state.step
        is_young = step < self.first_step + _YOUNG
        is_read = step % _YOUNG_EVERY == 0 if is_young else self.probes(step)
        # One that has outlived the next step is followed up, for as long as the later ones do too.
        is_kept = len(self._tags) > 1 or any(step - at == 3 for at, _ in self._tags)
        is_kept = is_kept and step - self._tags[-1][0] <= 3 and step - self._tags[0][0] > 2
        if self._follows_graphs and (self.probes(step) or is_read or is_kept):
            self._tag = None if state.graph.armed else _Tag()
        if is_read:
            self._read(step)

    def on_train_step_end(self) -> None:
        if self._tag is None:
            return
        self._tags.append((self.state.step, weakref.ref(self._tag)))
        self._tag = None
        if len(self._tags) >= _GRAPHS:
            self._follows_graphs = False
            gc.collect()  # Graphs that only a cycle holds are freed sooner or later.
            if all(tag() is not None for _, tag in self._tags[:-1]):
                self._accuse("graphs", self._tags[0][0])
            self._tags = []

    def on_train_end(self) -> None:
        self._weigh_rise(MUCH_AT_END)

    def judge(self, facts: Facts, step: int) -> Iterator[Verdict]:
        self.unchecked = None
        for cause in _SAID:
            if cause in facts:
                (since, size), where = facts[cause][None], self.where(facts, cause)
                yield Verdict("leak", _SAID[cause].format(since=since, size=size, where=where))

    def _read(self, step: int) -> None:
        state = self.state
        if self._first_epoch is None:
            self._first_epoch = state.epoch
        if step >= self.first_step + _GRAPHS:
            self.note("seen", 1)
        is_dataset, loader = reads_dataset(state), state.dataloader
        may_replay = not is_dataset and (self._acts or loader is not None)  # A buffer grows too.
        if may_replay or (used := bytes_in_use(self._device)) is None:
            return
        size = sum(each.numel() * each.element_size() for each in tensors_in(state.batch))
        is_longer, self._batch_size = size > self._batch_size, max(size, self._batch_size)
        least = LEAST_IN_PROCESS if self._device is None else LEAST_ON_DEVICE
        if is_dataset and self._device is None and state.epoch == self._first_epoch:
            least = max(least, _CACHED * size)
        self._growth.add(step, used, least, is_excused=is_longer)
        self._weigh_rise(MUCH)

    def _weigh_rise(self, much: int) -> None:
        if leak := self._growth.leak(much):
            self._accuse("bytes", *leak)

    def _accuse(self, cause: str, since: int, size: float = 0) -> None:
        self.note(cause, [since, size], merge="max")
        self.note_rank(cause)

    @never_a_frame
    def _run_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._tag is not None and kwargs.get("accumulate_grad"):
            self.attempt(self._tag_graph, args[0])
        return original(*args, **kwargs)

    @compiled_only_inline
    def _tag_graph(self, roots: Sequence[Any]) -> None:
        nodes = nodes_behind(*(getattr(root, "grad_fn", None) for root in roots))
        for node in islice(nodes, _NODES):
            # A leaf's node serves every step, and so does one that has a tag already.
            if node.next_functions:
                node.metadata.setdefault("stepwatch", self._tag)
