"""`make gpu` finds every `gpu` test with little installed, and always ends with its table."""

import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]

# Stands in for Python on a machine with a GPU.
PRETEND = """#!/bin/sh
echo "$@" >> {calls}
case "$*" in
    *{failing}*) exit 1;;
    *"-m benchmarks gpu") echo "| the table |";;
esac
"""


def run(*command, **environment):
    environment = os.environ | {"MAKEFLAGS": ""} | environment
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def make_with_a_pretend_gpu(folder, failing="nothing"):
    python, calls = folder / "python", folder / "calls"
    python.write_text(PRETEND.format(calls=calls, failing=failing))
    python.chmod(0o700)
    return run("make", "--silent", "gpu", f"PYTHON={python}"), calls.read_text().split()


def link_packages(folder, *names):
    """Fill a folder with these installed packages, and what they require."""
    for package in map(distribution, names):
        new = {f.parts[0] for f in package.files} - {"..", "__pycache__", *os.listdir(folder)}
        for entry in new:
            (folder / entry).symlink_to(package.locate_file(entry))
        for needed in map(Requirement, package.requires or []) if new else ():
            if not needed.marker or needed.marker.evaluate({"extra": ""}):
                link_packages(folder, needed.name)


def test_with_no_device_it_says_so_and_fails():
    done = run("make", "--silent", "gpu", f"PYTHON={sys.executable}", CUDA_VISIBLE_DEVICES="")
    assert done.returncode and not done.stdout
    assert "finds no CUDA device" in done.stderr


@pytest.mark.parametrize("failing", ["nothing", "tests/graphs"])
def test_the_table_comes_also_after_a_failed_test(failing, tmp_path):
    done, _ = make_with_a_pretend_gpu(tmp_path, failing)
    assert done.stdout.endswith("| the table |\n")
    assert bool(done.returncode) == (failing != "nothing")


def test_a_failed_benchmark_fails_it(tmp_path):
    assert make_with_a_pretend_gpu(tmp_path, '"-m benchmarks"')[0].returncode


def test_it_collects_every_gpu_test_with_only_torch_torchmetrics_and_pytest(tmp_path, request):
    paths = [word for word in make_with_a_pretend_gpu(tmp_path)[1] if "tests/" in word]
    link_packages(tmp_path, "torch", "triton", "torchmetrics", "pytest")  # A CUDA build has Triton.
    collect = "-m", "pytest", "--collect-only", "--quiet", "-m", "gpu", *paths
    done = run(sys.executable, "-S", *collect, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    marked = {item.nodeid for item in request.session.items if item.get_closest_marker("gpu")}
    assert marked <= set(done.stdout.splitlines())
