"""Ends a job that hangs, and says which rank stopped it."""

import faulthandler
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

from stepwatch.callbacks.pending import pending_training
from stepwatch.callbacks.stall_guard.blame import STORE_LOST, Blame, blame, vanished
from stepwatch.callbacks.stall_guard.heartbeats import Heard
from stepwatch.callbacks.stall_guard.watchdog import STDERR, Position, Watchdog
from stepwatch.callbacks.uneven_data_guard import UnevenDataGuard
from stepwatch.core.arguments import positive
from stepwatch.core.builtin import BuiltIn
from stepwatch.core.errors import GuardError, name_loader
from stepwatch.core.progress import Pass
from stepwatch.distributed.ranks import wait_until
from stepwatch.run.failure import announce, wind_down
from stepwatch.run.failure_notice import Notice
from stepwatch.run.reports.reporter import headline

_WIND_DOWN_PATIENCE = 20.0
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "triton.compiler")
_SAVERS = ("torch.serialization.save", "torch.distributed.checkpoint.", "safetensors.torch.save")


class StallError(GuardError):
    """No rank made progress. It has the `ranks` at fault, and `places` and `stacks` by rank."""


class StallGuard(BuiltIn):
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

    Example:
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
        self._first_step_timeout, self._checkpoint_timeout = (
            10 * self._timeout if given is None else positive(name, given)
            for name, given in (
                ("first_step_timeout", first_step_timeout),
                ("checkpoint_timeout", checkpoint_timeout),
            )
        )

    def _start(self) -> None:
        run = self._run
        self._stepped = self._saving = self._failing = False
        self._warm: set[tuple[str, str | None]] = set()
        self._watchdog = Watchdog(
            run.ranks,
            self._timeout,
            Position(0, "at the run's start", self._first_step_timeout),
            excuse=self._excuse,
            judge=self._judge,
            end=self._end_process,
        )
        run.cleanup.callback(lambda: vars(self).pop("_watchdog").stop())

    def _on_prelude(self, place: str) -> None:
        self._watchdog.move(Position(0, place, self._first_step_timeout))

    def _on_evaluation_setup(self) -> None:
        self._saving, step = False, self._run.step
        place = f"in the eval loader, after step {step}"
        self._watchdog.move(Position(step, place, self._first_step_timeout))

    def _on_pass_start(self, current: Pass) -> None:
        self._on_fetch()

    def _on_fetch(self) -> None:
        self._move("in the {loader}, {around} step {step}")

    def _on_microbatch_start(self, current: Pass) -> None:
        training = current.phase == "train"
        self._move(
            "in step {step}" if training else "in a batch of the {loader}, after step {step}"
        )

    def _on_gradients(self) -> None:
        self._move("in step {step}, after the backward pass")

    def _on_item_end(self) -> None:
        current = self._run.passes[-1]
        self._stepped |= current.phase == "train" and not self._run.window_microbatches
        if current.phase != "train" or self._stepped:
            self._warm.add((current.phase, current.name))
        if not self._saving:
            self._move("between two batches of the {loader}, {around} step {step}")

    def _on_pass_end(self, current: Pass) -> None:
        if training := pending_training(self._run.passes):
            self._move("in step {step}", training)
        elif not self._saving:
            self._move("at the end of the {loader}, {around} step {step}")

    def _on_checkpoint(self) -> None:
        self._saving = True  # Until the next batch, as a pass may end before the file is written.
        step = self._run.state.step
        place = f"in the checkpoint after step {step}"
        self._watchdog.move(Position(step, place, self._checkpoint_timeout))

    def _on_run_end(self) -> None:
        place = "at the run's end, where the sinks are closed"
        self._watchdog.move(Position(self._run.step, place, self._checkpoint_timeout, ended=True))

    def _on_failure(self, error: BaseException) -> None:
        self._failing = True
        step, pulses = self._run.state.step, self._watchdog.pulses
        place = f"at step {step}, where it failed with {headline(error)[:200]}"
        allowance = self._timeout + _WIND_DOWN_PATIENCE
        self._watchdog.move(Position(step, place, allowance, ended=True))
        if isinstance(error, GuardError | KeyboardInterrupt):
            return
        # A peer's death shows here as a closed connection, which names no rank.
        before = pulses.listen()

        def all_accounted_for() -> bool:
            now = pulses.listen().items()
            return all(h.pulse.ended or h.silent or h is not before[rank] for rank, h in now)

        wait_until(all_accounted_for, _WIND_DOWN_PATIENCE, pause=0.1)
        if lines := [STORE_LOST] if pulses.lost else vanished(pulses.listen()).lines:
            error.add_note(f"StallGuard: {' '.join(lines)}")

    def _move(self, place: str, current: Pass | None = None) -> None:
        run, self._saving = self._run, False
        loader = (current.phase, current.name) if current else (run.phase, run.state.loader)
        training = loader[0] == "train"
        step, around = run.step + training, "before" if training else "after"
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

    def _judge(self, heard: Mapping[int, Heard]) -> StallError:
        if self._watchdog.pulses.lost:
            rank = self._run.ranks.rank
            heard = {rank: heard[rank]}
            found = Blame([], [f"rank {rank} is {heard[rank].pulse.place}.", STORE_LOST])
        else:
            found = blame(heard)
            callbacks = self._run.settings.callbacks
            if not found.culprits and not any(isinstance(c, UnevenDataGuard) for c in callbacks):
                found.lines.append("UnevenDataGuard may say why.")
        culprits, lines = found
        first = min(culprits or heard)
        pulses = {rank: each.pulse for rank, each in sorted(heard.items())}
        idle = min(each.pulse.idle + each.age for each in heard.values())
        stack = pulses[first].stack and f"The stack of rank {first} ends:\n{pulses[first].stack}"
        return StallError(
            f"no progress for {idle:.1f} s: {' '.join(lines)}\n{stack}If the job is only slow, "
            "raise StallGuard's timeout, first_step_timeout or checkpoint_timeout.",
            step=pulses[first].step,
            rank=first if culprits and not 1 < len(heard) == len(culprits) else None,
            ranks=culprits,
            places={rank: pulse.place for rank, pulse in pulses.items()},
            stacks={rank: pulses[rank].stack for rank in culprits or pulses},
        )

    def _end_process(self, error: BaseException) -> None:
        run = self._run
        try:
            faulthandler.dump_traceback_later(2 * _WIND_DOWN_PATIENCE, file=STDERR, exit=True)
            said = f"\n{headline(error)}\n\nAll threads of rank {run.ranks.rank}:\n"
            os.write(STDERR, said.encode(errors="replace"))
            faulthandler.dump_traceback(STDERR)
            if not self._failing:
                self._wind_down(error)
            with suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            # A stuck loader worker would live on, and hold the job's output open.
            for child in multiprocessing.active_children():
                child.kill()
        finally:
            os._exit(1)

    def _wind_down(self, error: BaseException) -> None:
        """In yet another thread, since reading the rows from a stuck device never ends."""
        run = self._run
        closer = threading.Thread(target=wind_down, args=(run, error), daemon=True)
        closer.start()
        closer.join(_WIND_DOWN_PATIENCE)
        innocent = set(range(run.ranks.size)) - set(vars(error)["ranks"])
        if closer.is_alive() and run.ranks.rank == min(innocent, default=0):
            announce(run, Notice.of(error, run.step))

    def __getstate__(self) -> dict[str, Any]:
        return {name: v for name, v in super().__getstate__().items() if name != "_watchdog"}
