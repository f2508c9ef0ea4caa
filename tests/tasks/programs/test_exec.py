"""The command as people type it, with real launchers and signals."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
import safetensors.torch

from stepsafe.storage import CheckpointStore
from stepsafe.storage.backends.patience import Patience
from stepsafe.storage.errors import JobChanged, Paused
from tests.support.command import COMMAND, ROOT, invoke, stepsafe
from tests.support.processes import free_port, start, wait_until
from tests.support.stack import alive
from tests.tasks.programs.conftest import SCRIPTS, results_in
from tests.tasks.programs.test_loops import PRELUDE, script

pytestmark = pytest.mark.e2e

EPOCHS = script("for epoch in range(3):\n    for batch in loader():\n        learn(batch)\n")
ENDLESS = script("""
    print(os.getpid(), file=open("pid", "w"), flush=True)
    try:
        for batch in loader(4_000_000 if os.environ.get("ENDLESS") else 8):
            learn(batch)
    finally:
        open("exported", "w").close()
""")
EVERY_STEP = ("--set", "checkpoint.every_steps=1")
BIN = Path(sys.executable).parent


def test_a_killed_program_is_started_again_and_the_job_is_like_any_training_job(lab):
    program = lab(EPOCHS.replace("seed()\n", "seed()\nif os.path.exists('steps.txt'): del os.environ['KILL_AT']\n"))
    expected, url = program.bare(), program.url
    done = stepsafe(
        "exec", url, *EVERY_STEP, "--set", "environment.KILL_AT=5", "--", *program.command, cwd=program.folder
    )
    assert (done.returncode, done.stdout, results_in(program.folder)) == (0, "", expected)
    status = invoke("status", url, "--json").json()
    assert [(each["resumed_from"], each["ended"]) for each in status["attempts"]] == [(0, "killed"), (4, "finished")]
    losses = expected["result-0.json"][1]
    rows = map(json.loads, Path(url, "metrics.jsonl").read_text().splitlines())
    assert list(rows) == [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    assert invoke("verify", url).returncode == 0

    assert invoke("export", url, program.folder / "weights.safetensors").returncode == 0
    exported = safetensors.torch.load_file(program.folder / "weights.safetensors")
    assert exported.keys() == expected["result-0.json"][0].keys()
    assert all(tensor.equal(CheckpointStore(url).load().state["model"][name]) for name, tensor in exported.items())

    (program.folder / "result-0.json").unlink()
    assert "had already finished at step 9" in invoke("exec", url, "--", *program.command).stderr
    assert results_in(program.folder) == {}
    assert invoke("rewind", f"{url}@8").returncode == 0
    assert (program.attempt(), program.steps) == (expected, [9])


def test_a_hung_program_is_ended_at_its_own_line_and_one_that_handles_sigusr1_goes_on(lab):
    program = lab(
        script("""
        import signal, time
        signal.signal(signal.SIGUSR1, lambda *_: open("heard", "w").close())
        def read_from_a_dead_mount():
            os.remove("hang")
            time.sleep(600)
        for batch in loader(24):
            learn(batch)
            if step == 3 and os.path.exists("hang"):
                read_from_a_dead_mount()
            while step == 5 and os.path.exists("hold") and not os.path.exists("heard"):
                time.sleep(0.01)
        """)
    )
    for name in ("hang", "hold"):
        (program.folder / name).touch()
    # The tests' launcher starts the program apart from the command, where no supervisor would find it.
    words = [COMMAND, "exec", program.url, *EVERY_STEP, "--set", "stall_timeout=4s", "--", sys.executable, "train.py"]
    with subprocess.Popen(words, cwd=program.folder, start_new_session=True, stderr=subprocess.PIPE) as command:
        # The supervisor has heard of the handler before it logs this.
        assert any(line.startswith(b"Resumed") for line in command.stderr)
        wait_until(lambda: 5 in program.steps)
        command.send_signal(signal.SIGUSR1)
        command.communicate()
    assert (command.returncode, results_in(program.folder)) == (0, program.bare())
    hung, finished = program.status.attempts
    assert (hung.ended, finished.resumed_from) == ("stalled", 2)
    assert re.search(r"stood at \S+/train.py:\d+ in read_from_a_dead_mount$", hung.error)


def test_a_program_trains_on_while_the_store_is_down(lab, s3_url, proxy):
    program = lab(EPOCHS)
    program.url = f"{s3_url}/job"
    proxy.fault = lambda method, path: 503 if "/data/000001-00000003" in path and 8 not in program.steps else None
    with Patience(program.url, 600):
        assert program.attempt() == program.bare()
    assert len(program.status.attempts) == 1


@pytest.mark.parametrize("fault", ["SIGTERM", "SIGTERM to the program", "SIGUSR1 to the program", "stop", "SIGKILL"])
def test_whatever_ends_the_command_ends_the_program_and_runs_none_of_its_finally(lab, fault):
    program = lab(ENDLESS)
    keeper = start(_attempt, program, environment={"ENDLESS": "1"}, checkpoint={"every_steps": 10**6})
    wait_until(lambda: len(program.steps) > 5 and CheckpointStore(program.url).history())
    trainer = psutil.Process(int((program.folder / "pid").read_text()))
    if fault == "SIGKILL":
        keeper.kill()
    elif fault == "stop":
        assert invoke("stop", program.url).returncode == 0
    else:
        os.kill(keeper.pid if fault == "SIGTERM" else trainer.pid, getattr(signal, fault.split()[0]))
    if fault != "SIGKILL":
        assert keeper.result() == (0 if fault == "stop" else 75)
        assert program.status.step == program.steps[-1]
    wait_until(lambda: not alive(trainer.pid))
    assert not (program.folder / "exported").exists()


def _attempt(program, **keys):
    try:
        program.attempt(**keys)
    except Paused as pause:
        return pause.exit_status


def test_a_budget_that_ends_with_the_last_step_finishes_the_job(lab):
    program, night = lab(EPOCHS), {"budget": {"max_steps": 3}, "checkpoint": {"every_steps": 100}}
    for step in (3, 6):
        with pytest.raises(Paused, match=f"paused at step {step}: its budget is spent"):
            program.attempt(**night)
        assert program.steps == [step - 2, step - 1, step]
    assert program.attempt(**night) == program.bare()


def test_what_defines_the_job(lab, caplog):
    program = lab(EPOCHS, "--config", "settings.yaml", "--master_port", 1, "--run_name=a", "--lr", "1e-4")
    (program.folder / "settings.yaml").write_text("a: 1")
    program.killed(3)

    def with_words(*words, **keys):
        return program.attempt(command=[*program.command[:-5], *words], **keys)

    with pytest.raises(JobChanged, match=r"was --lr 1e-4, now --lr 1e-3"):
        with_words("--master_port", "1", "--run_name=a", "--lr", "1e-3")
    (program.folder / "settings.yaml").write_text("a: 2")
    with pytest.raises(JobChanged, match=r"settings\.yaml has changed"):
        program.attempt()
    (program.folder / "settings.yaml").write_text("a: 1")
    (program.folder / "train.py").write_text("\n\n" + EPOCHS)
    assert with_words("--master_port", "2", "--run_name=b", "--lr", "1e-4", free_options="run_name") == program.bare()
    assert "train.py has changed since the checkpoint" in caplog.text


def test_a_program_that_failed_before_it_trained_may_be_mended_or_changed(lab):
    program = lab(EPOCHS.replace("lr=0.01", "lr=0.5").replace("learn(batch)\n", "learn(oops)\n"))
    with pytest.raises(Exception, match="exited with status 1"):
        program.attempt()
    for folder in (program.folder, program.folder.with_name("bare")):
        (folder / "train.py").write_text(EPOCHS)
    assert program.attempt(command=[*program.command, "--other"]) == program.bare()


def test_a_failing_program_shows_its_own_output_and_status_and_no_shell_sees_its_words(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.THEIRS = 'their sitecustomize'")
    (tmp_path / "fail.py").write_text(
        "import atexit, os, sys\n"
        "print(sys.argv, __name__, __file__, sys.path[0], THEIRS, input(), end='\\r\\x1b[1m', flush=True)\n"
        "atexit.register(os._exit, 7)\nfor word in sys.argv:\n    int(word)\n"
    )
    words = [sys.executable, "fail.py", "$HOME; `id` | *", "--json", "--help", "--", "[1]", ""]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "input": "typed\n"}
    bare = subprocess.run(words, capture_output=True, text=True, **options)
    done = stepsafe("exec", "runs/job", "--set", "retries=0", "--", *words, **options)
    assert (done.returncode, done.stdout) == (7, bare.stdout)
    assert done.stderr.startswith(bare.stderr + "error: command job failed once")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "then `--`, then the command"),
        (["--", "train.py"], "Start it with `python train.py`"),
        (["--", "LR=1", "python"], "--set environment.LR="),
        (["--", "python train.py"], "as a word of its own"),
        (["--", sys.executable, "-uI", "train.py"], "With -I, -E or -S"),
        (["--set", "checkpont.every_steps=1", "--", "true"], 'Did you mean "checkpoint"?'),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(url, words, message):
    done = invoke("exec", url, *words)
    assert (done.returncode, os.path.exists(url)) == (2, False)
    assert message in done.stderr


@pytest.mark.parametrize(
    "command",
    ["[echo, --lr, 1e-4, 007, 1.10, true, 'a b']", "echo --lr 1e-4 007 1.10 true 'a b'"],
    ids=["list", "text"],
)
def test_a_job_files_words_reach_the_program_as_they_were_typed(tmp_path, command):
    (tmp_path / "job.yaml").write_text(f"kind: command\nname: job\ncommand: {command}\n")
    planned = invoke("plan", tmp_path / "job.yaml", "--store", tmp_path, "--json").json()
    assert planned["command"] == ["echo", "--lr", "1e-4", "007", "1.10", "true", "a b"]
    assert planned["directory"] == str(tmp_path)


def test_a_framework_whose_hooks_are_gone_is_refused_before_it_trains(lab):
    source = (SCRIPTS / "with_trainer.py").read_text()
    program = lab(source.replace("    seed()\n", "    del Trainer.get_batch_samples\n"))
    with pytest.raises(Exception, match=r"does not know the insides of transformers \d.*get_batch_samples"):
        program.attempt()
    assert program.steps == []


def test_a_drill_compares_with_the_bare_program_and_leaves_its_folder_alone(lab, monkeypatch):
    program = lab(EPOCHS + "torch.save(optimizer.state_dict(), 'optimizer.pt')\n")
    monkeypatch.chdir(program.folder)
    report = invoke("drill", "--kills", 1, "--json", "--", *program.command).json()
    assert (report["verdict"], report["steps"], len(report["faults"])) == ("identical", 9, 1)
    assert report["faults"][0]["seconds_to_resume"] > 0
    assert sorted(os.listdir()) == ["common.py", "train.py"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (("learn(batch)", "learn({**batch, 'x': batch['x'] * os.urandom(1)[0]})"), "nondeterministic"),
        (
            ("learn(batch)", "learn({**batch, 'x': batch['x'] * (__import__('ctypes').CDLL(None).rand() % 9)})"),
            "different",
        ),
    ],
)
def test_a_drill_tells_a_program_that_varies_from_one_that_hides_state(lab, monkeypatch, change, verdict):
    program = lab(PRELUDE + EPOCHS.removeprefix(PRELUDE).replace(*change))
    monkeypatch.chdir(program.folder)
    assert invoke("drill", "--kills", 1, "--json", "--", *program.command).json()["verdict"] == verdict


@pytest.mark.slow
@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py", "with_accelerate.py"])
def test_each_framework_passes_a_drill_with_every_kind_of_fault(lab, monkeypatch, script):
    program = lab(script, "--workers", 1, "--resume")
    monkeypatch.chdir(program.folder)
    report = invoke("drill", "--json", "--", *program.command).json()
    assert report["identical"], report


@pytest.mark.slow
def test_the_example_ends_with_the_weights_of_its_bare_run(tmp_path):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    bare = subprocess.run([sys.executable, ROOT / "examples/plain-program.py"], capture_output=True, text=True)
    words = ["run", ROOT / "examples/plain-program.yaml", "--store", tmp_path, "--direct"]
    first = stepsafe(*words, "--set", "budget.max_steps=500", env=environment)
    assert first.stdout + stepsafe(*words, env=environment).stdout == bare.stdout


def installed(folder):
    """An environment in which the program is a package with a command. The libraries are borrowed."""
    venv.create(folder / "venv", symlinks=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(psutil.__file__).parents[1]))
    (packages / "mine").mkdir()
    shutil.copy(SCRIPTS / "common.py", packages)
    shutil.copy(SCRIPTS / "with_accelerate.py", packages / "mine/train.py")
    command = folder / "venv/bin/mine"
    command.write_text(f"#!{folder}/venv/bin/python\nfrom mine.train import main, options\nmain(options())\n")
    command.chmod(0o755)
    assert subprocess.run([folder / "venv/bin/python", "-Pc", "import stepsafe"], capture_output=True).returncode
    return folder / "venv/bin"


def torchrun():
    return [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


LAUNCHES = {
    "an installed script": lambda folder: [installed(folder) / "mine"],
    "python -m": lambda folder: [installed(folder) / "python", "-m", "mine.train"],
    "accelerate launch": lambda _: [BIN / "accelerate", "launch", "--cpu", SCRIPTS / "with_accelerate.py"],
    "torchrun, Accelerate": lambda _: [*torchrun(), SCRIPTS / "with_accelerate.py"],
    "torchrun, Trainer": lambda _: [*torchrun(), SCRIPTS / "with_trainer.py"],
    "Lightning's own ranks": lambda _: [sys.executable, SCRIPTS / "with_lightning.py", "--strategy", "ddp"],
    "Lightning's spawned ranks": lambda _: [sys.executable, SCRIPTS / "with_lightning.py", "--strategy", "ddp_spawn"],
}


@pytest.mark.slow
@pytest.mark.parametrize("launch", LAUNCHES)
def test_each_way_to_launch(tmp_path, launch):
    words, environment = LAUNCHES[launch](tmp_path), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    bare, protected = tmp_path / "bare", tmp_path / "protected"
    for folder in (bare, protected):
        folder.mkdir()
    subprocess.run(words, cwd=bare, env=environment, check=True)
    command = [COMMAND, "exec", tmp_path / "job", "--", *words]
    stopped = subprocess.run(command, cwd=protected, env=environment | {"KILL_AT": "4", "KILL_WITH": "SIGTERM"})
    assert stopped.returncode == 75
    assert CheckpointStore(tmp_path / "job").steps()[-1] in (4, 5)
    subprocess.run(command, cwd=protected, env=environment, check=True)
    assert results_in(protected) == results_in(bare) != {}
    assert (protected / "steps.txt").read_text() == (bare / "steps.txt").read_text()
