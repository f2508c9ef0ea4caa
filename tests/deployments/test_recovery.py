"""Deployed jobs come back by themselves, and end with the bytes of an undisturbed run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deployments import scenarios
from tests.deployments.steered import undisturbed
from tests.support.stack import Stack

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
@pytest.mark.timeout(1500)
def test_recovery_times_at_the_defaults(tmp_path, s3_url, subtests):
    with Stack(tmp_path, settings={}) as stack:
        stack.start_server()
        stack.start_worker()
        flow, worker = side_by_side(
            subtests,
            (scenarios.flow_killed_then_terminated, stack, tmp_path),
            (scenarios.worker_terminated_then_machine_lost, stack, tmp_path, s3_url),
        )
    print({fault: round(seconds) for fault, seconds in (flow | worker).items()})
    assert max(flow.values()) < 90
    assert max(worker.values()) < 240


@pytest.mark.slow
def test_a_scheduled_run_outlives_its_lease(tmp_path):
    with Stack(tmp_path) as stack:
        stack.start_server()
        stack.start_worker()
        scenarios.server_restarts(stack, tmp_path, outlast_lease=True)
