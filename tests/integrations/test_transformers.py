"""What is particular to the Hugging Face Trainer: its logs, checkpoints, loaders and errors."""

import json

import pytest
import torch
import transformers as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader
from transformers.trainer_utils import default_compute_objective

import stepwatch as sw
from stepwatch.integrations.tensorboard import TensorBoardSink
from stepwatch.integrations.transformers import TransformersAdapter
from tests.support.ranks import on_ranks, outcomes
from tests.support.stock_models import Stream, build, column, make_trainer, token_rows, watch

ROWS = token_rows()
EACH_STEP = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}


def small(folder, rows=ROWS, kind=tf.Trainer, parts=None, **options):
    parts = {"eval_dataset": ROWS} | (parts or {})
    return make_trainer(folder, build("LlamaForCausalLM"), rows, kind, parts, **options)


def steps_with(rows, key):
    return [row["step"] for row in rows if key in row]


def test_rows_reach_the_log_history_and_the_reporters_at_their_own_step(tmp_path):
    options = {"logging_strategy": "steps", "logging_steps": 1, "report_to": "tensorboard"}
    trainer = small(tmp_path, num_train_epochs=2, **options)
    TransformersAdapter(report_every=2).attach(trainer)
    trainer.train()
    history = trainer.state.log_history
    assert steps_with(history, "grad/l2") == steps_with(history, "grad_norm") == [1, 2, 3, 4]
    assert column(history, "grad/l2") == pytest.approx(column(history, "grad_norm"), rel=1e-5)
    assert "train_runtime" in history[-1]
    (file,) = tmp_path.rglob("events.*")
    points = EventAccumulator(str(file)).Reload().Scalars("train/grad/l2")
    assert [point.step for point in points] == [1, 2, 3, 4]
    assert [point.value for point in points] == pytest.approx(column(history, "grad/l2"))


class Score(sw.Callback):
    def on_epoch_end(self, state):
        if state.phase == "eval":
            state.log(f"score/{state.loader}", -abs(state.step - 2) - 9 * (state.loader == "a"))


def test_the_best_model_and_early_stopping_follow_one_of_our_keys(tmp_path):
    parts = {"eval_dataset": {"a": ROWS[:2], "b": ROWS[4:]}}
    parts["callbacks"] = [tf.EarlyStoppingCallback(2)]
    best = {"metric_for_best_model": "score/b", "load_best_model_at_end": True}
    trainer = small(tmp_path, parts=parts, max_steps=9, **EACH_STEP, **best)
    rows = watch(trainer, [sw.MicrobatchLoss(), sw.ExpectationGuard(), Score()])
    trainer.train()
    assert (trainer.state.best_global_step, trainer.state.global_step) == (2, 4)
    assert steps_with(rows, "eval/loss/a") == steps_with(rows, "eval/loss/b") == [1, 2, 3, 4]
    for _ in range(2):
        assert trainer.evaluate()["eval/loss/b"] == column(rows, "eval/loss/b")[1]
    assert steps_with(rows, "eval/loss/b") == [1, 2, 3, 4, 2, 2]


@pytest.mark.parametrize("metrics", [None, lambda _: {"accuracy": 0.25}])
def test_our_keys_stay_out_of_the_default_objective_of_a_search(tmp_path, metrics):
    parts = {"compute_metrics": metrics}
    trainer = small(tmp_path, parts=parts, metric_for_best_model="eval/loss")
    watch(trainer)
    trainer.compute_objective = default_compute_objective  # As hyperparameter_search does.
    values = trainer.evaluate()
    assert {"eval/loss", "eval_eval/loss"} <= values.keys()
    own = {key: value for key, value in values.items() if "/" not in key}
    assert trainer.compute_objective(values) == default_compute_objective(own)


def test_the_datasets_of_one_evaluation_share_a_run(tmp_path):
    trainer, datasets = small(tmp_path), {"a": ROWS[:2], "b": ROWS[4:]}
    ends = {"eval/loss/a": (None, 9), "eval/loss/b": (None, 9)}
    watch(trainer, [sw.MicrobatchLoss(), sw.ExpectationGuard(ends=ends)])
    assert ends.keys() <= trainer.evaluate(datasets).keys()
    with pytest.raises(sw.ExpectationError, match="eval/loss/b"):
        trainer.evaluate({"a": ROWS[:2]})


def test_a_reporter_and_a_sink_for_the_same_tracker_get_a_warning(tmp_path):
    trainer = small(tmp_path, report_to="tensorboard")
    with pytest.warns(UserWarning, match="Take 'tensorboard' out of report_to"):
        TransformersAdapter(sinks=[TensorBoardSink(tmp_path)]).attach(trainer)


