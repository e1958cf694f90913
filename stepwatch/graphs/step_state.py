"""What the Python of a captured region leaves behind in the run, and a replay has to leave too."""

import copy
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from stepwatch.core.progress import Microbatch
from stepwatch.graphs.inputs import cloned
from stepwatch.run import active

if TYPE_CHECKING:
    from stepwatch.run.run import Run


class Trail:
    """The run's Python state at one moment."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.microbatch = copy.copy(run.microbatch)
        self.ready, self.stepped = run.ready, list(run.gradients.stepped)
        self._recorded = active.recorded.outputs, active.recorded.loss
        self._recorded_losses = active.recorded.losses
        self._kinds, self._correction = run.loss.kinds, run.loss.correction
        self._scaler = run.gradients.scaler.progress()
        self._queues = [list(queue) for queue in run.capture.queues]
        self._accumulated = run.gradients.accumulated

    @property
    def ending(self) -> tuple[object, ...]:
        """How far the step has got: whether its gradients are ready, and who has stepped."""
        return self.ready, *self.stepped

    @property
    def is_blank(self) -> bool:
        """Whether nothing waits in Python that the end of the microbatch or the step would use."""
        assert self.microbatch is not None
        held = (*self._recorded, self.microbatch.entry, self.microbatch.outputs)
        return all(each is None for each in held) and not any(self._queues)

    @contextmanager
    def set_aside(self, batch: Any) -> Iterator[None]:
        """Give a capture a blank microbatch, and then go back to this moment."""
        run = self._run
        current = run.passes[-1]
        microbatch, current.microbatch = current.microbatch, Microbatch(batch)
        active.take_recorded()
        for queue in run.capture.queues:
            queue.clear()
        try:
            yield
        finally:
            current.microbatch = microbatch
            run.ready = self.ready
            run.gradients.resume(self.stepped, after_backward=self._accumulated)
            run.gradients.scaler.restore(self._scaler)
            run.loss.kinds, run.loss.correction = self._kinds, self._correction
            active.recorded.outputs, active.recorded.loss = self._recorded
            active.recorded.losses = self._recorded_losses
            for queue, pieces in zip(run.capture.queues, self._queues, strict=True):
                queue[:] = pieces

    def leave_again(self) -> None:
        """Add this trail to the run. Tensors are copied, since the next replay overwrites them."""
        run, captured, microbatch = self._run, self.microbatch, self._run.microbatch
        assert captured is not None and microbatch is not None
        weighted, plain, unseen = map(operator.or_, run.loss.kinds, self._kinds)
        run.loss.kinds, run.loss.correction = (weighted, plain, unseen), self._correction
        run.ready = self.ready
        run.gradients.resume(self.stepped, after_backward=True)
        run.gradients.scaler.restore(self._scaler)
        for queue, pieces in zip(run.capture.queues, self._queues, strict=True):
            queue += [piece._replace(values=piece.values.clone()) for piece in pieces]

        if captured.entry is not None:
            earlier = 0 if microbatch.entry is None else microbatch.entry
            microbatch.entry, microbatch.dtype = captured.entry + earlier, captured.dtype
        microbatch.ended = captured.ended
        hooks = [
            "on_train_step_end",
            *["on_microbatch_end", "on_gradients_ready"] * (not run.ready),
        ]
        seen = any(run.dispatcher.listeners(hook) for hook in hooks)
        outputs, loss = self._recorded
        if captured.outputs is not None:
            microbatch.outputs = cloned(captured.outputs) if seen else captured.outputs
        if outputs is not None:
            active.record(outputs=cloned(outputs) if seen else outputs)
        for _ in range(self._recorded_losses if loss is not None else 0):
            active.record(loss=cloned(loss))  # It is the mean of so many.
