"""The `stepwatch` command, which watches a script, and works on the logs of runs."""

import argparse
import io
import sys
from collections.abc import Sequence

from stepwatch.cli import check, compare, report, run
from stepwatch.cli.errors import InputError

UNUSABLE_INPUT = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, by default the process's arguments, and return its exit code."""
    parser = argparse.ArgumentParser(
        prog="stepwatch",
        description="Watch a training script, and look at, check or compare its logs.",
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    run.add_command(commands)
    report.add_command(commands)
    check.add_command(commands)
    compare.add_command(commands)
    args = parser.parse_args(argv)

    runs_script = args.command == "run"  # Whose output and interrupts are its own.
    if not runs_script and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a key may not fit the locale
    try:
        return args.execute(args)
    except InputError as error:
        print(f"stepwatch {args.command}: {error}", file=sys.stderr)
        return UNUSABLE_INPUT
    except KeyboardInterrupt:
        if runs_script:
            raise
        return INTERRUPTED
