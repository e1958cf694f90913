"""`stepwatch check`: the report's verdicts, for a terminal or a CI job."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from stepwatch.cli.progress import print_lines
from stepwatch.cli.text import printable

if TYPE_CHECKING:
    from stepwatch.cli.review import Review


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "check",
        help="print the verdicts on a run",
        description="Print the verdicts that the report would show.",
        epilog="Exit code: 0 if no verdict is a fault, 1 if one is, 2 for unusable input.",
    )
    parser.set_defaults(execute=check)
    parser.add_argument("log", type=Path, metavar="LOG", help="a log, or a folder from `run`")
    parser.add_argument("--failure", type=Path, metavar="FILE", help="the run's failure file")


def check(args: argparse.Namespace) -> int:
    from stepwatch.cli.review import open_reviews  # It needs numpy, and `compare` must not.

    with open_reviews(args.log, args.failure) as reviews:
        blocks = ("\n".join(map(printable, _describe(review))) for review in reviews)
        print_lines(["\n\n".join(blocks)])
        return int(any(review.has_fault for review in reviews))


def _describe(review: "Review") -> Iterator[str]:
    steps, judgement = review.attempt.span, review.judgement
    yield f"{review.path}: " + (f"steps {steps[0]} to {steps[-1]}" if steps else "no rows")
    if review.all_clear:
        yield "No trouble in what could be checked."
    if review.failure:
        yield from ("", f"FAULT: {review.failure.headline}", *_indented(review.failure.message))
    for verdict in judgement.verdicts:
        yield from ("", f"{verdict.severity.upper()}: {verdict.title}")
        yield from _indented(verdict.evidence)
        yield from _indented(verdict.advice and f"Next: {verdict.advice}")
    yield ""
    if judgement.checked:
        yield f"Checked: {', '.join(judgement.checked)}."
    if judgement.thinned:
        yield f"Thinned: {judgement.thinned}"
    if judgement.unchecked:
        yield "Not checked:"
        yield from (f"  {name}: {reason}." for name, reason in judgement.unchecked.items())


def _indented(text: str) -> list[str]:
    return [f"  {line}" for line in text.splitlines()]
