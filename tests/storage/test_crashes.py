"""A writer may die at any instant."""

import contextlib
import itertools
import random
import signal
import time
from pathlib import Path

import pytest
import torch

from stepsafe import Superseded
from stepsafe.storage import CheckpointStore
from stepsafe.storage.collector import collect_garbage
from stepsafe.storage.job import Job
from stepsafe.storage.verification import verify_job
from tests.storage.helpers import assert_same, intercept, save_steps, state_of, unnamed_files
from tests.support.processes import start, wait_until


class Crash(BaseException):
    pass


def crashing_at(instant):
    """Instant 2n is just before request n, and 2n + 1 just after it. The dead make no more requests."""
    clock = itertools.count()

    @contextlib.contextmanager
    def around(operation, path):
        if next(clock) >= instant:
            raise Crash
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(lambda: next(clock) >= instant and _crash())
            yield

    return around


def _crash():
    raise Crash


def life_of_a_job(store, acknowledged):
    for steps in ([1, 2], [3, 4]):
        with store.writer(keep_last=2) as writer:
            writer.resume()
            for step in steps:
                writer.save(step, state_of(step, shared=True), log=[{"step": step}]).result()
                acknowledged.append(step)
    collect_garbage(store.job)


@pytest.mark.e2e
@pytest.mark.parametrize(
    "any_url", ["disk", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("memory", "s3"))], indirect=True
)
def test_a_crash_around_every_request_loses_nothing_acknowledged(any_url, caplog):
    for instant in itertools.count():
        url, acknowledged = f"{any_url}/{instant}", [0]
        with contextlib.suppress(Crash):
            life_of_a_job(intercept(CheckpointStore(url), crashing_at(instant)), acknowledged)
            break
        store = CheckpointStore(url)
        reached = checkpoint.step if (checkpoint := store.load()) else 0
        assert reached >= acknowledged[-1]
        if checkpoint:
            assert_same(checkpoint.state, state_of(reached, shared=True))
        save_steps(store, [reached + 1], keep_last=2)
        assert store.log() == [{"step": step} for step in range(1, reached + 2)]
        assert verify_job(store.job).ok
        assert not unnamed_files(store)
    assert instant > 150
    assert not caplog.records


def large_state(step):
    return {**state_of(step, shared=True), "big": torch.full((4_500_000,), step % 7, dtype=torch.int32)}


def save_for_ever(url, acknowledgements):
    with CheckpointStore(url).writer(keep_last=2) as writer:
        checkpoint = writer.resume()
        for step in itertools.count(checkpoint.step + 1 if checkpoint else 1):
            writer.save(step, large_state(step), log=[{"step": step}]).result()
            with open(acknowledgements, "a") as file:
                file.write(f"{step}\n")


def acknowledged(path):
    return max(map(int, Path(path).read_text().split()), default=0)


@pytest.fixture(params=["disk", "s3"])
def shared_url(request, url):
    return url if request.param == "disk" else request.getfixturevalue("s3_url")


@pytest.mark.e2e
def test_sigkill_at_random_instants_loses_nothing_acknowledged(shared_url, tmp_path):
    notes, dice, store = tmp_path / "acknowledged", random.Random(0), CheckpointStore(shared_url)
    notes.touch()
    for _ in range(8):
        before = acknowledged(notes)
        process = start(save_for_ever, shared_url, notes)
        wait_until(lambda before=before: acknowledged(notes) > before)
        time.sleep(dice.uniform(0, 0.2))  # the random instant; nothing is being waited for
        process.kill()
        checkpoint = store.load()
        assert checkpoint.step >= acknowledged(notes)
        assert_same(checkpoint.state, large_state(checkpoint.step))
        assert store.log() == [{"step": step} for step in range(1, checkpoint.step + 1)]
    save_steps(store, [checkpoint.step + 1], keep_last=2)
    collect_garbage(Job(shared_url))
    assert not unnamed_files(store)
    assert not [path for path in store.job.files.walk() if path.endswith("tmp")]


@pytest.mark.e2e
def test_a_frozen_writer_that_wakes_is_superseded_and_harms_nothing(shared_url, tmp_path):
    notes = tmp_path / "acknowledged"
    notes.touch()
    frozen = start(save_for_ever, shared_url, notes)
    wait_until(lambda: acknowledged(notes) >= 2)
    frozen.send(signal.SIGSTOP)
    store = CheckpointStore(shared_url)
    with store.writer(keep_last=2) as writer:
        writer.resume()
        for step in (1000, 1001):
            writer.save(step, state_of(step)).result()
        frozen.send(signal.SIGCONT)
        with pytest.raises(Superseded):
            frozen.result()
        writer.save(1002, state_of(1002))
    assert store.steps() == [1001, 1002]
    assert verify_job(Job(shared_url)).ok
