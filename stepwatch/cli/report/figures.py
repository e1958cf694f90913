"""Plotly figures, as the plain data that plotly.js takes."""

import html
import math
from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import Any

from stepwatch.cli.keys import BYTE_KEYS, RANK_KEYS
from stepwatch.cli.report.run import Run
from stepwatch.cli.report.series import Curve, LayerGrid
from stepwatch.cli.text import natural_order, printable

Figure = dict[str, Any]

# Red and amber are kept for trouble.
RUN_COLORS = ["#2f6db5", "#2a9d78", "#8a5cc2", "#56616e", "#35aecb", "#c45a9b", "#8a8f23"]
ERROR_COLOR = "#cf2e36"
SPIKE_COLOR = "#dd7d00"
GRID_COLOR = "#edf0f3"
AXIS_COLOR = "#cfd5dc"
ZERO_COLOR = "#c9c9c9"
SEQUENTIAL = [[0, "#f4f8f3"], [0.3, "#a9dbcb"], [0.6, "#3f9dbd"], [0.8, "#2a5fa3"], [1, "#14204f"]]
DIVERGING = [[0, "#6b3d94"], [0.5, "#f6f6f6"], [1, "#12705a"]]

GIB = 2**30
LOG_SCALE_RATIO = 30
MOST_POINTS_WITH_DOTS = 40
FEWEST_POINTS_WITH_TREND = 300
TREND_POINTS = 125
MOST_LAYER_LABELS = 32
LONGEST_LAYER_LABEL = 36


def run_color(index: int) -> str:
    return RUN_COLORS[index % len(RUN_COLORS)]


