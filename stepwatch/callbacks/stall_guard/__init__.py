"""Ends a job that hangs, and says which rank stopped it."""

import faulthandler
import multiprocessing
import os
import re
import sys
import traceback
from contextlib import suppress
from itertools import islice
from types import FrameType

from stepwatch.callbacks.arguments import positive
from stepwatch.callbacks.cleanup import drop_at_end
from stepwatch.callbacks.stall_guard.blame import STORE_LOST, Blame, blame, vanished
from stepwatch.callbacks.stall_guard.summary import RankSet, Summary
from stepwatch.callbacks.stall_guard.watchdog import STDERR, Position, Watchdog
from stepwatch.callbacks.uneven_data_guard import UnevenDataGuard
from stepwatch.compat.ops import COMPILER_MODULES
from stepwatch.core.callback import Callback, Declaration
from stepwatch.core.errors import GuardError, headline, name_loader
from stepwatch.core.hooks import early
from stepwatch.core.progress import Event, Pass
from stepwatch.core.state import State
from stepwatch.distributed.side_group import wait_until

_WIND_DOWN_PATIENCE = 20.0
_DETAILED = 32  # For how many ranks that are alike the error has a place and a stack.
_FETCHING = "in the {loader}, {around} step {step}"
_COMPILERS = (*COMPILER_MODULES, "triton.compiler")
_SAVERS = ("torch.serialization.save", "torch.distributed.checkpoint.", "safetensors.torch.save")


class StallError(GuardError):
    """No rank made progress. It has the `ranks` at fault, and `places` and `stacks` by rank."""


