"""`stepwatch report`: one page about one or more runs, which opens offline."""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from stepwatch.cli.errors import InputError
from stepwatch.cli.failure import read_failure
from stepwatch.cli.log import open_log
from stepwatch.cli.report.folder import RunFolder
from stepwatch.cli.report.run import Run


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
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from error
    # `-o *.jsonl` is an easy slip, and a log can't be had again.
    if args.output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"won't write the page to {args.output}. Give -o a name ending in .html.")

    sources = list(_sources(args.logs))
    first = sources[0][1]
    failure_file = args.failure or (first and first.failure)
    failure = read_failure(failure_file) if failure_file else None
    runs: list[Run] = []
    names = _run_names([path for path, _ in sources])
    for (path, folder), name in zip(sources, names, strict=True):
        with open_log(Path(os.devnull) if folder and not path.exists() else path) as log:
            if not folder and (runs or not failure):  # a run can fail before its first row
                log.require_rows()
            runs.append(run := Run(name, log))
        if folder is not None:
            run.findings[:0] = folder.findings_of(path)
            run.would_show_failure = True

    page = render_page(runs, failure)
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"can't write {args.output}: {error.strerror}.") from error
    print(f"Wrote {args.output}")
    return 0


def _sources(paths: list[Path]) -> Iterator[tuple[Path, RunFolder | None]]:
    """Each log, with the folder of `stepwatch run` that stood for it."""
    for index, path in enumerate(paths):
        folder = RunFolder(path, lists_failure=index > 0) if path.is_dir() else None
        yield from ((log, folder) for log in (folder.logs if folder else [path]))


def _run_names(paths: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    parts = [(*path.absolute().parent.parts[1:], path.stem) for path in paths]
    for length in range(1, max(map(len, parts)) + 1):
        names = ["/".join(part[-length:]) for part in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{path.name} ({number})" for number, path in enumerate(paths, 1)]
