"""Which kernel runs."""

import sys

import pytest
import torch

from stepwatch.metrics.kernels import Summarizer, choice
from tests.metrics.kernels.support import assert_summarizes, run_python


def test_a_bad_name_is_an_error(monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", "cuda")
    with pytest.raises(ValueError, match=r"STEPWATCH_KERNEL='cuda'.*portable, numba or triton"):
        Summarizer()([torch.ones(2)])


def test_forcing_a_missing_library_is_an_error(monkeypatch):
    monkeypatch.setenv("STEPWATCH_KERNEL", "numba")
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(ModuleNotFoundError, match=r"stepwatch\[fast\]"):
        Summarizer()([torch.ones(2)])


def test_libraries_are_optional_and_imported_late():
    script = """
import sys, torch
from stepwatch.metrics.kernels import Summarizer
summarize = Summarizer()
assert not {"numba", "triton"} & set(sys.modules)
sys.modules.update(numba=None, triton=None)
print(summarize([torch.ones(3)])[0, 1].item())
"""
    assert run_python("-W", "error:stepwatch", "-c", script) == "3.0\n"


FAULTS = {
    "summarize": lambda result, *_: result * 1.00001,
    "add_to": lambda _, state, *rest: state.mul_(1.00001),
    "merge_into": lambda *_: 1 / 0,
    "take": lambda result, state: state.copy_(result),
}


@pytest.mark.parametrize("method", FAULTS)
def test_a_faulty_kernel_is_replaced_with_one_warning(monkeypatch, request, method):
    pytest.importorskip("numba")
    from stepwatch.metrics.kernels.numba_kernel import NumbaKernel

    def faulty(self, *arguments, **options):
        return FAULTS[method](sound(self, *arguments, **options), *arguments)

    sound = getattr(NumbaKernel, method)
    monkeypatch.delenv("STEPWATCH_KERNEL", raising=False)
    monkeypatch.setattr(NumbaKernel, method, faulty)
    choice._works.cache_clear()
    request.addfinalizer(choice._works.cache_clear)
    tensors = [torch.randn(50)]
    with pytest.warns(RuntimeWarning, match="numba kernel failed its self-check") as caught:
        for _ in range(2):
            assert_summarizes(Summarizer()(tensors), tensors)
    assert len(caught) == 1
