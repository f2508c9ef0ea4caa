"""Training jobs through the `stepsafe` command, with real child processes and torchrun."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.tasks.specs.job_file import load_job
from tests.support.command import COMMAND, ROOT, invoke, stepsafe
from tests.support.processes import wait_until
from tests.support.ranks import on_ranks
from tests.tasks.training.loops import result, train

RECIPE = f"""
import os, sys
sys.path.insert(0, {str(ROOT)!r})
from tests.tasks.training.loops import recipe

def train(run, total_steps=8, learning_rate=0.01, faults="./faults"):
    # Each attempt takes the next fault, if there is one.
    waiting = sorted(os.listdir(faults))
    kind, index, rank = waiting[0].split("-")[1:] if waiting else (None, -1, -1)
    if run.world_size > 1:
        import torch
        torch.distributed.barrier()
    if waiting and run.rank == 0:
        os.remove(os.path.join(faults, waiting[0]))
    recipe(run, total_steps, learning_rate, fault=(kind, int(index), int(rank)))
"""


def job_file(folder, *faults, **keys):
    (folder / "faults").mkdir(exist_ok=True)
    for number, fault in enumerate(faults):
        (folder / "faults" / f"{number}-{fault}").touch()
    (folder / "mine.py").write_text(RECIPE)
    parameters = {"total_steps": 8, "faults": "./faults"}
    job = {"kind": "train", "name": "job", "store": ".", "recipe": "mine.py:train", "parameters": parameters}
    (folder / "job.json").write_text(json.dumps(job | {"checkpoint": {"every_steps": 2}} | keys))
    return folder / "job.json"


def endings(url):
    return [attempt.ended for attempt in job_status(Job(url)).attempts]


@pytest.mark.e2e
def test_a_users_recipe_is_retried_paused_extended_and_forked(tmp_path, url, undisturbed):
    file = job_file(tmp_path, "kill-3-0")
    night = stepsafe("run", file, "--direct", "--set", "parameters.total_steps=6", "--set", "budget.max_steps=5")
    assert night.returncode == 0, night.stderr
    assert (job_status(Job(url)).step, endings(url)) == (5, ["killed", "paused"])

    (tmp_path / "mine.py").write_text(RECIPE + "# mended\n")
    extended = stepsafe("run", file, "--direct")
    assert "has changed since attempt 2" in extended.stderr
    assert result(url) == undisturbed
    assert "had already finished" in invoke("run", file, "--direct").stdout
    assert len(endings(url)) == 3

    change = ["--set", "parameters.learning_rate=0.04"]
    refused = invoke("run", file, "--direct", *change)
    assert (refused.returncode, "parameters.learning_rate: was not set, now 0.04" in refused.stderr) == (2, True)
    command = invoke("fork", f"{url}@6", tmp_path / "faster", *change).stdout.partition("To train it: stepsafe ")[2]
    assert stepsafe(*command.replace("FILE", str(file)).split(), "--direct").returncode == 0
    assert [row["learning_rate"] for row in result(tmp_path / "faster")["log"]][5:7] == [0.0025, 0.01]


@pytest.mark.e2e
def test_a_misspelt_parameter_is_refused_before_the_job_exists(tmp_path, url):
    done = invoke("run", job_file(tmp_path), "--direct", "--set", "parameters.learning_rat=1")
    assert (done.returncode, 'Did you mean "learning_rate"' in done.stderr) == (2, True)
    assert Job(url).identity() is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"recipe": "difusion"}, 'Did you mean "diffusion"'),
        ({"recipe": "absent.py:train"}, "absent.py does not exist"),
        ({"recipe": "diffusion", "parameters": {"data": ".", "batch_sise": 1}}, "parameters.batch_sise"),
        ({"resources": {"processes": 2, "device": "cuda:1"}}, "cannot share"),
        ({"checkpoint": {"keep_best": {"metric": "loss", "mode": "least"}}}, "checkpoint.keep_best.mode"),
    ],
)
def test_plan_refuses_a_bad_job(tmp_path, keys, message):
    done = invoke("plan", job_file(tmp_path, **keys))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_the_example_plans_and_its_definition_holds_no_path_or_length(tmp_path):
    assert invoke("plan", ROOT / "examples/own-loop.yaml", "--store", tmp_path, "--json").json()["total_steps"] == 2000
    assert load_job(ROOT / "examples/own-loop.yaml").definition() == {
        "recipe": "own-loop.py:train",
        "seed": 0,
        "parameters": {"learning_rate": 0.003},
    }


@pytest.mark.e2e
@pytest.mark.slow
def test_a_task_in_a_users_flow_survives_a_kill(tmp_path, url, undisturbed):
    job_file(tmp_path, "kill-5-0")
    script = """
        import prefect, stepsafe, mine

        @stepsafe.task(checkpoint={"every_steps": 2})
        def train(run, faults):
            mine.train(run, faults=faults)

        @prefect.flow
        def nightly():
            print("trained", train("job", faults="./faults"))

        if __name__ == "__main__":
            nightly()
    """
    (tmp_path / "nightly.py").write_text(textwrap.dedent(script))
    settings = {"PREFECT_HOME": str(tmp_path / "home"), "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300"}
    done = subprocess.run(
        [sys.executable, "nightly.py"], cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
    )
    assert f"trained {url}" in done.stdout, done.stderr
    assert (result(url), endings(url)) == (undisturbed, ["killed", "finished"])


def gone(processes):
    return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)


@pytest.mark.e2e
@pytest.mark.slow
def test_torchrun_is_retried_when_a_rank_dies_and_pauses_when_one_is_signalled(tmp_path, url):
    on_ranks(2, train, tmp_path / "unbroken", {"strategy": "fsdp"})
    file = job_file(tmp_path, "kill-3-1", "term-4-1", resources={"processes": 2, "strategy": "fsdp"})
    done = stepsafe("run", file, "--direct")
    assert (done.returncode, "rank 1 died" in done.stderr) == (75, True), done.stderr
    assert job_status(Job(url)).step == 5
    assert stepsafe("run", file, "--direct").returncode == 0
    assert result(url) == result(tmp_path / "unbroken")


@pytest.mark.e2e
def test_no_rank_outlives_its_supervisor(tmp_path, url):
    file = job_file(tmp_path, resources={"processes": 2}, checkpoint={"every_steps": 1})
    command = [COMMAND, "run", file, "--direct", "--set", "parameters.total_steps=1000000000"]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as supervisor:
        try:
            wait_until(CheckpointStore(url).steps, timeout=400)
            family = psutil.Process(supervisor.pid).children(recursive=True)
            sockets = [each for process in family for each in process.net_connections() if each.status == "LISTEN"]
        finally:
            os.killpg(supervisor.pid, signal.SIGKILL)  # torchrun too, whose ranks have sessions of their own
    assert len(family) == 3
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    wait_until(lambda: gone(family))
    assert endings(url) == ["stopped"]


@pytest.mark.e2e
@pytest.mark.slow
def test_two_torchrun_nodes_are_exact_after_a_kill(tmp_path, url):
    on_ranks(2, train, tmp_path / "unbroken")
    script = f"import sys, {train.__module__} as loops; loops.train({str(url)!r}, fault=('kill', int(sys.argv[1]), 1))"

    def both_nodes(kill_at):
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/meet{kill_at}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--local-addr=127.0.0.1", *meeting]
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        command = [*torchrun, "--no-python", sys.executable, "-c", script, str(kill_at)]
        nodes = [subprocess.Popen(command, cwd=ROOT, env=os.environ | loopback, start_new_session=True) for _ in "ab"]
        try:
            return [node.wait(400) for node in nodes]
        finally:
            for node in nodes:
                node.terminate()

    assert both_nodes(kill_at=5) == [1, 1]
    assert CheckpointStore(url).steps()[-1] in (2, 4)
    assert both_nodes(kill_at=-1) == [0, 0]
    assert result(url) == result(tmp_path / "unbroken")
