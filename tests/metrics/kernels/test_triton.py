"""The GPU kernel, as far as it can be checked without a GPU."""

import os
import re
from array import array
from collections import Counter

import pytest
import torch

from stepwatch.metrics.kernels import Summarizer, uploads
from tests.metrics.kernels.support import FLOATS, assert_summarizes, run_python
from tests.support.launches import counting_launches, simulated_gpu

triton = pytest.importorskip("triton")
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture
def fused(summarize, kernel):
    if not kernel.startswith("triton"):
        pytest.skip("is about Triton's kernel")
    return summarize


@pytest.mark.skipif(INTERPRETING, reason="is the test that starts the interpreter")
def test_the_suite_in_the_interpreter():
    output = run_python(
        *(
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "tests/metrics/kernels",
            "-k",
            "triton-cpu",
        ),
        TRITON_INTERPRET="1",
    )
    assert " passed" in output


def test_pieces_of_several_tiles(fused, monkeypatch):
    monkeypatch.setattr("stepwatch.metrics.kernels.triton_kernel._ENOUGH_PIECES", 4)
    tensors = [torch.randn(30_000), torch.ones(0), torch.randn(20_001).half()[1:], torch.randn(3)]
    assert_summarizes(fused(tensors), tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_spans_that_begin_and_end_inside_a_load(fused, dtype):
    memory = torch.randn(8, 64).to(dtype)
    before, earlier = memory.clone(), torch.randn(8, 64).to(dtype)
    cuts = [slice(start, start + count) for start, count in enumerate([1, 2, 50, 5, 8, 17, 0, 41])]
    tensors = [row[cut] for row, cut in zip(memory, cuts, strict=True)]
    assert_summarizes(fused(tensors, scale=torch.tensor(2.0, dtype=torch.float64)), tensors)
    for row, cut in zip(before, cuts, strict=True):
        row[cut] *= 2
    assert torch.equal(memory, before)
    for shift in (0, 1):  # With 1, no load can be aligned in both.
        since = [row[shift:][cut] for row, cut in zip(earlier, cuts, strict=True)]
        state = fused.new_state(8, memory.device)
        fused.add_to(state, tensors, tuple(range(8)), since=since)
        changes = [new.double() - old.double() for new, old in zip(tensors, since, strict=True)]
        assert_summarizes(state, changes)


def test_more_rows_than_are_merged_at_once(fused):
    values = torch.randn(2500, dtype=torch.float64) + 100
    ones, zeros = torch.ones_like(values), torch.zeros_like(values)
    columns = [ones, values, values, values**2, zeros, zeros, values, -values, ones, values]
    rows = torch.stack([*columns, zeros, zeros, zeros], 1)
    state = Summarizer(["moments"]).new_state(3, values.device)
    fused.merge_into(state, rows, (2, 0) * 1250)
    assert_summarizes(state[:, :8], [values[1::2], values[:0], values[::2]])
    gaps = values[::2] - values[::2].mean()
    expected = [1250, values[::2].mean().item(), *((gaps**n).sum().item() for n in (2, 3, 4))]
    assert state[2, 8:].tolist() == pytest.approx(expected, rel=1e-9)


def test_does_nothing_when_not_due(fused, monkeypatch):
    fused([torch.ones(1)])  # The self-check.
    monkeypatch.setattr(
        "stepwatch.metrics.kernels.triton_kernel.TritonKernel._new_rows",
        lambda self, *shape: torch.full(shape, 7.0, dtype=torch.float64),
    )
    for scale in (None, torch.ones((), dtype=torch.float64)):
        for tensors in ([torch.ones(5)], [torch.ones(5000), torch.ones(5)]):
            assert fused(tensors, torch.tensor(False), scale=scale).eq(7).all()


def test_a_scale_of_another_dtype_is_refused(fused):
    with pytest.raises(TypeError, match="float64"):
        fused([torch.ones(2)], scale=torch.tensor(2.0))


@pytest.mark.parametrize("count", [1, 2, 9])
def test_launches(fused, kernel, count):
    if kernel != "triton-cpu":
        pytest.skip("counts in the interpreter")
    tensors = [torch.ones(5000 if i == 0 else 3, dtype=FLOATS[i % 4]) for i in range(count)]
    summarize, groups = Summarizer(["moments"]), tuple(range(count))
    state, scale = summarize.new_state(count, tensors[0].device), torch.ones(()).double() * 2
    reads = ["upload"] * (count > 1) + ["triton read_pieces", "triton merge"]
    with simulated_gpu():
        rows = summarize(tensors)
        summarize.merge_into(state, rows, groups)
        for call, expected in [
            (lambda: summarize(tensors, scale=scale), reads),
            (lambda: summarize(tensors, joined=True), reads),
            (lambda: summarize.add_to(state, tensors, groups), reads),
            (lambda: summarize.add_to(state, tensors, groups, since=tensors), reads),
            (lambda: summarize.merge_into(state, rows, groups), ["triton merge"]),
            (lambda: summarize.take(state), ["triton take"]),
        ]:
            with counting_launches() as launches:
                call()
            assert launches == expected


def compile_to_ptx(program, options, **constants):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = {p.name: p.annotation or "*fp64" for p in program.params}
    source = ASTSource(program, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert compiled.asm["cubin"]
    assert "sm_90" in compiled.asm["ptx"]
    assert ".ftz" not in compiled.asm["ptx"]  # which would lose subnormal values
    assert "atom." not in compiled.asm["ptx"]
    return compiled.asm["ptx"]


@pytest.mark.skipif(INTERPRETING, reason="needs the compiler")
@pytest.mark.parametrize("moments", [False, True])
def test_compiles_for_sm_90(moments):
    from stepwatch.metrics.kernels import triton_merging, triton_programs

    reader, options = triton_programs.read_pieces, triton_programs.OPTIONS
    plain = compile_to_ptx(reader, options, subtracts=False, moments=moments)
    subtracting = compile_to_ptx(reader, options, subtracts=True, moments=moments)
    # Each of four formats has four 16-byte loads in flight.
    wide = re.compile(r"(ld|st)\.global\.v(?:4\.b32|2\.b64)")
    assert Counter(wide.findall(plain)) == {"ld": 16, "st": 16}
    assert Counter(wide.findall(subtracting)) == {"ld": 32}
    compile_to_ptx(triton_merging.merge, triton_merging.OPTIONS, width=13 if moments else 8)
    compile_to_ptx(triton_merging.take, {"num_warps": 1})


def test_captured_tables_are_never_overwritten(monkeypatch):
    # On the CPU an upload is the host's memory itself, which a replay would read.
    upload = uploads.Uploader(torch.device("cpu"))

    def capture(entries):
        with monkeypatch.context() as patch:
            patch.setattr(uploads, "is_capturing", lambda device: True)
            return upload(array("q", entries))

    with pytest.raises(RuntimeError, match="warm-up"):
        capture([1, 2])
    upload(array("q", [0, 0]))
    tables = [capture([1, 2]), capture([3, 4])]
    upload(array("q", range(10_000)))
    tables.append(capture([5, 6]))
    assert [table.tolist() for table in tables] == [[1, 2], [3, 4], [5, 6]]
