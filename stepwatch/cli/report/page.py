"""From reviewed runs to the text of the page."""

from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from itertools import chain
from typing import Any

import numpy as np

from stepwatch.cli import series
from stepwatch.cli.keys import BYTE_KEYS, RANK_KEYS
from stepwatch.cli.report.charts import GIB, Chart, Line, arrange
from stepwatch.cli.report.names import shorten
from stepwatch.cli.report.packing import STEPS_AROUND, Focus, Packed, Source, pack_within
from stepwatch.cli.report.summary import summarize
from stepwatch.cli.review import Review
from stepwatch.cli.text import printable
from stepwatch.cli.verdicts import SEVERITIES, Verdict
from stepwatch.compat.extras import needs_extra

with needs_extra("report", "jinja2", "plotly"):
    import jinja2
    from plotly.offline import get_plotlyjs

# They tell apart on white and on black. Red and amber are kept for trouble.
_COLORS = [
    *("#3b7dd8", "#1f9e6e", "#b05fd6", "#22c3d6", "#f078b4"),
    *("#b5ab14", "#808b98", "#a5673f", "#6fd04a", "#5b45e8"),
]
_DASHES = ["solid", "dash", "dot"]
_SCRIPTS = "data.js", "curves.js", "heatmaps.js", "tooltip.js", "page.js"
_MOST_STEPS_LISTED = 6

PAGE_SIZE = 29_000_000
# The part of the room that each kind of chart has at least. The earlier kinds may take the rest.
_LEAST_ROOM = {"lead": 0.0, "small": 0.1, "grid": 0.1}
_MOST_FOR_GRIDS = 12_000_000  # They are all unpacked at once, for their scale.


def render_page(runs: Sequence[Review], names: Sequence[str]) -> Iterator[str]:
    """In pieces, since one wide character would make a whole page take four times its size."""
    sections = list(arrange(runs))
    charts = [chart for section in sections for chart in section.charts]
    plotly = get_plotlyjs()
    packed = _pack_charts(charts, runs, PAGE_SIZE - len(plotly.encode()))
    names = [printable(name) for name in names]
    labels = list(map(_label, range(len(runs)), runs, names, shorten(names)))
    verdicts = [(index, each) for index, run in enumerate(runs) for each in run.judgement.verdicts]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    environment.filters.update(printable=printable, prose=_prose, listed_steps=_listed_steps)
    return environment.from_string(_asset("page.html")).generate(
        runs=runs,
        labels=labels,
        verdicts=sorted(verdicts, key=lambda pair: SEVERITIES.index(pair[1].severity)),
        summary=summarize(runs),
        sections=sections,
        model={
            "runs": labels,
            "charts": [_describe(chart, runs, packed) for chart in charts],
            "stepsAround": STEPS_AROUND,
        },
        values=[" ".join(packed[x.run, x.key].text for x in chart.lines) for chart in charts],
        style=_asset("page.css"),
        script="\n".join(map(_asset, _SCRIPTS)),
        plotly=plotly,
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _prose(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs(4).splitlines()))


def _label(index: int, run: Review, name: str, short: str) -> dict[str, Any]:
    turn, place = divmod(index, len(_COLORS))
    look = {"color": _COLORS[place], "dash": _DASHES[turn % len(_DASHES)]}
    steps = {"span": run.attempt.span, "failedAt": _failed_at(run)}
    return {"name": name, "short": short} | steps | look


def _failed_at(run: Review) -> list[int]:
    return [run.failure.step] if run.failure and run.failure.step is not None else []


def _listed_steps(verdict: Verdict) -> list[int]:
    """The first few places to look at. Steps that one zoom shows together are one place."""
    steps = np.asarray(verdict.steps, np.int64)
    is_apart = np.diff(steps, prepend=steps[:1] - 2 * STEPS_AROUND) > STEPS_AROUND
    return steps[is_apart][:_MOST_STEPS_LISTED].tolist()


def _focus(run: Review) -> Focus:
    verdicts, failed = run.judgement.verdicts, _failed_at(run)
    steps = chain(failed, *(each.steps for each in verdicts), *run.judgement.spikes.values())
    listed = chain(failed, *map(_listed_steps, verdicts))
    is_complete = all(len(each.steps) < series.MOST_VALUES for each in verdicts)
    return Focus(_sorted(steps) if is_complete else None, _sorted(listed))


def _sorted(steps: Iterable[int]) -> np.ndarray:
    return np.unique(np.fromiter(steps, np.float64))


def _pack_charts(
    charts: list[Chart], runs: Sequence[Review], room: int
) -> dict[tuple[int, str], Packed]:
    """By run and key. The loss has the first call on the room, then other curves, then layers."""
    focus = list(map(_focus, runs))

    def source(line: Line) -> Source:
        return Source(runs[line.run].attempt[line.key], focus[line.run])

    packed: dict[tuple[int, str], Packed] = {}
    reserved: dict[str, int] = {x.kind: int(_LEAST_ROOM[x.kind] * room) for x in charts}
    # What the page says about each line and each spike.
    room -= sum(200 + 3 * len(line.key) for chart in charts for line in chart.lines)
    room -= sum(10 * len(steps) for run in runs for steps in run.judgement.spikes.values())
    for kind in _LEAST_ROOM:
        reserved.pop(kind, None)
        lines = [line for chart in charts if chart.kind == kind for line in chart.lines]
        own = min(room, _MOST_FOR_GRIDS) if kind == "grid" else room - sum(reserved.values())
        for line, each in zip(lines, pack_within(list(map(source, lines)), own), strict=True):
            packed[line.run, line.key] = each
            room -= len(each.text)
    return packed


def _describe(
    chart: Chart, runs: Sequence[Review], packed: dict[tuple[int, str], Packed]
) -> dict[str, Any]:
    """What the scripts know of a chart."""
    lines = [
        packed[x.run, x.key].fields | {"run": x.run, "key": printable(x.key)} for x in chart.lines
    ]
    if chart.kind == "grid":
        layers = [printable(line.layer) for line in chart.lines]
        for fields, layer, short in zip(lines, layers, shorten(layers), strict=True):
            fields.update(layer=layer, short=short)
    else:
        for fields, line in zip(lines, chart.lines, strict=True):
            fields["spikes"] = list(map(int, runs[line.run].judgement.spikes.get(line.key, ())))
    return {
        "title": printable(chart.title),
        "axis": printable(chart.axis),
        "grid": chart.kind == "grid",
        "unit": GIB if chart.title in BYTE_KEYS else 1,
        "ranks": chart.title in RANK_KEYS,
        "lines": lines,
    }
