"""Compare three hosts' rows and gradients, lose the data, and name a script's mistake."""

import argparse
import json
import logging
import math
import statistics
import subprocess
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path

import stepwatch as sw
from examples.demo.task import ACCUMULATE, BATCH_SIZE, Trainee, docstrings, loader_of

TOLERANCE = 1e-9
SHOWN = {"train/loss": ".7f", "grad/l2": ".7f"}
SCRIPT = Path(__file__).resolve().parents[1] / "silent_mistake.py"


def compare_hosts(hosts, steps):
    texts = docstrings(steps * ACCUMULATE * BATCH_SIZE)
    lengths = [len(text) for text in texts]
    print(
        f"A float64 transformer learns {len(texts)} Python docstrings of {min(lengths)} to "
        f"{max(lengths)} bytes,\nin {steps} steps of {ACCUMULATE} microbatches, under each host.\n"
    )
    rows, errors = {}, {}
    for name, host in hosts.items():
        alone, watched, sink = Trainee(), Trainee(), sw.MemorySink()
        host(alone, loader_of(texts))
        host(watched, loader_of(texts), sink)
        rows[name] = sink.rows
        errors[name] = alone.gradient_errors(texts), watched.gradient_errors(texts)

    print_rows(rows, steps)
    first, *others = rows.values()
    if not all(same_rows(first, other) for other in others):
        sys.exit("The hosts' rows differ.")
    count = sum(len(row) - 1 for row in first)
    print(f"\nAll {count} values in {len(first)} rows are equal under every host, to {TOLERANCE}.")

    print_errors(errors)
    if not all(error < TOLERANCE for _, ours in errors.values() for error in ours):
        sys.exit("A gradient is not that of the joined batch.")


def same_rows(rows, others):
    return [list(row) for row in rows] == [list(row) for row in others] and all(
        math.isclose(row[key], other[key], rel_tol=TOLERANCE)
        for row, other in zip(rows, others, strict=True)
        for key in row
    )


def print_rows(rows, steps):
    print(" " * 12 + "".join(f"   {' ' + key + ' ':-^32}" for key in SHOWN))
    print("step  tokens" + ("  " + "".join(f"{name:>11}" for name in rows)) * len(SHOWN))
    for step in sorted({1, steps, *range(0, steps, max(1, steps // 6))} - {0}):
        across = [own[step - 1] for own in rows.values()]
        values = ["".join(f"{row[key]:11{form}}" for row in across) for key, form in SHOWN.items()]
        print(f"{step:4}{across[0]['train/weight']:8.0f}  " + "  ".join(values))


def print_errors(errors):
    print("\nHow far a step's gradient is from that of its joined batch (relative L2):\n")
    print(f"{'':12}{'the host alone':>20}{'with stepwatch':>20}")
    print(f"{'':12}{'median':>12}{'worst':>8}{'worst':>20}")
    for name, (own, ours) in errors.items():
        print(f"{name:12}{statistics.median(own):12.1%}{max(own):8.1%}{max(ours):20.0e}")


def lose_the_data(hosts):
    print(
        f"\nNow the dataset shrinks to 1 text, with batch_size={BATCH_SIZE} and drop_last=True.\n"
    )
    loader, messages = loader_of(docstrings(1)), {}
    for name, host in hosts.items():
        host(Trainee(), loader)
        try:
            host(Trainee(), loader, sw.MemorySink())
        except sw.EmptyDataloaderError as error:
            messages[str(error)] = None
            print(f"{name:12}alone: ends as if it had trained.  With stepwatch: stopped.")
        else:
            sys.exit(f"The guard let an empty loader pass under {name}.")
    for message in messages:
        print("\n" + textwrap.fill(f"EmptyDataloaderError: {message}", 82))


def name_a_mistake():
    print("\nLast, a script that never heard of stepwatch, and whose accuracy looks fine.\n")
    print(f"$ stepwatch run examples/{SCRIPT.name}", flush=True)
    command = [sys.executable, "-m", "stepwatch", "run", SCRIPT]
    with tempfile.TemporaryDirectory() as folder:
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if ran.returncode:
            sys.exit(ran.stderr)
        record = json.loads(Path(folder, "stepwatch-out", "findings.json").read_text())
    print(ran.stdout, end="")
    for line in ran.stderr.splitlines():
        if line.startswith("stepwatch:") and "stepwatch-out" not in line:  # That folder is gone.
            print(textwrap.fill(line, 82, subsequent_indent=" " * 13))
    if not record["findings"]:
        sys.exit("stepwatch run named no mistake.")


def main():
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("--steps", type=int, default=48, help="1 to 64 (default: %(default)s)")
    steps = parser.parse_args().steps
    if not 1 <= steps <= 64:
        parser.error(f"--steps must be from 1 to 64, not {steps}.")

    # The hosts have much to say, from their import on.
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            from examples.demo.hosts import HOSTS

            compare_hosts(HOSTS, steps)
            lose_the_data(HOSTS)
    finally:
        logging.disable(logging.NOTSET)
    name_a_mistake()


if __name__ == "__main__":
    main()
