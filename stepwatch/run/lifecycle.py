"""How a run begins, is saved, and ends."""

from collections.abc import Iterator
from contextlib import contextmanager

from stepwatch.run import checkpoint, failure
from stepwatch.run.checkpoint import Checkpoint
from stepwatch.run.dispatch import outside_inference_mode
from stepwatch.run.run import Run
from stepwatch.run.state import RunState


def start_early(run: Run) -> None:
    """Follow a host's setup, which may stall or fail before the model has its wrappers."""
    run.state = run.dispatcher.state = RunState(run)
    early = set(map(id, run.callbacks.declaring(lambda each: each.starts_early).values()))
    for hook in ("on_run_start", "on_progress"):
        bounds = run.callbacks.hooks[hook]
        run.dispatcher.bind(hook, [b for b in bounds if id(b.callback) in early and not b.managed])
    run.dispatcher.call("on_run_start", None)


def end_early(run: Run) -> None:
    """End once all ranks are here, as a run's start waits for them before anything watches."""
    run.dispatcher.notify("setup", "at the run's start")
    run.ranks.meet("the run's start")
    run.close()


@outside_inference_mode()
def start(run: Run, saved: Checkpoint | None) -> None:
    run.state = run.dispatcher.state = state = RunState(run)
    with failing(run):
        run.attach()
        state.attach()
        if saved is not None:
            checkpoint.load_position(run, saved)
        with run.own_row() as row:
            run.dispatcher.call("on_run_start", row)
            run.dispatcher.bind("on_progress", run.callbacks.hooks["on_progress"])
            run.metric_states.adopt()
            if run.settings.graphs is not None and run.settings.graphs.enabled:
                run.arm()
            if saved is not None:
                checkpoint.load_callbacks(run, saved)
            run.started = True
            if run.progress.training:
                run.dispatcher.call("on_train_start", row)
        run.metric_states.adopt()


def save(run: Run) -> Checkpoint:
    """Report, and return the state of all ranks. Every rank must call it."""
    run.dispatcher.notify("checkpoint")
    run.ranks.meet("the checkpoint", mend="Call state_dict() on every rank, then save it on one.")
    run.end_abandoned()
    run.settle()
    with run.own_row() as row:
        run.dispatcher.call("on_checkpoint", row)
    run.report("the checkpoint")
    return checkpoint.check_loadable(checkpoint.gather(run))


@outside_inference_mode()
def finish(run: Run) -> None:
    with failing(run):
        while run.progress.passes:
            run.end_pass()
        run.settle()
        if run.progress.training:
            run.end_resumed_epoch()
            with run.own_row() as row:
                run.dispatcher.call("on_train_end", row)
        run.report("the end of the run")
        with run.own_row() as row:
            run.dispatcher.call("on_run_end", row)
        run.report("the end of the run")
        run.last_state = checkpoint.gather(run)
    run.reporter.close()
    run.close()


def fail(run: Run, error: BaseException) -> None:
    if not run.progress.closed:
        try:
            if run.started:
                with failure.best_effort():
                    run.dispatcher.notify("failure", error)
            failure.wind_down(run, error)
        finally:
            run.close()


@contextmanager
def failing(run: Run) -> Iterator[None]:
    """End the run if the block raises, for where the host would not tell us."""
    try:
        yield
    except BaseException as error:
        fail(run, error)
        raise