@pytest.mark.parametrize("key", ["eval/loss", "train/loss"])
def test_the_best_metric_is_that_of_the_step_itself(tmp_path, key):
    trainer = small(tmp_path, max_steps=3, metric_for_best_model=key, **EACH_STEP)
    rows = watch(trainer)
    trainer.train()
    assert column(trainer.state.log_history, f"eval_{key}") == column(rows, key)
    assert trainer.state.best_metric == min(column(rows, key))


class Phases(sw.Callback):
    def __init__(self):
        super().__init__()
        self.seen, self.errors = [], []

    def on_microbatch_end(self, state):
        assert not state.outputs.logits.requires_grad
        self.seen.append((state.phase, state.step, len(state.outputs.logits)))

    def on_exception(self, state, error):
        self.errors.append(error)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state_dict):
        self.seen = state_dict["seen"]


def test_evaluate_and_predict_after_the_training(tmp_path):
    trainer, phases = small(tmp_path, ROWS[:3]), Phases()
    rows = watch(trainer, [sw.MicrobatchLoss(), phases])
    trainer.train()
    trainer.evaluate(ROWS[:5], metric_key_prefix="test")
    trainer.predict([{"input_ids": row["input_ids"]} for row in ROWS[:4]])
    assert phases.seen == [("train", 1, 2), ("train", 1, 1), ("eval", 1, 5), ("predict", 1, 4)]
    assert steps_with(rows, "eval/loss/test") == [1]


@pytest.mark.parametrize(("strategy", "step"), [("steps", 1), ("steps", 2), ("epoch", 2)])
def test_a_resumed_run_goes_on_as_the_unbroken_one(tmp_path, strategy, step):
    def run(resume):
        trainer = small(tmp_path, num_train_epochs=2, save_strategy=strategy, save_steps=1)
        phases = Phases()
        TransformersAdapter([sw.MicrobatchLoss(), sw.GradientStats(), phases]).attach(trainer)
        trainer.train(resume)
        return trainer.state.log_history[:-1], phases.seen

    assert run(None) == run(str(tmp_path / f"checkpoint-{step}"))
    saved = torch.load(tmp_path / f"checkpoint-{step}/stepwatch.pt", weights_only=True)
    assert saved["step"] == step


def test_a_checkpoint_from_before_the_adapter_and_a_finished_run(tmp_path):
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
    small(tmp_path, **options).train()
    for resume, steps in [(str(tmp_path / "checkpoint-1"), [2, 3, 4]), (True, [])]:
        trainer = small(tmp_path, **options)
        rows = watch(trainer)
        trainer.train(resume)
        assert steps_with(rows, "train/loss") == steps


def _resume_on_a_rank(rank, folder):
    histories = []
    for resume in (None, str(folder / "checkpoint-1")):
        trainer = small(folder, max_steps=3, gradient_accumulation_steps=2, **EACH_STEP)
        TransformersAdapter().attach(trainer)
        trainer.train(resume)
        torch.distributed.barrier()
        history = json.loads((folder / "checkpoint-3/trainer_state.json").read_text())[
            "log_history"
        ]
        histories.append([row for row in history if any("/" in key for key in row)])
    return histories


def test_resume_on_two_ranks(tmp_path):
    (unbroken, resumed), _ = on_ranks(2, _resume_on_a_rank, tmp_path)
    assert steps_with(resumed, "train/loss") == [1, 2, 3]
    assert resumed == unbroken


@pytest.mark.filterwarnings("ignore:EmptyDataloaderGuard")
@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS[:1], {"dataloader_drop_last": True}, "batch_size=2 and drop_last=True"),
        ([], {"num_train_epochs": 3}, "epochs 1 and 2"),
        ([], {"max_steps": 5, "train_sampling_strategy": "random"}, "0 rows"),
        (Stream([]), {"max_steps": 5}, "yielded nothing"),
        (Stream([]), {"max_steps": 5, "accelerator_config": {"dispatch_batches": False}}, "noth"),
        (Stream(iter(ROWS)), {"max_steps": 5}, "epochs 2 and 3"),
    ],
)
def test_an_empty_train_loader(tmp_path, rows, options, message):
    trainer = small(tmp_path, rows, **options)
    watch(trainer)
    with pytest.raises(sw.EmptyDataloaderError, match=message):
        trainer.train()


