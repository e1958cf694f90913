"""Each host's own mixed precision gives the reference's numbers. A missing host is skipped."""

import copy
import os
from unittest.mock import patch

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import stepwatch as sw
from tests.gpu.training import (
    CLIP,
    TOLERANCES,
    WINDOW,
    assert_rows,
    callbacks,
    classifier,
    microbatches,
    reference,
    sgd,
    take_step,
    weighted,
)

# The hosts train in fp16 only on a GPU.
pytestmark = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", None),
        ("cpu", torch.bfloat16),
        *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in TOLERANCES),
    ],
    ids=str,
)


def test_lightning(device, dtype, tmp_path):
    lightning = pytest.importorskip("lightning")
    from stepwatch.integrations.lightning import LightningAdapter

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = classifier()

        def training_step(self, batch):
            return weighted(self.net, batch)

        def configure_optimizers(self):
            return sgd(self)

    sink = sw.MemorySink()
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        precision={None: "32", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}[dtype],
        accumulate_grad_batches=WINDOW,
        gradient_clip_val=CLIP,
        max_epochs=1,
        callbacks=[LightningAdapter(callbacks(), sinks=[sink])],
        default_root_dir=tmp_path,
        logger=False,
    )
    trainer.fit(Module(), DataLoader(microbatches(), batch_size=None))
    assert_rows(sink.rows, reference(microbatches()), dtype)


def test_torchtnt(device, dtype):
    tnt = pytest.importorskip("torchtnt.framework")
    from stepwatch.integrations.tnt import TNTAdapter

    class Unit(tnt.AutoUnit):
        def compute_loss(self, state, data):
            return weighted(self.module, data), None

        def configure_optimizers_and_lr_scheduler(self, module):
            return sgd(module), None

    sink = sw.MemorySink()
    unit = Unit(
        module=classifier(),
        device=torch.empty(0, device=device).device,
        precision=dtype,
        gradient_accumulation_steps=WINDOW,
        clip_grad_norm=CLIP,
    )
    tnt.train(unit, microbatches(), max_epochs=1, callbacks=[TNTAdapter(callbacks(), sinks=[sink])])
    assert_rows(sink.rows, reference(microbatches()), dtype)


@patch.dict(os.environ)  # Some versions leave their precision there.
def test_hugging_face_with_a_stock_model(device, dtype, tmp_path, request):
    transformers, accelerate = map(pytest.importorskip, ("transformers", "accelerate"))
    from stepwatch.integrations.transformers import TransformersAdapter
    from tests.support.hugging_face import quiet_arguments

    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(True))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config)
    texts = [
        {"input_ids": words, "labels": words.masked_fill(torch.arange(40) >= length, -100)}
        for words, length in zip(torch.randint(50, (WINDOW, 40)), (40, 22, 31), strict=True)
    ]
    twin = copy.deepcopy(model).double()
    expected = [take_step(twin, sgd(twin), twin(**default_collate(texts)).loss) for _ in range(3)]

    arguments = quiet_arguments(
        tmp_path,
        use_cpu=device == "cpu",
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=WINDOW,  # An epoch is one step, whatever its order.
        num_train_epochs=3,
        max_grad_norm=CLIP,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # With more it would use DataParallel.
    trainer = transformers.Trainer(
        model, arguments, train_dataset=texts, optimizers=(sgd(model), None)
    )
    sink, ratio = sw.MemorySink(), sw.TensorStats("update", "update_ratio")
    TransformersAdapter([*sw.recommended(), ratio], sinks=[sink]).attach(trainer)
    trainer.train()
    assert_rows(sink.rows, expected, dtype)
