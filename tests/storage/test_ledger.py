"""Where the time went, for timelines that can be added up in the head."""

import pytest

from stepsafe.storage.ledger import AttemptRecord
from stepsafe.storage.status import JobStatus


def attempt(number, launched, resumed_from, steps, ended, *, until=None, saving=0.0, lane=(0, 1), **fields):
    """It starts for 10 s, and then each step takes 1 s."""
    first = launched + 10
    stepped = first + steps + saving
    times = {"launched": launched, "stepping_from": first, "stepped": stepped if steps else None} | fields
    process = {"host": "far", "pid": number, "born": 0, "namespace": None}
    return AttemptRecord(
        number, resumed_from, first - 1, until or stepped, process, list(lane), {}, steps, saving, ended, **times
    )


def status(step, *attempts, state="paused"):
    return JobStatus("url", "name", "train", state, step, 1000, list(attempts), [], {}, None).to_json()


def seconds(useful=0, redone=0, saving=0, starting=0, waiting=0):
    return pytest.approx(locals())


def test_a_kill_a_hang_and_a_pause():
    found = status(
        300,
        attempt(1, 1000, 0, 120, "killed", saving=5, until=1135.5),
        attempt(2, 1140, 100, 110, "stalled", until=1320),
        attempt(3, 1322, 200, 50, "paused", until=1384, flushing_seconds=2),
        attempt(4, 90_000, 250, 50, "paused", saving=10),
    )
    assert found["seconds"] == seconds(useful=300, redone=30.5, saving=17, starting=40, waiting=4.5 + 62)
    assert found["goodput"] == pytest.approx(300 / (1384 - 1000 + 70), abs=1e-4)
    assert found["eta_seconds"] == 700 * 1.2


def test_steps_that_were_saved_after_a_lost_machines_last_heartbeat_were_useful():
    found = status(60, attempt(1, 1000, 0, 48, "killed"), attempt(2, 1100, 50, 10, "finished"), state="finished")
    assert (found["seconds"], found["eta_seconds"]) == (seconds(useful=60, starting=20, waiting=40), 0)


def test_a_process_that_wakes_after_its_replacement_adds_no_time():
    found = status(
        50, attempt(1, 1000, 0, 20, "superseded", until=2000), attempt(2, 1040, 20, 30, "finished"), state="finished"
    )
    assert sum(found["seconds"].values()) == 80


def test_a_hang_that_stop_ended_is_followed_by_no_waiting():
    found = status(20, attempt(1, 1000, 0, 10, "stalled", then_paused=True), attempt(2, 9000, 10, 10, "paused"))
    assert found["seconds"] == seconds(useful=20, starting=20)


def test_lanes_share_what_is_left():
    lanes = [attempt(1 + index, 1000, 0, 100, "paused", lane=(index, 2)) for index in range(2)]
    assert status(200, *lanes)["eta_seconds"] == 400


def test_an_attempt_of_release_0_1_counts_from_its_claim():
    old = attempt(1, 1000, 0, 10, "paused", saving=1, stepping_from=None, stepped=None)
    old.launched = None
    assert status(10, old)["seconds"] == seconds(useful=11, saving=1)


def test_a_job_that_has_not_run_has_no_figures():
    assert [status(0)[key] for key in ("goodput", "eta_seconds")] == [None, None]
