"""Models whose weights are on several devices, or offloaded."""

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from accelerate import dispatch_model
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from tests.support.stock_models import (
    CallsSuper,
    assert_trains_as,
    build,
    joined_batch_run,
    make_trainer,
    next_token_loss,
    token_rows,
    watch,
)

ROWS = token_rows([8, 2, 3, 7, 5, 4])


class Elsewhere(torch.Tensor):
    """Stands in for a tensor on a second GPU: it meets other tensors only after a move."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        if func is torch.Tensor.to and torch.device("cpu") in leaves[1:]:
            return args[0].as_subclass(torch.Tensor)
        if any(type(leaf) is torch.Tensor for leaf in leaves):
            raise RuntimeError(f"{func.__name__} got tensors on two devices.")
        return super().__torch_function__(func, types, args, kwargs)


def loss_on_the_last_device(takes_count):
    def loss(logits, labels, num_items_in_batch=None, **_):
        logits, labels = logits[:, :-1].mT.as_subclass(Elsewhere), labels[:, 1:]
        labels, home = labels.as_subclass(Elsewhere), torch.device("cpu")
        if num_items_in_batch is None or not takes_count:
            return F.cross_entropy(logits, labels).to(home)
        return F.cross_entropy(logits, labels, reduction="sum").to(home) / num_items_in_batch

    return loss


def assert_evaluates_as(trainer, model):
    total, weight = next_token_loss(model, default_collate(ROWS))
    assert trainer.evaluate(ROWS)["eval/loss"] == pytest.approx(total.item() / weight, rel=1e-6)


@pytest.mark.parametrize("takes_count", [False, True])
@pytest.mark.parametrize("kind", [tf.Trainer, CallsSuper])
def test_a_loss_that_is_taken_on_another_device(tmp_path, kind, takes_count):
    model = build("LlamaForCausalLM")
    reference = joined_batch_run(model, ROWS, next_token_loss)
    model.loss_function = loss_on_the_last_device(takes_count)
    trainer = make_trainer(tmp_path, model, ROWS, kind, per_device_eval_batch_size=4)
    assert_trains_as(trainer, reference)
    assert_evaluates_as(trainer, reference[1])


@pytest.mark.parametrize("kind", [tf.Trainer, CallsSuper])
@pytest.mark.parametrize("offloaded", ["model.embed_tokens", "lm_head"])
def test_offloaded_weights(tmp_path, kind, offloaded):
    parts = ["model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(parts, "cpu") | {offloaded: "disk"}
    model = dispatch_model(build("LlamaForCausalLM"), places, "cpu", offload_dir=tmp_path / "disk")
    assert model.get_submodule(offloaded).weight.is_meta
    watch(trainer := make_trainer(tmp_path, model, None, kind, per_device_eval_batch_size=4))
    assert_evaluates_as(trainer, build("LlamaForCausalLM"))
