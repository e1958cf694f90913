"""What failing ranks learn of each other, whichever of them come, and in whatever order."""

import operator
import pickle
import random

import pytest
import torch
import torch.distributed as dist

import stepwatch as sw
from stepwatch.distributed.mailbox import Mailbox
from stepwatch.integrations.loop import LoopAdapter
from tests.support.ranks import on_ranks


class CountingStore:
    def __init__(self, store):
        self.store, self.calls = store, 0

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self.store, name)


def mailboxes(size):
    store = dist.HashStore()
    stores = [CountingStore(store) for _ in range(size)]
    return [Mailbox(each, rank, size) for rank, each in enumerate(stores)], stores


@pytest.mark.parametrize("size", [2, 3, 5, 8, 1000])
def test_the_last_rank_to_come_gets_the_values_of_those_that_gave_up(size):
    boxes, stores = mailboxes(size)
    order = random.Random(size).sample(range(size), size)
    *early, last = [boxes[rank].reduce([rank], operator.add, -1) for rank in order]
    assert early == [None] * (size - 1) and last == list(range(size))
    assert max(store.calls for store in stores) <= 10 * (size.bit_length() + 1)
    assert [box.is_lowest() for box in boxes] == [True] + [False] * (size - 1)


@pytest.mark.parametrize("dead", [0, 3, 6, 10])
def test_a_dead_rank_is_named_and_the_first_causes_survive_it(dead):
    boxes, _ = mailboxes(11)
    boxes[dead].tell("the cause", "first")
    living = [rank for rank in range(11) if rank != dead]
    for rank in living:
        boxes[rank].tell(f"echo {max(rank, 2)}", rank)
        assert boxes[rank].reduce(1, operator.add, -1) is None
    speaker = boxes[living[0]]
    assert speaker.is_lowest() and speaker.absentee() == dead
    first, echo, *others = speaker.causes()
    assert first == ("first", dead, 1) and len(others) == 6
    assert echo == (living[0], living[0], sum(rank <= 2 for rank in living))


def test_a_value_may_be_larger_than_a_message_to_the_store():
    box = Mailbox(dist.TCPStore("127.0.0.1", 0, is_master=True), 0, 2)
    box.put("large", value := random.randbytes(9 * 2**20))
    assert box.get("large") == value


class Remembers(sw.Callback):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def on_train_step_end(self, state):
        state.log("rank", state.ranks.rank)
        state.log(f"only/{state.ranks.rank}", state.step)


class Rows(list):
    every_rank, write = True, list.extend

    def close(self):
        pass


def _fail_and_save(rank):
    found = []
    for value in 7, rank:
        model, rows = torch.nn.Linear(1, 1), Rows()
        optimizer = torch.optim.SGD(model.parameters())
        loop = LoopAdapter([Remembers(value)], model=model, optimizer=optimizer, sinks=[rows])
        with pytest.raises(OSError) as caught, loop:
            for step in loop.epoch(range(5)):
                if step == 2 + rank % 2:
                    raise OSError(f"kind {rank % 2}")
                model(torch.ones(1)).sum().backward()
                optimizer.step()
        for each in pickle.loads(pickle.dumps(loop._host._last_state)), loop.state_dict():
            assert type(each["ranks"]) is list
            found.append([share["Remembers"]["state"]["value"] for share in each["ranks"]])
        (note,) = caught.value.__notes__
        assert note.endswith(f"failed with OSError: kind {1 - rank % 2}")
        only = [{f"only/{other}": step for other in range(5)} for step in (1, 2)]
        assert rows == [{"step": step, "rank": 2, **only[step - 1]} for step in (1, 2)]
    return found


def test_five_failing_ranks_get_the_rows_that_all_finished_and_each_others_state():
    assert on_ranks(5, _fail_and_save) == [[[7] * 5] * 2 + [list(range(5))] * 2] * 5