def curve_figure(key: str, runs: Sequence[Run], failed_step: int | None) -> Figure:
    """One key of all the runs, with its spikes and its non-finite values marked."""
    curves = {index: run.curves[key] for index, run in enumerate(runs) if key in run.curves}
    unit = GIB if key in BYTE_KEYS else 1
    lines, overlays = [], []
    for index, curve in curves.items():
        owner: Figure = {"name": _plain(runs[index].name) if len(runs) > 1 else "", "meta": index}
        line = _line(curve, unit, run_color(index)) | owner
        if key in RANK_KEYS:  # a rank is a name: nothing lies between two of them
            line |= {"mode": "markers", "marker": {"size": 4, "color": run_color(index)}}
        elif len(line["x"]) >= FEWEST_POINTS_WITH_TREND:
            line["opacity"] = 0.35
            overlays.append(_trend(curve, unit, run_color(index)) | owner)
        lines.append(line)
        overlays += [mark | owner for mark in _marks(curve, unit)]

    values = [value for curve in curves.values() for value in curve.finite_values()]
    log = _is_dwarfed(values)
    layout = _layout(runs, failed_step) | {"hovermode": "x unified", "hoverdistance": 6}
    layout["yaxis"] = {
        "type": "log" if log else "linear",
        "gridcolor": GRID_COLOR,
        "zeroline": False,
        "automargin": True,
        "exponentformat": "SI" if 1e3 < max(values, default=0) < 1e9 and not log else "e",
        "minorloglabels": "complete",
        "nticks": 6,
        "dtick": 1 if key in RANK_KEYS and max(values, default=0) < 6 else None,
        "ticklabelstandoff": 3,
    }
    layout["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    return {"data": lines + overlays, "layout": layout, "positive": min(values, default=0) > 0}


def grid_figure(statistic: str, run: Run, runs: Sequence[Run], failed_step: int | None) -> Figure:
    """A layer-by-step heat map of `run`, on a colour scale that all the runs share."""
    grid = run.grids[statistic]
    layers = sorted(grid.cells, key=natural_order)
    rows = [[grid.cells[layer].get(stretch) for stretch in grid.spans] for layer in layers]
    scale = _color_scale(other.grids[statistic] for other in runs if statistic in other.grids)
    log = scale.pop("log")
    spans = list(grid.spans.values())
    cells = {"type": "heatmap", "x": _cell_edges(spans), "hoverongaps": False}
    z = [[_shade(value, log) for value in row] for row in rows]
    data = [cells | scale | {"z": z}]
    # Values that the scale has no colour for are painted over it.
    for color, is_off_scale in [
        (ZERO_COLOR, lambda value: log and value == 0),
        (ERROR_COLOR, lambda value: value is not None and not math.isfinite(value)),
    ]:
        mask = [[1 if is_off_scale(value) else None for value in row] for row in rows]
        if any(map(any, mask)):
            flat = [[0, color], [1, color]]
            data.append(cells | {"z": mask, "colorscale": flat, "showscale": False})

    labelled = range(0, len(layers), math.ceil(len(layers) / MOST_LAYER_LABELS))
    layout = _layout(runs, failed_step) | {"height": max(150, 50 + 14 * len(labelled))}
    layout["shapes"] = []  # the failure's line would hide the red cells under it
    layout["yaxis"] = {
        "tickvals": list(labelled),
        "ticktext": [_plain(_shorten(layers[index])) for index in labelled],
        "range": [len(layers) - 0.5, -0.5],
        "automargin": True,
        "showgrid": False,
        "zeroline": False,
        "ticks": "",
        "ticklabelstandoff": 3,
    }
    hover = {
        "layers": [_plain(layer) for layer in layers],
        "steps": [f"step {a}" if a == b else f"steps {a} to {b}" for a, b in spans],
        "values": [["" if value is None else f"{value:.5g}" for value in row] for row in rows],
    }
    return {"data": data, "layout": layout, "hover": hover, "log": log}


def _line(curve: Curve, unit: int, color: str) -> Figure:
    points = curve.points()
    y = [_finite(value / unit) for _, value in points]
    # A value between two gaps has no line to be seen by.
    padded = [None, *y, None]
    alone = [padded[i] is None and padded[i + 2] is None for i in range(len(y))]
    few = len(points) <= MOST_POINTS_WITH_DOTS
    return {
        "x": [step for step, _ in points],
        "y": y,
        "mode": "lines+markers" if few or any(alone) else "lines",
        "line": {"color": color, "width": 1.3},
        "marker": {"size": 4 if few else [4 * dot for dot in alone], "line": {"width": 0}},
        "hovertemplate": "%{y:.6~g}",
    }


def _trend(curve: Curve, unit: int, color: str) -> Figure:
    means = curve.means(TREND_POINTS)
    return {
        "x": [step for step, _ in means],
        "y": [_finite(value / unit) for _, value in means],
        "mode": "lines",
        "line": {"color": color, "width": 1.6},
        "hoverinfo": "skip",
    }


def _marks(curve: Curve, unit: int) -> Iterable[Figure]:
    if spikes := curve.spikes.values():
        yield {
            "x": [step for step, _ in spikes],
            "y": [_finite(value / unit) for _, value in spikes],
            "mode": "markers",
            "marker": {"symbol": "circle-open", "size": 10, "color": SPIKE_COLOR}
            | {"line": {"width": 2}},
            "cliponaxis": False,
            "hovertemplate": "spike at step %{x:d}",
        }
    if nonfinite := curve.nonfinite.values():
        yield {
            "x": [step for step, _ in nonfinite],
            "y": [0.98] * len(nonfinite),
            "yaxis": "y2",
            "text": [str(value) for _, value in nonfinite],
            "mode": "markers",
            "marker": {"symbol": "x", "size": 8, "color": ERROR_COLOR},
            "cliponaxis": False,
            "hovertemplate": "%{text} at step %{x:d}",
        }


def _layout(runs: Sequence[Run], failed_step: int | None) -> Figure:
    """What all figures share, above all the range of steps."""
    ends = [step for run in runs if run.step_count for step in (run.first_step, run.last_step)]
    shapes = []
    if failed_step is not None:
        ends.append(failed_step)
        shapes.append(
            {"type": "line", "x0": failed_step, "x1": failed_step, "yref": "paper", "y0": 0}
            | {"y1": 1, "line": {"color": ERROR_COLOR, "width": 1, "dash": "dot"}}
        )
    span = max(ends) - min(ends)
    margin = max(0.5, span / 100)
    return {
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": "#5c6773"},
        "margin": {"l": 44, "r": 12, "t": 10, "b": 26},
        "showlegend": False,
        "hoverlabel": {"bgcolor": "white", "bordercolor": AXIS_COLOR, "namelength": -1}
        | {"font": {"color": "#1d252d"}},
        "shapes": shapes,
        "xaxis": {
            "type": "linear",
            "range": [min(ends) - margin, max(ends) + margin],
            "dtick": 1 if span < 8 else None,
            "hoverformat": "d",
            "showgrid": False,
            "zeroline": False,
            "linecolor": AXIS_COLOR,
            "ticks": "outside",
            "tickcolor": AXIS_COLOR,
            "ticklen": 3,
            "spikethickness": 1,
        },
    }


def _color_scale(grids: Iterable[LayerGrid]) -> Figure:
    cells = (value for grid in grids for row in grid.cells.values() for value in row.values())
    values = [value for value in cells if math.isfinite(value)] or [0.0]
    low, high = min(values), max(values)
    smallest_positive = min((value for value in values if value > 0), default=math.inf)
    log = low >= 0 and high > LOG_SCALE_RATIO * smallest_positive
    bar: Figure = {"thickness": 8, "outlinewidth": 0, "xpad": 4, "ypad": 0, "tickformat": ".3~g"}
    colors = SEQUENTIAL
    if log:
        low, high = math.log10(smallest_positive), math.log10(high)
        decades = range(math.ceil(low), math.floor(high) + 1, math.ceil((high - low) / 5))
        ticks = list(decades) if len(decades) > 1 else [low, (low + high) / 2, high]
        bar |= {"tickvals": ticks, "ticktext": [f"{10.0**tick:.2g}" for tick in ticks]}
    elif low < 0 < high:
        high = max(-low, high)
        low, colors = -high, DIVERGING
    elif low == high:
        high = low + (abs(low) or 1)
    return {"log": log, "zmin": low, "zmax": high, "colorscale": colors, "colorbar": bar}


def _cell_edges(spans: Sequence[tuple[int, int]]) -> list[float]:
    """Cells meet halfway between the steps that they hold."""
    between = [(spans[i][1] + spans[i + 1][0]) / 2 for i in range(len(spans) - 1)]
    return [spans[0][0] - 0.5, *between, spans[-1][1] + 0.5]


def _is_dwarfed(values: Sequence[float]) -> bool:
    """Whether a few large values would flatten the rest, and a log scale can help."""
    return min(values, default=0) > 0 and max(values) > LOG_SCALE_RATIO * median_low(values)


def _shade(value: float | None, log: bool) -> float | None:
    if log:
        value = math.log10(value) if value and value > 0 else None
    return _finite(value)


def _finite(value: float | None) -> float | None:
    """Rounded to keep the page small. JSON has no NaN, and plotly leaves a gap for null."""
    if value is None or not math.isfinite(value):
        return None
    return float(f"{value:.7g}")


def _shorten(layer: str) -> str:
    return layer if len(layer) <= LONGEST_LAYER_LABEL else f"…{layer[1 - LONGEST_LAYER_LABEL :]}"


def _plain(name: str) -> str:
    """Plotly reads tags and entities in its labels."""
    return html.escape(printable(name), quote=False)
