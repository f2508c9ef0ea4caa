import datetime
import time
import zoneinfo
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepsafe.storage.errors import AttemptFailed, BadInput, JobFailed
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks.process.runner import DirectRunner
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.specs.base import BudgetSpec
from stepsafe.tasks.stopping import Limits, limits_for, next_time_of_day
from tests.support.processes import wait_until


def commit(job, step):
    with CheckpointStore(job).writer() as writer:
        writer.save(step, {"step": step})


@pytest.fixture
def runner(monkeypatch):
    """Its waits between tries are noted in `delays`, and skipped."""
    runner = DirectRunner()
    runner.delays = []
    monkeypatch.setattr(runner.stopping, "wait", runner.delays.append)
    return runner


def test_failures_without_progress_are_bounded_and_wait_at_most_30_seconds(runner, job):
    def compute_but_never_save():
        report(Progress(1, 9))
        raise AttemptFailed("out of luck")

    with pytest.raises(JobFailed, match=r"8 times in a row with no progress.*out of luck"):
        runner.run_task("train", compute_but_never_save, job=job, retries=7)
    assert runner.delays == [0, 1, 2, 4, 8, 16, 30, 30]


def test_a_task_that_progresses_survives_any_number_of_failures(runner, job):
    def save_one_step_and_die():
        step = len(runner.delays)
        report(Progress(step, 10))
        commit(job, step)
        if step < 10:
            raise AttemptFailed("preempted")
        return "done"

    assert runner.run_task("train", save_one_step_and_die, job=job, retries=0) == "done"


def test_an_earlier_tasks_progress_and_bad_input_earn_no_retry(runner, job):
    def fail(error):
        raise error

    runner.run_task("train", lambda: commit(job, 5), job=job, retries=0)
    with pytest.raises(JobFailed, match="failed once"):
        runner.run_task("sample", lambda: fail(AttemptFailed("no")), job=job, retries=0)
    with pytest.raises(BadInput):
        runner.run_task("export", lambda: fail(BadInput("no")), job=job, retries=3)
    assert len(runner.delays) == 3


def test_a_budget_belongs_to_one_run(job):
    budget = BudgetSpec(max_steps=8, max_time="1h").options()
    commit(job, 2)
    first = limits_for(job, budget, "tonight")
    commit(job, 7)
    assert limits_for(job, budget, "tonight") == Limits(3, pytest.approx(first.deadline, abs=0.1))
    commit(job, 11)
    assert limits_for(job, budget, "tonight").max_steps == 0
    tomorrow = limits_for(job, budget, "tomorrow")
    assert tomorrow.max_steps == 8
    assert tomorrow.deadline > first.deadline


def test_setting_the_clock_moves_a_time_of_day_but_not_a_duration(job, monkeypatch):
    def limits(**budget):
        return limits_for(job, BudgetSpec(**budget).options(), "tonight")

    an_hour, an_instant, until_seven = limits(max_time="1h"), limits(max_time=0.001), limits(stop_at="07:00")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 2 * 86400)
    assert not an_hour.reached(0)
    assert until_seven.reached(0)

    monkeypatch.setattr(time, "time", lambda: now - 86400)
    wait_until(lambda: an_instant.reached(0))
    assert limits(max_time="1h").deadline <= time.monotonic() + 3600


@pytest.mark.parametrize(
    ("began", "hours"),
    [("2026-06-01 22:00", 9), ("2026-06-01 06:00", 1), ("2026-06-01 07:00", 24), ("2026-03-28 22:00", 8)],
)
def test_stop_at_is_the_next_such_time_even_when_the_clocks_change(began, hours):
    start = datetime.datetime.fromisoformat(began).replace(tzinfo=zoneinfo.ZoneInfo("Europe/Paris")).timestamp()
    assert next_time_of_day("07:00 Europe/Paris", start) - start == hours * 3600


def test_another_threads_steps_earn_no_retry(runner, job):
    def fail_while_another_device_works():
        step = len(runner.delays)
        with ThreadPoolExecutor() as other:
            other.submit(report, Progress(step, 9)).result()
        commit(job, min(step, 9))
        raise AttemptFailed("no driver")

    with pytest.raises(JobFailed, match="3 times in a row"):
        runner.run_task("load", fail_while_another_device_works, job=job, retries=2)
    assert len(runner.delays) == 3
