import csv
import json
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

import stepwatch as sw
from stepwatch.integrations.lightning import LightningAdapter
from tests.conformance.test_hooks import RowCount, Trace
from tests.support.hosts import QUIET_TRAINER, Automatic, Batches
from tests.support.jobs import (
    Job,
    assert_matches,
    big_batch_run,
    joined,
    make_batches,
    make_rows,
    plain_mean,
    sgd,
    weighted,
)
from tests.support.versions import older

SIZES = [2, 30, 5, 11, 7]


def loader(*sizes):
    return Batches(make_batches(sizes))


def make_trainer(job, *others, namespace=pl, **options):
    sink = sw.MemorySink()
    job.rows = sink.rows
    callbacks = [LightningAdapter(job.callbacks, sinks=[sink]), *others]
    defaults = {"max_epochs": job.epochs, "accumulate_grad_batches": job.window}
    return namespace.Trainer(callbacks=callbacks, **QUIET_TRAINER | defaults | options)


@pytest.fixture
def job():
    return Job(loader(*SIZES), window=2)


def test_rows_reach_the_trainers_logger_at_their_own_step(job, tmp_path):
    rows, _ = big_batch_run(job)
    logger = pl.loggers.CSVLogger(tmp_path)
    options = QUIET_TRAINER | {"logger": logger, "max_epochs": 1, "accumulate_grad_batches": 2}
    pl.Trainer(callbacks=[LightningAdapter()], **options).fit(Automatic(job), job.loader)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        logged = {
            int(r["step"]): float(r["train/loss"]) for r in csv.DictReader(file) if r["train/loss"]
        }
    assert logged == pytest.approx({step: row["train/loss"] for step, row in enumerate(rows, 1)})


def test_without_a_logger_rows_go_to_the_console(job, capsys):
    pl.Trainer(callbacks=[LightningAdapter()], max_epochs=1, **QUIET_TRAINER).fit(
        Automatic(job), job.loader
    )
    assert capsys.readouterr().out.startswith("step 5  train/loss ")


def test_checkpoints_and_early_stopping_monitor_our_keys(job, tmp_path):
    best = pl.callbacks.ModelCheckpoint(tmp_path / "best", monitor="eval/loss")
    often = pl.callbacks.ModelCheckpoint(
        tmp_path / "often", monitor="grad/l2", every_n_train_steps=2
    )
    stop = pl.callbacks.EarlyStopping("eval/loss", min_delta=100, patience=2)
    trainer = make_trainer(job, best, often, stop, max_epochs=9, enable_checkpointing=True)
    trainer.fit(Automatic(job), job.loader, loader(6))
    assert len(job.column("eval/loss")) == 3
    assert best.best_model_score == min(job.column("eval/loss"))
    assert often.best_model_score == min(job.column("grad/l2")[1::2])


def test_the_sanity_check_is_unseen(job):
    job.callbacks = [trace := Trace(), sw.MicrobatchLoss()]
    make_trainer(job, num_sanity_val_steps=2).fit(Automatic(job), job.loader, loader(6))
    assert trace.events[0][0] == "train_start"
    assert [row["step"] for row in job.rows if "eval/loss" in row] == [3]


@pytest.mark.parametrize("names", [("0", "1"), ("news", "code")])
def test_several_validation_loaders_keep_their_values_apart(job, names):
    job.callbacks = [sw.MicrobatchLoss(), RowCount()]
    loaders = [loader(3, 4), loader(20)]
    given = loaders if names[0] == "0" else dict(zip(names, loaders, strict=True))
    make_trainer(job).fit(Automatic(job), job.loader, given)
    for name, each, rows in zip(names, loaders, (7, 20), strict=True):
        expected = plain_mean(job.model, joined(each.batches)).item()
        assert job.column(f"eval/loss/{name}") == [pytest.approx(expected)]
        assert job.column(f"eval/rows/{name}") == [rows]


def test_validate_test_and_predict_go_on_from_the_fit(job):
    job.callbacks = [sw.MicrobatchLoss(), RowCount(), sw.GradientStats()]
    trainer, module = make_trainer(job), Automatic(job)
    trainer.validate(module, loader(4), verbose=False)
    trainer.fit(module, job.loader)
    trainer.test(module, loader(5), verbose=False)
    trainer.predict(module, loader(6))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, job.loader)
    assert [(r["step"], r["eval/rows"]) for r in job.rows if "eval/loss" in r] == [(0, 4), (3, 5)]
    assert job.column("predict/rows") == [6]
    assert [row["step"] for row in job.rows if "train/loss" in row] == [1, 2, 3, 4, 5, 6]


class Nothing:
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize("empty", [Batches([]), Nothing()], ids=["length 0", "iterable"])
@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
@pytest.mark.filterwarnings("ignore:.*length.* is zero")
def test_an_empty_pass_outside_fit(job, entry, empty):
    phase = "predict" if entry == "predict" else "eval"
    with pytest.raises(sw.EmptyDataloaderError, match=f"the {phase} loader gave no batch"):
        getattr(make_trainer(job), entry)(Automatic(job), empty)


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.filterwarnings("ignore:.*length.* is zero")
def test_one_empty_loader_among_several(job, position):
    loaders = [loader(2), loader(3)]
    loaders.insert(position, Batches([]))
    with pytest.raises(sw.EmptyDataloaderError, match=f"eval loader '{position}'"):
        make_trainer(job).fit(Automatic(job), job.loader, loaders)


