"""The state of a run, as it is kept in a host's checkpoint."""

import copy
import io
import pickle
from typing import Any

import torch

from stepwatch.core.errors import warn
from stepwatch.core.progress import length_of
from stepwatch.run.open_schedule import OpenSchedule
from stepwatch.run.reports.pending_row import added
from stepwatch.run.resumption import OpenEvaluation
from stepwatch.run.run import Run

FORMAT = 1
_EVALUATION = "open evaluation"  # Beside the callbacks in a rank's share. No class has that name.

Checkpoint = dict[str, Any]


def gather(run: Run) -> Checkpoint:
    """Return the state of all ranks, on each of them."""
    purpose = f"the checkpoint after step {run.progress.steps}"
    return assemble(run, run.ranks.gather(own_share(run), purpose))


def own_share(run: Run) -> bytes:
    states = {name: callback.state_dict() for name, callback in run.callbacks.named.items()}
    metrics = run.metric_states.save(marked=_open_window(run) > 0)
    share: Checkpoint = {name: {"state": states[name], "metrics": metrics[name]} for name in states}
    for name, callback in run.callbacks.named.items():
        if isinstance(schedule := callback._schedule, OpenSchedule):
            share[name]["added_steps"] = [schedule.added.start, schedule.added.stop]
    evaluating = run.progress.passes and run.progress.phase != "train"
    means = run.rows.passes[-1].means() if evaluating else run.resumed.means
    return to_bytes(share | ({_EVALUATION: {"state": {}, "means": means}} if means else {}))


def assemble(run: Run, shares: list[bytes]) -> Checkpoint:
    """The state is that after the last step that was taken. One that is open will begin anew."""
    step = run.progress.taken
    open_epoch, open_evaluation = run.resumed.epoch, run.resumed.evaluation
    for current in run.progress.passes:
        if current.phase == "train":
            own = max(0, current.microbatches - _open_window(run))
            complete = current.skipped + own == length_of(current.loader)
            open_epoch = {"microbatches": current.earlier + own, "complete": complete}
        else:
            open_evaluation = OpenEvaluation.of(current, step)
    return at_position(step, run.progress.epochs) | {
        "open_epoch": open_epoch,
        "open_evaluation": open_evaluation and open_evaluation._asdict(),
        "open_window": _open_window(run),
        "loss_reference": run.loss.reference.saved(),
        "ranks": read_shares(shares),
    }


def read_shares(shares: list[bytes]) -> list[Any]:
    """Equal ones become one object, which a checkpoint stores once."""
    loaded = {share: from_bytes(share, trusted=True) for share in set(shares)}
    return [loaded[share] for share in shares]


def complete(checkpoint: Checkpoint) -> Checkpoint:
    """Read the shares that a failed run has left in the store."""
    return checkpoint | {"ranks": checkpoint["ranks"][:]}


def _open_window(run: Run) -> int:
    return run.progress.microbatches if run.progress.taken == run.progress.steps else 0


def check_loadable(checkpoint: Checkpoint) -> Checkpoint:
    """Fail now, not at the resume, if `torch.load(weights_only=True)` would refuse this."""
    for callbacks in {id(share): share for share in checkpoint["ranks"]}.values():
        for name, saved in callbacks.items():
            try:
                if saved["state"]:
                    from_bytes(to_bytes(saved["state"]))
            except pickle.UnpicklingError as error:
                raise TypeError(
                    f"{name}.state_dict() returned something that cannot be loaded with "
                    "weights_only=True. Keep to tensors, numbers, text, lists and dicts."
                ) from error
    return checkpoint


def check_format(checkpoint: Any) -> Checkpoint:
    version = checkpoint.get("format") if isinstance(checkpoint, dict) else None
    if not isinstance(version, int):
        raise ValueError(
            "This is not stepwatch's state: it has no format version. Pass what the adapter's "
            "state_dict() returned."
        )
    if version > FORMAT:
        raise ValueError(
            f"This checkpoint has stepwatch state of format {version}, and this version reads up "
            f"to {FORMAT}. Upgrade stepwatch."
        )
    return checkpoint


def at_position(step: int, epoch: int) -> Checkpoint:
    """Stand in for the state in a checkpoint that was written without stepwatch."""
    nothing_open: Checkpoint = {"open_epoch": None, "open_window": 0, "loss_reference": None}
    return {"format": FORMAT, "step": step, "epoch": epoch, **nothing_open, "ranks": []}


def load_position(run: Run, checkpoint: Checkpoint) -> None:
    run.progress.steps, run.progress.epochs = checkpoint["step"], checkpoint["epoch"]
    run.resumed.epoch = checkpoint["open_epoch"]
    if evaluation := checkpoint.get("open_evaluation"):
        run.resumed.evaluation = OpenEvaluation(**evaluation)
    run.resumed.fresh = run.progress.steps > 0
    run.capture.advance(run.progress.steps + 1)
    run.loss.reference.restore(checkpoint["loss_reference"])
    if checkpoint["open_window"] and run.progress.training:
        warn(
            f"This state was taken {checkpoint['open_window']} microbatches into step "
            f"{run.progress.steps + 1}, and that step begins anew without them. If the parameters "
            "still hold their gradients, call zero_grad(). Take the state between steps to lose "
            "nothing."
        )


def load_callbacks(run: Run, checkpoint: Checkpoint) -> None:
    ranks = checkpoint["ranks"]
    if not ranks:
        return
    # Every saved rank's metrics go to exactly one rank, however many there are now.
    shares = ranks[run.ranks.rank :: run.ranks.size]
    own = (shares or ranks)[0]
    run.resumed.means = added(s[_EVALUATION]["means"] for s in shares if _EVALUATION in s)
    for name, callback in run.callbacks.named.items():
        if name in own:
            if own[name]["state"]:
                callback.load_state_dict(copy.deepcopy(own[name]["state"]))
            if isinstance(callback._schedule, OpenSchedule):
                callback._schedule.added = range(*own[name].get("added_steps", [0]))
                run.capture.advance(run.progress.steps + 1)
            run.metric_states.load(name, [s[name]["metrics"] for s in shares if name in s])
    unused = [n for n, saved in own.items() if n not in run.callbacks.named and saved["state"]]
    if unused:
        warn(f"The checkpoint has state for {', '.join(unused)}, which this run lacks.")


def to_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def from_bytes(payload: bytes, *, trusted: bool = False) -> Any:
    return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=not trusted)