class StallGuard(Callback):
    """Ends the job with exit code 1 when no rank has made progress for `timeout` seconds.

    Progress is a batch that arrives or is done, in any phase. Each rank prints which ranks
    stopped, at which step and where, and dumps its stacks. A stuck thread cannot be made to raise,
    so the `StallError` goes to `on_exception` hooks and the failure file, from another thread.
    When a run fails because a rank was killed, a note on the error names that rank.

    It logs no keys, and costs one thread, with no collective and no device sync.

    Args:
        timeout: Seconds that one microbatch, or the wait for one, may take.
        first_step_timeout: The same in the first step, in the first batch from each loader, and
            while `torch.compile` works. By default 10 times `timeout`.
        checkpoint_timeout: The same for a checkpoint, and for closing the sinks at the run's end.
            By default 10 times `timeout`.

    Examples:
        >>> callback = StallGuard(60, first_step_timeout=1800)
    """

    def __init__(
        self,
        timeout: float = 300,
        *,
        first_step_timeout: float | None = None,
        checkpoint_timeout: float | None = None,
    ) -> None:
        super().__init__()
        self._timeout = positive("timeout", timeout)
        longer = 10 * self._timeout
        self._first_step_timeout = positive("first_step_timeout", first_step_timeout, longer)
        self._checkpoint_timeout = positive("checkpoint_timeout", checkpoint_timeout, longer)

    def declare(self) -> Declaration:
        return Declaration(settings="", starts_early=True)

    @early
    def on_run_start(self, state: State) -> None:
        self._state = state
        drop_at_end(state, self, "_state")
        self._stepped = self._saving = self._failing = False
        self._warm: set[tuple[str, str | None]] = set()
        start = Position(0, "at the run's start", self._first_step_timeout)
        acts = self._excuse, self._judge, self._end_process
        self._watchdog = Watchdog(state.ranks, self._timeout, start, *acts)
        state.cleanup.callback(lambda: vars(self).pop("_watchdog").stop())

    @early
    def on_epoch_start(self, state: State) -> None:
        self._move(_FETCHING)

    @early
    def on_microbatch_start(self, state: State) -> None:
        training = state.phase == "train"
        self._move(
            "in step {step}" if training else "in a batch of the {loader}, after step {step}"
        )

    @early
    def on_gradients_ready(self, state: State) -> None:
        self._move("in step {step}, after the backward pass")

    @early
    def on_epoch_end(self, state: State) -> None:
        if training := state.progress.pending_training:
            self._move("in step {step}", training)
        elif not self._saving:
            self._move("at the end of the {loader}, {around} step {step}")

    @early
    def on_run_end(self, state: State) -> None:
        step, place = state.progress.steps, "at the run's end, where the sinks are closed"
        self._watchdog.move(Position(step, place, self._checkpoint_timeout, ended=True))

    @early
    def on_progress(self, state: State, event: Event) -> None:
        match event.name:
            case "fetch":
                self._move(_FETCHING)
            case "item_end":
                self._end_item(state)
            case "setup":
                self._watchdog.move(Position(0, event.detail, self._first_step_timeout))
            case "evaluation_setup":
                self._saving, step = False, state.progress.steps
                place = f"in the eval loader, after step {step}"
                self._watchdog.move(Position(step, place, self._first_step_timeout))
            case "checkpoint":
                self._saving = True  # Until the next batch: a pass may end before it is written.
                place = f"in the checkpoint after step {state.step}"
                self._watchdog.move(Position(state.step, place, self._checkpoint_timeout))
            case "failure":
                self._explain_failure(state, event.detail)
                self._watchdog.hold_if_ending()
                self._failing = True  # From here on, the run writes its last rows itself.

    def _end_item(self, state: State) -> None:
        current = state.progress.passes[-1]
        self._stepped |= current.phase == "train" and not state.progress.microbatches
        if current.phase != "train" or self._stepped:
            self._warm.add((current.phase, current.name))
        if not self._saving:
            self._move("between two batches of the {loader}, {around} step {step}")

    def _explain_failure(self, state: State, error: BaseException) -> None:
        step, heartbeats = state.step, self._watchdog.heartbeats
        # Without the peer's address, the ranks that only lost a connection say the same.
        said = re.sub(r" \[[\w.:]+\]:\d+", "", headline(error))
        place = f"at step {step}, where it failed with {said[:200]}"
        allowance = self._timeout + _WIND_DOWN_PATIENCE
        self._watchdog.move(Position(step, place, allowance, ended=True))
        if isinstance(error, GuardError | KeyboardInterrupt):
            return
        # A peer's death shows here as a closed connection, which names no rank.
        failures = heartbeats.count_failures(new=1)
        lines: list[str] = []

        def all_accounted_for() -> bool:
            everyone = heartbeats.of_all_ranks()
            lines[:] = vanished(everyone).lines if everyone else [STORE_LOST] * heartbeats.lost
            return everyone is None or everyone.failures_seen >= failures

        wait_until(all_accounted_for, _WIND_DOWN_PATIENCE, pause=0.1)
        if lines:
            error.add_note(f"StallGuard: {' '.join(lines)}")

    def _move(self, place: str, current: Pass | None = None) -> None:
        state, self._saving = self._state, False
        loader = (current.phase, current.name) if current else (state.phase, state.loader)
        training = loader[0] == "train"
        step, around = state.progress.steps + training, "before" if training else "after"
        place = place.format(loader=name_loader(*loader), step=step, around=around)
        allowance = self._timeout if loader in self._warm else self._first_step_timeout
        self._watchdog.move(Position(step, place, allowance))

    def _excuse(self, innermost: FrameType) -> float:
        """Know a recompilation, or a checkpoint that we were not told of, by the stack."""
        for frame, _ in traceback.walk_stack(innermost):
            function = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
            if function.startswith(_COMPILERS):
                return self._first_step_timeout
            if function.startswith(_SAVERS) or function.endswith("save_checkpoint"):
                return self._checkpoint_timeout
        return 0.0

    def _judge(self, summary: Summary) -> StallError:
        own, size = self._state.ranks.rank, self._state.ranks.size
        if self._watchdog.heartbeats.lost:
            summary = self._watchdog.own
            found = Blame([], [f"rank {own} is {self._watchdog.position.place}.", STORE_LOST])
        else:
            found = blame(summary)
            callbacks = self._state.callbacks
            if not found.culprits and not any(isinstance(c, UnevenDataGuard) for c in callbacks):
                found.lines.append("UnevenDataGuard may say why.")
        culprits = RankSet.union(summary.ranks[status] for status in found.culprits)
        statuses = dict(
            sorted((r, s) for s, ranks in summary.ranks.items() for r in islice(ranks, _DETAILED))
        )
        shown = {r: s for r, s in statuses.items() if s in found.culprits} or statuses
        first = min(shown)
        stack = shown[first].stack and f"The stack of rank {first} ends:\n{shown[first].stack}"
        return StallError(
            f"no progress for {summary.idle:.1f} s: {' '.join(found.lines)}\n{stack}If the job is "
            "only slow, raise StallGuard's timeout, first_step_timeout or checkpoint_timeout.",
            step=shown[first].step,
            rank=first if culprits.size and not 1 < size == culprits.size else None,
            ranks=list(range(size) if culprits.size == size else culprits),
            places={rank: status.place for rank, status in statuses.items()},
            stacks={rank: status.stack for rank, status in shown.items()},
        )

    def _end_process(self, error: BaseException) -> None:
        try:
            faulthandler.dump_traceback_later(2 * _WIND_DOWN_PATIENCE, file=STDERR, exit=True)
            said = f"\n{headline(error)}\n\nAll threads of rank {self._state.ranks.rank}:\n"
            os.write(STDERR, said.encode(errors="replace"))
            faulthandler.dump_traceback(STDERR)
            if not self._failing:
                self._state.wind_down(error, _WIND_DOWN_PATIENCE)
            with suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            # A stuck loader worker would live on, and hold the job's output open.
            for child in multiprocessing.active_children():
                child.kill()
        finally:
            os._exit(1)
