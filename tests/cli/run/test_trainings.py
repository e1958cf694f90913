"""What the command makes of scripts that train. Each process costs seconds, so tests share them."""

import json
import re
import socket

import pytest

from tests.cli.run.places import ROOT, RUN, SCRIPTS, Place
from tests.support.versions import older

FIXTURE = ROOT / "tests" / "fixtures" / "findings-format-1.json"


def written(place, name):
    return json.loads((place.path / name).read_text())


def by_step(losses, first=1, rounding=0):
    return pytest.approx(dict(enumerate(losses, first)), rel=1e-5, abs=rounding)


def pair_means(losses):
    return [(a + b) / 2 for a, b in zip(losses[::2], losses[1::2], strict=True)]


def summary_of(result):
    return [line for line in result.stderr.splitlines() if line.startswith("stepwatch: ")]


def test_watching_changes_nothing_under_any_host(tmp_path):
    """The script prints its weights, random numbers, logs, checkpoints' parts and imports."""
    bare, place = Place(tmp_path / "bare"), Place(tmp_path / "watched")
    expected = bare.python(SCRIPTS / "every_host.py")
    result = place.run(SCRIPTS / "every_host.py")
    assert (expected.returncode, result.returncode) == (0, 0), result.stderr
    assert result.stdout == expected.stdout
    record = place.read("findings.json")
    assert (record["findings"], record["faults"]) == ([], ["KeyError: 'planted'"])
    # The script plants a fault in stepwatch, and then does its six trainings again.
    assert result.stderr.count("stopped watching") == 6

    losses = written(bare, "losses.json")
    assert place.losses() == by_step(pair_means(losses["plain"]))
    assert place.losses("rows-2.jsonl") == by_step(pair_means(losses["lightning"][:8]))
    assert place.losses("rows-3.jsonl") == by_step(pair_means(losses["lightning"][8:]), 5)
    rounding = 5e-5 if older("transformers", "5.0") else 0  # It logs four decimals.
    assert place.losses("rows-4.jsonl") == by_step(losses["hugging_face"], 1, rounding)
    assert place.losses("rows-5.jsonl") == by_step(losses["hugging_face"][2:], 3, rounding)
    assert place.losses("rows-6.jsonl") == by_step(pair_means(losses["tnt"]))
    first, *_, last = pair_means(losses["plain"])
    assert summary_of(result)[0] == (
        f"stepwatch: Watched Sequential in a plain loop: 4 steps, loss {first:.5g} -> {last:.5g}, "
        "in rows.jsonl."
    )


def test_each_plain_training_gets_its_own_rows(place):
    result = place.run("--strict", SCRIPTS / "loops.py")
    assert result.returncode == 0, result.stderr
    trainings = place.read("findings.json")["trainings"]
    assert [place.losses(each["rows"]) for each in trainings] == [
        by_step(losses) for losses in written(place, "losses.json")
    ]
    watched = [each["watched"].removesuffix(" in a plain loop") for each in trainings]
    assert [*watched[:2], watched[-1]] == ["bare tensors", "Linear", "Linear and Sequential"]


def test_processes_that_the_script_starts_are_watched_but_no_loaders_worker(place):
    result = place.run("--strict", SCRIPTS / "children.py")
    assert result.returncode == 0, result.stderr
    assert place.files() == ["findings.json", *(f"rows{n}.jsonl" for n in ("-2", "-3", "-4", ""))]
    ranks = zip(written(place, "rank0.json"), written(place, "rank1.json"), strict=True)
    assert place.losses() == by_step([(a + b) / 2 for a, b in ranks])
    assert "Watched FSDPLinear in a plain loop on 2 ranks: 4 steps" in result.stderr
    assert result.stderr.count("Left unwatched: a further training") == 1
    others = sorted((place.losses(f"rows-{number}.jsonl") for number in (2, 3, 4)), key=len)
    assert others == [by_step(written(place, f"{n}.json")) for n in ("parent", "alone0", "alone1")]


def test_a_guards_error_is_a_finding_and_a_crash_leaves_a_failure_file(place, stepwatch):
    result = place.run(SCRIPTS / "diverges.py", "crash")
    assert (result.returncode, result.stdout) == (1, "finished\n")
    assert list(place.losses()) == list(range(1, 26))
    record, fixture = place.read("findings.json"), json.loads(FIXTURE.read_text())
    assert record.keys() >= fixture.keys()
    assert [(each["check"], each["step"]) for each in record["findings"]] == [("NonFiniteError", 3)]
    assert record["findings"][0].keys() == fixture["findings"][0].keys()
    failure = place.read("failure.json")
    assert (failure["error"], failure["step"]) == ("ValueError", 25)

    assert stepwatch("report", place.out).code == 0
    page = (place.path / "report.html").read_text()
    assert "The disk is full." in page
    assert "NonFiniteError at step 3" in page


def test_strict_fails_every_rank_even_if_the_script_catches_the_error(place):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = *RUN, "--strict", SCRIPTS / "diverges.py", "catch"
    with place.start(*command, RANK="1", **job) as other:
        first = place.python(*command, RANK="0", **job)
        out, err = other.communicate(timeout=60)
    assert (first.returncode, other.returncode) == (1, 1)
    for printed in (first.stdout, out):  # In torch 2.8, gloo prints lines of its own.
        assert re.sub(r"\[Gloo\].*\n", "", printed) == "caught NonFiniteError\n"
    assert "--strict fails the run: 1 finding." in first.stderr
    assert "stepwatch: " not in err
    assert place.files() == ["failure.json", "findings.json", "rows.jsonl"]
    assert place.read("failure.json")["step"] == 3


def test_a_script_keeps_its_own_setup(place):
    result = place.run("--strict", SCRIPTS / "diverges.py", "own")
    assert result.returncode == 0, result.stderr
    assert "keeps its own set-up" in result.stderr
    assert place.files() == ["findings.json"]
    assert len((place.path / "own.jsonl").read_text().splitlines()) >= 25


def test_a_run_that_cannot_be_followed_goes_on_with_one_warning(place):
    source = """
        import torch

        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=1)
        for _ in range(3):
            optimizer.step(lambda: model(torch.ones(4)).sum().backward() or 0.0)
        print("finished")
    """
    result = place.run("--strict", place.write("job.py", source))
    assert (result.returncode, result.stdout) == (1, "finished\n")
    assert result.stderr.count("stopped watching") == 1
    assert "Nothing was watched. RuntimeError: stepwatch does not support LBFGS" in result.stderr
    assert place.files() == ["findings.json"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
