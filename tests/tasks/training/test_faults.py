"""Real signals to real processes."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.tasks.inputs.user_code import load_function
from stepsafe.tasks.progress import listening
from tests.support.command import ROOT, invoke
from tests.support.processes import start, wait_until
from tests.tasks.training.loops import damage, die_after_writes, result, train, warnings_in

pytestmark = pytest.mark.e2e


def example(url, every_steps, workers=0, fault=None, at=None):
    torch.set_num_threads(1)

    def strike(progress):
        if progress.step == at and fault == "save":
            die_after_writes(run.job.files, 1)
        elif progress.step == at:
            os.killpg(0, fault)

    with listening(strike), stepsafe.Run(url, every_steps=every_steps) as run:
        load_function(f"{ROOT}/examples/own-loop.py:train")(run, total_steps=6, workers=workers)


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_the_example_is_exact_after_every_fault(store, tmp_path, request):
    url = tmp_path / "job" if store == "disk" else request.getfixturevalue("s3_url")
    example(tmp_path / "undisturbed", every_steps=100)
    for step in range(1, 7):
        if step == 3:
            assert start(example, url, 1, fault="save", at=2).wait() == -signal.SIGKILL
        if step == 4:
            with pytest.raises(stepsafe.Paused):
                start(example, url, 100, fault=signal.SIGTERM, at=3).result()
        assert start(example, url, 1 + step % 2, step % 3, signal.SIGKILL, step).wait() == -signal.SIGKILL
    example(url, every_steps=4)
    assert result(url) == result(tmp_path / "undisturbed")
    assert job_status(Job(url)).preemptions == 8


def test_a_kill_inside_every_step_changes_nothing(url, undisturbed):
    for index in range(8):
        process = start(train, url, {"every_steps": 1 + index % 3}, workers=index % 3, fault=("kill", index))
        assert process.wait() == -signal.SIGKILL
    train(url)
    assert result(url) == undisturbed
    assert [json.loads(line) for line in (url / "metrics.jsonl").read_text().splitlines()] == undisturbed["log"]


@pytest.mark.parametrize("writes", [1, 2, 3, 4])
def test_a_kill_after_each_write_of_a_save_resumes_from_what_was_committed(url, undisturbed, writes):
    with pytest.raises(stepsafe.Paused):
        train(url, {"max_steps": 2})
    # The marker, the data, the metrics, the manifest.
    assert start(train, url, {"every_steps": 4}, fault=("save", 3, 0, writes)).wait() == -signal.SIGKILL
    (next(url.glob("state-*/streams/main/manifests")) / ".stray.tmp").write_text("half a manifest")
    assert min(train(url)) == (4 if writes == 4 else 2)
    assert result(url) == undisturbed


def test_sigterm_to_the_whole_group_spares_the_workers_and_saves_that_step(url, undisturbed):
    with pytest.raises(stepsafe.Paused) as caught:
        start(train, url, {"every_steps": 100}, workers=2, fault=("term group", 2)).result()
    assert (caught.value.completed_steps, caught.value.exit_status) == (3, 75)
    assert CheckpointStore(url).steps() == [3]
    train(url)
    assert result(url) == undisturbed


def test_a_damaged_newest_checkpoint_is_passed_over_with_a_warning(url, undisturbed, caplog):
    with pytest.raises(stepsafe.Paused):
        train(url, {"max_steps": 4})
    damage(url, 4)
    assert min(train(url)) == 2
    assert "Skipping step 4" in warnings_in(caplog)
    assert result(url) == undisturbed


def until_told(url, gate):
    with stepsafe.Run(url, every_steps=1) as run:
        run.track(counts=(counts := {"steps": 0}))
        for step in run.steps(10**9):
            counts["steps"] += 1
            if step.index == 2:
                wait_until(Path(gate).exists)


def test_the_stop_command_saves_and_pauses(url, tmp_path):
    process = start(until_told, url, tmp_path)
    wait_until(CheckpointStore(url).steps)
    assert invoke("stop", url).returncode == 0
    with pytest.raises(stepsafe.Paused) as caught:
        process.result()
    assert (caught.value.reason, caught.value.exit_status) == ("stop", 0)
    assert CheckpointStore(url).load().state["counts"] == {"steps": caught.value.completed_steps}
    assert job_status(Job(url)).state == "paused"
    assert "not running" in invoke("stop", url).stdout


def test_a_takeover_goes_on_from_what_was_saved_up_to_its_claim(url, tmp_path):
    old = start(until_told, url, tmp_path / "gate")
    store = CheckpointStore(url)
    wait_until(lambda: 2 in store.steps())
    with pytest.raises(stepsafe.Paused), stepsafe.Run(url, max_steps=1) as run:  # noqa: PT012
        run.track(counts=(counts := {"steps": 0}))
        assert counts == {"steps": 2}
        (tmp_path / "gate").touch()
        wait_until(lambda: store.steps()[-1] > 4)
        for step in run.steps(10**9):
            assert step.index == counts["steps"] > 4
            counts["steps"] += 1
    with pytest.raises(stepsafe.Superseded):
        old.result()
    assert store.load().state["counts"] == counts
