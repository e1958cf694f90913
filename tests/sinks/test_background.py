"""The queue and its thread, against a tracker that the test holds up or breaks."""

import math
import pickle
import threading

import pytest

from stepwatch.sinks.background import BackgroundSink


class Tracker:
    def __init__(self):
        self.rows = []
        self.refused_steps = set()
        self.entered = threading.Semaphore(0)
        self.may_answer = threading.Event()
        self.releases = 0

    def send(self, rows, wall_time):
        self.entered.release()
        self.may_answer.wait()
        if rows[0]["step"] in self.refused_steps:
            raise ConnectionError("server is down")
        self.rows += rows

    def release(self):
        self.releases += 1


class Sink(BackgroundSink):
    def __init__(self, tracker, max_queued_values=1000, close_timeout=math.inf):
        super().__init__(max_queued_values=max_queued_values, close_timeout=close_timeout)
        self.tracker = tracker

    def _destination(self):
        return self.tracker


@pytest.fixture
def tracker():
    tracker = Tracker()
    yield tracker
    tracker.may_answer.set()


def rows(*steps):
    return [{"step": step, "loss": 1.0} for step in steps]


def test_writes_do_not_wait_and_closing_drains(tracker):
    threads = set(threading.enumerate())
    sink = Sink(tracker)
    for step in range(100):
        batch = rows(step)
        sink.write(batch)
        batch[0].clear()
    assert tracker.rows == []
    tracker.may_answer.set()
    sink.close()
    assert tracker.rows == rows(*range(100))
    assert tracker.releases == 1
    assert set(threading.enumerate()) <= threads


def test_a_full_queue_drops_the_oldest_rows_and_says_so(tracker):
    sink = Sink(tracker, max_queued_values=4)
    sink.write(rows(1))
    tracker.entered.acquire()
    sink.write(rows(2))
    sink.write(rows(3))
    with pytest.raises(RuntimeError, match=r"1 row of step 2 .*max_queued_values"):
        sink.write(rows(4))
    sink.write(rows(5, 6, 7))
    tracker.may_answer.set()
    with pytest.raises(RuntimeError, match="3 rows from steps 2 to 4"):
        sink.close()
    assert tracker.rows == rows(1, 5, 6, 7)


def test_a_failure_is_raised_and_later_rows_still_arrive(tracker):
    tracker.refused_steps = {1}
    sink = Sink(tracker)
    sink.write(rows(1, 2))
    sink.write(rows(3))
    tracker.may_answer.set()
    tracker.entered.acquire()
    tracker.entered.acquire()
    with pytest.raises(RuntimeError, match=r"2 rows from steps 1 to 2 .*server is down") as raised:
        sink.write(rows(4))
    assert isinstance(raised.value.__cause__, ConnectionError)
    with pytest.raises(RuntimeError, match="2 rows from steps 1 to 2"):
        sink.close()
    sink.write(rows(5))
    sink.close()
    assert tracker.rows == rows(3, 4, 5)


def test_a_failure_to_release_is_raised(tracker):
    def release():
        raise OSError("disk full")

    tracker.release = release
    tracker.may_answer.set()
    sink = Sink(tracker)
    sink.write(rows(1))
    with pytest.raises(RuntimeError, match="disk full"):
        sink.close()


def test_closing_gives_up_on_a_tracker_that_hangs(tracker):
    sink = Sink(tracker, close_timeout=0.01)
    sink.write(rows(1))
    sink.write(rows(2, 3))
    with pytest.raises(RuntimeError, match=r"3 rows from steps 1 to 3 .*close_timeout"):
        sink.close()


def test_a_sink_in_use_can_be_pickled(tracker):
    tracker.may_answer.set()
    sink = Sink(tracker)
    sink.write(rows(1))
    sink.tracker = None
    copy = pickle.loads(pickle.dumps(sink))
    sink.close()
    copy.tracker = tracker
    copy.write(rows(2))
    copy.close()
    assert tracker.rows == rows(1, 2)


@pytest.mark.parametrize(
    "limit", [{"max_queued_values": 0}, {"close_timeout": math.nan}, {"close_timeout": "5"}]
)
def test_refuses_bad_limits(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        Sink(None, **limit)
