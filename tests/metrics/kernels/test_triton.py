"""The GPU kernel, as far as it can be checked without a GPU."""

import os
from array import array

import pytest
import torch

from stepwatch.metrics.kernels import uploads
from tests.metrics.kernels.support import assert_summarizes, run_python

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


def test_does_nothing_when_not_due(fused, monkeypatch):
    monkeypatch.setattr(
        "stepwatch.metrics.kernels.triton_kernel.TritonKernel._new_rows",
        lambda self, count: torch.full((count, 8), 7.0, dtype=torch.float64),
    )
    for tensors in ([torch.ones(5)], [torch.ones(5000), torch.ones(5)]):
        assert fused(tensors, torch.tensor(False)).eq(7).all()


@pytest.mark.skipif(INTERPRETING, reason="needs the compiler")
@pytest.mark.parametrize("optional", [{"table": "*i64", "due": "*u1"}, {}], ids=["list", "lone"])
def test_compiles_for_sm_90(optional):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from stepwatch.metrics.kernels import triton_programs

    def compile_to_ptx(program):
        types = {"rows": "*fp64", "summary": "*fp64"} | optional
        signature = {
            p.name: types.get(p.name) or p.annotation or "constexpr" for p in program.params
        }
        absent = {name: None for name, kind in signature.items() if kind == "constexpr"}
        compiled = triton.compile(
            ASTSource(program, signature, absent),
            target=GPUTarget("cuda", 90, 32),
            options=triton_programs.OPTIONS,
        )
        assert compiled.asm["cubin"]
        return compiled.asm["ptx"]

    reader = compile_to_ptx(triton_programs.read_pieces)
    assert "ld.global.v4" in reader  # 16-byte loads
    assert ".ftz" not in reader  # which would lose subnormal values
    assert "sm_90" in compile_to_ptx(triton_programs.merge)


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
