"""Each rule of the commit protocol in docs/format.md, in a schedule that goes wrong without it."""

import os
import stat

import pytest

from stepsafe import BadInput, CorruptCheckpoint, JobChanged, Superseded
from stepsafe.storage import CheckpointStore, collector
from stepsafe.storage.collector import collect_garbage
from stepsafe.storage.job import Job
from stepsafe.storage.removal import remove_job
from stepsafe.storage.verification import verify_job
from tests.storage.helpers import (
    assert_same,
    damage,
    lose_connection,
    once,
    recorded,
    save_steps,
    state_of,
    unnamed_files,
)


def test_identify_two_first_runs_agree_on_one_job(url):
    slow = CheckpointStore(url)
    once(slow, "create", "job.json", before=lambda: Job(url).identify("train", {"seed": 1}))
    with pytest.raises(JobChanged):
        slow.job.identify("train", {"seed": 2})
    assert Job(url).identity().definition == {"seed": 1}


def test_identify_a_writer_that_outlives_rm_cannot_touch_the_next_job(url):
    old = CheckpointStore(url).writer()
    old.save(1, state_of(1)).result()
    remove_job(Job(url))
    store = save_steps(url, [7])
    with pytest.raises(Superseded, match="removed or replaced"), old:
        old.save(2, state_of(2), views={"outputs/x": b"old"})
    assert (store.steps(), store.job.files.list("outputs")) == ([7], {})
    collect_garbage(Job(url))
    assert len(store.job.state_folders()) == 1


def test_claim_a_lost_reply_is_recognised_as_a_win(url):
    store = CheckpointStore(url)
    lost = once(store, "create", "/attempts/", after=lose_connection)
    with store.writer() as writer:
        assert (bool(lost), writer.claim.number) == (True, 1)


def test_claim_the_loser_of_a_race_takes_the_next_number(url):
    slow = save_steps(url, [1])
    once(slow, "create", "/attempts/", before=lambda: save_steps(url, [2]))
    with slow.writer() as writer:
        assert (writer.claim.number, writer.resume().step) == (3, 2)


def test_claim_nothing_but_a_writer_claims(url):
    Job(url).identify("train", {"seed": 0})
    with CheckpointStore(url).writer(keep_last=2) as writer:
        writer.save(1, state_of(1)).result()
        other = CheckpointStore(url)
        other.load()
        collector.pin(other.stream(), other.history()[0])
        collect_garbage(Job(url))
        verify_job(Job(url))
        with pytest.raises(JobChanged):
            Job(url).identify("train", {"seed": 1})
        with pytest.raises(BadInput):
            other.writer(keep_last=0)
        writer.save(2, state_of(2))
    assert other.steps() == [1, 2]


def test_resume_sees_a_commit_made_just_before_the_claim(url):
    with CheckpointStore(url).writer() as old:
        old.save(1, state_of(1)).result()
        store = CheckpointStore(url)
        once(store, "create", "/attempts/", before=lambda: old.save(2, state_of(2)).result())
        save_steps(store, [3])
    assert store.steps() == [1, 2, 3]


def test_branch_a_late_commit_of_a_replaced_writer_is_not_history(url):
    old = CheckpointStore(url).writer()
    old.save(1, state_of(1), log=[{"step": 1}]).result()
    store = CheckpointStore(url)
    with store.writer() as new:
        new.resume()
        with pytest.raises(Superseded), old:
            old.save(50, state_of(50), log=[{"step": 50}])
        new.save(2, state_of(2), log=[{"step": 2}])
    assert (store.steps(), store.log()) == ([1, 2], [{"step": 1}, {"step": 2}])
    damage(store, 2)
    assert store.load().step == 1


def test_write_a_claim_reuses_no_file_of_an_earlier_one(url):
    save_steps(url, [1, 2], shared=True)
    store = save_steps(url, [3, 4], shared=True)
    files = [set(store.manifest(entry).contents.files) for entry in store.history()]
    assert files[0] & files[1]
    assert files[2] & files[3]
    assert not (files[0] | files[1]) & (files[2] | files[3])


@pytest.mark.parametrize("when", ["before", "after"])
def test_commit_survives_a_lost_request_or_reply_without_skipping_a_sequence(url, when):
    store = CheckpointStore(url)
    lost = once(store, "create", "-step-2", **{when: lose_connection})
    save_steps(store, [1, 2, 3])
    assert lost
    assert [(entry.sequence, entry.step) for entry in store.history()] == [(1, 1), (2, 2), (3, 3)]


