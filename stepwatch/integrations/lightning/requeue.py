"""Lightning's requeue on SLURM, which saves a checkpoint from a signal handler."""

import signal
import threading
from contextlib import ExitStack
from typing import Any

from stepwatch.compat.patches import before_method
from stepwatch.integrations.host import Host


def postpone_requeue(cleanup: ExitStack, host: Host, trainer: Any) -> None:
    """Run the handler ahead of the next batch, on all ranks together.

    Where the signal falls, the handler's barrier could meet one of our collectives on another rank.
    """
    environment, loop = trainer.strategy.cluster_environment, trainer.fit_loop.epoch_loop
    number = getattr(environment, "auto_requeue", False) and environment.requeue_signal
    handler = signal.getsignal(number) if number else None
    due = threading.Event()

    def hear(*_: Any) -> None:
        due.set()

    def catch_up() -> None:
        if due.is_set() and callable(handler):
            batches = loop.batch_progress.total.completed
            if host.all_ranks_at(f"a requeue after {batches} batches, in {trainer.state.stage}"):
                due.clear()
                handler(number, None)

    def undo() -> None:
        if signal.getsignal(number) is hear:
            signal.signal(number, handler)

    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(number, hear)
        cleanup.callback(undo)
        for each in (loop, loop.val_loop):
            before_method(cleanup, each, "_on_before_fetch", catch_up)
        before_method(cleanup, trainer.fit_loop, "on_run_end", catch_up)
