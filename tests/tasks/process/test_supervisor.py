import logging
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from stepsafe.storage.errors import AttemptFailed, JobFailed, Paused
from stepsafe.tasks.options import Liveness
from stepsafe.tasks.process.lookout import Lookout
from stepsafe.tasks.process.runner import DirectRunner, early_child
from stepsafe.tasks.process.supervisor import Supervisor
from stepsafe.tasks.progress import Progress, listening
from tests.support.processes import wait_until
from tests.support.stack import alive
from tests.tasks.process.conftest import CHILD


def pids(folder, word):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob(f"{word}-*"))


def interrupt(_progress):
    raise KeyboardInterrupt


def test_results_logs_prints_and_progress_cross(caplog):
    heard = []
    with caplog.at_level(logging.INFO), listening(heard.append), Supervisor() as child:
        assert child.call(f"{CHILD}:talk")["pid"] != os.getpid()
    assert heard == [Progress(3, 9)]
    assert sorted(caplog.messages) == ["100% [bold]logged", "bar 100%"]


def test_a_refusal_keeps_the_child_and_a_crash_replaces_it():
    with Supervisor() as child:
        first = child.call("os:getpid")
        with pytest.raises(JobFailed, match="this item is bad"):
            child.call(f"{CHILD}:refuse")
        assert child.call("os:getpid") == first
        with pytest.raises(AttemptFailed, match="JSONDecodeError"):
            child.call("json:loads", s="{")
        assert not alive(first)
        assert child.call("os:getpid") != first


@pytest.mark.parametrize(("number", "words"), [(signal.SIGKILL, "lack of memory"), (signal.SIGSEGV, "Segmentation")])
def test_a_death_is_a_retryable_error(number, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Supervisor() as child, pytest.raises(AttemptFailed, match=words):
        child.call(f"{CHILD}:die", number=int(number))


@pytest.mark.parametrize("error", [None, Paused("spent"), JobFailed("no")])
def test_the_lifetime_ends_with_the_supervisors_error(error, tmp_path):
    child = Supervisor()
    child.call(f"{CHILD}:open_lifetime", path=str(tmp_path / "ending"))
    child.close(error)
    assert (tmp_path / "ending").read_text() == (type(error).__name__ if error else "clean")


def test_an_interrupted_caller_waits_for_the_save(tmp_path):
    with Supervisor() as child:
        with listening(interrupt), pytest.raises(KeyboardInterrupt):
            child.call(f"{CHILD}:loop", folder=str(tmp_path))
        (pid,) = pids(tmp_path, "saved")
        assert not alive(pid)


def test_a_child_that_will_not_stop_is_killed():
    with Supervisor() as child:
        child.lookout = Lookout(liveness=Liveness(grace=0.01))
        pid = child.call("os:getpid")
        with listening(interrupt), pytest.raises(KeyboardInterrupt):
            child.call(f"{CHILD}:hang")
        assert not alive(pid)


def test_an_orphan_saves_and_ends_though_its_output_has_no_reader(tmp_path):
    code = f"from {Supervisor.__module__} import Supervisor; Supervisor().call('{CHILD}:loop', folder='{tmp_path}')"
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True) as parent:
        (pid,) = wait_until(lambda: pids(tmp_path, "looping"))
        parent.kill()
    wait_until(lambda: not alive(pid))
    assert pids(tmp_path, "saved") == [pid]


def test_the_working_folder_shadows_nothing(tmp_path, monkeypatch):
    for name in ("json.py", "queue.py", "tasks.py", "flows.py"):
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    with Supervisor() as child:
        assert child.call("os:getcwd") == str(tmp_path)


def test_a_runner_takes_the_early_child_and_an_unused_one_ends():
    with early_child(["decimal"]), DirectRunner() as first, DirectRunner() as second:
        pid = first.supervisor().call("os:getpid")
        assert second.supervisor().call("os:getpid") == pid
        assert first.supervisor({"A": "b"}).call("os:getenv", key="A") == "b"
    assert not alive(pid)

    before = psutil.Process().children()
    with early_child(["decimal"]):
        (unused,) = set(psutil.Process().children()) - set(before)
        wait_until(lambda: unused.num_threads() > 1, what="the child to listen")
    assert not alive(unused.pid)


def test_one_threads_error_makes_the_others_save(tmp_path):
    looping = threading.Event()

    def fail():
        looping.wait()
        raise JobFailed("stop everything")

    with DirectRunner() as runner, listening(lambda _: looping.set()), pytest.raises(JobFailed):
        runner.side_by_side([lambda: runner.supervisor().call(f"{CHILD}:loop", folder=str(tmp_path)), fail])
    assert len(pids(tmp_path, "saved")) == 1
