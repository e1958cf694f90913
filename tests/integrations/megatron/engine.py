"""Trains a small GPT on the real Megatron Core. Nothing here uses stepwatch."""

import logging
import re
import sys
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from examples import megatron_on_cpu

VOCABULARY, LENGTH, ROWS, CLIP = 32, 6, 2, 0.5


def install(version):
    folder = Path(sys.prefix, "megatron", version)
    assert folder.is_dir(), f"megatron-core {version} is not in {folder}. Run `make test`."
    sys.path.insert(0, str(folder))
    with warnings.catch_warnings(action="ignore"):
        megatron_on_cpu.patch()
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer
    warnings.filterwarnings("ignore", module="megatron")
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    assert megatron.core.__version__.startswith(version)


@dataclass
class Job:
    """How to split the model, and any settings of its config, its wrapper and its optimizer."""

    tensor: int = 1
    pipeline: int = 1
    chunks: int = 1
    expert: int = 1
    sequence: bool = False
    sharded: bool = False
    tied: bool = True
    positions: str = "learned_absolute"
    dtype: torch.dtype = torch.float32
    microbatches: int = 2
    config: dict = field(default_factory=dict)
    wrapper: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)


def batch(step, index):
    """Token counts differ widely, and the second microbatch of step 1 has none."""
    generator = torch.Generator().manual_seed(100 * step + index)
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH + 1), generator=generator)
    count = (3, 0, 12, 5, 1, 9, 7)[(index + 3 * (step - 1)) % 7]
    mask = torch.randperm(ROWS * LENGTH, generator=generator).view(ROWS, LENGTH) < count
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous(), mask


def token_loss(mask, losses):
    return (losses.float() * mask).sum(), mask.sum().int(), {}


