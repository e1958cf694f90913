"""`stepwatch report`: one page about one or more runs, which opens offline."""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from stepwatch.cli.errors import InputError
from stepwatch.cli.report.names import run_names


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "report",
        help="draw runs on one self-contained HTML page",
        description="Draw runs on one self-contained HTML page. Needs the 'report' extra.",
    )
    parser.set_defaults(execute=report)
    add = partial(parser.add_argument, type=Path, metavar="FILE")
    add(
        "logs", nargs="+", metavar="RUN", help="a log, or a folder from `run`; several are overlaid"
    )
    add("-o", "--output", default="report.html", help="the page to write (default: %(default)s)")
    add("--failure", help="the first run's failure file, shown first")


def report(args: argparse.Namespace) -> int:
    try:
        from stepwatch.cli.report.page import render_page
        from stepwatch.cli.review import open_reviews
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from error
    # `-o *.jsonl` is an easy slip, and a log can't be had again.
    if args.output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"won't write the page to {args.output}. Give -o a name ending in .html.")

    with ExitStack() as cleanup:
        runs, named_after = [], []
        for index, path in enumerate(args.logs):
            reviews = cleanup.enter_context(open_reviews(path, None if index else args.failure))
            runs += reviews
            named_after += [path] if len(reviews) == 1 else [each.path for each in reviews]
        page = render_page(runs, run_names(named_after))
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        with args.output.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(page)
    except OSError as error:
        raise InputError(f"can't write {args.output}: {error.strerror}.") from error
    print(f"Wrote {args.output}")
    return 0
