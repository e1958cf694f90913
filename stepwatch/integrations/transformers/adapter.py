"""Begins and ends runs around the Trainer's own, and connects its logs and checkpoints."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, default_compute_objective, has_length

from stepwatch.compat.patches import before_method, wrap_method
from stepwatch.core.callback import Callback
from stepwatch.core.progress import Phase
from stepwatch.core.state import Row
from stepwatch.integrations.adapter import Adapter, HostSink
from stepwatch.integrations.host import Plan, Position
from stepwatch.integrations.transformers.events import Events, guards_loaders
from stepwatch.integrations.transformers.reporters import TrainerLog, warn_of_mixed_series

STATE_FILE = "stepwatch.pt"


class TransformersAdapter(Adapter):
    """Runs stepwatch callbacks in a Hugging Face `Trainer`'s `train`, `evaluate` and `predict`.

    A stock model's loss is weighted by its labels, with no `compute_loss` of yours. Rows go to the
    Trainer's log history and reporters at their own step, unless `sinks` is given.
    `metric_for_best_model` can name any key, and `evaluate` returns the evaluation's keys.

    Args:
        callbacks: By default `MicrobatchLoss`, `GradientStats` and `EmptyDataloaderGuard`.
        **options: `report_every`, `sinks`, `layouts`, `data_parallel_group`, `graphs` and
            `failure_file`.

    Examples:
        >>> import stepwatch as sw
        >>> def train(trainer):
        ...     TransformersAdapter([sw.MicrobatchLoss(), sw.GradientStats()]).attach(trainer)
        ...     trainer.train()
    """

    def __init__(self, callbacks: Sequence[Callback] | None = None, **options: Any) -> None:
        super().__init__(callbacks, **options)
        self._trainer: Any = None
        self._log: Any = None
        self._attachment = ExitStack()
        self._epoch_steps = 1
        self._events: Events | None = None
        self._fresh: Row = {}  # The latest values since the last evaluation.
        self._evaluated: Row = {}
        self._added_keys: set[str] = set()  # To the Trainer's own metrics.
        self._best_step: int | None = None  # While the model has that step's weights again.

    def attach(self, trainer: Trainer) -> None:
        """Watch all that this Trainer does from now on."""
        if not isinstance(trainer, Trainer):
            raise TypeError(f"attach takes a transformers.Trainer, not {trainer!r}.")
        if self._trainer is not None or "_stepwatch" in vars(trainer):
            raise RuntimeError(
                "A Trainer takes one TransformersAdapter, and an adapter one Trainer. Give all "
                "callbacks to one adapter, or call detach() on the one that is attached."
            )
        warn_of_mixed_series(trainer.callback_handler.callbacks, self._host.sinks)
        with ExitStack() as attachment:
            wrap_method(attachment, trainer, "_inner_training_loop", self._train)
            wrap_method(attachment, trainer, "evaluation_loop", self._evaluation_loop)
            wrap_method(attachment, trainer, "evaluate", self._evaluate)
            self._log = TrainerLog(trainer, self._host.callbacks, attachment)
            vars(trainer)["_stepwatch"], self._trainer = self, trainer
            attachment.callback(vars(trainer).pop, "_stepwatch")
            self._attachment = attachment.pop_all()

    def detach(self) -> None:
        """Leave the Trainer as it was before `attach`."""
        if self._host.running:
            raise RuntimeError("detach() cannot be called while the Trainer runs.")
        self._attachment.close()
        self._trainer = self._log = self._best_step = None

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Refuse to be one of the Trainer's callbacks, which never see the loss or the errors."""
        raise TypeError(
            "TransformersAdapter is not a TrainerCallback. Make the Trainer without it, and call "
            "TransformersAdapter(callbacks).attach(trainer)."
        )

    on_train_begin = on_init_end

    def _train(self, train: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """Run one attempt at the training: `auto_find_batch_size` may make several."""
        self._best_step = None
        with ExitStack() as cleanup, self._failing():
            wrap = partial(wrap_method, cleanup, self._trainer)
            wrap("set_initial_training_values", self._plan)
            wrap("_save_checkpoint", self._save)
            wrap("log", self._log_summary)
            wrap("_load_best_model", self._load_best)
            if guards_loaders(self._host):
                wrap("_get_train_sampler", self._sample_even_nothing)
            begin = partial(self._begin, kw.get("resume_from_checkpoint"))
            before_method(cleanup, self._trainer.callback_handler, "on_train_begin", begin)
            return train(*args, **kw)

    def _sample_even_nothing(self, sampler: Callable[..., Any], dataset: Any = None) -> Any:
        """Let an empty dataset reach the guard. A random sampler would refuse its `num_samples`."""
        return None if has_length(dataset) and not len(dataset) else sampler(dataset)

    def _plan(self, plan: Callable[..., Any], args: Any, loader: Any, *others: Any) -> Any:
        """Let a loader of length 0 reach the guard. The Trainer would say it has no length."""
        empty = args.max_steps < 0 and has_length(loader) and not len(loader)
        values = plan(args, range(1) if empty and guards_loaders(self._host) else loader, *others)
        self._epoch_steps = values[1]
        return values

    def _begin(self, resume: str | None) -> None:
        if resume is not None and (path := Path(resume, STATE_FILE)).exists():
            saved = torch.load(path, map_location="cpu", weights_only=True)
            self.load_state_dict(saved | {"open_window": 0})  # The Trainer repeats all of a step.
        self._start(training=True)

    def _save(self, save: Callable[..., None], model: Any, trial: Any) -> None:
        # First, so that the rows so far are in the saved log, and the file is in an upload.
        trainer, state = self._trainer, self.state_dict()
        if trainer.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
            folder = Path(trainer._get_output_dir(trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(state, folder / STATE_FILE)
        save(model, trial)

    def _log_summary(self, log: Callable[..., None], logs: Row, *args: Any, **kw: Any) -> None:
        if "train_runtime" in logs:
            self._finish()
        log(logs, *args, **kw)

    def _finish(self) -> None:
        """End the run before the best model is loaded and the reporters close."""
        trainer, plan = self._trainer, None
        if trainer.args.max_steps > 0 and self._events is not None:
            on_purpose = trainer.control.should_training_stop and not self._events.ran_dry
            plan = Plan(trainer.args.max_steps, trainer.state.global_step, on_purpose)
        self._host.finish(idle=trainer.state.max_steps == 0, plan=plan)

    def _load_best(self, load: Callable[[], None]) -> None:
        if self._trainer.control.should_training_stop:  # Older Trainers log the summary later.
            self._finish()
        load()
        self._best_step = int(self._trainer.state.best_model_checkpoint.rpartition("-")[2])

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        self._evaluated = {}
        # The Trainer calls this again for each dataset of a dict, and they share the one run.
        with nullcontext() if self._host.running else self._some_run():
            self._loggers.hold()  # Until the user has logged this evaluation's values.
            metrics = evaluate(*args, **kw)
            self._loggers.release()
        self._added_keys |= self._evaluated.keys() - metrics.keys()
        # After the Trainer has logged them, or they come twice.
        metrics.update(self._evaluated | metrics)
        if getattr(self._trainer, "compute_objective", None) is default_compute_objective:
            self._trainer.compute_objective = self._objective
        return metrics

    def _objective(self, metrics: Row) -> float:
        """Keep our keys out of a search's default objective, which is the sum of all metrics."""
        own = {key: value for key, value in metrics.items() if key not in self._added_keys}
        return default_compute_objective(own)

    def _evaluation_loop(
        self, loop: Callable[..., Any], dataloader: Any, description: str, *args: Any, **kw: Any
    ) -> Any:
        phase: Phase = "predict" if description == "Prediction" else "eval"
        prefix = kw.get("metric_key_prefix", "eval")
        usual = "eval" if phase == "eval" else "test"
        name = None if prefix == usual else prefix.removeprefix(f"{usual}_")
        with self._some_run() as events:
            self._host.report()
            earlier, self._fresh = self._fresh, {}
            with events.evaluation(phase, dataloader, name):
                output = loop(dataloader, description, *args, **kw)
        self._evaluated, self._fresh = self._fresh, {}
        if phase == "eval":
            self._offer_best_metric(earlier | self._evaluated, output.metrics)
        return output

    def _offer_best_metric(self, values: Row, metrics: Row) -> None:
        wanted = (self._trainer.args.metric_for_best_model or "").removeprefix("eval_")
        if wanted in values and (key := f"eval_{wanted}") not in metrics:
            metrics[key] = values[wanted]
            self._added_keys.add(key)

    @contextmanager
    def _some_run(self) -> Iterator[Events]:
        """Use the run in progress, or else have one for the length of the block."""
        alone = not self._host.running
        with self._failing():
            if alone:
                self._start(training=False)
            assert self._events is not None
            yield self._events
            if alone:
                self._host.finish()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._host.fail(error)
            raise

    def _start(self, *, training: bool) -> None:
        trainer = self._trainer
        self._fresh = {}
        step = self._best_step or trainer.state.global_step  # That of the model's weights.
        epoch = int(trainer.state.epoch or 0)
        state = self._start_run(
            trainer.model_wrapped,
            [trainer.optimizer] if training else [],
            scaler=trainer.accelerator.scaler,
            device=trainer.args.device,
            world_size=trainer.args.world_size,
            loggers=self._log.loggers(),
            mirrors=[HostSink(lambda values, _: self._fresh.update(values), every_rank=True)],
            position=Position(step, epoch, lambda: trainer.state.global_step, exact=True),
        )
        first_epoch = trainer.state.global_step // self._epoch_steps  # As the Trainer resumes.
        self._events = Events(trainer, self._host, state, self._log.note_step, first_epoch)
        state.cleanup.callback(setattr, self, "_events", None)
