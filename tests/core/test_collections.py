"""A MetricCollection whose metrics agree on the first batch by chance."""

import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryRecall

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter

BATCHES = [(torch.tensor([score]), torch.tensor([1])) for score in (0.95, 0.5, 0.1, 0.6, 0.4)]


def recalls():
    return MetricCollection({"lax": BinaryRecall(0.3), "strict": BinaryRecall(0.9)})


class Recalls(sw.Callback):
    def __init__(self, made):
        super().__init__()
        self.made, self.recalls = made, recalls() if made in ("at once", "and used") else None
        if made == "and used":
            self.recalls.update(*BATCHES[0])

    def on_epoch_start(self, state):
        if self.made == "in a hook" and self.recalls is None:
            self.recalls = recalls()

    def on_microbatch_end(self, state):
        (self.recalls or state.model.recalls).update(*state.batch)

    def on_epoch_end(self, state):
        state.log("recall", self.recalls or state.model.recalls)


def evaluate_twice(callback):
    model, sink = torch.nn.Module(), sw.MemorySink()
    model.recalls = recalls()
    with LoopAdapter([callback], model=model, sinks=[sink]) as loop:
        for _ in range(2):
            list(loop.epoch(BATCHES, "eval"))
    return [row[key] for row in sink.rows for key in ("recall/lax", "recall/strict")]


@pytest.mark.filterwarnings("error:state.log")
@pytest.mark.parametrize("made", ["at once", "and used", "in a hook"])
def test_each_metric_of_a_callback_keeps_its_own_value(made):
    assert evaluate_twice(Recalls(made)) == pytest.approx([0.8, 0.2] * 2)


def test_the_models_own_collection_is_warned_of():
    with pytest.warns(UserWarning, match=r"lax and strict share one state.*compute_groups=False"):
        evaluate_twice(Recalls("by the model"))
