"""The process that waits with its imports done."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stepsafe.storage.errors import AttemptFailed
from stepsafe.tasks.process.supervisor import Supervisor
from tests.support.command import ROOT
from tests.support.processes import wait_until
from tests.support.stack import alive
from tests.tasks.process.conftest import CHILD

LIBRARIES = {"plain": "", "drawing": "import random; random.random()", "plugged": "import neighbour"}


@pytest.fixture
def successor(tmp_path, monkeypatch):
    """Runs this recipe until there is a spare, and kills it. Returns what the next process had imported."""
    (packages := tmp_path / "site-packages").mkdir()
    for name, source in LIBRARIES.items():
        (packages / f"{name}.py").write_text(source)
    (tmp_path / "neighbour.py").touch()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [ROOT, packages, tmp_path])))
    monkeypatch.delenv("STEPSAFE_SPARE")

    def run(source):
        (tmp_path / "mine.py").write_text(f"{source}\ndef work(): pass\n")
        others = set(psutil.Process().children())
        with Supervisor() as child, ThreadPoolExecutor(1) as thread:
            first = psutil.Process(child.call("os:getpid"))
            call = thread.submit(child.call, f"{CHILD}:run_until_killed", folder=str(tmp_path))
            wait_until(lambda: set(psutil.Process().children()) - others - {first}, what="a spare")
            first.send_signal(signal.SIGKILL)
            assert isinstance(call.exception(), AttemptFailed)
            found = child.call(f"{CHILD}:modules")
        assert not [each for each in set(psutil.Process().children()) - others if alive(each.pid)]
        return {"mine", "neighbour", "wave", *LIBRARIES} & set(found)

    return run


def test_it_has_the_libraries_and_none_of_the_users_code(successor):
    assert successor("import wave, plain, neighbour") == {"wave", "plain"}


def test_it_leaves_what_was_imported_after_the_user_set_a_variable(successor):
    assert successor("import os, wave; os.environ['HF_HOME'] = 'here'; import plain") == {"wave"}


@pytest.mark.parametrize("library", ["drawing", "plugged"])
def test_it_is_not_used_if_an_import_drew_a_random_number_or_ran_the_users_code(successor, library):
    assert successor(f"import wave, {library}") == set()
