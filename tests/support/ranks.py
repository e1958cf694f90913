"""Runs a function on real processes, which meet over gloo or NCCL."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch._inductor.compile_fx",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.experimental",
        "torch.distributed.tensor.parallel",
        "pytest",
        "stepwatch._public",
        "tests.support.hosts",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
        "hypothesis",
        "wandb",  # Megatron imports it.
        "tests.support.warm",
    ]
)


def on_ranks(size, function, *args, **kwargs):
    """Return what `function(rank, ...)` returns on each rank. It must not raise."""
    return _returned(outcomes(size, function, *args, **kwargs))


def on_forked_ranks(size, function, *args):
    """The same in forks of this process, which must have started no thread."""
    fork = multiprocessing.get_context("fork")
    return _returned(_run(fork, "gloo", size, pickle.dumps((function, args, {})), seconds=180))


def on_nccl_ranks(size, function, *args):
    """The same on one GPU. The processes are new, since CUDA does not survive a fork."""
    spawn = multiprocessing.get_context("spawn")
    return _returned(_run(spawn, "nccl", size, pickle.dumps((function, args, {})), seconds=100))


def _returned(results):
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def outcomes(size, function, *args, **kwargs):
    """Return each rank's result, or the error that it raised. A hang fails the test."""
    return _run(_CONTEXT, "gloo", size, pickle.dumps((function, args, kwargs)), seconds=180)


def _run(context, backend, size, work, seconds):
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_rank_main, args=(backend, rank, size, Path(folder), work))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for process in processes:
            process.kill()
        assert not hung, f"ranks {hung} hung"
        return [_result(Path(folder, str(rank)), p.exitcode) for rank, p in enumerate(processes)]


def _result(path, exit_code):
    if not path.exists():
        return ChildProcessError(f"rank {path.name} ended with code {exit_code}")
    return pickle.loads(path.read_bytes())


def _rank_main(backend, rank, size, folder, work):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")
    if backend == "nccl":  # It lets ranks share a device only if it takes them for several hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(rank))
        torch.cuda.set_device(0)
    os.chdir(folder)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(str(folder / "store"), size)
    timeout = timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    function, args, kwargs = pickle.loads(work)
    try:
        result = function(rank, *args, **kwargs)
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        result = error
    try:
        payload = pickle.dumps(result)
    except Exception:
        payload = pickle.dumps(RuntimeError(f"{result!r} {getattr(result, '__notes__', '')}"))
    (folder / str(rank)).write_bytes(payload)
    # Peers that still wait for a rank that failed must see its connections close. Others may
    # still be reading what this one sent.
    deadline = time.monotonic() + (1 if isinstance(result, BaseException) else 20)
    while time.monotonic() < deadline and not all((folder / str(r)).exists() for r in range(size)):
        time.sleep(0.01)
    os._exit(0)
