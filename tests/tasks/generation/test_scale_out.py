"""Several devices and several workers give the bytes of one, whatever is killed."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stepsafe.storage.errors import Paused
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.tasks.generation.job import run_generation
from stepsafe.tasks.process.runner import DirectRunner
from tests.support import tiny
from tests.support.processes import wait_until
from tests.support.stack import SHORT_WINDOWS, Stack, eventually, outwait_cancel

pytestmark = pytest.mark.e2e


@pytest.fixture(autouse=True)
def _one_thread_everywhere(monkeypatch):
    """The number of threads changes low bits, and the reference runs in this process."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def attempts(jobs):
    job = Job(jobs.path)
    return job_status(job, with_outputs=False).attempts if job.identity() else []


def workers_of(stack, parent):
    runs = stack.call("POST", "/flow_runs/filter", {})
    ours = [run for run in runs if (run["parameters"].get("share") or {}).get("run_id") == parent]
    return sorted(ours, key=lambda run: run["parameters"]["share"]["index"])


@pytest.mark.slow
def test_two_devices_share_a_budget_and_the_batches(ddpm_jobs):
    def run(**fields):
        with DirectRunner() as runner:
            run_generation(ddpm_jobs.spec(count=40, resources={"devices": ["cpu", "cpu"]}, **fields), runner)

    with pytest.raises(Paused) as paused:
        run(budget={"max_steps": 11})
    assert paused.value.completed_steps == 11
    assert sorted((attempt.lane, attempt.steps_computed) for attempt in attempts(ddpm_jobs)) == [
        ([0, 2], 6),
        ([1, 2], 5),
    ]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, retries=1)
        os.kill(wait_until(lambda: attempts(ddpm_jobs)[2:])[0].process["pid"], signal.SIGKILL)
        running.result()
    ddpm_jobs.run(name="alone", count=40)
    assert ddpm_jobs.files() == ddpm_jobs.files("alone")
    assert "killed" in [attempt.ended for attempt in attempts(ddpm_jobs)]


@pytest.mark.slow
def test_200_items_on_two_workers_with_one_worker_and_the_parent_killed(ddpm_jobs, tmp_path, monkeypatch):
    for name, value in SHORT_WINDOWS.items():
        monkeypatch.setenv(name, value)
    fields = {"count": 200, "batch_size": 5, "steps": 40}  # enough that the killed worker is back in time to help
    with Stack(tmp_path) as stack:
        stack.start_server()
        stack.start_worker()
        parent = stack.deploy(ddpm_jobs.write(**fields, resources={"workers": 2}), "--run")["flow_run_id"]

        def kill(run_id):
            os.kill(int(stack.run(run_id)["infrastructure_pid"].rpartition(":")[2]), signal.SIGKILL)

        first, second = eventually(
            lambda: len(runs := workers_of(stack, parent)) == 2 and runs, what="two workers' runs"
        )
        kill(parent)
        wait_until(lambda: (ddpm_jobs.outputs / "00005.png").exists(), timeout=420)
        kill(second["id"])
        assert stack.ending(parent)["name"] == "Completed", stack.logs(parent)
        assert [(run["id"], run["run_count"]) for run in workers_of(stack, parent)] == [
            (first["id"], 1),
            (second["id"], 2),
        ]
        assert stack.run(parent)["run_count"] == 2
        assert stack.run(second["id"])["name"] == "generate job, worker 2 of 2"
    assert sorted(attempt.lane for attempt in attempts(ddpm_jobs)) == [[0, 2], [1, 2], [1, 2]]
    ddpm_jobs.run(name="alone", **fields)
    assert len(ddpm_jobs.files()) == 202
    assert ddpm_jobs.files() == ddpm_jobs.files("alone")


@pytest.mark.slow
def test_retry_restarts_only_the_worker_that_failed_and_cancel_reaches_the_workers(sd_jobs, tmp_path):
    rows = [{"prompt": "a fox", "image": name} for name in ("first.png", "second.png")]
    fields = {"pipeline": "StableDiffusionImg2ImgPipeline", "prompts": rows, "resources": {"workers": 2}}
    tiny.picture().save(tmp_path / "first.png")
    with Stack(tmp_path) as stack:
        stack.start_server()
        stack.start_worker()
        parent = stack.deploy(sd_jobs.write(**fields), "--run")["flow_run_id"]
        assert "item 1: " in stack.ending(parent)["message"]
        tiny.picture().save(tmp_path / "second.png")
        stack.set_state(parent, "SCHEDULED", "AwaitingRetry")
        assert stack.ending(parent)["name"] == "Completed", stack.logs(parent)
        assert [run["run_count"] for run in workers_of(stack, parent)] == [1, 2]

        rows += [{"prompt": "a wolf", "image": "first.png", "steps": 999}] * 400
        parent = stack.deploy(sd_jobs.write(**fields), "--run")["flow_run_id"]
        eventually(lambda: sum(attempt.running for attempt in attempts(sd_jobs)) == 2)
        stack.set_state(parent, "CANCELLING")
        assert [stack.ending(run["id"])["type"] for run in workers_of(stack, parent)] == ["CANCELLED"] * 2
        assert stack.ending(parent)["type"] == "CANCELLED"
        outwait_cancel(time.time())

        stack.set_state(parent, "SCHEDULED", "AwaitingRetry")
        eventually(lambda: sum(attempt.running for attempt in attempts(sd_jobs)) == 2)
        stack.set_state(parent, "PAUSED", "Suspended")
        eventually(lambda: "saved step" in (stack.run(parent)["state"]["message"] or ""))
        assert not any(attempt.running for attempt in attempts(sd_jobs))
        assert job_status(Job(sd_jobs.path), with_outputs=False).preemptions == 0
