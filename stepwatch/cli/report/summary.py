"""The table of runs at the top of the page."""

from collections.abc import Sequence

from stepwatch.cli.keys import is_evaluation_loss
from stepwatch.cli.report.charts import format_value
from stepwatch.cli.review import Review
from stepwatch.cli.text import natural_order


def summarize(runs: Sequence[Review]) -> dict[str, list[str]]:
    """Each column's heading, and its text for each run."""
    spans = [run.attempt.span for run in runs]
    table = {"steps": [" to ".join(map(str, dict.fromkeys(span))) or "none" for span in spans]}
    evaluations = {key for run in runs for key in run.attempt if is_evaluation_loss(key)}
    last = [*(run.judgement.loss_key for run in runs), *sorted(evaluations, key=natural_order)]
    largest = [*(run.judgement.norm_key for run in runs), "memory/peak", "memory/resident"]
    for word, keys in ("last", last), ("largest", largest):
        for key in dict.fromkeys(filter(None, keys)):
            if any(cells := [_cell(run, word, key) for run in runs]):
                table[f"{word} {key}"] = cells
    return table


def _cell(run: Review, word: str, key: str) -> str:
    if key not in run.attempt:
        return ""
    series = run.attempt[key]
    finite = series.extremes.values
    value = finite.max() if word == "largest" and len(finite) else series.last.values[0]
    return format_value(key, float(value))
