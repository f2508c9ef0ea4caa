"""Each framework's program is killed and resumed, and must end as it does with no stepsafe."""

import json
import os
import subprocess
import sys

import pytest

from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps
from tests.tasks.programs.conftest import OTHER_PYTHON, SCRIPTS, Lab, results_in

pytestmark = pytest.mark.e2e

each_framework = pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py", "with_accelerate.py"])
SETUPS = {
    "no workers": ([], 1),
    "workers": (["--workers", 2], 1),
    "persistent workers": (["--workers", 2, "--persistent"], 1),
    "two ranks": (["--workers", 1], 2),
    "a stream": (["--stream"], 1),
    "a stream in persistent workers": (["--stream", "--workers", 2, "--persistent"], 1),
}


@pytest.mark.slow
@each_framework
@pytest.mark.parametrize("setup", SETUPS)
def test_a_kill_in_every_step_changes_nothing(lab, script, setup):
    arguments, ranks = SETUPS[setup]
    lab(script, *arguments, ranks=ranks).survives()


@pytest.mark.slow
def test_lightning_goes_on_with_the_loaders_that_it_had_last_asked_for(lab):
    lab("with_lightning.py", "--reload", "--workers", 1, "--persistent").survives()


@each_framework
def test_kills_around_an_epochs_end_change_nothing(lab, script):
    lab(script, "--workers", 2, "--persistent").survives([4, 5, 9])


@each_framework
def test_two_ranks_resume_and_their_replicas_are_stored_once(lab, script):
    program = lab(script, ranks=2)
    program.survives([6])
    state = CheckpointStore(program.url).load().state
    assert any(key.endswith("layers.0.weight") for key in state["model"])
    assert not [name for name in state["_rank1"] if "weight" in name or "exp_avg" in name]


@each_framework
def test_the_programs_own_resume_is_set_aside_even_if_its_save_was_cut_short(lab, script):
    program, rarely = lab(script, "--resume"), {"checkpoint": {"every_steps": 5}}
    expected = program.bare()
    assert program.killed("own save 4", **rarely) == 0
    assert program.killed("own save 8", **rarely) == 5
    assert program.steps == list(range(1, 9))
    assert program.attempt(**rarely) == expected
    assert program.steps == [6, 7, 8, 9]


@each_framework
def test_a_job_that_began_from_the_programs_own_checkpoint_goes_on_as_that_would(lab, script):
    program = lab(script, "--resume")
    for folder in (program.folder, program.folder.with_name("bare")):
        assert subprocess.run(program.command, cwd=folder, env=os.environ | {"KILL_AT": "5"}).returncode == -9
    expected = program.bare()
    assert program.killed(6) == 1
    assert program.attempt() == expected


@pytest.mark.skipif(OTHER_PYTHON in os.environ, reason="the other environment has no stepsafe")
@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py"])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_callback_does_the_same_in_the_programs_own_process(lab, script, ranks):
    program = lab(script, "--callback", "--workers", 1, ranks=ranks)
    expected = program.bare()

    def run(kill_at="", **options):
        given = {"JOB": program.url, "OPTIONS": json.dumps({"every_steps": 1, **options}), "KILL_AT": str(kill_at)}
        return subprocess.run(
            program.command, cwd=program.folder, env=os.environ | given, capture_output=True, text=True
        )

    assert "Paused: " in run(max_steps=2).stderr
    assert (program.status.state, program.status.step) == ("paused", 2)
    assert run(kill_at=7).returncode == -9
    assert committed_steps(Job(program.url)) in (5, 6)
    assert (done := run()).returncode == 0, done.stderr
    assert results_in(program.folder) == expected
    assert (program.status.state, program.status.step) == ("finished", 9)
    assert "JobChanged" in run(config={"other": 1}).stderr


@pytest.mark.gpu
@each_framework
def test_on_a_gpu(tmp_path, script):
    """A process that has used CUDA cannot be forked, so each start is a real one."""
    source = (SCRIPTS / script).read_text().replace("cpu=True", "cpu=False").replace('"cpu"', '"cuda"')
    source = source.replace(
        "evaluate(accelerator.unwrap_model(model), held_out)", "None"
    )  # its batches stay on the CPU
    program = Lab(tmp_path, None, source)
    program.command = [sys.executable, "train.py", "--workers", "1"]
    program.survives([5])
