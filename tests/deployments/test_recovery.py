"""Deployed jobs come back by themselves, and end with the bytes of an undisturbed run."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deployments import scenarios
from tests.deployments.steered import SteeredJob, undisturbed
from tests.support import s3
from tests.support.stack import OUR_WORKER, STOCK_WORKER, Stack

pytestmark = pytest.mark.e2e


def side_by_side(subtests, *calls):
    """Each call is a function and its arguments. One that fails is reported by name, and stops no other.

    A call may return a check, which is made once all the calls have ended.
    """
    undisturbed()
    results = []
    with ThreadPoolExecutor(len(calls)) as pool:
        for call, future in [(call, pool.submit(*call)) for call in calls]:
            with subtests.test(call[0].__name__):
                results.append(future.result())
    for later_check in filter(callable, results):
        with subtests.test(later_check.__name__):
            later_check()
    return results


on_both_workers = pytest.mark.parametrize(
    "hasty_stack",
    [(*OUR_WORKER, "--lost-after", "20s"), pytest.param(STOCK_WORKER, marks=pytest.mark.slow)],
    ids=["ours", "stock"],
    indirect=True,
)


@on_both_workers
def test_each_kind_of_ending(s3_url, hasty_stack, tmp_path, subtests):
    side_by_side(
        subtests,
        (scenarios.flow_killed_then_terminated, hasty_stack, tmp_path),
        (scenarios.worker_terminated_then_machine_lost, hasty_stack, tmp_path, s3_url),
        (scenarios.cancel_saves, hasty_stack, tmp_path),
        (scenarios.failure_is_bounded_told_and_mended, hasty_stack, tmp_path),
    )


@pytest.mark.slow
@pytest.mark.timeout(1200)
@on_both_workers
def test_repeated_kills_rival_runs_and_schedules(hasty_stack, tmp_path, subtests):
    side_by_side(
        subtests,
        (scenarios.frozen_run_wakes_after_its_replacement, hasty_stack, tmp_path),
        (scenarios.a_second_run_takes_the_job_over, hasty_stack, tmp_path),
        (scenarios.kills_without_progress_are_bounded, hasty_stack, tmp_path),
        (scenarios.crash_at_start_up_is_bounded, hasty_stack, tmp_path),
        (scenarios.preemption_while_loading_is_no_failure, hasty_stack, tmp_path),
        (scenarios.schedule_carries_a_job_over_three_budgets, hasty_stack, tmp_path),
    )


@pytest.mark.slow
def test_double_starts_false_alarms_and_a_cancel_of_a_frozen_job(tmp_path, postgres, subtests):
    with Stack(tmp_path, worker=(*OUR_WORKER, "--lost-after", "1h")) as stack:
        stack.start_server(postgres)
        stack.start_worker()
        side_by_side(
            subtests,
            (scenarios.a_living_run_that_was_taken_for_lost_goes_on, stack, tmp_path),
            (scenarios.cancel_ends_a_frozen_job, stack, tmp_path),
        )
        scenarios.a_run_that_starts_twice_ends_once(stack, tmp_path)


BOUNDS = {
    OUR_WORKER: {
        "SIGKILL of the child": 2,
        "a hang": 15,
        "SIGKILL of the flow": 20,
        "SIGTERM of the flow": 20,
        "SIGTERM of the worker": 30,
        "SIGKILL of worker and flow": 60,
    },
    STOCK_WORKER: {
        "SIGKILL of the flow": 90,
        "SIGTERM of the flow": 90,
        "SIGTERM of the worker": 240,
        "SIGKILL of worker and flow": 240,
    },
}


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.timed
@pytest.mark.parametrize("worker", [OUR_WORKER, STOCK_WORKER], ids=["ours", "stock"])
def test_recovery_times_at_the_defaults(tmp_path, s3_url, worker, monkeypatch):
    monkeypatch.delenv("STEPSAFE_SPARE")
    with Stack(tmp_path, settings={}, worker=worker) as stack:
        stack.start_server()
        stack.start_worker()
        seconds = scenarios.child_killed_then_hung(stack, tmp_path) if worker == OUR_WORKER else {}
        seconds |= scenarios.flow_killed_then_terminated(stack, tmp_path)
        seconds |= scenarios.worker_terminated_then_machine_lost(stack, tmp_path, s3_url)
    print({fault: round(each, 1) for fault, each in seconds.items()})
    assert {fault: each for fault, each in seconds.items() if each > BOUNDS[worker][fault]} == {}


@pytest.mark.slow
def test_an_outage_of_the_server_restarts_no_healthy_job(tmp_path):
    with Stack(tmp_path, settings={}, worker=OUR_WORKER) as stack:
        stack.start_server()
        stack.start_worker()
        assert "Crashed" not in scenarios.server_is_away_for_long(stack, tmp_path, 40)
        scenarios.server_is_away_for_long(stack, tmp_path, 150)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_deployed_job_outlasts_ten_minutes_with_its_s3_server_dead(tmp_path, monkeypatch):
    (data := tmp_path / "s3").mkdir()
    ports = s3.free_ports()
    with Stack(tmp_path, settings={}, worker=OUR_WORKER) as stack:
        with s3.s3_server(data, ports) as endpoint:
            for name, value in s3.environment(endpoint).items():
                monkeypatch.setenv(name, value)
            stack.start_server()
            stack.start_worker()
            job = SteeredJob(tmp_path, "patient", store=f"s3://{s3.BUCKET}/runs", holds=[7], retries=0)
            run_id = job.deploy(stack, "--run")["flow_run_id"]
            job.reach(7, saved=5)
        back_at = time.monotonic() + 600
        job.release(7)
        job.reach(19)
        time.sleep(back_at - time.monotonic())
        with s3.s3_server(data, ports):
            assert stack.ending(run_id)["name"] == "Completed"
            job.assert_same_as_undisturbed()
            assert (job.resumed_from(), stack.run(run_id)["run_count"]) == ([0], 1)
            assert job.status().to_json()["seconds"]["saving"] > 590


@pytest.mark.slow
def test_a_scheduled_run_outlives_its_lease(tmp_path):
    with Stack(tmp_path) as stack:
        stack.start_server()
        stack.start_worker()
        scenarios.server_restarts(stack, tmp_path, outlast_lease=True)
