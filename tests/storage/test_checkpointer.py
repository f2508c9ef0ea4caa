"""The order of restore, claim, save, stop and close, with no model in sight."""

import signal
from functools import partial

import pytest

from stepsafe import Paused, Superseded
from stepsafe.storage import CheckpointStore
from stepsafe.storage.attempts import Attempt
from stepsafe.storage.cadence import Cadence
from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.job import Job
from stepsafe.storage.status import read_attempts
from stepsafe.storage.store import Captured
from stepsafe.tasks.stopping import Limits, Stopper
from tests.storage.helpers import damage, save_steps, state_of


@pytest.fixture
def job(url):
    (job := Job(url)).identify("train", {})
    return job


def claimed(job, **options):
    checkpointer = Checkpointer(job, attempt=partial(Attempt.begin, job), **options)
    checkpointer.claim()
    return checkpointer


def capture_of(step):
    return lambda: Captured(state_of(step), log=[{"step": step}])


def test_restoring_leaves_a_live_writer_alone_and_the_claim_catches_up_with_it(job, url):
    loaded, checkpointer, old = [], Checkpointer(job), CheckpointStore(url).writer()
    old.save(1, state_of(1)).result()
    checkpointer.restore(lambda entry: loaded.append(entry.step))
    old.save(2, state_of(2)).result()
    assert checkpointer.claim()
    assert loaded == [1, 2]
    with pytest.raises(Superseded), old:
        old.save(3, state_of(3))
    checkpointer.close(finished=False)


def test_saves_follow_the_checkpoint_that_was_restored(job, url):
    damage(checkpoints := save_steps(url, [1, 2]), 2)
    checkpointer = Checkpointer(job)
    assert checkpointer.restore(checkpointer.checkpoints.read).step == 1
    assert not checkpointer.claim()
    checkpointer.save_now(3, capture_of(3))
    checkpointer.close(finished=False)
    assert checkpoints.steps() == [1, 3]


def test_a_step_is_captured_only_if_it_is_saved(job):
    captured, committed = [], []
    checkpointer = claimed(job, cadence=Cadence(3), stop=Stopper(Limits(max_steps=5)), on_commit=committed.extend)

    def capture(step):
        captured.append(step)
        return capture_of(step)()

    reasons = [checkpointer.step_done(step, partial(capture, step), wanted=step == 1) for step in range(1, 6)]
    checkpointer.close(finished=False)
    assert reasons == [None, None, None, None, "budget"]
    assert captured == [row["step"] for row in committed] == checkpointer.checkpoints.steps() == [1, 3, 5]
    assert read_attempts(job)[0].steps_computed == 5


@pytest.mark.parametrize(
    ("finished", "error", "ended"), [(True, None, "finished"), (False, None, "paused"), (False, KeyError(), "failed")]
)
def test_only_the_caller_says_that_the_work_is_finished(job, finished, error, ended):
    claimed(job).close(finished, error)
    assert [attempt.ended for attempt in read_attempts(job)] == [ended]


@pytest.mark.parametrize("error", [None, Paused("its budget is spent")])
def test_a_signal_that_nobody_heeded_is_raised_at_the_end_and_only_once(job, error):
    checkpointer = claimed(job, stop=Stopper())
    signal.raise_signal(signal.SIGINT)
    with pytest.raises(Paused, match="it got a signal"):
        checkpointer.close(error is None, error)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    later = claimed(job, stop=Stopper())
    assert later.should_stop() is None
    later.close(finished=True)
