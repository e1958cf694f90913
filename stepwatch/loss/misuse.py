"""Uses of the loss that would give wrong gradients, and what to tell the user about them."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from stepwatch.metrics.accumulator import Partial, Partials
from stepwatch.metrics.reductions import maxima, sums

TWO_RESULTS = (
    "Two results of weighted_loss are in one backward pass, and a microbatch can have only one "
    "weight. Make it one call, such as weighted_loss(total + 0.01 * aux * weight, weight)."
)
NOT_IN_RETURNED = (
    "weighted_loss was called in compiled or checkpointed code, but its result is not part of the "
    "loss that the step returned. Return it, or make the call under torch.no_grad()."
)
NOT_WEIGHED = "The backward pass must start from what host.weigh() returned, not from its argument."
NO_MICROBATCH_LOSS = (
    "This run's steps span several microbatches or ranks, but it has no MicrobatchLoss, so "
    "weighted_loss only divides and the gradient is not that of the joined batch. Add "
    "sw.MicrobatchLoss() to the callbacks."
)
EXACT_BY_ITSELF = (
    "MicrobatchLoss(scaling='microbatch') averages the microbatches' means, but the trainer is set "
    "to weigh each token alike, as by calculate_per_token_loss. Change one of the two."
)
NO_GRADIENTS = (
    "A weighted_loss went through a backward pass, but at the step no parameter has a .grad to "
    "correct. Call zero_grad() after the optimizer's step. A framework that keeps gradients in "
    "buffers of its own needs a Host with a GradientSource."
)
STEP_IN_BACKWARD = (
    "stepwatch does not support an optimizer that steps inside the backward pass, since there is "
    "no moment at which all gradients are ready. Step it after backward() has returned."
)
UNWATCHED = "outside any epoch"  # The topic of the warnings that say so, of which a run gives one.
OUTSIDE_EPOCH = (
    "A weighted_loss went through a backward pass outside any epoch, where it is neither weighted "
    "nor logged. In a plain loop, take each batch from loop.epoch(loader) when it is due: "
    "anything that reads ahead belongs inside, around the loader."
)
STEP_OUTSIDE_EPOCH = (
    "An optimizer step is being taken outside any epoch, where no callback sees it: nothing is "
    "logged, and the guards have nothing to watch. In a plain loop, take the batches from "
    "loop.epoch(loader), which may be any iterable, such as range(steps)."
)
UNANNOUNCED_CAPTURE = (
    "A CUDA graph is being captured without stepwatch's knowledge, so its replays would log stale "
    "values. Use loop.graphed(step), or loop.graph_region() around a capture of your own."
)
TURNS_IN_GRAPH = (
    "Optimizers take turns in step {step}, as in a GAN, which stepwatch cannot follow in a run "
    "with CUDA graphs. Run the step without a graph."
)
UNFORESEEN_TURN = (
    "In step {step} an optimizer stepped without another that had gradients too. They were taken "
    "to step together, so its gradient was divided by the weight of the other's weighted_loss as "
    "well. Name it before each clipping or step, as in sw.gradients_ready(optimizer)."
)
JOINED_WEIGHTS = (
    "Optimizers that step together have a weighted_loss each, and all their gradients are divided "
    "by the sum of those weights. To give each its own, name it before its step, as in "
    "sw.gradients_ready(optimizer)."
)
CLIPS_ANOTHER_TURN = (
    "In step {step}, a clipping takes in the gradients of an optimizer whose turn it is not. They "
    "come from a weighted_loss and lack their final scale, so the norm would be wrong. Clip only "
    "the parameters of the optimizer that steps, or name all that do in sw.gradients_ready([...])."
)
CLIPS_TOO_EARLY = (
    "In step {step}, gradients of a weighted_loss were clipped before the last backward pass had "
    "given them their final scale. Leave the clipping to the engine."
)
SEEN_TOO_EARLY = (
    "In step {step}, on_gradients_ready was also given the gradients of an optimizer that then did "
    "not step on them, so what {callbacks} made of such calls includes them. To rule that out, "
    "name the optimizer before each clipping or step, as in sw.gradients_ready(optimizer)."
)
NO_ONE_FACTOR = (
    "Optimizers take turns, and a weighted_loss or a GradScaler gives each turn's backward passes "
    "another scale, so output_grad is left out from here on."
)
BACKWARD_AFTER_READY = (
    "A backward pass ran after sw.gradients_ready(), or the clipping of a weighted_loss's "
    "gradients, and before the optimizer's step, in step {step}. Both belong after the update's "
    "last backward pass. To drop a bad update, use sw.NonFiniteGuard(action='skip')."
)
CHANGED_BEFORE_READY = (
    "Gradients were clipped or changed after the backward pass of step {step}, before stepwatch "
    "could {need}. Call sw.gradients_ready() before clipping. Where the host calls it, as "
    "Lightning does, change gradients in on_before_optimizer_step."
)
SHOWN_AS_CHANGED = (
    "The script changes its gradients by hand before the optimizer's step, so the gradient keys "
    "are those of the gradients as changed. To see them as they were, call sw.gradients_ready() "
    "before the change."
)
CHANGED_AFTER_CLIPPING = (
    "A callback changed gradients in on_gradients_ready that the script had clipped already, so "
    "its change would be lost. Call sw.gradients_ready() before clipping."
)
PROVISIONAL_NORM = (
    "The norm of a weighted_loss's gradients was taken before they had their final scale, which "
    "depends on the other ranks, so it may be off by a factor. Call sw.gradients_ready() on all "
    "ranks before you take it."
)
UNKNOWN_OPTIMIZER = (
    "In step {step} the parameters were updated by an optimizer that the adapter was not given. To "
    "train more parameters, use add_param_group(). To change optimizers, begin a new run, and pass "
    "the state on with load_state_dict()."
)
OTHER_SCALAR = (
    "An evaluation step called weighted_loss and returned another scalar. eval/loss comes from the "
    "call. If the returned value is the loss, give it as sw.record(loss=...)."
)
UNKNOWN_SCALER = (
    "The optimizer is stepped by a loss scaler that stepwatch did not find, so it cannot unscale "
    "the gradients. Pass it to the adapter as scaler=."
)
INJECTED = (
    "{function} seems to inject a loss of its own in the backward pass. With weighted_loss, that "
    "term's gradient gets a wrong scale, which changes from step to step. To keep its weight, "
    "have the model return the term, and put it into the total: "
    "weighted_loss(total + 0.01 * aux * weight, weight). Or keep the host's gradients: use a "
    "plain mean loss, and under Hugging Face leave out MicrobatchLoss."
)
_OTHER_VALUE = (
    "backward() was called on another value than a compiled weighted_loss returned. If a term was "
    "added to it, that term's gradient has the wrong scale. Put it into the total: "
    "weighted_loss(total + 0.01 * aux * weight, weight). To change the loss for logging, clone it."
)

_TOLERANCE = 1e-4
_FINDINGS = maxima(1)


def evidence(findings: Tensor | None, *, weighted: bool, plain: bool) -> Partials:
    """Return what only a report can judge: a ledger's findings, and the step's kinds of loss."""
    taken: Partials = {} if findings is None else {"values": Partial(_FINDINGS, findings)}
    if weighted or plain:
        taken["kinds"] = _kinds(weighted, plain)
    return taken


@cache
def _kinds(weighted: bool, plain: bool) -> Partial:
    return Partial(sums(2), torch.tensor([weighted, plain], dtype=torch.float64, device="cpu"))


def raise_findings(states: Partials, step: int, *, warn: Callable[[str], None]) -> dict[str, float]:
    if "kinds" in states and all(states["kinds"].values.tolist()):
        raise RuntimeError(
            f"Step {step} mixes results of weighted_loss with plain mean losses, so its gradient "
            "has no one scale. Use weighted_loss for every microbatch, with a weight of 0 for one "
            "that is all masked."
        )
    if "values" not in states:
        return {}
    *ranges, carried, outside, other_value = states["values"].values.tolist()
    lightest, heaviest, least, most = -ranges[0], ranges[1], -ranges[2], ranges[3]
    if not (lightest >= 0 and heaviest < math.inf):
        weight = heaviest if lightest >= 0 else lightest
        raise ValueError(
            f"weighted_loss: weight must be finite and 0 or more, but was {weight:g} at step "
            f"{step}. Pass a count, such as mask.sum()."
        )
    for factor in (least, most):
        # A NaN here comes from a loss that is already broken, which is another guard's business.
        if abs(factor - 1) > _TOLERANCE:
            raise RuntimeError(
                f"The result of weighted_loss was multiplied by {factor:.4g} before its backward "
                f"pass in step {step}, so the gradient is off by that factor. Remove any division "
                "by the number of microbatches, and put other factors into the total. If a "
                "GradScaler did it, pass that to the adapter as scaler=. If Accelerate's "
                "backward() did, use stepwatch.integrations.accelerate.AccelerateAdapter."
            )
    if outside:
        raise RuntimeError(
            f"A term was added to the result of weighted_loss in step {step}, and code that calls "
            "backward() itself gives such a term the wrong scale. Put it into the total: "
            "weighted_loss(total + 0.01 * aux * weight, weight)."
        )
    if other_value:
        warn(_OTHER_VALUE)
    if carried:
        raise RuntimeError(
            f"Step {step} added to gradients that sw.gradients_ready() had already finished, or "
            "that were clipped. With weighted_loss, do either only when the optimizer steps, not "
            "after every microbatch."
        )
    return {}
