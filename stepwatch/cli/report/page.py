"""What goes on the page, and in which order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import get_args

from stepwatch.cli.failure import Failure
from stepwatch.cli.keys import BYTE_KEYS, GRADIENT_NORM, LOSS
from stepwatch.cli.report.figures import GIB, Figure, curve_figure, grid_figure, run_color
from stepwatch.cli.report.findings import Severity
from stepwatch.cli.report.run import Run
from stepwatch.cli.text import natural_order, printable
from stepwatch.compat.extras import needs_extra

with needs_extra("report", "jinja2", "plotly"):
    import jinja2
    from plotly.offline import get_plotlyjs

LEADING_KEYS = (LOSS, GRADIENT_NORM)
LAYERS = "Layers"
# Each key goes to the first section, and within it to the first prefix, that fits.
SECTIONS = {
    "Loss and gradients": ("eval/", "train/", "grad/"),
    LAYERS: (),
    "Throughput": ("throughput/steps", "throughput/weight", "throughput/"),
    "Memory": ("memory/",),
    "Other values": ("",),
}


@dataclass
class Chart:
    title: str
    note: str
    size: str
    figure: Figure


@dataclass
class Section:
    """A key that never changes is listed among `constants`, rather than drawn as a flat line."""

    title: str
    charts: list[Chart] = field(default_factory=list)
    constants: dict[str, str] = field(default_factory=dict)


def render_page(runs: Sequence[Run], failure: Failure | None) -> str:
    sections = list(_sections(runs, failure.step if failure else None))
    findings = sorted(
        ((run, finding) for run in runs for finding in run.findings),
        key=lambda pair: get_args(Severity).index(pair[1].severity),
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    environment.filters["printable"] = printable
    return environment.from_string(_asset("page.html")).render(
        runs=runs,
        colors={run: run_color(index) for index, run in enumerate(runs)},
        failure=failure,
        findings=findings,
        all_clear=not failure and all(finding.severity == "note" for _, finding in findings),
        summary=_summary(runs),
        sections=sections,
        figures=[chart.figure for section in sections for chart in section.charts],
        style=_asset("page.css"),
        script=_asset("page.js"),
        plotly=get_plotlyjs(),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _sections(runs: Sequence[Run], failed_step: int | None) -> Iterator[Section]:
    left = sorted({key for run in runs for key in run.curves}, key=natural_order)
    for title, prefixes in SECTIONS.items():
        section = Section(title)
        if title == LAYERS:
            _add_layers(section, runs, failed_step)
        keys = dict.fromkeys(key for prefix in prefixes for key in left if key.startswith(prefix))
        left = [key for key in left if key not in keys]
        for key in LEADING_KEYS:
            if key in keys:
                del keys[key]
                section.charts.append(Chart(key, "", "lead", curve_figure(key, runs, failed_step)))
        for key in keys:
            if (constant := _constant_value(key, runs)) is not None:
                section.constants[key] = _format(key, constant)
            else:
                note = "GiB" if key in BYTE_KEYS else ""
                figure = curve_figure(key, runs, failed_step)
                section.charts.append(Chart(key, note, "small", figure))
        if section.charts or section.constants:
            yield section


def _add_layers(section: Section, runs: Sequence[Run], failed_step: int | None) -> None:
    statistics = {statistic for run in runs for statistic in run.grids}
    for statistic in sorted(statistics, key=lambda s: (s != GRADIENT_NORM, natural_order(s))):
        if all(statistic in run.grids and run.grids[statistic].is_all_zero() for run in runs):
            section.constants[f"{statistic}/*"] = "0"
            continue
        for run in runs:
            if statistic in run.grids:
                figure = grid_figure(statistic, run, runs, failed_step)
                notes = [run.name] * (len(runs) > 1) + ["log scale"] * figure.pop("log")
                section.charts.append(Chart(statistic, ", ".join(notes), "grid", figure))


def _constant_value(key: str, runs: Sequence[Run]) -> float | None:
    if not all(key in run.curves for run in runs):
        return None
    points = {point for run in runs for point in run.curves[key].points()}
    values = {value for _, value in points}
    repeats = len(points) > 1 and len(values) == 1
    return values.pop() if repeats and all(map(math.isfinite, values)) else None


def _summary(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The table at the top, by column."""
    columns = {"steps": [_describe_steps(run) for run in runs]}
    for word, key in [
        ("last", LOSS),
        ("last", "eval/loss"),
        ("largest", GRADIENT_NORM),
        ("largest", "memory/peak"),
        ("largest", "memory/resident"),
    ]:
        if any(key in run.curves for run in runs):
            columns[f"{word} {key}"] = [_headline(run, word, key) for run in runs]
    return columns


def _describe_steps(run: Run) -> str:
    if run.step_count > 1:
        return f"{run.first_step} to {run.last_step}"
    return str(run.last_step) if run.step_count else "none"


def _headline(run: Run, word: str, key: str) -> str:
    if key not in run.curves:
        return ""
    curve = run.curves[key]
    last = curve.last[1]
    return _format(key, last if word == "last" else max(curve.finite_values(), default=last))


def _format(key: str, value: float) -> str:
    if key in BYTE_KEYS:
        return f"{value / GIB:.3g} GiB" if value < 1000 * GIB else f"{value / GIB:,.0f} GiB"
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.5g}"
