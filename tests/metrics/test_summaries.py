"""The statistics that share one state: their values, and the forms in which it is stored."""

import math
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from stepwatch.metrics import TensorStatistics
from stepwatch.metrics.catalogue import choose
from stepwatch.metrics.grouped import GroupedStatistics
from stepwatch.metrics.kernels import Summarizer
from stepwatch.metrics.pieces import Piece

RELEASED = Path(__file__).parents[1] / "fixtures" / "release-0.1.0" / "metrics.pt"

DEFINITIONS = {
    "l2": lambda x: x.square().sum().sqrt(),
    "rms": lambda x: x.square().mean().sqrt(),
    "mean": torch.mean,
    "absmean": lambda x: x.abs().mean(),
    "min": torch.min,
    "max": torch.max,
    "absmax": lambda x: x.abs().max(),
    "zero_fraction": lambda x: (x == 0).double().mean(),
    "nonfinite": lambda x: (~x.isfinite()).sum(),
    "std": lambda x: (x - x.mean()).square().mean().sqrt(),
    "kurtosis": lambda x: (x - x.mean()).pow(4).mean() / (x - x.mean()).square().mean() ** 2,
}
LABELS = (None, "a", "empty", "b")


def expected(name, groups):
    pooled = {**groups, None: torch.cat(list(groups.values()))}
    return {
        label: DEFINITIONS[name](x.double()).item()
        for label, x in pooled.items()
        if name != "kurtosis" or not (x.isfinite() & (x == x[0])).all()
    }


def check(metric, groups):
    for name, values in metric.compute().items():
        assert values == pytest.approx(expected(name, groups), rel=1e-9, nan_ok=True), name


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "special",
    [[0.0, -9.0], [0.1] * 3, [1.0, math.nan], [math.inf, 1.0], [-math.inf], [1e6, 1e6 + 1]],
    ids=str,
)
def test_groups_and_their_whole_match_the_definitions(special, masked):
    groups = {
        None: torch.tensor([5.0]),
        "a": torch.tensor([1.0, -2, 7]),
        "b": torch.tensor(special),
    }
    metric = GroupedStatistics(choose(DEFINITIONS), LABELS)
    for label, values in groups.items():
        for part in values.split(2):
            piece = Piece(part, LABELS.index(label))
            if masked:
                padded = torch.cat([part, torch.tensor([math.nan])])
                piece = piece._replace(values=padded, mask=torch.arange(len(padded)) < len(part))
            metric.update([piece])
    check(metric, groups)
    check(metric.with_states(metric.take()), groups)
    assert not any(metric.compute().values())


@pytest.mark.parametrize("size", [1e-100, 1e100])
def test_powers_beyond_float64_give_nan_and_no_error(size):
    metric = GroupedStatistics(choose(["std", "kurtosis"]), LABELS)
    metric.add_whole(list(torch.tensor([[size], [-size]], dtype=torch.float64)), (1, 3))
    values = metric.compute()
    assert values["std"] == {None: pytest.approx(size, abs=0), "a": 0, "b": 0}
    assert values["kurtosis"] == pytest.approx({None: math.nan}, nan_ok=True)


def test_rows_and_changes_are_added_to_their_groups():
    tensors = [torch.tensor([3.0, -4.0]), torch.tensor([100.0]), torch.tensor([0.0, 2.0])]
    metric = GroupedStatistics(choose(["l2", "absmax"]), LABELS)
    assert metric.needs_only_summaries
    metric.add_summaries(Summarizer()(tensors), (1, -1, 3))
    metric.add_summaries(Summarizer()(tensors), (1, 2, 3), torch.tensor(False))
    metric.add_whole(tensors[:1], (3,), since=tensors[2:])
    check(metric, {"a": tensors[0], "b": torch.tensor([0.0, 2, 3, -6])})
    for other in ("std", "median"):
        assert not GroupedStatistics(choose(["l2", other])).needs_only_summaries


@pytest.mark.parametrize("way", ["pickle", "load_state_dict", "merge_state"])
def test_a_released_state_goes_on(way):
    first, stored = torch.load(RELEASED, weights_only=False)
    more = torch.tensor([[990.0, 1000.0]])
    both = torch.cat([first, more]).double()
    references = {name: define(both) for name, define in DEFINITIONS.items()}
    references |= {"spread": references["std"], "mean_column_l2": both.norm(dim=0).mean()}
    for metric, state in stored:
        if way != "pickle":
            metric = TensorStatistics(metric.statistics)
            getattr(metric, way)(state)
        assert metric.state_dict().keys() == state.keys()
        metric.update(more)
        for name, value in metric.compute().items():
            assert value.item() == pytest.approx(references[name].item(), rel=1e-12)


def test_a_metric_with_further_moments_is_merged():
    narrow, wide = TensorStatistics("l2"), TensorStatistics(["l2", "std"])
    narrow.update(torch.tensor([3.0]))
    wide.update(torch.tensor([4.0, 0.0]))
    narrow.merge_state(wide)
    assert narrow.compute()["l2"] == 5


def test_a_stored_state_that_lacks_a_statistic_is_not_merged():
    with pytest.raises(ValueError, match="other statistics"):
        TensorStatistics(["l2", "std"]).merge_state(TensorStatistics("l2").state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_a_released_state_loads(tmp_path):
    values, stored = torch.load(RELEASED, weights_only=False)
    old, state = stored[2]
    dcp.save({f"metric.{key}": part for key, part in state.items()}, checkpoint_id=tmp_path)
    model = nn.ModuleDict({"metric": TensorStatistics(old.statistics)})
    wanted = get_model_state_dict(model)
    dcp.load(wanted, checkpoint_id=tmp_path)
    set_model_state_dict(model, wanted)
    found = {name: value.item() for name, value in model["metric"].compute().items()}
    assert found == pytest.approx({"min": 1001, "spread": values.std(correction=0).item()})