def test_commit_is_not_resent_after_a_takeover(url):
    store = CheckpointStore(url)

    def take_over_and_fail():
        CheckpointStore(url).writer().close()
        lose_connection()

    once(store, "create", "-step-2", before=take_over_and_fail)
    with pytest.raises(Superseded):
        save_steps(store, [1, 2])
    assert store.steps() == [1]


def test_commit_on_disk_syncs_data_then_the_manifest_then_its_name(url, monkeypatch):
    events, fsync, link = [], os.fsync, os.link

    def spy_on_fsync(descriptor):
        events.append("folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file")
        fsync(descriptor)

    with CheckpointStore(url).writer() as writer:
        writer.save(1, state_of(1)).result()
        monkeypatch.setattr(os, "fsync", spy_on_fsync)
        monkeypatch.setattr(os, "link", lambda *paths: (events.append("link"), link(*paths)))
        writer.save(2, state_of(2)).result()
    assert events == ["file", "folder", "file", "link", "folder"]


def test_fence_a_replaced_writer_deletes_nothing(url):
    store = CheckpointStore(url)
    old = store.writer(keep_last=1)
    old.save(1, state_of(1)).result()
    with CheckpointStore(url).writer() as new:
        requests = recorded(store)
        with pytest.raises(Superseded), old:
            old.save(2, state_of(2))
        operations = {operation for operation, _ in requests}
        assert "create" in operations
        assert "delete" not in operations
        assert_same(store.read(new.history[-1]).state, state_of(1))


def test_collect_leaves_alone_what_lies_above_its_head(url):
    store = CheckpointStore(url)
    once(store, "create", "-step-3", before=lambda: collect_garbage(Job(url)))
    save_steps(store, [1, 2, 3], keep_last=2)
    assert_same(store.load(3).state, state_of(3))


def test_collect_keeps_its_head_when_a_newer_attempt_has_not_been_verified(url):
    collector = save_steps(url, [1, 2], keep_last=1)

    def save_a_damaged_one():
        damage(save_steps(url, [3]), 3)

    once(collector, "read", "/data/", after=save_a_damaged_one)
    collect_garbage(collector.job)
    assert CheckpointStore(url).load().step == 2


def test_collect_deletes_a_manifest_before_its_files(url):
    store = CheckpointStore(url)
    requests = recorded(store)
    save_steps(store, [1, 2], keep_last=1)
    deleted = [path.split("/")[-2] for operation, path in requests if operation == "delete" and "/pins/" not in path]
    assert deleted == ["manifests", "data"]


def test_collect_keeps_two_unless_asked_for_one(url):
    assert save_steps(url, range(1, 6), keep_every=100).steps() == [4, 5]
    assert save_steps(url, [6], keep_last=1).steps() == [6]


def test_pin_each_holder_has_its_own(url):
    store = save_steps(url, [1])
    (entry,) = store.history()
    with collector.pinned(store.stream(), entry):
        with collector.pinned(store.stream(), entry):
            pass
        assert save_steps(url, [2, 3], keep_last=1).steps() == [1, 3]
    assert save_steps(url, [4], keep_last=1).steps() == [4]
    assert not unnamed_files(store)


def test_pin_placed_before_the_mark_saves_the_checkpoint(url):
    store, other = save_steps(url, [1]), CheckpointStore(url)
    once(store, "publish", ".drop", before=lambda: collector.pin(other.stream(), other.history()[0]))
    assert save_steps(store, [2], keep_last=1).steps() == [1, 2]
    assert_same(store.load(1).state, state_of(1))


def test_pin_placed_after_the_mark_fails(url):
    store, other = save_steps(url, [1]), CheckpointStore(url)

    def too_late():
        with pytest.raises(BadInput, match="just been collected"):
            collector.pin(other.stream(), other.history()[0])

    tried = once(store, "delete", "/manifests/", before=too_late)
    assert save_steps(store, [2], keep_last=1).steps() == [2]
    assert tried
    assert store.job.files.list(store.stream().pins) == {}


def test_read_a_collected_file_is_not_damage(url, caplog):
    reader = save_steps(url, [1])
    once(reader, "read", "/data/", before=lambda: save_steps(url, [2], keep_last=1))
    assert reader.load().step == 2
    assert not caplog.records


def test_read_a_step_asked_for_by_number_never_falls_back(url):
    store = save_steps(url, [1, 2])
    damage(store, 2)
    with pytest.raises(CorruptCheckpoint, match="Step 2"):
        store.load(step=2)
