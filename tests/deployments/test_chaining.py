"""The example flows that chain jobs, on a real server."""

import json
import os
import signal
import sys

import psutil
import pytest

from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from tests.support.browser import browser_page
from tests.support.command import ROOT, stepsafe
from tests.support.processes import wait_until
from tests.support.stack import OUR_WORKER, Stack
from tests.tasks.recipes.helpers import outcome, parameters_for, save_base, write_images

HELD_JUDGE = """
import os, pathlib, time
def score(picture, row):
    while (hold := pathlib.Path(__file__).with_name("hold")).exists():
        hold.with_name("held").write_text(str(os.getppid()))
        time.sleep(0.1)
    return {"red": picture.getpixel((0, 0))[0]}
"""


def example(stack, name, *arguments):
    assert stack.launch("example", sys.executable, ROOT / "examples" / name, *map(str, arguments)).wait() == 0, (
        stack.folder / "example.log"
    ).read_text()


def artifacts(stack, key):
    return stack.call("POST", "/artifacts/filter", {"artifacts": {"key": {"any_": [key]}}, "sort": "CREATED_DESC"})


@pytest.mark.e2e
def test_a_sweep_tells_paused_jobs_from_finished_ones(tmp_path):
    images = write_images(tmp_path / "images")
    parameters = parameters_for("diffusion", images, total_steps=3, sample_every=None)
    job = {"kind": "train", "name": "a", "recipe": "diffusion", "parameters": parameters, "budget": {"max_steps": 2}}
    (tmp_path / "job.json").write_text(json.dumps(job))
    with Stack(tmp_path) as stack:
        stack.start_server()
        for rates in ([0.01], [0.01, 0.001, -1]):
            example(stack, "sweep-flow.py", tmp_path / "job.json", tmp_path / "runs", *rates)
        table = json.loads(artifacts(stack, "sweep")[0]["data"])
    assert [(row["state"][:8], row["checkpoint"]) for row in table] == [
        ("finished", f"{tmp_path}/runs/a-lr-0.01@3"),
        ("paused", f"{tmp_path}/runs/a-lr-0.001@2"),
        ("failed: ", None),
    ]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_three_nights_with_a_kill_in_each_stage(tmp_path):
    from playwright.sync_api import expect

    model, images = save_base("sd", tmp_path / "base"), write_images(tmp_path / "images")
    parameters = parameters_for("lora", images, model, total_steps=90, sample_every=None)
    training = {
        "kind": "train",
        "name": "cat",
        "recipe": "lora",
        "parameters": parameters,
        "checkpoint": {"every_steps": 5},
    }
    judging = {
        "kind": "generate",
        "name": "x",
        "prompts": ["a cat", "a <b>dog</b> | [x](y)"],
        "steps": 150,
        "score": "judge.py:score",
    }
    for name, content in {
        "train.json": json.dumps(training),
        "judge.json": json.dumps(judging),
        "judge.py": HELD_JUDGE,
    }.items():
        (tmp_path / name).write_text(content)
    store = tmp_path / "runs"

    def kill_flow_of(name):
        job = Job(store / name)
        status = wait_until(lambda: job.identity() and (found := job_status(job)).step and found, timeout=420)
        os.kill(psutil.Process(status.attempts[-1].process["pid"]).ppid(), signal.SIGKILL)

    def kill_flow_of_the_judge():
        os.kill(
            int(wait_until(lambda: (held := tmp_path / "held").exists() and held.read_text(), timeout=420)),
            signal.SIGKILL,
        )
        (tmp_path / "hold").unlink()

    with Stack(tmp_path, worker=OUR_WORKER) as stack:
        stack.start_server()
        stack.start_worker()
        example(
            stack,
            "nightly-flow.py",
            tmp_path / "train.json",
            tmp_path / "judge.json",
            store,
            "--steps=30",
            "--cron=0 0 29 2 *",
        )
        deployment = stack.call("GET", "/deployments/name/nightly/nightly")["id"]
        kills = [lambda: kill_flow_of("cat"), lambda: kill_flow_of("cat-judged-00000060"), kill_flow_of_the_judge]
        for night, kill in enumerate(kills, 1):
            if night == 3:
                (tmp_path / "hold").touch()
            run = stack.call("POST", f"/deployments/{deployment}/create_flow_run", {})["id"]
            kill()
            assert stack.ending(run)["name"] == "Completed", stack.logs(run)
            assert (stack.run(run)["run_count"], job_status(Job(store / "cat")).step) == (2, 30 * night)
        assert not stack.call("POST", "/flow_runs/filter", {"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}})
        with browser_page(stack.address) as page:
            page.goto(f"{stack.address}/v2/artifacts/artifact/{artifacts(stack, 'nights')[0]['id']}")
            expect(page.get_by_role("heading", name="Training has finished")).to_be_visible()
            expect(page.get_by_role("columnheader")).to_have_text(["", "step 30", "step 60", "step 90"])
            expect(page.get_by_role("cell", name=judging["prompts"][1])).to_be_visible()
            expect(page.get_by_alt_text("output")).to_have_count(6)
            page.screenshot(path=tmp_path / "nights.png")
    assert stepsafe("run", tmp_path / "train.json", "--direct", "--store", tmp_path / "alone").returncode == 0
    assert outcome(store / "cat") == outcome(tmp_path / "alone/cat")
