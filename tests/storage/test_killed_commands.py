"""Each command is cut off before each of its writes and deletions, and then run again."""

import errno
import itertools
import shutil

import pytest

from stepsafe.storage import CheckpointStore, collector
from stepsafe.storage.backends.local import LocalFiles
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.storage.verification import verify_job
from tests.storage.helpers import save_steps
from tests.storage.test_losses import train
from tests.support.command import invoke
from tests.support.processes import start

# Each command, and the job that it leaves.
COMMANDS = {
    "fork job@4 new": "new",
    "rewind job@4": "job",
    "mirror job new": "new",
    "gc job": "job",
    "pin job@4": "job",
    "verify job --repair": "job",
    "rm job --yes": "job",
}


class Killed(BaseException):
    pass


def run_and_kill(command, allowed):
    """Returns whether it was killed. The dead change nothing more, whichever thread or clean-up asks."""
    changes = itertools.count()

    def mortal(method):
        def request(*arguments):
            if next(changes) >= allowed:
                raise Killed
            return method(*arguments)

        return request

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("threading.excepthook", lambda _: None)
        for name in ("_write", "_delete", "delete_tree"):
            patch.setattr(LocalFiles, name, mortal(getattr(LocalFiles, name)))
        try:
            invoke(*command.split())
        except Killed:
            return True
    return next(changes) > allowed


def summary(url):
    if Job(url).identity() is None:
        return Job(url).files.walk()
    status, checkpoints = job_status(Job(url)), CheckpointStore(url)
    assert verify_job(Job(url)).ok
    weights = checkpoints.load().state["weights"].tolist()
    return status.state, status.step, status.total_steps, weights, Job(url).files.read("metrics.jsonl")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    job = tmp_path_factory.mktemp("original") / "job"
    train(job, 2)
    invoke("pin", f"{job}@2")
    train(job, 4, lambda run: run.step == 5 and run.publish("samples/last.txt", b"text"), keep_last=2)
    invoke("pin", f"{job}@2", "--remove")
    return job


@pytest.mark.e2e
@pytest.mark.parametrize("command", COMMANDS)
def test_a_killed_command_can_be_run_again(command, original, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    outcomes = []
    for allowed in itertools.count():
        shutil.copytree(original, tmp_path / f"{allowed}/job")
        monkeypatch.chdir(tmp_path / str(allowed))
        if "--repair" in command:
            Job("job").files.delete_all(["job.json", "samples/last.txt"])
        if killed := run_and_kill(command, allowed):
            again = invoke(*command.split())
            assert again.returncode == 0, (allowed, again.stderr)
        outcomes.append(summary(COMMANDS[command]))
        if not killed:
            break
    assert len(outcomes) > 1
    assert outcomes == [outcomes[-1]] * len(outcomes)


def test_a_fork_is_not_repeated_over_one_that_has_been_trained(original, tmp_path):
    assert invoke("fork", original, tmp_path / "new").returncode == 0
    assert invoke("fork", f"{original}@4", tmp_path / "new").returncode == 2
    train(tmp_path / "new", 2)
    assert invoke("fork", original, tmp_path / "new").returncode == 2


def mark_and_die(url):
    store = CheckpointStore(url)
    collector._place(store.stream(), store.history()[0], "drop")


def test_a_step_that_a_killed_gc_has_marked_can_still_be_read(original, tmp_path):
    job = shutil.copytree(original, tmp_path / "job")
    mark_and_die(job)
    assert invoke("fork", f"{job}@2", tmp_path / "new").returncode == 0
    assert invoke("mirror", job, tmp_path / "copy").returncode == 0
    assert CheckpointStore(tmp_path / "copy").steps() == [2, 4, 6]


@pytest.mark.e2e
def test_the_mark_of_a_dead_collector_does_not_stop_a_pin(url):
    save_steps(url, [1])
    start(mark_and_die, url).result()
    assert invoke("pin", f"{url}@1").returncode == 0


def test_gc_makes_room_on_a_full_disk_and_spares_what_is_pinned(original, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    job = shutil.copytree(original, tmp_path / "job")
    with monkeypatch.context() as patch:
        patch.setattr("stepsafe.storage.committer.Committer.expire", lambda *_: None)
        train(job, 2, keep_last=1)
    invoke("pin", f"{job}@4")
    monkeypatch.setattr(LocalFiles, "_write", full)
    assert invoke("gc", job).returncode == 0
    assert CheckpointStore(job).steps() == [4, 8]
