import atexit
import gc
import os
from contextlib import suppress

# Ranks meet on loopback, and no library phones home.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    OMP_NUM_THREADS="1",
    TORCHINDUCTOR_COMPILE_THREADS="1",  # Its pool of workers would import torch anew.
)
os.environ.pop("GITHUB_ACTIONS", None)
# Or each of the many processes that the tests start would compile stepwatch anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
import torch

with suppress(ModuleNotFoundError):  # The gpu tests also run where there is little but torch.
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, max_examples=30
    )
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off all that is imported. Each `Trainer` would have it walked."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or triton reports leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        gc.collect()  # Graphs that earlier tests made themselves must not go during a capture.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_generate_tests(metafunc):
    """A test with a `host` argument runs under every host, unless it names its own."""
    named = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "host" in metafunc.fixturenames and "host" not in named:
        from tests.support.hosts import CONFORMING_HOSTS, HOSTS

        conformance = metafunc.definition.path.parent.name == "conformance"
        metafunc.parametrize("host", CONFORMING_HOSTS if conformance else HOSTS)
