"""Packed logs, and the limits that hold once they are unpacked."""

import gzip
import tracemalloc

import pytest

LINES = b'{"step": 1, "a": 0.5}\n', b'{"step": 2, "a": "nan"}\n'
PACKED = b"".join(map(gzip.compress, LINES))  # As appending leaves them.


def test_a_packed_log_is_read_in_its_folder_too(assert_holds, write_log):
    rows = [{"step": 1, "a": 0.5}, {"step": 2, "a": "nan"}]
    assert assert_holds(write_log("out/run.jsonl.gz", PACKED), rows) == ""
    assert_holds("out", rows)


@pytest.mark.parametrize(
    "content", [PACKED[:-9], PACKED[:-8] + bytes(8), PACKED[:10] + b"\xff" * 9]
)
def test_a_damaged_one_is_refused(content, refusal, write_log):
    assert "a.gz is a damaged or unfinished gzip file" in refusal(write_log("a.gz", content))


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [
        (LINES[0], b"", ":2: the line is over the limit of 16,777,216"),
        (b"step,a\n", b"", ":2: the line is over the limit of 16,777,216"),
        (b"{\n", b"\n", "over the limit of 67,108,864"),
    ],
)
def test_limits_hold_after_unpacking(start, end, cause, refusal, write_log):
    megabyte = gzip.compress(b" " * 2**20 + end)
    assert cause in refusal(write_log("a.gz", gzip.compress(start) + megabyte * 4096))


@pytest.mark.parametrize(
    ("header", "row"), [(b"", b'{"step": %d, "a": 0.5}\n'), (b"step;a\n", b"%d;0,5\n")]
)
def test_memory_does_not_grow_with_the_rows(header, row, stepwatch, write_log):
    def peak(count):
        content = gzip.compress(header + b"".join(row % step for step in range(count)))
        logs = write_log("a.gz", content), write_log("b.gz", content)
        tracemalloc.start()
        try:
            assert stepwatch("compare", *logs).code == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4_000) < peak(2_000) + 60_000