@pytest.mark.parametrize(
    ("off", "steps"),
    [({"limit_val_batches": 0}, 3), ({"limit_train_batches": 0}, 0), ({"max_epochs": 0}, 0)],
)
def test_what_is_switched_off_is_no_error(job, off, steps):
    make_trainer(job, **off).fit(Automatic(job), job.loader, loader(2))
    assert (len(job.column("train/loss")), job.column("eval/loss")) == (steps, [])


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_microbatch_that_returns_none_counts_for_nothing(job):
    class Skips(Automatic):
        def training_step(self, batch, index):
            return None if index in (0, 3) else weighted(self.net, batch)

    kept = make_batches(SIZES)
    for index in (0, 3):
        kept[index]["mask"].fill_(False)
    reference = big_batch_run(job, kept)
    make_trainer(job).fit(Skips(job), job.loader)
    assert_matches(job, reference)


def test_several_optimizers_make_one_step(job):
    class Two(Automatic):
        def configure_optimizers(self):
            return sgd(self.net[0]), sgd(self.net[2])

        def training_step(self, batch, _):
            self.manual_backward(weighted(self.net, batch))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    job.window = 1
    reference, module = big_batch_run(job), Two(job)
    module.automatic_optimization = False
    make_trainer(job).fit(module, job.loader)
    assert_matches(job, reference)


def test_the_pytorch_lightning_namespace(job):
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = job.model

        def configure_optimizers(self):
            return sgd(self.net)

        def training_step(self, batch, _):
            return weighted(self.net, batch)

    reference = big_batch_run(job)
    make_trainer(job, namespace=pytorch_lightning).fit(Old(), job.loader)
    assert_matches(job, reference)


def test_a_checkpoint_from_before_the_adapter_loads(job, tmp_path):
    old = pl.Trainer(max_epochs=1, **QUIET_TRAINER)
    old.fit(Automatic(job), job.loader)
    old.save_checkpoint(tmp_path / "old.ckpt")
    trainer = make_trainer(job, max_epochs=2)
    trainer.fit(Automatic(job), job.loader, ckpt_path=tmp_path / "old.ckpt")
    assert [row["step"] for row in job.rows if "train/loss" in row] == [6, 7, 8]


def test_a_checkpoint_on_an_exception_has_our_state(job, tmp_path):
    class Interrupted(Automatic):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 3:
                raise ZeroDivisionError

    saver = pl.callbacks.OnExceptionCheckpoint(tmp_path, "last")
    with pytest.raises(ZeroDivisionError):
        make_trainer(job, saver, enable_checkpointing=True).fit(Interrupted(job), job.loader)
    state = torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"]["stepwatch"]
    assert (state["step"], len(state["ranks"])) == (2, 1)


class ByRank(Automatic):
    def train_dataloader(self):
        return Batches(self.job.loader[self.global_rank :: 2])


