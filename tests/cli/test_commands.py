"""The commands that inspect and maintain a job."""

import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from stepsafe import Paused, Superseded
from stepsafe.cli import build_app
from stepsafe.storage import CheckpointStore, attempts, collector
from stepsafe.storage.attempts import Attempt, request_stop, set_goal
from stepsafe.storage.job import Job
from tests.storage.helpers import damage, save_steps, state_of
from tests.support.command import invoke
from tests.support.processes import start, wait_until

COMMANDS = [name for name in build_app() if not name.startswith("-")]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example(command):
    result = invoke(command, "--help")
    assert result.returncode == 0
    assert f"stepsafe {command}" in " ".join(result.stdout.partition("Example")[2].split())


def test_the_top_level_help_says_what_each_command_does():
    assert "List the jobs in a store." in invoke("--help").stdout


@pytest.mark.parametrize("command", ["status", "show", "verify", "gc", "pin", "rm"])
def test_a_missing_job_is_bad_input(command, url):
    result = invoke(command, url)
    assert (result.returncode, result.stdout) == (2, "")
    assert url in result.stderr
    assert not os.path.exists(url)


@pytest.mark.e2e
def test_help_and_status_import_neither_torch_nor_prefect(url):
    save_steps(url, [1])
    script = f"""
import sys
from stepsafe.cli import main
assert [main(["--help"]), main(["status", {url!r}]), main(["show", {url!r}]), main(["verify", {url!r}])] == [0] * 4
sys.exit(" ".join({{"torch", "prefect", "diffusers"}} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def work_until_killed(url):
    job = Job(url)
    job.identify("train", {})
    set_goal(job, 10)
    with Attempt.begin(job) as attempt:
        save_steps(url, [4])
        attempt.count(steps=6)
        time.sleep(600)


@pytest.mark.e2e
def test_status_follows_a_job_through_its_states(url):
    def status():
        return invoke("status", url, "--json").json()

    process = start(work_until_killed, url)
    wait_until(lambda: Job(url).identity() and [each["steps_computed"] for each in status()["attempts"]] == [6])
    assert (status()["state"], status()["step"], status()["total_steps"]) == ("running", 4, 10)
    process.kill()
    assert status()["state"] == "interrupted"
    for error, state in [(Paused("budget"), "paused"), (ValueError("[red]text"), "failed")]:
        Attempt.begin(Job(url)).end(error)
        assert status()["state"] == state
    assert "ValueError: [red]text" in invoke("status", url).stdout
    with Attempt.begin(Job(url)), CheckpointStore(url).writer() as writer:
        writer.save(10, state_of(10), final=True)
    found = status()
    assert [(each["resumed_from"], each["ended"]) for each in found["attempts"]] == [
        (0, "killed"),
        (4, "paused"),
        (4, "failed"),
        (4, "finished"),
    ]
    assert (found["state"], found["preemptions"], found["steps_lost"]) == ("finished", 1, 2)
    latest = json.loads(Path(url, "latest.json").read_text())
    assert Path(url, latest.pop("manifest")).exists()
    assert latest == {"status": "finished", "completed_step": 10, "resume_step_index": 10, "total_steps": 10}


def test_an_attempt_on_another_machine_is_interrupted_once_it_falls_silent(url, monkeypatch):
    save_steps(url, [1])
    monkeypatch.setattr(attempts, "this_process", lambda: {"host": "far", "pid": 1, "born": 0, "namespace": None})
    with Attempt.begin(Job(url)):
        assert invoke("status", url, "--json").json()["state"] == "running"
        monkeypatch.setattr("stepsafe.storage.ledger.SILENT_AFTER_SECONDS", 0)
        assert invoke("status", url, "--json").json()["state"] == "interrupted"


def test_a_takeover_is_announced_and_a_stop_reaches_only_those_that_run(url, caplog, monkeypatch):
    monkeypatch.setattr(attempts, "HEARTBEAT_SECONDS", 0.01)
    save_steps(url, [1])
    with Attempt.begin(Job(url), lane=(0, 2)) as first, Attempt.begin(Job(url), lane=(1, 2)):
        first.ensure_newest()
        assert request_stop(Job(url))
        wait_until(lambda: first.stop_requested)
        assert not caplog.records
        with Attempt.begin(Job(url)) as later, pytest.raises(Superseded):
            first.ensure_newest()
    assert "Taking it over" in caplog.text
    assert not later.stop_requested


def test_ls_lists_jobs_and_only_jobs(any_url):
    for name in ("[b]old", "damaged"):
        files = save_steps(f"{any_url}/{name}", [3]).job.files
    files.publish("job.json", b"{}")
    Job(f"{any_url}/photos").files.publish("cat.png", b"cat")
    listed = invoke("ls", any_url, "--json").json()
    assert [(job["name"], job["state"]) for job in listed] == [("[b]old", "paused"), ("damaged", "unreadable")]
    assert "[b]old" in invoke("ls", any_url).stdout


def test_show_describes_the_step_asked_for(url):
    save_steps(url, [1, 3])
    shown = invoke("show", f"{url}@1", "--json").json()
    assert (shown["step"], shown["metrics"]) == (1, {"loss": 0.5})
    assert shown["tensors"] == [{"name": "weights", "dtype": "float32", "shape": [64], "bytes": 256}]
    assert invoke("show", url, "--tensor", "weights", "--json").json() == [3.0] * 64
    assert 'Did you mean "weights"' in invoke("show", url, "--tensor", "weight").stderr
    assert "Steps kept: 1, 3" in invoke("show", f"{url}@2").stderr


def test_users_text_cannot_drive_the_terminal_or_break_json(url):
    with CheckpointStore(url).writer() as writer:
        writer.save(1, {"\x1b[2J[/x]": torch.ones(1)}, metrics={"loss": float("nan")})
    assert "\\x1b[2J[/x]" in invoke("show", url).stdout
    assert json.loads(invoke("show", url, "--json").stdout, parse_constant=pytest.fail)["metrics"] == {"loss": "nan"}


def test_diff_names_what_differs_and_by_how_much(url):
    nan = torch.tensor([float("nan")])
    with CheckpointStore(url).writer() as writer:
        writer.save(1, {"same": nan, "moved": torch.zeros(4), "zero": torch.zeros(1), "epoch": 1, "old": 0})
        writer.save(2, {"same": nan, "moved": torch.tensor([0, 0.5, -2, 0]), "zero": -torch.zeros(1), "epoch": 2})
    result = invoke("diff", f"{url}@1", url, "--json")
    assert result.returncode == 1
    assert {each["name"]: each["how"] for each in result.json()["differences"]} == {
        "moved": "2 of 4 values differ, by up to 2",
        "zero": "1 of 1 values differ, by up to 0",
        "epoch": "1 against 2",
        "old": "only in the first",
    }
    assert invoke("diff", f"{url}@2", url).stdout == "identical\n"


def test_verify_finds_damage_and_repairs_views(any_url):
    store = save_steps(any_url, [1])
    with store.writer() as writer:
        writer.save(2, state_of(2), views={"outputs/a.png": b"picture", "outputs/b.png": b"other"})
    assert invoke("verify", any_url).returncode == 0
    store.job.files.publish("outputs/a.png", b"pictuRe")
    store.job.files.delete("outputs/b.png")
    result = invoke("verify", any_url, "--json")
    assert (result.returncode, result.json()["wrong_views"]) == (1, ["outputs/a.png", "outputs/b.png"])
    assert invoke("verify", any_url, "--repair").returncode == 0
    assert store.job.files.read("outputs/a.png") == b"picture"
    path = damage(store, 1)
    result = invoke("verify", any_url)
    assert (result.returncode, path in result.stdout) == (1, True)


def test_gc_gives_reasons_and_a_dry_run_removes_nothing(any_url):
    store = save_steps(any_url, [1])
    assert invoke("pin", f"{any_url}@1").returncode == 0
    save_steps(any_url, [2, 3, 4, 5], keep_last=1, keep_every=2)
    reasons = {each["step"]: each["reason"] for each in invoke("gc", any_url, "--dry-run", "--json").json()["kept"]}
    assert reasons == {1: "pinned", 2: "a multiple of 2", 4: "a multiple of 2", 5: "the last"}

    invoke("pin", f"{any_url}@1", "--remove")
    files = store.job.files
    files.publish(orphan := f"{store.stream().data}/000001-00000002-0000.safetensors", b"cut short")
    before = files.walk()
    planned = invoke("gc", any_url, "--dry-run", "--json").json()
    assert files.walk() == before
    assert invoke("gc", any_url, "--json").json() == {**planned, "dry_run": False}
    assert (store.steps(), orphan in planned["files"], orphan in files.walk()) == ([2, 4, 5], True, False)


def hold_and_die(url):
    store = CheckpointStore(url)
    with collector.pinned(store.stream(), store.history()[0]):
        os._exit(0)


@pytest.mark.e2e
def test_gc_takes_back_the_pin_of_a_reader_that_died(url):
    store = save_steps(url, [1])
    start(hold_and_die, url).wait()
    assert save_steps(url, [2], keep_last=1).steps() == [1, 2]
    invoke("gc", url)
    assert store.steps() == [2]


@pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("\n", 1), ("no\n", 1), ("", 2)])
def test_rm_asks_first(url, answer, status, monkeypatch):
    save_steps(url, [1])
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    assert invoke("rm", url).returncode == status
    assert os.path.exists(url) == bool(status)


def test_rm_deletes_nothing_that_is_not_the_job(any_url):
    files = save_steps(f"{any_url}/job", [1]).job.files
    for neighbour in ("job-2", "job/inner"):
        save_steps(f"{any_url}/{neighbour}", [2])
    files.publish("notes.txt", b"mine")
    files.publish("outputs/00000.png", b"the job's")
    assert invoke("rm", any_url, "--yes").returncode == 2
    assert invoke("rm", f"{any_url}/job", "--yes", "--json").json()["left"] == ["inner", "notes.txt"]
    assert [CheckpointStore(f"{any_url}/{name}").steps() for name in ("job", "job-2", "job/inner")] == [[], [2], [2]]


def results(result):
    return {check["name"]: check["result"] for check in result.json()["checks"]}


@pytest.mark.e2e
def test_doctor_tries_the_store_and_leaves_nothing(any_url):
    result = invoke("doctor", any_url, "--json")
    assert result.returncode == 0
    found = results(result)
    assert found.pop("speed") != "failed"  # it may warn on a busy machine
    checks = ["write", "exclusive create", "list", "delete", "deleted files", "Prefect API", "device"]
    assert found == dict.fromkeys(checks, "ok")
    assert Job(any_url).files.walk() == {}


@pytest.mark.e2e
def test_doctor_notices_a_store_that_refuses_and_one_that_is_weak(s3_url, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    refused = invoke("doctor", s3_url, "--json")
    assert (refused.returncode, results(refused)["write"]) == (1, "failed")
    assert results(invoke("doctor", f"dir::file://{tmp_path}", "--json"))["exclusive create"] == "warning"
