"""The whole model in one process, trained with plain torch. Nothing here uses stepwatch."""

from collections import defaultdict

import torch

from tests.integrations.megatron.engine import (
    CLIP,
    Job,
    batch,
    build_chunks,
    forward_step,
    split_ranks,
)
from tests.support.statistics import expected_row

STATISTICS = ["l2", "absmax", "std", "mean_row_l2", "mean_column_l2"]


def train(job, data_size, steps, *, by_token=True):
    """Return each step's row, and the weights before the first step and after the last."""
    split_ranks(Job())
    torch.manual_seed(0)
    (model,) = build_chunks(job, whole=True)
    bare = getattr(model, "module", model)
    weights = dict(bare.named_parameters())
    for weight in weights.values():  # Biases and norms would begin with equal elements.
        weight.data.add_(0.1 * torch.randn(weight.shape))
    masters = {name: weight.detach().float().clone() for name, weight in weights.items()}
    optimizer = torch.optim.Adam(masters.values(), lr=0.01, eps=0.01)
    first, seen, rows = _copy(weights), _watch(bare), []
    for step in steps:
        batches = [batch(step, index) for index in range(job.microbatches * data_size)]
        loss, tokens = _backward(model, batches, by_token=by_token)
        gradients = {name: weight.grad.float() for name, weight in weights.items()}
        row = {"train/loss": loss, "train/weight": tokens}
        for source, tensors in {"param": masters, "gradient": gradients, **seen}.items():
            row |= expected_row(source, _joined(tensors), STATISTICS)
        for tensors in seen.values():
            tensors.clear()
        for name, master in masters.items():
            master.grad, weights[name].grad = gradients[name], None
        torch.nn.utils.clip_grad_norm_(masters.values(), CLIP)
        optimizer.step()
        moments = {name: optimizer.state[master]["exp_avg"] for name, master in masters.items()}
        row |= expected_row("moment", moments, STATISTICS)
        for name, master in masters.items():
            weights[name].data.copy_(master)
        rows.append(row)
    return rows, first, _copy(weights)


def _backward(model, batches, *, by_token):
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

    tokens, loss = sum(mask.sum().item() for *_, mask in batches), 0.0
    for each in batches:
        losses, loss_function = forward_step(iter([each]), model)
        total, count, _ = loss_function(losses)
        factor = 1 / tokens if by_token else 1 / max(1, count.item()) / len(batches)
        # A router's loss is part of the microbatch's, unless Megatron has made it a sum already.
        share = count.item() / tokens if by_token else 1 / len(batches)
        per_token = model.config.calculate_per_token_loss
        MoEAuxLossAutoScaler.set_loss_scale(torch.tensor([factor if per_token else share]))
        (total * factor).backward()
        loss += total.item() / tokens
    return loss, tokens


def _watch(model):
    seen = {source: defaultdict(list) for source in ("input", "output", "output_grad")}

    def floats(values):
        values = values if isinstance(values, tuple | list) else [values]
        return [each for each in values if torch.is_tensor(each) and each.is_floating_point()]

    for name, module in model.named_modules():

        def enter(module, args, kwargs, name=name):
            for tensor in floats([*args, *kwargs.values()])[:1]:
                seen["input"][name].append(tensor.detach().clone())

        def leave(module, args, output, name=name):
            for tensor in floats(output)[:1]:
                seen["output"][name].append(tensor.detach().clone())
                if tensor.requires_grad:
                    tensor.register_hook(lambda g: seen["output_grad"][name].append(g.clone()))

        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(leave)
    return seen


def _joined(tensors):
    """A module's calls have their columns in common."""
    return {
        name: torch.cat([t.flatten(0, -2) for t in each]) if isinstance(each, list) else each
        for name, each in tensors.items()
    }


def _copy(weights):
    """Megatron changes how tensors are pickled, so that no other process could read them."""
    return {name: weight.detach().float().numpy().copy() for name, weight in weights.items()}
