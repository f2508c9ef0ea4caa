"""Damage falls back loudly, and never to nothing."""

import shutil

import pytest
import torch

from stepsafe import CorruptCheckpoint, NewerFormat
from stepsafe.storage import CheckpointStore
from stepsafe.storage.collector import collect_garbage
from stepsafe.storage.format import sealed
from stepsafe.storage.job import Job
from stepsafe.storage.verification import verify_job
from tests.storage.helpers import CONSTANT, assert_same, damage, flip_bit, paths_of, save_steps, state_of

DAMAGE = {
    "flipped bit": flip_bit,
    "flipped bit in the header": lambda files, path: flip_bit(files, path, at=12),
    "truncated": lambda files, path: files.publish(path, files.read(path)[:-1]),
    "longer": lambda files, path: files.publish(path, files.read(path) + b" "),
    "empty": lambda files, path: files.publish(path, b""),
    "missing": lambda files, path: files.delete(path),
}
# A checkpoint without a manifest does not exist, so that is no damage.
CASES = [("data", how) for how in DAMAGE] + [("manifest", how) for how in DAMAGE if how != "missing"]


@pytest.mark.parametrize(("what", "how"), CASES)
def test_damage_falls_back_with_a_warning_that_names_the_file(any_url, what, how, caplog):
    store = save_steps(any_url, [1, 2, 3])
    manifest, (data,) = paths_of(store, 3)
    path = manifest if what == "manifest" else data
    DAMAGE[how](store.job.files, path)
    assert_same(CheckpointStore(any_url).load().state, state_of(2))
    assert f"{any_url}/{path}" in caplog.text
    assert path in verify_job(Job(any_url)).damaged[0]


def test_no_flipped_bit_of_a_manifest_goes_unnoticed(memory_url):
    store = save_steps(memory_url, [1])
    data = store.job.files.read(paths_of(store, 1)[0])
    for bit in range(len(data) * 8):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(CorruptCheckpoint):
            sealed.unseal(bytes(flipped), "manifest")


def test_when_nothing_verifies_there_is_an_error_and_no_fresh_start(any_url):
    store = save_steps(any_url, [1, 2])
    newest = [damage(store, step) for step in (1, 2)][-1]
    with pytest.raises(CorruptCheckpoint, match=newest):
        store.load()
    with store.writer() as writer, pytest.raises(CorruptCheckpoint):
        writer.resume()
    with pytest.raises(CorruptCheckpoint):
        collect_garbage(store.job)
    assert store.steps() == [1, 2]


def test_manifests_that_were_once_there_are_missed(url):
    save_steps(url, [1])
    store = save_steps(url, [2])
    store.job.files.delete_all([paths_of(store, step)[0] for step in (1, 2)])
    with pytest.raises(CorruptCheckpoint, match="manifests are gone"):
        store.load()


@pytest.mark.parametrize("found_by", ["resume", "load"])
def test_retention_does_not_count_a_damaged_checkpoint(url, found_by):
    damage(save_steps(url, [1, 2, 3], keep_last=3), 3)
    store = CheckpointStore(url)
    if found_by == "load":
        assert store.load().step == 2
    with store.writer(keep_last=3) as writer:
        if found_by == "resume":
            assert writer.resume().step == 2
        writer.save(4, state_of(4))
    assert store.steps() == [1, 2, 4]
    assert verify_job(store.job).ok


def test_gc_keeps_a_good_checkpoint_in_a_damaged_ones_place(url, monkeypatch):
    monkeypatch.setattr("stepsafe.storage.committer.Committer.expire", lambda *_: None)  # as if killed each time
    store = save_steps(url, [1, 2, 3, 4], keep_last=2)
    damage(store, 3)
    removed = collect_garbage(Job(url)).removed
    assert [(each.step, each.reason) for each in removed] == [(1, "expired"), (3, "damaged")]
    assert store.steps() == [2, 4]


def test_a_frozen_model_stands_in_for_its_damaged_file_and_is_written_anew(url, caplog):
    store = CheckpointStore(url)
    with store.writer() as writer:
        for step in (1, 2):
            writer.save(step, state_of(step, shared=True), frozen=[CONSTANT])
    shared = damage(store, 1)
    with pytest.raises(CorruptCheckpoint):
        store.load(into={"constant": torch.zeros_like(CONSTANT)})
    with CheckpointStore(url).writer(keep_last=1) as writer:
        checkpoint = writer.resume(into={"constant": CONSTANT.clone()})
        assert_same(checkpoint.state, state_of(2, shared=True))
        assert f"{shared} does not match its hash, but" in caplog.text
        writer.save(3, checkpoint.state)
    assert verify_job(Job(url)).ok


def test_a_damaged_metrics_segment_leaves_a_gap_and_a_warning(url, caplog):
    store = save_steps(url, [1, 2, 3])
    stream = store.stream()
    first, second, _ = (f"{stream.metrics}/{name}" for name in sorted(stream.files.list(stream.metrics)))
    flip_bit(stream.files, second)
    assert store.log() == [{"step": 1}, {"step": 3}]
    assert second in caplog.text
    flip_bit(stream.files, second)
    stream.files.delete(first)
    assert verify_job(store.job).damaged == [f"metrics: {url}/{first} is missing"]


def test_a_damaged_job_file_is_an_error_that_its_copy_mends(url):
    store = save_steps(url, [1])
    folder = store.job.identity().folder
    flip_bit(store.job.files, "job.json", at=60)
    with pytest.raises(CorruptCheckpoint, match=r"job\.json is damaged"):
        CheckpointStore(url).writer()
    shutil.copy(f"{url}/{folder}/job.json", url)
    assert CheckpointStore(url).load().step == 1


def test_a_lost_job_file_does_not_restart_the_job_silently(url, caplog):
    store = save_steps(url, [1])
    folder = store.job.identity().folder
    store.job.files.delete("job.json")
    save_steps(url, [5])
    assert f"restore {folder}/job.json" in caplog.text
    collect_garbage(Job(url))
    assert folder in store.job.state_folders()


@pytest.mark.parametrize("newer", [1, 3])
def test_a_newer_format_is_neither_skipped_nor_collected(url, newer, monkeypatch):
    store = save_steps(url, [1, 2, 3])
    files, path = store.job.files, paths_of(store, newer)[0]
    with monkeypatch.context() as later_release:
        later_release.setattr(sealed, "FORMAT", sealed.FORMAT + 1)
        files.publish(path, sealed.seal({"anything": "at all"}))
    before = set(files.walk())
    with pytest.raises(NewerFormat, match="upgrade stepsafe"):
        store.load(step=None if newer == 3 else newer)
    if newer == 3:
        for refused in (store.writer, lambda: collect_garbage(store.job)):
            with pytest.raises(NewerFormat):
                refused()
        assert set(files.walk()) == before
    else:
        save_steps(url, [4], keep_last=1)
        assert before <= set(files.walk())
