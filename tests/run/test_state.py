"""What `state` offers beyond logging, and where each part of it is allowed."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.profiler import profile

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter
from stepwatch.testing import assert_capture_safe
from tests.benchmarks.test_counts import HostReads
from tests.support.hosts import Batches, run
from tests.support.jobs import Job, big_batch_run, make_batches, make_model, weighted
from tests.support.loops import train
from tests.support.own_callbacks import Mine, Skips
from tests.support.ranks import on_ranks, outcomes


def callback(**hooks):
    members = {name: staticmethod(function) for name, function in hooks.items()}
    return type("Own", (sw.Callback,), members)()


def _mine_under_fsdp(rank):
    model = fully_shard(make_model())
    batches = make_batches([2, 7, 3, 5])[rank::2]
    callbacks = [sw.MicrobatchLoss(), Mine()]
    return train(model, callbacks, lambda batch: weighted(model, batch).backward(), batches)


def test_state_gradients_has_each_element_of_a_sharded_model_once():
    reference, _ = big_batch_run(Job(make_batches([2, 7, 3, 5]), window=2))
    for row, expected in zip(on_ranks(2, _mine_under_fsdp)[0], reference, strict=True):
        for name in ("l2", "mean", "absmax", "zero_fraction", "nonfinite"):
            assert row[f"mine/{name}"] == pytest.approx(expected[f"grad/{name}"], rel=1e-9)


def test_state_gradients_has_tied_weights_once_and_no_unused_ones():
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("a", "b", "unused")})
    model.b.weight, seen = model.a.weight, {}
    keeps = callback(on_gradients_ready=lambda state: seen.update(state.gradients))
    train(
        model, [keeps], lambda _: (model.a(torch.ones(2)) + model.b(torch.ones(2))).sum().backward()
    )
    torch.testing.assert_close(seen, {"a.weight": torch.full((2, 2), 2.0)})


@pytest.mark.parametrize("schedule", [{}, {"every": 3}])
def test_an_accumulator_of_state_gradients_can_be_captured(schedule):
    assert_capture_safe(Mine(**schedule))


def test_an_accumulator_of_state_gradients_reads_nothing_between_reports():
    model, sink = make_model(), sw.MemorySink()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with LoopAdapter([Mine()], model=model, optimizer=optimizer, sinks=[sink]) as loop:
        batches = loop.epoch(make_batches([2] * 5))
        for count, batch in enumerate(batches):
            weighted(model, batch).backward()
            optimizer.step()
            if count == 0:
                break
        with profile() as profiled, HostReads() as reads:
            for _ in range(3):
                weighted(model, next(batches)).backward()
                optimizer.step()
        assert list(batches) and not reads.count
    assert "aten::_local_scalar_dense" not in {event.name for event in profiled.events()}
    assert sum("mine/l2" in row for row in sink.rows) == 4


def _gather_on_a_rank(rank, askers):
    seen = []

    def ask(state):
        if rank in askers:
            seen.append((state.ranks.size, state.ranks.gather({"rank": state.ranks.rank})))

    run("loop", Job(make_batches([2]), [callback(on_train_step_end=ask)]))
    return seen


def test_ranks_exchange_small_values():
    assert on_ranks(2, _gather_on_a_rank, {0, 1}) == [[(2, [{"rank": 0}, {"rank": 1}])]] * 2


def test_an_exchange_that_one_rank_misses_is_an_error_on_all():
    for error in outcomes(2, _gather_on_a_rank, {0}):
        assert isinstance(error, sw.RankMismatchError)


def test_a_skipped_step_moves_no_weight_and_is_left_out_of_the_epochs_loss():
    def adamw(model):
        return torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)

    batches = make_batches([2, 7, 3])
    rows, model = big_batch_run(Job(batches[::2], optimizer=adamw))
    job = run("loop", Job(batches, [sw.MicrobatchLoss(), Skips(step=2)], optimizer=adamw))
    torch.testing.assert_close(job.model.state_dict(), model.state_dict())
    epoch_loss = (2 * rows[0]["train/loss"] + 3 * rows[1]["train/loss"]) / 5
    assert job.column("train/epoch_loss") == pytest.approx([epoch_loss])


def test_a_hook_is_told_only_of_the_events_that_it_names():
    class Listens(sw.Callback):
        @sw.hook(events=["optimizer_step"])
        def on_progress(self, state, event):
            heard.append(event.name)

    heard = []
    run("loop", Job(make_batches([2, 3]), [Listens()]))
    assert heard == ["optimizer_step"] * 2


def test_a_callback_can_ask_for_a_report():
    lengths = []

    def ask(state):
        state.report()
        lengths.append(len(job.rows))

    job = Job(make_batches([2] * 3), [sw.MicrobatchLoss(), callback(on_train_step_end=ask)])
    run("loop", job)
    assert lengths == [0, 1, 2]


@pytest.mark.parametrize(
    ("hook", "misuse", "message"),
    [
        ("on_train_step_end", lambda s: s.gradients, "belongs in on_gradients_ready, not in on_tr"),
        ("on_train_start", lambda s: s.watch("output", print), "belongs in on_run_start"),
        ("on_train_step_end", lambda s: s.skip_step(), "belongs in on_microbatch_start, on_m"),
        ("on_microbatch_end", lambda s: s.skip_step(s.loss, on_device=True), "in on_gradients_r"),
        ("on_gradients_ready", lambda s: s.skip_step(on_device=True), "tensor with one element"),
        ("on_run_start", lambda s: s.watch("grad", print), "read state.gradients"),
        ("on_run_start", lambda s: s.watch("outputs", print), "Did you mean 'output'"),
        ("on_run_start", lambda s: s.watch(print, "output"), "and then a function"),
        ("on_run_start", lambda s: s.watch("output", print, "none.*"), "none"),
        ("on_before_report", lambda s, rows: s.log("key", 1), "add to its rows itself"),
        ("on_report", lambda s, rows: s.report(), "belongs in a hook that can log"),
        ("on_microbatch_end", lambda s: s.log("key", 1, finish=print), "for an Accumulator"),
    ],
)
def test_a_misuse_says_where_the_call_belongs(hook, misuse, message):
    job = Job(make_batches([2]), [sw.MicrobatchLoss(), callback(**{hook: misuse})])
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        run("loop", job)


def test_a_step_cannot_be_skipped_in_evaluation():
    skips = callback(on_microbatch_end=lambda state: state.skip_step(state.phase == "eval"))
    with pytest.raises(RuntimeError, match="belongs in training"):
        run("loop", Job(make_batches([2]), [skips], eval_loader=make_batches([2])))


def test_state_that_was_kept_is_refused_outside_a_hook():
    kept = []
    run("loop", Job(make_batches([2]), [callback(on_gradients_ready=kept.append)]))
    with pytest.raises(RuntimeError, match="no hook is running"):
        kept[0].gradients  # noqa: B018


def test_the_loader_and_the_schedulers_are_found(host):
    schedulers, seen = [], []

    def optimizer_with_scheduler(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        parts = [torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0) for _ in range(2)]
        schedulers.append(torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [1]))
        return optimizer

    class Looks(sw.Callback):
        def on_train_start(self, state):
            seen.append(state.dataloader)

        def on_train_step_end(self, state):
            own = [each for each in state.schedulers if type(each).__name__ != "LambdaLR"]
            seen.append((state.dataloader, own))  # The Hugging Face Trainer has made the other.
            schedulers.append(torch.optim.lr_scheduler.ReduceLROnPlateau(state.optimizers[0]))

    constructor, loader = torch.optim.lr_scheduler.StepLR.__init__, Batches(make_batches([2, 2]))
    other = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)
    run(host, Job(loader, [Looks()], optimizer=optimizer_with_scheduler))
    assert seen == [None, (loader, schedulers[:1]), (loader, schedulers[:2])]
    assert type(other).__init__ is constructor