@pytest.mark.parametrize("dataset", [[], Stream([])])
@pytest.mark.parametrize(("method", "phase"), [("evaluate", "eval"), ("predict", "predict")])
def test_an_empty_evaluation(tmp_path, dataset, method, phase):
    trainer = small(tmp_path)
    watch(trainer)
    with pytest.raises(sw.EmptyDataloaderError, match=f"the {phase} loader gave no batch"):
        getattr(trainer, method)(dataset)


def test_a_used_up_stream_falls_short_of_max_steps(tmp_path):
    trainer = small(tmp_path, Stream(iter(ROWS)), max_steps=5)
    watch(trainer, [sw.MicrobatchLoss(), sw.ExpectationGuard()])
    with pytest.raises(sw.ExpectationError, match="after 2 steps, and the host's max_steps is 5"):
        trainer.train()


def _one_rank_has_no_data(rank, folder, sized):
    class OwnLoader(tf.Trainer):
        def get_train_dataloader(self):
            rows = [] if rank else ROWS
            return DataLoader(rows if sized else Stream(rows), batch_size=2)

    trainer = small(folder, kind=OwnLoader, max_steps=-1 if sized else 2)
    watch(trainer)
    trainer.train()


@pytest.mark.parametrize("sized", [True, False])
def test_one_rank_has_no_data(tmp_path, sized):
    for error in outcomes(2, _one_rank_has_no_data, tmp_path, sized):
        assert isinstance(error, sw.EmptyDataloaderError)
        assert error.ranks == [1]


def attachments(trainer):
    hooks = [len(p._post_accumulate_grad_hooks or ()) for p in trainer.model.parameters()]
    methods = {name for name in vars(trainer) if callable(getattr(type(trainer), name, None))}
    flags = vars(trainer).get("_loss_shifts_labels"), trainer.args.average_tokens_across_devices
    callbacks = list(trainer.callback_handler.callbacks)
    return methods, callbacks, hooks, flags, len(trainer.model._forward_hooks)


@pytest.mark.parametrize("error", [None, ZeroDivisionError(), KeyboardInterrupt()])
def test_errors_reach_the_callbacks_and_nothing_stays_attached(tmp_path, error):
    def fail_in_step_two(*_):
        if error and trainer.state.global_step:
            raise error

    model, phases, sink = build("GPT2LMHeadModel"), Phases(), sw.MemorySink()
    model.register_forward_hook(fail_in_step_two)
    trainer = make_trainer(tmp_path, model, ROWS)
    adapter = TransformersAdapter([sw.MicrobatchLoss(), phases], sinks=[sink])
    before = attachments(trainer)
    adapter.attach(trainer)
    attached = attachments(trainer)
    if error:
        with pytest.raises(type(error)):
            trainer.train()
    else:
        trainer.train()
    assert phases.errors == ([error] if error else [])
    assert steps_with(sink.rows, "train/loss") == ([1] if error else [1, 2])
    assert attachments(trainer) == attached
    adapter.detach()
    assert attachments(trainer) == before


def test_each_attempt_of_auto_find_batch_size_is_a_run_of_its_own(tmp_path):
    def small_memory(module, args, outputs):
        if len(outputs.logits) > 2:
            raise RuntimeError("CUDA out of memory.")

    expected = watch(reference := small(tmp_path))
    reference.train()
    trainer = small(tmp_path, per_device_train_batch_size=3, auto_find_batch_size=True)
    trainer.model.register_forward_hook(small_memory)
    rows = watch(trainer)
    trainer.train()
    assert rows == expected


def test_mistakes_in_the_set_up(tmp_path):
    with pytest.raises(TypeError, match=r"attach\(trainer\)"):
        small(tmp_path, parts={"callbacks": [TransformersAdapter()]})
    with pytest.raises(TypeError, match=r"TransformersAdapter\(\[GradientStats\(\)\]\)"):
        small(tmp_path, parts={"callbacks": [sw.GradientStats()]})
    with pytest.raises(TypeError, match=r"no stepwatch\.Callback"):
        TransformersAdapter([tf.EarlyStoppingCallback()])
    with pytest.raises(TypeError, match=r"takes a transformers\.Trainer"):
        TransformersAdapter().attach(torch.nn.Linear(1, 1))
    watch(trainer := small(tmp_path))
    with pytest.raises(RuntimeError, match="one TransformersAdapter"):
        watch(trainer)


def test_set_ups_whose_gradients_cannot_be_exact_are_refused_by_name(tmp_path):
    trainer = small(tmp_path)
    trainer.args._n_gpu = 2
    watch(trainer)
    with pytest.raises(RuntimeError, match=r"DataParallel.*torchrun"):
        trainer.train()
