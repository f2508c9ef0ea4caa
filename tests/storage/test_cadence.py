"""When saves fall due, on a clock that the test turns."""

import pytest

from stepsafe import BadInput
from stepsafe.storage.cadence import LONGEST_INTERVAL, Cadence, SaveStats
from stepsafe.tasks.specs.job_file import load_job


def saves(step_seconds, steps, stats=None, **rules):
    now, found = [0.0], []
    cadence = Cadence(clock=lambda: now[0], **rules)
    for step in range(1, steps + 1):
        now[0] += step_seconds
        if cadence.due(step):
            found.append(step)
            cadence.saved(stats or SaveStats())
    return found


def test_any_rule_makes_a_save_due():
    assert saves(1, 10, every_steps=4) == [4, 8]
    assert saves(2, 10, every_seconds=5) == [3, 6, 9]
    assert saves(2, 10, every_steps=4, every_seconds=5) == [3, 4, 7, 8]


@pytest.mark.parametrize(("blocked", "background", "stall"), [(0.05, 0, 0), (0.05, 0.3, 0), (2, 1, 0), (0.01, 0, 1)])
def test_saving_stays_within_its_share_without_being_much_rarer(blocked, background, stall):
    stats = SaveStats(last_blocked_seconds=blocked, last_background_cpu_seconds=background, last_stall_seconds=stall)
    *_, before, last = saves(0.25, 8000, stats, overhead=0.02)
    assert 0.01 < (blocked + background + stall) / (0.25 * (last - before)) <= 0.02


def test_a_slow_store_sets_the_pace_so_that_no_save_waits_for_another():
    assert saves(1, 100, SaveStats(last_durable_seconds=40), overhead=0.02) == [1, 41, 81]


def test_the_interval_never_passes_the_ceiling_however_dear_a_save_is():
    first, second, *_ = saves(70, 30, SaveStats(last_blocked_seconds=500), overhead=0.02)
    assert LONGEST_INTERVAL - 70 < 70 * (second - first) <= LONGEST_INTERVAL


def job_with(overhead, folder):
    (folder / "job.yaml").write_text(f"kind: train\nname: x\nrecipe: a.b:c\ncheckpoint: {{overhead: {overhead}}}\n")
    return load_job(folder / "job.yaml")


@pytest.mark.parametrize("written", ["2%", "2 %", "2.0%", "0.02", "2e-2"])
def test_the_overhead_is_a_percentage_or_a_fraction(written, tmp_path):
    assert job_with(written, tmp_path).checkpoint.overhead == 0.02


@pytest.mark.parametrize("written", ["2", "0%", "150%", "little"])
def test_any_other_overhead_is_refused_with_its_line(written, tmp_path):
    with pytest.raises(BadInput, match=r"line 4: checkpoint\.overhead"):
        job_with(written, tmp_path)
