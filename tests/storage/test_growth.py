"""A long job must cost no more requests and files than a short one, and only proportionally more bytes."""

import pytest
import torch

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.backends.files import Files
from stepsafe.storage.job import Job
from stepsafe.storage.status import read_attempts
from stepsafe.storage.watch import Watch
from tests.support.command import invoke


def train(url, steps, **options):
    with pytest.raises(stepsafe.Paused), stepsafe.Run(url, every_steps=1, max_steps=steps, **options) as run:  # noqa: PT012
        run.track(weight=torch.zeros(1))
        for step in run.steps(10**6):
            run.log(loss=float(step.index))


def calls_of(monkeypatch, operation):
    calls, real = [], getattr(Files, operation)

    def noting(files, path, *arguments, **named):
        calls.append((path, *arguments))
        return real(files, path, *arguments, **named)

    monkeypatch.setattr(Files, operation, noting)
    return calls


def test_many_saves_leave_few_files_and_every_row(tmp_path, monkeypatch):
    url, mirror = tmp_path / "job", tmp_path / "mirror"
    published = calls_of(monkeypatch, "publish")
    train(url, 300, mirror=mirror)
    for copy in (url, mirror):
        assert len(list(copy.glob("state-*/streams/main/metrics/*"))) < 24
        assert [row["loss"] for row in CheckpointStore(copy).log()] == list(range(300))
        assert invoke("verify", copy).returncode == 0
    written = sum(len(data) for path, data in published if path == "metrics.jsonl")
    assert 0 < written < 20 * (url / "metrics.jsonl").stat().st_size
    assert (url / "metrics.jsonl").read_text().count("\n") == 300


def test_many_attempts_leave_few_records_and_all_are_known(tmp_path):
    for _ in range(30):
        train(tmp_path, 1)
    assert len(list(tmp_path.glob("state-*/records/attempts/*"))) < 13
    assert [attempt.resumed_from for attempt in read_attempts(Job(tmp_path))] == list(range(30))


def test_a_rewind_into_a_bundle_drops_the_later_rows(tmp_path):
    train(tmp_path, 40, keep_every=10)
    watch = Watch(str(tmp_path))
    assert len(watch.look().curve.points) == 40
    assert invoke("rewind", f"{tmp_path}@10").returncode == 0
    train(tmp_path, 12)
    assert [row["step"] for row in CheckpointStore(tmp_path).log()] == list(range(1, 23))
    assert watch.look().curve.points == [(step + 1, step) for step in range(22)]


def test_a_second_look_reads_only_what_is_new(tmp_path, monkeypatch):
    train(tmp_path, 100)
    watch = Watch(str(tmp_path))
    watch.look()
    train(tmp_path, 2)
    reads = calls_of(monkeypatch, "read")
    assert watch.look().curve.points[-1] == (102, 101)
    assert 1 <= sum("/metrics/" in path for path, *_ in reads) <= 2