def test_ddp_spawn(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    job = Job(make_batches([2, 30, 5, 11]), window=2)
    rows, _ = big_batch_run(job)
    callbacks = [sw.MicrobatchLoss(), sw.GradientStats(), RowCount()]
    adapter = LightningAdapter(callbacks, sinks=[sw.JsonlSink(tmp_path / "run.jsonl")])
    options = QUIET_TRAINER | {"strategy": "ddp_spawn", "devices": 2, "max_epochs": 1}
    pl.Trainer(callbacks=[adapter], **options).fit(ByRank(job))
    *steps, epoch = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    assert [row["grad/l2"] for row in steps] == pytest.approx([row["grad/l2"] for row in rows])
    assert epoch["train/rows"] == 48
    total = sum(row["train/loss"] * row["train/weight"] for row in rows)
    assert epoch["train/epoch_loss"] == pytest.approx(total / 48)


def test_the_trainer_is_left_as_it_was(job):
    trainer = make_trainer(job)
    trainer.fit(Automatic(job), job.loader, loader(2))
    assert "training_step" not in vars(trainer.strategy)
    assert "run" not in vars(trainer.fit_loop) | vars(trainer.fit_loop.epoch_loop.val_loop)
    assert pickle.loads(pickle.dumps(trainer.callbacks[0])).state_dict()["step"] == 3


def test_callbacks_in_the_wrong_place():
    advice = r"LightningAdapter\(\[GradientStats\(\)\]\)|Expected a parent"
    # Lightning 2.4 refuses it first, in words of its own.
    with pytest.raises(ValueError if older("lightning", "2.5") else TypeError, match=advice):
        pl.Trainer(callbacks=[sw.GradientStats()], **QUIET_TRAINER)
    with pytest.raises(TypeError, match=r"EarlyStopping, which is no stepwatch.Callback"):
        LightningAdapter([pl.callbacks.EarlyStopping("eval/loss")])


def test_a_returned_accuracy_is_not_taken_for_the_loss(job):
    class ReturnsAccuracy(Automatic):
        def validation_step(self, batch, _):
            weighted(self.net, batch)
            return torch.tensor(0.5)

    held_out = loader(6)
    with pytest.warns(UserWarning, match="returned another scalar"):
        make_trainer(job).fit(ReturnsAccuracy(job), job.loader, held_out)
    assert job.column("eval/loss") == [plain_mean(job.model, held_out.batches[0]).item()]


def test_callbacks_listed_before_the_adapter_see_final_gradients(job):
    class Norms(pl.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            norms.append(
                torch.nn.utils.get_total_norm([p.grad for p in module.parameters()]).item()
            )

    norms, (rows, _) = [], big_batch_run(job)
    trainer = make_trainer(job)
    trainer.callbacks.insert(0, Norms())
    trainer.fit(Automatic(job), job.loader)
    assert norms == pytest.approx([row["grad/l2"] for row in rows])


def test_an_optimizer_that_is_replaced_in_mid_run_is_followed(job):
    class Unfreezes(Automatic):
        def configure_optimizers(self):
            trained = self.net if self.current_epoch else self.net[2]
            return torch.optim.SGD(trained.parameters(), lr=0.1 * self.current_epoch)

        def on_train_epoch_start(self):
            self.net.zero_grad()
            self.trainer.strategy.setup_optimizers(self.trainer)

    rows, _ = big_batch_run(job)
    make_trainer(job, max_epochs=2).fit(Unfreezes(job), job.loader)
    assert job.column("grad/l2")[3:] == pytest.approx([row["grad/l2"] for row in rows])


def test_a_plateau_scheduler_that_steps_each_step_gets_fresh_values(job):
    class Plateau(torch.optim.lr_scheduler.ReduceLROnPlateau):
        def step(self, metrics):
            seen.append(metrics.item())

    class Scheduled(Automatic):
        def configure_optimizers(self):
            optimizer = sgd(self.net)
            config = {"scheduler": Plateau(optimizer), "interval": "step", "monitor": "train/loss"}
            return {"optimizer": optimizer, "lr_scheduler": config}

    seen, job.window = [], 1
    make_trainer(job).fit(Scheduled(job), job.loader)
    assert seen == job.column("train/loss")


def test_a_deliberate_stop_before_the_first_step_is_no_empty_run(job):
    class Stops(Automatic):
        def on_train_start(self):
            self.trainer.should_stop = True

    make_trainer(job).fit(Stops(job), job.loader)
    assert job.rows == []


class Tunable(Automatic):
    batch_size = 2

    def train_dataloader(self):
        return DataLoader(make_rows(8), batch_size=self.batch_size)

    val_dataloader = train_dataloader


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("lr_find", {"num_training": 2, "update_attr": False}),
        ("scale_batch_size", {"max_trials": 1, "steps_per_trial": 1}),
    ],
)
def test_a_tuners_trials_are_no_run(job, tmp_path, method, options):
    job.callbacks = [trace := Trace(), sw.MicrobatchLoss(), sw.GradientStats()]
    trainer, module = make_trainer(job, default_root_dir=tmp_path), Tunable(job)
    getattr(pl.tuner.Tuner(trainer), method)(module, **options)
    assert trace.events == []
    reference = big_batch_run(job, module.train_dataloader())
    trainer.fit(module)
    assert_matches(job, reference)


def test_what_a_finder_restores_sets_no_later_step_back(job, tmp_path):
    class InSecondEpoch(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    finder = InSecondEpoch(num_training_steps=2, update_attr=False)
    trainer = make_trainer(job, finder, max_epochs=2, default_root_dir=tmp_path)
    trainer.fit(Tunable(job))
    trainer.validate(Tunable(job), verbose=False)
    assert [row["step"] for row in job.rows if "eval/loss" in row] == [2, 4, 4]
    assert trainer.callback_metrics["eval/loss"] == job.rows[-1]["eval/loss"]

    trainer.save_checkpoint(tmp_path / "last.ckpt")
    trainer = make_trainer(job, default_root_dir=tmp_path)
    pl.tuner.Tuner(trainer).lr_find(Tunable(job), num_training=2, update_attr=False)
    trainer.validate(Tunable(job), ckpt_path=tmp_path / "last.ckpt", verbose=False)
    assert job.column("step") == [4]


class Pickles(Automatic):
    """As a loader's spawned workers do, if a method of the module is its `collate_fn`."""

    def on_train_batch_end(self, *_):
        trainer = pickle.loads(pickle.dumps(self.trainer))
        assert trainer.fit_loop.run.__self__ is trainer.fit_loop
        assert trainer.logger.log_metrics.__self__ is trainer.logger


def test_the_trainer_and_its_logger_can_be_pickled_in_mid_run(tmp_path):
    options = QUIET_TRAINER | {"logger": pl.loggers.CSVLogger(tmp_path), "limit_val_batches": 0}
    trainer = pl.Trainer(max_steps=1, callbacks=[LightningAdapter()], **options)
    trainer.fit(Pickles(Job([])), DataLoader(make_batches([2]), batch_size=None))
    assert trainer.global_step == 1
