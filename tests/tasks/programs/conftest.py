import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from stepsafe.storage.errors import AttemptFailed
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps, job_status
from stepsafe.tasks.programs import child
from stepsafe.tasks.specs.command import CommandJob

HERE = Path(__file__).parent
SCRIPTS = HERE / "scripts"
OTHER_PYTHON = "STEPSAFE_TESTS_PYTHON"
"""The variable that names another environment's Python to run the programs with. `make test-oldest` sets it."""

_IMPORTS = ("torch._dynamo", "transformers:Trainer", "transformers.training_args", "accelerate", "lightning")
# Compiled under a name that is no file's, so that stepsafe does not take the server for a part of the program.
_SERVE = "import sys; exec(compile(open(sys.argv.pop(1)).read(), '<forking>', 'exec'))"


@contextlib.contextmanager
def forking_server(python):
    with tempfile.TemporaryDirectory() as folder:
        words = [python, "-c", _SERVE, HERE / "forking.py", "serve", f"{folder}/socket", *_IMPORTS]
        server = subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True, start_new_session=True)
        try:
            assert "ready\n" in server.stdout
            yield f"{folder}/socket"
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.communicate()


@pytest.fixture(scope="session")
def forks(_environment_of_started_processes):
    with forking_server(os.environ.get(OTHER_PYTHON, sys.executable)) as address:
        yield address


class Lab:
    """One program, run bare in one folder and protected in another. `scripts/common.py` is how it reports."""

    def __init__(self, folder, forks, script, *arguments, ranks=1):
        self.folder, self.url = folder / "protected", str(folder / "runs" / "job")
        self._bare_folder = folder / "bare"
        for each in (self.folder, self._bare_folder):
            each.mkdir(parents=True)
            shutil.copy(SCRIPTS / "common.py", each)
            (each / "train.py").write_text((SCRIPTS / script).read_text() if script.endswith(".py") else script)
        client = ["env", sys.executable, "-IS", str(HERE / "forking.py"), "run", forks, str(ranks)]
        self.command = [*client, "train.py", *map(str, arguments)]

    def bare(self):
        """What the program gives with no stepsafe. It notes the number of steps as `total`."""
        subprocess.run(self.command, cwd=self._bare_folder, check=True)
        self.total = max(_steps(self._bare_folder))
        return results_in(self._bare_folder)

    def spec(self, **keys):
        store, _, name = self.url.rpartition("/")
        given = {"command": self.command, "directory": str(self.folder), "checkpoint": {"every_steps": 1}} | keys
        return CommandJob(name=name, store=store, **given)

    def attempt(self, **keys):
        """One attempt, with the keeper in this process."""
        (self.folder / "steps.txt").unlink(missing_ok=True)
        child.run(self.spec(**keys).model_dump(mode="json"), uuid.uuid4().hex)
        return results_in(self.folder)

    def killed(self, at, **keys):
        """An attempt that gets SIGKILL in this step, after the optimizer's, or at this place. Returns the step kept."""
        with pytest.raises(AttemptFailed, match="SIGKILL"):
            self.attempt(environment={"KILL_AT": str(at)}, **keys)
        return committed_steps(Job(self.url))

    @property
    def steps(self):
        """Those that the last attempt computed."""
        return _steps(self.folder)

    @property
    def status(self):
        return job_status(Job(self.url))

    def survives(self, kills=None, reads_again=False, **keys):
        """Kill it in each of these steps in turn, by default all, and then after its training."""
        expected, kept = self.bare(), 0
        for step in kills or range(1, self.total + 1):
            resumed_from, kept = kept, self.killed(step, **keys)
            assert self.steps == list(range(resumed_from + 1, step + 1)), "only uncommitted steps are trained"
            assert kept == step - 1 or "checkpoint" in keys
        assert self.killed("end", **keys) == self.total
        assert self.attempt(**keys) == expected
        assert self.steps == []
        # Reading the epoch again would hide a fault in the quick way back.
        assert bool(Job(self.url).records.get("reads-again")) == reads_again
        assert (self.status.state, self.status.step, self.status.inexact) == ("finished", self.total, [])


def _steps(folder):
    return list(map(int, (folder / "steps.txt").read_text().split())) if (folder / "steps.txt").exists() else []


def results_in(folder):
    return {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("result-*.json"))}


@pytest.fixture
def lab(tmp_path, forks):
    return lambda *arguments, **options: Lab(tmp_path / uuid.uuid4().hex[:6], forks, *arguments, **options)
