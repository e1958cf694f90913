"""A GPT under Megatron Core, with a pipeline stage on each rank. With no GPU it trains on the CPU.

pip install megatron-core
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m examples.with_megatron
"""

import os
from functools import partial

import torch
import torch.distributed as dist

import stepwatch as sw
from examples import megatron_on_cpu
from stepwatch.integrations.megatron import MegatronAdapter

WORDS, LENGTH, ROWS, MICROBATCHES, STEPS = 32, 8, 4, 2, 10
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def batches():
    """Count up from a random word. Rows have different lengths, and all stages get the same."""
    generator = torch.Generator().manual_seed(0)
    while True:
        starts, lengths = torch.randint(1, LENGTH, (2, ROWS, 1), generator=generator)
        words, mask = starts + torch.arange(LENGTH + 1), torch.arange(LENGTH) < lengths
        yield [each.contiguous().to(DEVICE) for each in (words[:, :-1], words[:, 1:], mask)]


def loss_func(mask, losses):
    return (losses * mask).sum(), mask.sum().int(), {}


def forward_step(data, model):
    words, labels, mask = next(data)
    positions = torch.arange(LENGTH, device=DEVICE).expand(ROWS, -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
    return model(words, positions, future, labels=labels), partial(loss_func, mask)


def build():
    from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    stages = dist.get_world_size()
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=stages)
    torch.manual_seed(0)
    if DEVICE == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=stages,
        hidden_size=32,
        num_attention_heads=4,
        pipeline_model_parallel_size=stages,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    ends = {"pre_process": dist.get_rank() == 0, "post_process": dist.get_rank() == stages - 1}
    gpt = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), WORDS, LENGTH, **ends)
    wrapping = distributed.DistributedDataParallelConfig()
    model = distributed.DistributedDataParallel(config, wrapping, gpt.to(DEVICE))
    return model, optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=0.01), [model])


def train(sinks=None):
    from megatron.core.pipeline_parallel import get_forward_backward_func

    (model, optimizer), data = build(), batches()
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(by="layer", every=5), sw.NonFiniteGuard()]
    with MegatronAdapter(callbacks, model=model, optimizer=optimizer, sinks=sinks) as adapter:
        for _ in range(STEPS):
            model.zero_grad_buffer()
            optimizer.zero_grad()
            get_forward_backward_func()(
                forward_step_func=adapter.forward_step(forward_step),
                data_iterator=data,
                model=model,
                num_microbatches=MICROBATCHES,
                seq_length=LENGTH,
                micro_batch_size=ROWS,
            )
            optimizer.step()


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        megatron_on_cpu.patch()
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    train()
    dist.destroy_process_group()
