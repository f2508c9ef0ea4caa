"""Hung processes are ended, and slow ones are not."""

import math
import threading
from functools import partial

import pytest

from stepsafe.storage.attempts import request_stop
from stepsafe.storage.errors import JobFailed, Paused
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.tasks.options import Budget, Liveness
from stepsafe.tasks.process import watchdog
from stepsafe.tasks.process.runner import DirectRunner
from stepsafe.tasks.process.watchdog import LEAST_AUTO, OUTSIDE_STEPS, Limit, Stalls, Watchdog
from stepsafe.tasks.progress import Progress, listening
from tests.support.stack import alive
from tests.tasks.process.conftest import CHILD


def run(job, liveness, budget=None, retries=0, **how):
    with DirectRunner() as runner:
        runner.look_after(job.url, liveness, budget or Budget())
        work = partial(runner.supervisor().call, f"{CHILD}:steps", url=job.url, **how)
        runner.run_task("work", work, job=Job(job.url), retries=retries)


def endings(job):
    return [attempt.ended for attempt in job_status(job).attempts]


@pytest.mark.parametrize("how", ["asleep", "holding the GIL", "frozen"])
def test_a_hung_process_is_ended_and_its_place_recorded(job, how):
    with pytest.raises(JobFailed, match=r"hung for .* in step 3"):
        run(job, Liveness(stall_timeout=0.7), third=how)
    status = job_status(job)
    (attempt,) = status.attempts
    assert (status.state, attempt.ended, attempt.steps_computed) == ("interrupted", "stalled", 2)
    assert "child_functions.py:" in attempt.error
    assert attempt.error.endswith(" in stand_still")
    assert not alive(attempt.process["pid"])


def test_a_healthy_step_gets_twice_the_time_after_each_stall_also_in_the_next_run(job):
    liveness = Liveness(stall_timeout=0.8)
    for _ in range(2):
        with pytest.raises(JobFailed):
            run(job, liveness, third=2.5)
    run(job, liveness, third=2.5)
    assert endings(job) == ["stalled", "stalled", "finished"]


def test_loading_and_the_work_after_the_loop_are_not_timed_as_steps(job):
    run(job, Liveness(stall_timeout=0.7), loading=1.5, afterwards=1.5)
    assert endings(job) == ["finished"]


def test_a_hang_in_loading_has_a_limit_of_its_own(job, monkeypatch):
    monkeypatch.setattr(watchdog, "OUTSIDE_STEPS", Limit(3, math.inf))
    with pytest.raises(JobFailed, match=r"the start of `steps`.*in stand_still"):
        run(job, Liveness(), loading="asleep")
    assert endings(job) == ["stalled"]


@pytest.mark.parametrize("reason", ["stop", "budget"])
def test_a_pause_ends_a_hung_process_even_with_no_watchdog(job, reason):
    def stop_in_the_third_step(progress):
        if reason == "stop" and progress.step == 2:
            threading.Timer(0.3, request_stop, [job]).start()

    budget = Budget(max_time=3 if reason == "budget" else None)
    with listening(stop_in_the_third_step), pytest.raises(Paused, match="in stand_still") as caught:
        run(job, Liveness(stall_timeout="off", grace=2), budget, third="frozen")
    assert (caught.value.reason, caught.value.exit_status) == (reason, 0)
    assert (job_status(job).state, endings(job)) == ("paused", ["stalled"])


def test_an_earlier_runs_stop_ends_nothing(job):
    request_stop(job)
    run(job, Liveness(grace=0.2), third=2)
    assert endings(job) == ["finished"]


class Clock:
    """Runs a watchdog through hours."""

    def __init__(self, monkeypatch, liveness):
        self.now = self.used = 0.0
        monkeypatch.setattr(watchdog.time, "monotonic", lambda: self.now)
        self.watchdog = Watchdog(liveness, Stalls(), lambda: self.used)

    def wait(self, seconds, busy=False):
        """Returns after how long it stalled, if it did."""
        for second in range(1, seconds + 1):
            self.now, self.used = self.now + 1, self.used + (1 if busy else 0.02)
            self.watchdog.tick()
            if self.watchdog.has_stalled:
                return second
        return None

    def steps(self, *seconds):
        self.watchdog.heard(Progress(0, None))
        for step, each in enumerate(seconds, 1):
            assert self.wait(each, busy=True) is None
            self.watchdog.heard(Progress(step, None))


@pytest.mark.parametrize(
    ("liveness", "steps", "busy", "limit"),
    [
        (Liveness(), [1800, 1, 1], False, LEAST_AUTO.idle),
        (Liveness(), [1800, 1, 1], True, LEAST_AUTO.busy),
        (Liveness(), [1, 1, 300], False, 3000),
        (Liveness(), [], True, OUTSIDE_STEPS.busy),
        (Liveness(least_stall_timeout=600), [1, 1], False, 600),
        (Liveness(stall_timeout=5), [], True, 5),
        (Liveness(stall_timeout="off"), [1, 1], False, None),
    ],
)
def test_the_limit(monkeypatch, liveness, steps, busy, limit):
    clock = Clock(monkeypatch, liveness)
    clock.steps(*steps)
    assert clock.wait(5000, busy) == limit


def test_waiting_for_the_store_and_a_suspended_machine_do_not_count(monkeypatch):
    clock = Clock(monkeypatch, Liveness(stall_timeout=5))
    clock.steps(1, 1)
    clock.now += 3600
    assert clock.wait(1) is None
    clock.watchdog.excuse(40)
    assert clock.wait(100) == 45


def test_a_budget_waits_for_a_long_step_and_for_real_work_after_the_loop(monkeypatch):
    clock = Clock(monkeypatch, Liveness())
    clock.steps(100, 100)
    clock.wait(150)
    assert not clock.watchdog.holds_up("budget")
    clock.watchdog.heard(Progress(3, 3, last=True))
    clock.wait(300, busy=True)
    assert (clock.watchdog.holds_up("budget"), clock.watchdog.holds_up("stop")) == (False, True)
