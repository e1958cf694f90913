"""`stepwatch compare`: the regression check of a CI job."""

import argparse
import difflib
import math
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from stepwatch.cli.differences import Differences, Tolerance, pair_steps
from stepwatch.cli.errors import InputError
from stepwatch.cli.lines import MAX_STEP
from stepwatch.cli.log import Log, open_log
from stepwatch.cli.progress import print_lines, with_progress
from stepwatch.cli.text import listing

# These describe the machine, and so do the spikes found in them.
MACHINE_KEYS = [
    f"{prefix}{source}/*"
    for prefix in ("", "spike/", "spike/score/")
    for source in ("memory", "throughput")
]
# Those of Hugging Face's Trainer, and of Lightning's monitors. In JSON Lines they are the user's.
HOSTS_MACHINE_KEYS = [
    *("*[_/]runtime", "*_per_second", "*_preparation_time", "*mem_[cg]pu*"),
    *("DeviceStatsMonitor.*", "*_per_sec", "train/time", "validate/time", "*/mfu"),
]


def add_command(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "compare",
        help="check a run against a golden run",
        description="Check a run against a golden run. A value agrees when it is within "
        "ATOL + RTOL * abs(golden). Options that take a GLOB may be repeated.",
        epilog="Exit code: 0 if the runs agree, 1 if they differ, 2 for unusable input.",
    )
    parser.set_defaults(execute=compare)
    parser.add_argument("run", type=Path, metavar="RUN", help="the log to check, or its folder")
    parser.add_argument("golden", type=Path, metavar="GOLDEN", help="the log to trust")
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rtol", type=_bound, default=1e-6, help="relative tolerance (default: %(default)s)")
    add("--atol", type=_bound, default=0.0, help="absolute tolerance (default: 0)")
    repeated = partial(add, action="append", default=[], metavar="GLOB")
    purpose = "tolerance of the matching keys; the last match wins"
    repeated("--tolerance", type=_tolerance_rule, metavar="GLOB=RTOL[:ATOL]", help=purpose)
    repeated("--only", help="compare just the matching keys")
    purpose = "also compare these keys: memory/* and throughput/* are left out otherwise"
    repeated("--include", help=purpose)
    repeated("--ignore", help="leave out the matching keys")
    purpose = "compare just these steps, both ends included; either may be left out"
    add("--steps", type=_step_range, default=":", metavar="FIRST:LAST", help=purpose)


def compare(args: argparse.Namespace) -> int:
    with open_log(args.run) as run, open_log(args.golden) as golden:
        run.require_rows()
        golden.require_rows()
        if run.path.samefile(golden.path):
            raise InputError(f"{run.path} is the golden file itself. Give two different logs.")
        differences = find_differences(run, golden, args)
    print_lines(differences.describe())
    return int(differences.found)


def compared_keys(run: Log, golden: Log, args: argparse.Namespace) -> set[str]:
    keys = run.keys | golden.keys
    of_machine = MACHINE_KEYS + ([] if run.is_jsonl and golden.is_jsonl else HOSTS_MACHINE_KEYS)
    compared = {key for key in keys if _is_compared(key, args, of_machine)}
    _check_patterns(args, keys, compared)
    return compared


def find_differences(run: Log, golden: Log, args: argparse.Namespace) -> Differences:
    """Compare two logs by the options of `add_options`."""
    compared = compared_keys(run, golden, args)
    differences = Differences({key: _tolerance_of(key, args) for key in compared})
    total = max(run.step_count, golden.step_count)
    pairs = with_progress(pair_steps(run, golden), "comparing", lambda done: done / total)
    for step, *values in pairs:
        if step in args.steps:
            differences.add(step, *values)
    if not differences.values_compared and not differences.found:
        raise InputError(
            "there is nothing to compare: no key is left in the chosen steps. Check --only, "
            "--ignore and --steps. Memory and throughput keys need --include."
        )
    return differences


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(key == pattern or fnmatchcase(key, pattern) for pattern in patterns)


def _is_compared(key: str, args: argparse.Namespace, of_machine: list[str]) -> bool:
    if _matches(key, args.ignore):
        return False
    if _matches(key, [*args.only, *args.include]):
        return True
    return not args.only and not _matches(key, of_machine)


def _tolerance_of(key: str, args: argparse.Namespace) -> Tolerance:
    for pattern, rtol, atol in reversed(args.tolerance):
        if _matches(key, [pattern]):
            return Tolerance(rtol, args.atol if atol is None else atol)
    return Tolerance(args.rtol, args.atol)


def _check_patterns(args: argparse.Namespace, keys: set[str], compared: set[str]) -> None:
    """Refuse a pattern that has no effect, because the check would be weaker than it looks."""
    tolerated = [pattern for pattern, _, _ in args.tolerance]
    given = {"--only": args.only, "--include": args.include, "--tolerance": tolerated}
    for option, patterns in given.items():
        for pattern in patterns:
            matching = [key for key in keys if _matches(key, [pattern])]
            if not matching:
                nearest = difflib.get_close_matches(pattern, keys)
                hint = f" The nearest: {listing(nearest)}." if nearest else ""
                raise InputError(f"{option} {pattern!r} matches no key in either log.{hint}")
            if compared.isdisjoint(matching):
                raise InputError(
                    f"{option} {pattern!r} matches only keys that are left out. Check --only and "
                    "--ignore. Memory and throughput keys need --include."
                )


def _bound(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of 0 or more, such as 1e-4")


def _tolerance_rule(text: str) -> tuple[str, float, float | None]:
    pattern, _, bounds = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} is not a rule such as 'grad/*=1e-3'")
    rtol, colon, atol = bounds.partition(":")
    return pattern, _bound(rtol), _bound(atol) if colon else None


def _step_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]*):([0-9]*)", text)
    if match and (steps := range(int(match[1] or 0), int(match[2] or MAX_STEP) + 1)):
        return steps
    raise argparse.ArgumentTypeError(f"{text!r} is not a range such as 1:100, 50: or :100")
