"""Two ranks log the numbers of their joined batches: over NCCL on one GPU, or over gloo."""

import pytest
import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from tests.gpu.training import DEVICES, Loop, assert_rows, classifier, microbatches, reference
from tests.support.ranks import on_nccl_ranks, on_ranks

STEPS = 14  # A graph of DDP needs 11 to warm up.


def _rows_by_scheme(rank, device):
    batches, mesh = microbatches(device, STEPS, seed=rank), init_device_mesh(device, (2,))

    def loop(model):
        return Loop(model, device, clip=None)

    def fully_sharded(**options):
        model = classifier().to(device)
        for module in (model[0], model):
            fsdp.fully_shard(module, mesh=mesh, **options)
        return model

    def ddp():
        return DistributedDataParallel(classifier().to(device), gradient_as_bucket_view=True)

    half = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    flat = fsdp.FullyShardedDataParallel(
        classifier(), device_id=batches[0][0].device, use_orig_params=True
    )
    rows = {
        "ddp": loop(ddp()).run(batches),
        "fsdp1": loop(flat).run(batches),
        "fsdp2": loop(fully_sharded()).run(batches),
        "fsdp2 in bf16": loop(fully_sharded(mp_policy=half)).run(batches),
    }
    if device == "cuda":
        rows["offloaded"] = loop(fully_sharded(offload_policy=fsdp.CPUOffloadPolicy())).run(batches)
        with torch.cuda.stream(torch.cuda.Stream()):  # As torch asks of a DDP that is captured.
            model = DistributedDataParallel(classifier().cuda())
        torch.cuda.synchronize()
        rows["graphed ddp"] = loop(model).run_graphed(batches, warmup=11)
    return rows


@pytest.mark.parametrize("device", DEVICES)
def test_each_scheme(device):
    first, _ = (on_nccl_ranks if device == "cuda" else on_ranks)(2, _rows_by_scheme, device)
    expected = reference(*(microbatches(steps=STEPS, seed=rank) for rank in (0, 1)), clip=None)
    for scheme, rows in first.items():
        print(scheme)
        assert_rows(rows, expected, torch.bfloat16 if "bf16" in scheme else None)
