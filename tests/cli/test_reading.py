"""Both commands share one reader. An exact comparison shows what it made of a file."""

import json
import os
import random
import tracemalloc

import pytest

GOLDEN = [
    {"step": 1, "train/loss": 2.5, "größe": 8},
    {"step": 2, "train/loss": "nan", "größe": "-inf"},
    {"step": 3, "train/loss": "inf", "größe": 1e-7},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in GOLDEN]
TEXT = "\n".join(LINES) + "\n"
AGREEMENT = "The runs agree. Compared 6 values of 2 keys over 3 steps."


@pytest.fixture
def read(stepwatch, write_log):
    def compare_exactly(content, golden=GOLDEN):
        logs = write_log("run.jsonl", content), write_log("golden.jsonl", golden)
        return stepwatch("compare", *logs, "--rtol", "0")

    return compare_exactly


FORMS = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "blank lines": ("\n" + TEXT.replace("\n", "\n \t\n\n")).encode(),
    "no final newline": TEXT.rstrip().encode(),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{TEXT}".encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "bare NaN": TEXT.replace('"nan"', "NaN")
    .replace('inf"', "Infinity")
    .replace('"-I', "-I")
    .replace('"I', "I")
    .encode(),
    "step with a point": TEXT.replace('"step": 2', '"step": 2.0').encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_logs_are_read_as_they_turn_up(read, form):
    code, out, err = read(FORMS[form])
    assert (code, out.splitlines()[0], err) == (0, AGREEMENT, "")


def test_a_last_line_torn_at_any_byte_is_left_out_with_a_warning(read):
    last = '{"step": 4, "größe}": -1.5e-3, "b": "nan", "c": NaN}'.encode()
    for tail in [*(last[:cut] for cut in range(1, len(last))), b"\0" * 9, last[:9] + b"\0" * 9]:
        code, out, err = read(TEXT.encode() + tail)
        assert (code, out.splitlines()[0]) == (0, AGREEMENT), tail
        assert err == "run.jsonl:4: left out the torn last line.\n"


@pytest.mark.parametrize("tail", ["Killed", '{"step": 4,}', '{"step": 4}{"step', '{"a": 1}'])
def test_a_last_line_that_is_wrong_rather_than_torn_is_refused(read, tail):
    code, _, err = read((TEXT + tail).encode())
    assert code == 2
    assert "run.jsonl:4: " in err


@pytest.mark.parametrize("seed", range(10))
def test_rows_of_a_step_merge_by_key_and_the_later_value_wins(read, seed):
    rng = random.Random(seed)
    rows = [{"step": rng.randrange(12), rng.choice("abc"): rng.random()} for _ in range(60)]
    merged = {}
    for row in rows:
        merged.setdefault(row["step"], {}).update(row)
    assert read(rows, [merged[step] for step in sorted(merged)]).code == 0
    assert read(rows[::-1], [merged[step] for step in sorted(merged)]).code == 1


BAD_LINES = [
    (b'{"step": 2, "train/lo', "not JSON"),
    (b"step,loss", "not JSON"),
    (b"[1, 2]", "a list, which is not an object"),
    (b'{"loss": 1}', 'no "step"'),
    (b'{"step": -1}', '"step" is -1'),
    (b'{"step": 1.5}', '"step" is 1.5'),
    (b'{"step": true}', '"step" is true'),
    (b'{"step": "2"}', '"step" is "2"'),
    (b'{"step": NaN}', '"step" is NaN'),
    (b'{"step": 1e30}', "from 0 to 2**53"),
    (b'{"step": 2, "a": null}', '"a" is null'),
    (b'{"step": 2, "a": true}', '"a" is true'),
    (b'{"step": 2, "a": "1,5"}', '"a" is "1,5"'),
    (b'{"step": 2, "a": 1' + b"0" * 400 + b"}", "must be a float"),
    (b'{"step": 2, "a": 1' + b"0" * 5000 + b"}", "too many digits"),
    (b'{"step": 2, "a": {"b": 1}}', "limit for nesting"),
    (b'{"step": 2, "a": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", "limit for nesting"),
    (b'{"step": 2, "gr\xf6\xdfe": 1}', "not valid UTF-8"),
]


@pytest.mark.parametrize("command", [["compare", "golden.jsonl"], ["report"]], ids=lambda c: c[0])
@pytest.mark.parametrize(("line", "cause"), BAD_LINES, ids=[cause for _, cause in BAD_LINES])
def test_anything_else_is_refused_with_file_line_and_cause(
    stepwatch, write_log, command, line, cause
):
    write_log("golden.jsonl", GOLDEN)
    write_log("run.jsonl", b'{"step": 1, "a": 1}\n\n' + line + b'\n{"step": 3, "a": 1}\n')
    code, out, err = stepwatch(command[0], "run.jsonl", *command[1:])
    assert (code, out) == (2, "")
    assert "run.jsonl:3: " in err
    assert cause in err
    assert len(err) < 300


def test_a_line_may_reach_the_limit_but_not_pass_it(read):
    longest = TEXT + '{"step": 3}'.ljust(16 * 2**20)
    assert read(f"{longest}\n".encode()).code == 0
    code, _, err = read(f"{longest} \n".encode())
    assert code == 2
    assert "run.jsonl:4: the line is over the limit of 16,777,216 characters" in err


@pytest.mark.parametrize("content", [b"", b"\n\n", b'{"step": 1, "a'])
def test_a_log_without_rows_is_unusable(read, stepwatch, content):
    for code, _, err in [read(content), read(GOLDEN, content), stepwatch("report", "golden.jsonl")]:
        assert code == 2
        assert "has no rows" in err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["report", "absent.jsonl"], "can't read absent.jsonl: "),
        (["compare", ".", "."], ". has no rows.jsonl, metrics.csv"),
        (["report", "."], ". has no rows.jsonl"),
    ],
)
def test_an_unreadable_path_is_named(stepwatch, words, said):
    code, _, err = stepwatch(*words)
    assert code == 2
    assert said in err


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_a_log_can_come_through_a_pipe(stepwatch, write_log):
    reader, writer = os.pipe()
    os.write(writer, TEXT.encode())
    os.close(writer)
    result = stepwatch("compare", f"/dev/fd/{reader}", write_log("golden.jsonl", GOLDEN))
    os.close(reader)
    assert result.out.startswith(AGREEMENT)


def test_memory_does_not_grow_with_the_rows(read, stepwatch):
    def peak(count):
        rows = [{"step": step, "a": step / 7} for step in range(count)]
        read(rows[::-1], rows)
        tracemalloc.start()
        try:
            assert stepwatch("compare", "run.jsonl", "golden.jsonl").code == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10_000) < peak(1_000) + 100_000
