"""The state of a run, as it is kept in a host's checkpoint."""

import copy
import io
import pickle
import warnings
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from stepwatch.run.run import Run

FORMAT = 1

Checkpoint = dict[str, Any]


def save(run: "Run") -> Checkpoint:
    """Return the state of all ranks, on each of them."""
    return assemble(run, run.ranks.gather(f"the checkpoint after step {run.step}", own_share(run)))


def own_share(run: "Run") -> bytes:
    metrics = run.metric_states.save()
    callbacks = run.dispatcher.named.items()
    return to_bytes(
        {name: {"state": c.state_dict(), "metrics": metrics[name]} for name, c in callbacks}
    )


def assemble(run: "Run", shares: list[bytes]) -> Checkpoint:
    open_epoch = run.resumed_epoch
    for current in run.passes:
        if current.phase == "train":
            done = current.earlier + current.microbatches
            open_epoch = {"microbatches": done, "complete": done == current.length}
    return at_position(run.step, run.epoch) | {
        "open_epoch": open_epoch,
        "open_window": run.window_microbatches,
        "loss_reference": run.loss.saved_reference(),
        "ranks": [_from_own_ranks(share) for share in shares],
    }


def check_loadable(checkpoint: Checkpoint) -> Checkpoint:
    """Fail now, not at the resume, if `torch.load(weights_only=True)` would refuse this."""
    for callbacks in checkpoint["ranks"]:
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
    return {
        "format": FORMAT,
        "step": step,
        "epoch": epoch,
        "open_epoch": None,
        "open_window": 0,
        "loss_reference": None,
        "ranks": [],
    }


def load(run: "Run", checkpoint: Checkpoint) -> None:
    run.step, run.epoch = checkpoint["step"], checkpoint["epoch"]
    run.resumed_epoch = checkpoint["open_epoch"]
    run.resumed = run.step > 0
    run.capture.advance(run.step + 1)
    run.loss.restore_reference(checkpoint["loss_reference"])
    if checkpoint["open_window"] and run.setup.training:
        warnings.warn(
            f"This state was taken {checkpoint['open_window']} microbatches into step "
            f"{run.step + 1}, and that step begins anew without them. If the parameters still hold "
            "their gradients, call zero_grad(). Take the state between steps to lose nothing.",
            stacklevel=2,
        )
    ranks = checkpoint["ranks"]
    if not ranks:
        return
    # Every saved rank's metrics go to exactly one rank, however many there are now.
    shares = ranks[run.ranks.rank :: run.ranks.size]
    own = (shares or ranks)[0]
    for name, callback in run.dispatcher.named.items():
        if name in own:
            if own[name]["state"]:
                callback.load_state_dict(copy.deepcopy(own[name]["state"]))
            run.metric_states.load(name, [s[name]["metrics"] for s in shares if name in s])
    unused = [n for n, saved in own.items() if n not in run.dispatcher.named and saved["state"]]
    if unused:
        warnings.warn(
            f"The checkpoint has state for {', '.join(unused)}, which this run lacks.",
            stacklevel=2,
        )


def to_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def from_bytes(payload: bytes) -> Any:
    return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)


def _from_own_ranks(payload: bytes) -> Any:
    return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=False)
