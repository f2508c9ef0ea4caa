"""Workers of unequal speed that come and go. Each is a real process, with no Prefect."""

import pytest

from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps, done_batches
from stepsafe.tasks.generation.job import run_share
from stepsafe.tasks.generation.preparation import prepare
from stepsafe.tasks.generation.team import Share
from stepsafe.tasks.progress import listening
from tests.support.processes import start, wait_until
from tests.tasks.generation.jobs import InProcessRunner
from tests.tasks.generation.test_jobs import status


def work(jobs, index, of=2, hold=None):
    """With `hold`, it stands still in its third step until that file exists."""
    heard = []

    def stand_still(progress):
        heard.append(progress)
        if hold and len(heard) == 3:
            wait_until(hold.exists)

    with listening(stand_still), InProcessRunner([]) as runner:
        run_share(jobs.spec(), runner, Share(index=index, of=of, run_id="parent"))


@pytest.fixture
def planned(ddpm_jobs):
    ddpm_jobs.defaults |= {"count": 12, "checkpoint": {"every_steps": 1}}
    ddpm_jobs.run(name="alone")
    with InProcessRunner([]) as runner:
        prepare(ddpm_jobs.spec(), Job(ddpm_jobs.path), runner, is_spread=True)
    return ddpm_jobs


def steps_by_worker(jobs):
    return [(attempt.worker, attempt.steps_computed) for attempt in status(jobs).attempts]


@pytest.mark.parametrize("fate", ["goes on", "is killed"])
def test_a_quick_worker_takes_a_slow_ones_batches_and_resumes_a_lost_one(fate, planned, tmp_path):
    job, hold = Job(planned.path), tmp_path / "hold"
    slow = start(work, planned, 0, hold=hold)
    wait_until(lambda: committed_steps(job) == 2)
    quick = start(work, planned, 1)
    wait_until(lambda: len(done_batches(job)) == 5)
    if fate == "goes on":
        hold.touch()
        slow.result()
    else:
        slow.kill()
    quick.result()
    assert steps_by_worker(planned)[1] == (1, 20 if fate == "goes on" else 22)
    planned.run()
    assert (planned.calls, planned.files()) == ([], planned.files("alone"))


def test_a_worker_that_comes_when_all_is_done_loads_nothing(planned):
    work(planned, 2, of=3)
    work(planned, 0, of=3)
    assert steps_by_worker(planned) == [(2, 24)]
