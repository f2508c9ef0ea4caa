"""`stepsafe run`, as a real process that gets real signals."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest
from PIL import Image

from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps, job_status
from tests.deployments.steered import SteeredJob
from tests.support.command import COMMAND, ROOT, invoke, stepsafe
from tests.support.processes import start, wait_until
from tests.support.stack import alive, kill_tree

pytestmark = pytest.mark.e2e

CIFAR = [ROOT / "examples/generate-cifar.yaml", "--set", "count=4", "--set", "batch_size=2"]


def plain_diffusers():
    import torch
    from diffusers import DiffusionPipeline, DPMSolverMultistepScheduler

    torch.set_num_threads(2)
    pipe = DiffusionPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.scheduler = DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    batches = [[torch.Generator("cpu").manual_seed(first + i) for i in range(2)] for first in (0, 2)]
    images = [image for each in batches for image in pipe(2, generator=each, num_inference_steps=25).images]
    return [np.asarray(image).tobytes() for image in images]


@contextmanager
def running(*arguments, **environment):
    process = subprocess.Popen(
        [COMMAND, "run", *map(str, arguments)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        kill_tree(process)
        process.stdout.close()
        process.stderr.close()


def wait_while_running(process, condition):
    wait_until(lambda: process.poll() is not None or condition(), timeout=400)
    assert process.poll() is None, process.communicate()


@pytest.mark.slow
def test_the_example_survives_every_kind_of_kill(tmp_path, monkeypatch):
    home, job = tmp_path / "prefect", Job(tmp_path / "runs/cifar")
    monkeypatch.setenv("PREFECT_HOME", str(home))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # users have several, and most other tests have one
    monkeypatch.chdir(tmp_path)
    for folder in ("flows", "tasks"):  # as in a user's own Prefect project
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "__init__.py").write_text("raise SystemExit('not ours')")

    def is_migrating():
        return any(path.stat().st_size > 100_000 for path in home.glob(".prefect.db.new/migrated*"))

    with running(*CIFAR) as command:
        wait_while_running(command, is_migrating)
        family = psutil.Process(command.pid).children(recursive=True)
        command.kill()
        assert family, "the child starts while the server does"
        wait_until(lambda: not any(alive(member.pid) for member in family))

    with running(*CIFAR) as command:
        wait_while_running(command, lambda: committed_steps(job) >= 28)  # in the second batch
        os.killpg(command.pid, signal.SIGKILL)
        command.wait()
    saved = committed_steps(job)

    with running(*CIFAR, "--json") as command:
        wait_while_running(command, lambda: committed_steps(job) > saved)
        (child,) = psutil.Process(command.pid).children()
        child.kill()
        out, err = command.communicate(timeout=400)
    assert command.returncode == 0, err
    assert f"resuming at step {saved - 25} of 25" in err

    attempts = json.loads(out)["attempts"]
    assert [attempt["ended"] for attempt in attempts] == ["killed", "killed", "finished"]
    assert [attempt["resumed_from"] for attempt in attempts[:2]] == [0, saved]
    assert attempts[-1]["resumed_from"] + attempts[-1]["steps_computed"] == 50
    with closing(sqlite3.connect(home / "prefect.db")) as database:
        query = "select run_count from task_run where name = 'batch 2 of 2' and state_name = 'Completed'"
        assert database.execute(query).fetchall() == [(2,)], "the child's death was a retry of a Prefect task"
    pixels = [np.asarray(Image.open(tmp_path / f"runs/cifar/outputs/{i:05}.png")).tobytes() for i in range(4)]
    assert pixels == start(plain_diffusers).result()

    # With no torch to import, no process can load a model.
    (tmp_path / "broken/torch").mkdir(parents=True)
    (tmp_path / "broken/torch/__init__.py").write_text(
        f"open({str(tmp_path / 'imported')!r}, 'w'); raise SystemExit(9)"
    )
    again = stepsafe("run", *CIFAR, env={**os.environ, "PYTHONPATH": str(tmp_path / "broken")})
    assert again.returncode == 0, again.stderr
    assert str(tmp_path / "runs/cifar/outputs") in again.stdout
    assert not (tmp_path / "imported").exists()
    assert len(job_status(job).attempts) == 3


def test_signals_save_and_an_orphan_leaves_nothing_behind(tmp_path):
    job = SteeredJob(tmp_path, "mine", holds=[2, 7, 12])
    (tmp_path / "broken/prefect").mkdir(parents=True)
    (tmp_path / "broken/prefect/__init__.py").write_text("raise SystemExit('--direct imported Prefect')")
    direct = {"CONTROL": str(job.control), "PYTHONPATH": str(tmp_path / "broken")}

    with running(job.file, CONTROL=str(job.control)) as command:
        job.reach(2)
        os.killpg(command.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        _, err = command.communicate(timeout=120)
    assert (command.returncode, job.status().step) == (75, 3), err
    assert "Traceback" not in err

    with running(job.file, "--direct", "--json", **direct) as command:
        job.reach(7)
        command.terminate()
        out, err = command.communicate(timeout=120)
    assert (command.returncode, json.loads(out)["step"]) == (75, 8), err

    with running(job.file, "--direct", **direct) as command:
        child = job.reach(12)["child"]
        command.kill()
        wait_until(lambda: not alive(child))
    assert (job.status().step, job.status().state) == (13, "paused")

    assert stepsafe("run", job.file, "--direct", env={**os.environ, **direct}).returncode == 0
    assert job.steps_computed() == list(range(20))
    job.assert_same_as_undisturbed()


def test_bad_input_waits_for_no_server(tmp_path):
    job = SteeredJob(tmp_path, "mine")
    Job(job.url).identify("generate", {})
    for arguments, words in [([job.file], "was started with other settings"), ([tmp_path / "no.yaml"], "no such file")]:
        result = invoke("run", *arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert words in result.stderr
