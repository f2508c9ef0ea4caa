"""Warnings that the machine is about to go: a cloud's, and Slurm's SIGUSR1."""

import os
import signal
import threading

import pytest

from stepsafe.storage.errors import Paused
from stepsafe.tasks.options import Budget, Liveness
from stepsafe.tasks.process import notices
from stepsafe.tasks.process.runner import DirectRunner
from stepsafe.tasks.progress import listening
from stepsafe.tasks.stopping import stopping_on_sigterm
from tests.support.clouds import metadata_service
from tests.support.processes import wait_until
from tests.tasks.process.conftest import CHILD


@pytest.fixture
def cloud(monkeypatch):
    monkeypatch.setattr(notices, "_POLL_SECONDS", 0.01)
    with metadata_service(monkeypatch) as service:
        yield service


@pytest.mark.parametrize("name", ["aws", "gcp", "azure"])
def test_only_a_notice_for_this_machine_counts(cloud, name, caplog):
    warned = threading.Event()
    with notices.watching(name, warned.set):
        wait_until(lambda: len(cloud.requests) > 6)
        assert (warned.is_set(), caplog.text) == (False, "")
        cloud.warns = True
        assert warned.wait(60)
    assert "this machine" in caplog.text


def test_a_service_that_does_not_answer_is_named_once(caplog, monkeypatch):
    monkeypatch.setattr(notices, "_POLL_SECONDS", 0.01)
    assert os.environ[notices.OTHER_HOST].startswith("http://127.0.0.1:")
    with notices.watching("gcp", pytest.fail):
        wait_until(lambda: caplog.records)
    assert ["does not answer as gcp does" in each for each in caplog.messages] == [True]


@pytest.mark.parametrize("name", ["aws", None])
def test_a_job_that_asks_for_notices_saves_and_stops_and_no_other_looks(cloud, job, tmp_path, name):
    with DirectRunner() as runner:
        runner.look_after(job.url, Liveness(notices=name), Budget())

        def warn(_progress):
            cloud.warns = True
            if name is None:
                runner.stop()

        with listening(warn), pytest.raises(Paused) as caught:
            runner.supervisor().call(f"{CHILD}:loop", folder=str(tmp_path))
    assert (caught.value.exit_status, len(list(tmp_path.glob("saved-*"))), bool(cloud.requests)) == (75, 1, bool(name))


@pytest.mark.parametrize("target", ["command", "child"])
def test_sigusr1_acts_as_sigterm(job, tmp_path, target):
    def run():
        with stopping_on_sigterm(), DirectRunner() as runner:
            runner.look_after(job.url, Liveness(), Budget())
            pid = os.getpid() if target == "command" else runner.supervisor().call("os:getpid")
            with listening(lambda _: os.kill(pid, signal.SIGUSR1)):
                runner.supervisor().call(f"{CHILD}:loop", folder=str(tmp_path))

    with pytest.raises((Paused, KeyboardInterrupt)):
        run()
    assert list(tmp_path.glob("saved-*"))


def test_sigusr1_goes_to_the_users_own_handler_and_stops_nothing(job, tmp_path):
    with stopping_on_sigterm(), DirectRunner() as runner, listening(lambda _: os.kill(os.getpid(), signal.SIGUSR1)):
        runner.look_after(job.url, Liveness(), Budget())
        assert runner.supervisor().call(f"{CHILD}:with_own_sigusr1", folder=str(tmp_path)) is False
