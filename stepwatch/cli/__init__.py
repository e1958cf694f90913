"""The `stepwatch` command, which works on the logs that `JsonlSink` writes."""

import argparse
import io
import sys
from collections.abc import Sequence

from stepwatch.cli import compare, report
from stepwatch.cli.errors import InputError

UNUSABLE_INPUT = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, by default the process's arguments, and return its exit code."""
    parser = argparse.ArgumentParser(
        prog="stepwatch", description="Look at and compare the logs that JsonlSink writes."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    report.add_command(commands)
    compare.add_command(commands)
    args = parser.parse_args(argv)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a key may not fit the locale
    try:
        return args.execute(args)
    except InputError as error:
        print(f"stepwatch {args.command}: {error}", file=sys.stderr)
        return UNUSABLE_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