def forward_step(batches, model, loss_function=token_loss):
    tokens, labels, mask = next(batches)
    positions = torch.arange(LENGTH).expand(ROWS, -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return model(tokens, positions, future, labels=labels), partial(loss_function, mask)


def sequence_norm(config, hidden_size, eps):
    norm = torch.nn.LayerNorm(hidden_size, eps)
    norm.weight.sequence_parallel = norm.bias.sequence_parallel = True
    return norm


def build_chunks(job, *, whole=False):
    """Return this rank's chunks, or with `whole` a model that is not split and talks to nobody."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    split = {
        "tensor_model_parallel_size": job.tensor,
        "pipeline_model_parallel_size": job.pipeline,
        "virtual_pipeline_model_parallel_size": job.chunks if job.chunks > 1 else None,
        "expert_model_parallel_size": job.expert,
        "sequence_parallel": job.sequence,
        "batch_p2p_comm": False,  # Or gloo mixes up the two directions between two stages.
    }
    config = TransformerConfig(
        **{"num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 24} | job.config,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        bf16=job.dtype == torch.bfloat16,
        params_dtype=job.dtype,
        pipeline_dtype=job.dtype,
        **({} if whole else split),
    )
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    if config.sequence_parallel:  # Megatron's own norms for it need a GPU.
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = sequence_norm
        spec = TransformerBlockSubmodules([spec] * config.num_layers, sequence_norm)
    chunks = []
    for index in range(1 if whole else job.chunks):
        stage = {"ignore_virtual": False, "vp_stage": index if job.chunks > 1 else None}
        chunk = GPTModel(
            config,
            spec,
            VOCABULARY,
            LENGTH,
            pre_process=whole or parallel_state.is_pipeline_first_stage(**stage),
            post_process=whole or parallel_state.is_pipeline_last_stage(**stage),
            share_embeddings_and_output_weights=job.tied,
            position_embedding_type=job.positions,
            vp_stage=None if whole else stage["vp_stage"],
        )
        chunks.append(Float16Module(config, chunk) if config.bf16 else chunk)
    return chunks


def parts_of(chunks):
    """Yield each parameter, its name in the whole model, and how to cut it from the whole one."""
    from megatron.core import parallel_state

    def cut(parameter, whole):
        size = parallel_state.get_tensor_model_parallel_world_size()
        if whole.shape == parameter.shape:
            return whole
        blocks = whole.chunk(size * parameter.partition_stride, parameter.partition_dim)
        own = blocks[parallel_state.get_tensor_model_parallel_rank() :: size]
        return torch.cat(own, parameter.partition_dim)

    for chunk in chunks:
        model = getattr(chunk, "module", chunk)
        for name, parameter in model.named_parameters():
            if found := re.match(r"decoder\.layers\.(\d+)", name):
                layer = model.decoder.layers[int(found[1])]
                name = name.replace(found[0], f"decoder.layers.{layer.layer_number - 1}")
            if found := re.search(r"local_experts\.(\d+)", name):
                number = layer.mlp.local_expert_indices[int(found[1])]
                name = name.replace(found[0], f"local_experts.{number}")
            if name == "output_layer.weight" and model.share_embeddings_and_output_weights:
                name = "embedding.word_embeddings.weight"
            yield name, parameter, partial(cut, parameter)


def split_ranks(job):
    """It opens dozens of groups, so those of the last job stay if they fit."""
    from megatron.core import parallel_state

    sizes = job.tensor, job.pipeline, job.chunks if job.chunks > 1 else None
    if not parallel_state.is_initialized() or (*sizes, job.expert) != (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_virtual_pipeline_model_parallel_world_size(),
        parallel_state.get_expert_model_parallel_world_size(),
    ):
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            *sizes, expert_model_parallel_size=job.expert, create_gloo_process_groups=False
        )


class Training:
    """This rank's share of a job. It starts from `weights`, which are those of the whole model."""

    def __init__(self, job, weights=None):
        from megatron.core import distributed, optimizer, parallel_state

        split_ranks(job)
        self.job, chunks = job, build_chunks(job)
        self.config, self.parts = chunks[0].config, list(parts_of(chunks))
        for name, parameter, cut in self.parts if weights else ():
            parameter.data.copy_(cut(torch.tensor(weights[name])))
        shared = {"use_distributed_optimizer": job.sharded}
        wrapper = distributed.DistributedDataParallelConfig(**shared, **job.wrapper)
        self.chunks = [distributed.DistributedDataParallel(self.config, wrapper, c) for c in chunks]
        settings = {"optimizer": "adam", "lr": 0.01, "adam_eps": 0.01, "weight_decay": 0.0}
        settings |= {"clip_grad": CLIP, "bf16": self.config.bf16, "params_dtype": job.dtype}
        settings = optimizer.OptimizerConfig(**shared, **settings | job.optimizer)
        self.optimizer = optimizer.get_megatron_optimizer(
            settings, self.chunks, use_gloo_process_groups=False
        )
        self.config.finalize_model_grads_func = distributed.finalize_model_grads
        self.config.grad_scale_func = self.optimizer.scale_loss
        if wrapper.overlap_grad_reduce:
            self.config.no_sync_func = self.chunks[0].no_sync
        self.data_rank = parallel_state.get_data_parallel_rank()

    def run_schedule(self, function, step, *, forward_only=False):
        from megatron.core.pipeline_parallel import get_forward_backward_func

        count = self.job.microbatches
        batches = [batch(step, self.data_rank * count + index) for index in range(count)]
        return get_forward_backward_func()(
            forward_step_func=function,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=count,
            seq_length=LENGTH,
            micro_batch_size=ROWS,
            forward_only=forward_only,
        )

    def zero_grad(self):
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()

    def step(self, function, step):
        """Return what the optimizer does: whether it stepped, and the norm."""
        self.zero_grad()
        self.run_schedule(function, step)
        return self.optimizer.step()[:2]

    def errors(self, weights):
        """Return how far each weight is from its part of the whole one, beyond one rounding."""
        for chunk in self.chunks if self.job.sharded else ():
            chunk.start_param_sync(force_sync=True)
        errors = {}
        for name, own, cut in self.parts:
            gap = (own - cut(torch.tensor(weights[name]))).abs()
            errors[name] = (gap - torch.finfo(own.dtype).eps * own.abs()).max().item()
        return errors
