"""Which charts there are, and in which order."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stepwatch.cli.keys import (
    BYTE_KEYS,
    RANK_KEYS,
    is_evaluation_loss,
    layer_of_gradient_norm,
    spiking_key,
    split_layer,
)
from stepwatch.cli.review import Review
from stepwatch.cli.text import natural_order

GIB = 2**30
_FIRST, _LAYERS = "Loss and gradients", "Layers"
# Each key goes to the first section, and within it to the first prefix, that fits.
_SECTIONS = {
    _FIRST: ("eval/", "train/", "grad/"),
    _LAYERS: (),
    "Throughput": ("throughput/steps", "throughput/weight", "throughput/"),
    "Memory": ("memory/",),
    "Other values": ("",),
}
_LONGEST_AXIS_TITLE = 16


class Line(NamedTuple):
    """A key of one run: a curve, or a layer of a heat map. `constant` is NaN if it changes."""

    run: int
    key: str
    layer: str
    size: int
    constant: float


class Chart(NamedTuple):
    """A "grid" is a heat map of one run. `axis` says what a curve's values are."""

    title: str
    kind: Literal["lead", "small", "grid"]
    lines: list[Line]
    axis: str = ""


@dataclass
class Section:
    """A key that never changes is listed among `constants`, rather than drawn as a flat line."""

    title: str
    charts: list[Chart] = field(default_factory=list)
    constants: dict[str, str] = field(default_factory=dict)


def arrange(runs: Sequence[Review]) -> Iterator[Section]:
    leads, curves, layers = _sort_lines(runs)
    left = sorted(curves, key=natural_order)
    for title, prefixes in _SECTIONS.items():
        section = Section(title)
        keys = dict.fromkeys(key for prefix in prefixes for key in left if key.startswith(prefix))
        if title == _FIRST:
            for axis, lines in leads.items():
                if names := ", ".join(dict.fromkeys(line.key for line in lines)):
                    section.charts.append(Chart(names, "lead", lines, axis))
            keys = dict.fromkeys(filter(is_evaluation_loss, left)) | keys
        if title == _LAYERS:
            _add_layers(section, layers)
        left = [key for key in left if key not in keys]
        for key in keys:
            lines = curves[key]
            is_constant = all(x.size > 1 and x.constant == lines[0].constant for x in lines)
            if is_constant and len(lines) == len(runs):
                section.constants[key] = format_value(key, lines[0].constant)
            else:
                section.charts.append(Chart(key, "small", lines, _axis_title(key)))
        if section.charts or section.constants:
            yield section


def format_value(key: str, value: float) -> str:
    if key in BYTE_KEYS and math.isfinite(value):
        return f"{value / GIB:.3g} GiB" if value < 1000 * GIB else f"{value / GIB:,.0f} GiB"
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.5g}"


def _sort_lines(runs: Sequence[Review]) -> tuple[dict[str, list[Line]], ...]:
    """The leading curves under any host's names, the others by key, and layers by statistic."""
    leads: dict[str, list[Line]] = {"loss": [], "gradient norm": []}
    curves, layers = defaultdict(list), defaultdict(list)
    for index, run in enumerate(runs):
        leading = {run.judgement.loss_key: "loss", run.judgement.norm_key: "gradient norm"}
        for key in run.attempt:
            if spiking_key(key, run.attempt):  # It is drawn as rings.
                continue
            series = run.attempt[key]
            is_constant = series.finite_size == series.size and len(series.extremes.steps) == 1
            constant = float(series.last.values[0]) if is_constant else math.nan
            line = Line(index, key, "", series.size, constant)
            if key in leading:
                leads[leading[key]].append(line)
            elif split_layer(key, run.attempt) or layer_of_gradient_norm(key):
                statistic, _, layer = key.rpartition("/")
                layers[statistic].append(line._replace(layer=layer))
            else:
                curves[key].append(line)
    return leads, curves, layers


def _add_layers(section: Section, layers: dict[str, list[Line]]) -> None:
    def order(statistic: str) -> tuple[bool, object]:
        return not layer_of_gradient_norm(layers[statistic][0].key), natural_order(statistic)

    for statistic in sorted(layers, key=order):
        lines = layers[statistic]
        if all(line.constant == 0 for line in lines):
            section.constants[f"{statistic}/*"] = "0"
            continue
        for run in dict.fromkeys(line.run for line in lines):
            own = [line for line in lines if line.run == run]
            # A log has the model's order, unless its writer has sorted the keys as text.
            if (keys := [line.key for line in own]) == sorted(keys):
                own.sort(key=lambda line: natural_order(line.key))
            section.charts.append(Chart(statistic, "grid", own))


def _axis_title(key: str) -> str:
    if key in BYTE_KEYS or key in RANK_KEYS:
        return "GiB" if key in BYTE_KEYS else "rank"
    names = key, key.partition("/")[2]
    return next((name for name in names if 0 < len(name) <= _LONGEST_AXIS_TITLE), "value")
