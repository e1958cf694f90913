import mmap
import sys
from types import ModuleType

import pytest
import torch

import stepwatch as sw
from stepwatch.distributed import devices
from tests.support import hosts
from tests.support.jobs import Job, make_batches
from tests.support.ranks import on_ranks

MIB = 2**20


def memory_rows(callback, host="loop", others=()):
    job = hosts.run(host, Job(make_batches([3] * 4), [sw.MicrobatchLoss(), callback, *others]))
    return {
        row["step"]: {key[7:]: value for key, value in row.items() if key.startswith("memory/")}
        for row in job.rows
        if "memory/resident" in row
    }


def give_figures(patch, allocator, driver):
    """An older torch has them only in the module of each kind of device."""
    if hasattr(torch.accelerator, "get_memory_info"):
        patch.setattr(torch.accelerator, "memory_stats", allocator)
        patch.setattr(torch.accelerator, "get_memory_info", driver)
        return
    for module in (torch.cuda, torch.cpu):
        patch.setattr(module, "memory_stats", allocator, raising=False)
        patch.setattr(module, "mem_get_info", driver, raising=False)
    patch.setattr(torch, "meta", torch.cpu, raising=False)


def install_device(patch, allocated=10, free=60, total=100):
    def driver(device):
        if free is None:
            raise RuntimeError("HIP error: invalid argument")
        return free, total

    stats = {
        "allocated_bytes.all.current": allocated,
        "allocated_bytes.all.peak": 2 * allocated,
        "reserved_bytes.all.current": 3 * allocated,
        "num_alloc_retries": 1,
    }
    patch.setattr(devices, "accelerator_of", lambda _: torch.device("cuda", 0))
    give_figures(patch, lambda device: stats, driver)
    for module in (torch.accelerator, torch.cuda):
        patch.setattr(module, "reset_peak_memory_stats", lambda *_: pytest.fail("a reset"), False)


class Hoard(sw.Callback):
    def on_gradients_ready(self, state):
        # New pages, since malloc may hand out freed ones that are still resident.
        self.held = mmap.mmap(-1, 200 * MIB, flags=mmap.MAP_PRIVATE)
        torch.frombuffer(self.held, dtype=torch.uint8).fill_(1)


def hoard_in_step_3(rank, host):
    return memory_rows(sw.DeviceMemory(at=[2, 3]), host, [Hoard(at=[3])])


@pytest.mark.parametrize("host", ["loop", "lightning"])
def test_on_a_cpu_resident_memory_follows_the_process(host):
    # In a process of its own, where no other test's garbage is freed between the readings.
    (rows,) = on_ranks(1, hoard_in_step_3, host)
    assert {step: list(row) for step, row in rows.items()} == {2: ["resident"], 3: ["resident"]}
    assert 150 * MIB < rows[3]["resident"] - rows[2]["resident"] < 300 * MIB


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("every", "at", "steps"), [(None, None, []), (2, None, [2, 4]), (None, [3], [3])]
)
def test_any_schedule_may_be_none(monkeypatch, on_device, every, at, steps):
    if on_device:
        install_device(monkeypatch)
    assert list(memory_rows(sw.DeviceMemory(every=every, at=at))) == steps


@pytest.mark.parametrize("driver", [{"free": 60, "total": 100}, {}])
def test_rocm_with_pynvml_and_without_amdsmi(monkeypatch, driver):
    install_device(monkeypatch, free=driver.get("free"))
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setitem(sys.modules, "pynvml", ModuleType("pynvml"))
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    row = memory_rows(sw.DeviceMemory())[1]
    del row["resident"]
    assert row == {"allocated": 10, "peak": 20, "reserved": 30, "retries": 1, **driver}


def on_unequal_devices(rank, frees):
    install_device(pytest.MonkeyPatch(), [30, 10, 20][rank], frees[rank], [200, 100, 200][rank])
    return memory_rows(sw.DeviceMemory(at=1))[1]


def test_the_fullest_rank_is_named():
    for row in on_ranks(3, on_unequal_devices, [90, 5, None]):
        assert (row["fullest_rank"], row["free"], row["total"]) == (1, 5, 100)
        assert (row["allocated"], row["peak"], row["reserved"]) == (30, 60, 90)
    row, *_ = on_ranks(3, on_unequal_devices, [None] * 3)
    assert row["fullest_rank"] == 0
    assert "free" not in row


def test_every_device_that_holds_parameters_is_covered(monkeypatch):
    """The meta device stands in for a second accelerator, and the CPU for the first."""
    sizes = {"cpu": (50, 70, 200), "meta": (20, 5, 100)}  # Allocated, free and total.
    monkeypatch.setattr(devices, "accelerator_of", lambda device: device)
    give_figures(
        monkeypatch,
        lambda device: {
            "allocated_bytes.all.current": sizes[device.type][0],
            "num_alloc_retries": int(device.type == "meta"),
        },
        lambda device: sizes[device.type][1:],
    )
    job = Job(make_batches([3]), [sw.DeviceMemory()])
    job.model[1].far = torch.nn.Parameter(torch.empty(1, device="meta"), requires_grad=False)
    row = hosts.run("loop", job).rows[0]
    found = [row[f"memory/{name}"] for name in ("allocated", "retries", "free", "total")]
    assert found == [50, 1, 5, 100] and "memory/fullest_rank" not in row
