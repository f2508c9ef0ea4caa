import logging
import os
import shutil
import signal

import pytest
import torch

from stepsafe import Paused, Run, StepsafeError, Superseded
from stepsafe.storage import CheckpointStore, mirror
from stepsafe.storage.backends.files import Files
from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job
from stepsafe.storage.mirror import MirrorPass, mirror_job, restore_if_lost
from stepsafe.storage.status import job_status
from stepsafe.storage.verification import verify_job
from tests.storage.helpers import flip_bit
from tests.support.command import invoke
from tests.support.processes import start, wait_until
from tests.tasks.recipes.helpers import outcome


def train(url, before_step=lambda index: None, **options):
    computed = []
    with Run(url, **{"every_steps": 1, "device": "cpu"} | options) as run:
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(model[2].parameters(), 0.1)
        run.track(model=model, optimizer=optimizer, frozen=[model[0]])
        for step in run.steps(8, data=torch.eye(4), batch_size=3):
            before_step(step.index)
            optimizer.zero_grad()
            (loss := model(step.batches[0]).square().mean()).backward()
            optimizer.step()
            run.log(loss=loss)
            if step.every(4):
                run.publish(f"samples/{step.index}.txt", str(loss.item()).encode())
            computed.append(step.index)
    return computed


def train_some(url, steps, **options):
    with pytest.raises(Paused):
        train(url, max_steps=steps, **options)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    train(url := tmp_path_factory.mktemp("unbroken"))
    return outcome(url)


def assert_sound(url):
    done = invoke("verify", url)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_mirror_is_a_whole_job_and_updates_send_only_what_is_new(tmp_path, expected):
    job, copy = tmp_path / "job", tmp_path / "copy"
    train_some(job, 2)
    assert invoke("pin", f"{job}@1").returncode == 0
    assert invoke("mirror", job, copy, "--json").json()["files"] > 0
    assert invoke("mirror", job, copy, "--json").json()["files"] == 0
    train(job)
    (job / "outputs").mkdir()
    for content in (b"first" * 1000, b"other" * 1000):
        (job / "outputs/model.bin").write_bytes(content)
        sent = mirror_job(Job(job), copy)
        assert (copy / "outputs/model.bin").read_bytes() == content
    assert sent.files == 1
    assert outcome(copy) == expected
    assert CheckpointStore(copy).steps() == CheckpointStore(job).steps() == [1, 6, 7, 8]
    assert Job(copy).files.walk().keys() - Job(job).files.walk().keys() == {
        f"{Job(job).require().folder}/mirrored.json"
    }
    assert job_status(Job(copy)).state == "finished"
    assert_sound(copy)


class CutShort:
    def __init__(self, files, allowed):
        self.files, self.permits = files, iter(range(allowed))

    def publish(self, path, data):
        next(self.permits)
        self.files.publish(path, data)

    def delete(self, path):
        next(self.permits)
        self.files.delete(path)


def test_an_update_cut_short_after_any_write_leaves_a_mirror_that_loads(tmp_path):
    job, earlier = tmp_path / "job", tmp_path / "earlier"
    train_some(job, 2, keep_last=2)
    mirror_job(Job(job), earlier)
    train_some(job, 2, keep_last=2)
    reached = set()
    for allowed in range(100):
        copy = Job(shutil.copytree(earlier, tmp_path / f"copy-{allowed}"))
        try:
            MirrorPass(Job(job), copy, CutShort(copy.files, allowed)).run()
            break
        except (StopIteration, RuntimeError):
            store = CheckpointStore(copy)
            for entry in store.history():
                store.stream().verify(entry)
            assert store.load().step < 4 or copy.files.list("samples")
            reached.add(step := store.load().step)
            assert [row["step"] for row in store.log()] == list(range(1, step + 1))
    assert reached == {2, 4}
    assert CheckpointStore(copy).steps() == [3, 4]


def test_other_work_is_never_overwritten(tmp_path):
    job, copy = tmp_path / "job", tmp_path / "copy"
    train_some(job, 2)
    train_some(tmp_path / "other", 1)
    with pytest.raises(BadInput, match="holds another job"):
        mirror_job(Job(job), tmp_path / "other")
    with pytest.raises(BadInput, match="one is inside the other"):
        mirror_job(Job(job), job / "outputs")
    mirror_job(Job(job), copy)
    train_some(copy, 1)
    train_some(job, 3)
    with pytest.raises(BadInput, match="holds work that"):
        mirror_job(Job(job), copy)
    assert CheckpointStore(copy).load().step == 3


def test_damage_in_the_source_is_not_copied_and_costs_the_mirror_nothing(tmp_path, caplog):
    job, copy = tmp_path / "job", tmp_path / "copy"
    train_some(job, 1, keep_last=1)
    mirror_job(Job(job), copy)
    train_some(job, 1, keep_last=1)
    for path in job.glob("state-*/streams/main/data/*"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    done = invoke("mirror", job, copy)
    assert (done.returncode, "does not match its hash" in done.stderr) == (1, True)
    assert CheckpointStore(copy).load().step == 1


def test_a_store_that_is_behind_its_mirror_catches_up(tmp_path, expected, caplog):
    first, second, copy = (tmp_path / name for name in ("first", "second", "copy"))
    train_some(first, 2, mirror=copy)
    train_some(second, 4, mirror=copy)
    assert train(first, mirror=copy) == [6, 7]
    assert "is not up to date" in caplog.text
    assert outcome(first) == outcome(copy) == expected
    assert_sound(first)


def test_a_store_and_a_mirror_that_both_went_on_are_refused(tmp_path):
    first, second, copy = (tmp_path / name for name in ("first", "second", "copy"))
    train_some(first, 2, mirror=copy)
    train_some(first, 3)
    train_some(second, 1, mirror=copy)
    with pytest.raises(BadInput, match="each hold work"):
        train(first, mirror=copy)
    assert [CheckpointStore(url).steps()[-1] for url in (first, copy)] == [5, 3]


def test_a_writer_stops_once_another_store_has_claimed_its_mirror(tmp_path):
    job, copy = tmp_path / "job", tmp_path / "copy"
    train_some(job, 2, mirror=copy)
    store = CheckpointStore(job)
    with pytest.raises(Superseded, match="by way of the mirror"), store.writer() as writer:  # noqa: PT012
        train_some(tmp_path / "second", 1, mirror=copy)
        with mirror.Mirror(store.job, str(copy)):
            pass
        writer.save(99, {})
    assert CheckpointStore(copy).load().step == 3


def test_a_claim_on_the_mirror_during_a_pass_keeps_it_from_deleting(tmp_path):
    job, copy = tmp_path / "job", tmp_path / "copy"
    train_some(job, 1, keep_last=1, mirror=copy)
    train_some(job, 1, keep_last=1)

    class Overtaken(CutShort):
        def publish(self, path, data):
            super().publish(path, data)
            if "-step-2" in path:
                CheckpointStore(copy).writer().close()

    with pytest.raises(BadInput, match="holds work that"):
        MirrorPass(Job(job), Job(copy), Overtaken(Job(copy).files, 100)).run()
    assert CheckpointStore(copy).steps() == [1, 2]


def test_newer_work_that_lost_its_identity_is_kept_in_both_directions(tmp_path):
    job, copy = tmp_path / "job", tmp_path / "copy"
    train_some(job, 2, mirror=copy)
    train_some(job, 3)
    for path in [job / "job.json", *job.glob("state-*/job.json")]:
        path.unlink()
    with pytest.raises(BadInput, match="holds work that"):
        mirror_job(Job(copy), job)
    assert train(job, mirror=copy) == [5, 6, 7]


def test_mirroring_mends_any_damaged_file_and_spreads_none(tmp_path):
    job, copy = tmp_path / "job", tmp_path / "copy"
    train_some(job, 4, keep_last=1, mirror=copy)
    sound = {path: (job / path).read_bytes() for path in Job(job).files.walk()}
    for path, data in sound.items():
        flip_bit(Job(copy).files, path, at=-5)
        mirror_job(Job(job), copy)
        assert (copy / path).read_bytes() == data, path
    for path in sound:
        if path.startswith("state-"):
            (job / path).write_bytes(sound[path][:-1])
    invoke("mirror", job, copy)
    assert verify_job(Job(copy)).ok
    mirror_job(Job(copy), job)
    assert {path: (job / path).read_bytes() for path in sound} == sound


def test_an_older_mirror_mends_the_files_that_it_has(tmp_path):
    job, copy = tmp_path / "job", tmp_path / "copy"
    train_some(job, 1, mirror=copy)
    train_some(job, 1)
    min(job.glob("state-*/streams/main/data/*")).unlink()
    assert invoke("mirror", copy, job).returncode == 2
    assert CheckpointStore(job).steps() == [1, 2]
    assert_sound(job)


def test_a_failing_mirror_warns_once_and_catches_up(tmp_path, expected, caplog, monkeypatch):
    monkeypatch.setattr(mirror, "RETRY_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "stepsafe")
    job, copy = tmp_path / "job", tmp_path / "backup/copy"
    train_some(job, 1)
    copy.parent.write_text("a file is in the way")

    def mend(index):
        if index == 5:
            wait_until(lambda: "is behind" in caplog.text)
            copy.parent.unlink()

    train(job, mend, mirror=copy)
    assert outcome(job) == outcome(copy) == expected
    assert (caplog.text.count("is behind"), caplog.text.count("has caught up")) == (1, 1)


def test_a_job_does_not_start_from_zero_because_its_mirror_is_silent(tmp_path, monkeypatch):
    def unreachable(self, path, limit):
        raise ConnectionError("no route")

    monkeypatch.setattr("stepsafe.storage.backends.generic.FsspecFiles._read", unreachable)
    monkeypatch.setattr("stepsafe.storage.backends.files.FIRST_BACKOFF_SECONDS", 0)
    with pytest.raises(StepsafeError, match="cannot say whether there was one"):
        train(tmp_path, mirror="memory://silent")
    assert Job(tmp_path).identity() is None


def lose_the_store(url, copy):
    def delete(index):
        if index == 5:
            wait_until(lambda: 5 in CheckpointStore(copy).steps())
            shutil.rmtree(url.rename(f"{url}-lost"), ignore_errors=True)

    train(url, delete, mirror=copy)


@pytest.mark.e2e
def test_a_job_whose_store_is_deleted_in_mid_run_finishes_from_s3(tmp_path, s3_url, expected):
    with pytest.raises(Superseded):
        start(lose_the_store, tmp_path / "job", s3_url).result()
    mirrored = CheckpointStore(s3_url).load().step
    assert mirrored in (5, 6), "a copy that was under way may have seen the one save that followed the loss"
    assert train(tmp_path / "job", mirror=s3_url) == list(range(mirrored, 8))
    assert outcome(tmp_path / "job") == outcome(s3_url) == expected
    assert_sound(tmp_path / "job")


def die_while_mirroring(url, copy):
    publish = Files.publish

    def die(self, path, data):
        if self.url == str(copy) and "/data/" in path:
            os.kill(os.getpid(), signal.SIGKILL)
        publish(self, path, data)

    Files.publish = die
    train(url, lambda index: index == 2 and signal.pause(), mirror=copy)


@pytest.mark.e2e
def test_a_kill_while_copying_leaves_nothing_pinned(tmp_path, expected):
    job, copy = tmp_path / "job", tmp_path / "copy"
    assert start(die_while_mirroring, job, copy).wait() == -signal.SIGKILL
    assert list(job.glob("state-*/streams/main/pins/*"))
    train(job, mirror=copy)
    assert not list(job.glob("state-*/streams/main/pins/*"))
    assert outcome(copy) == expected


def test_restoring_shuts_out_attempts_that_the_mirror_never_saw(tmp_path):
    job, copy = tmp_path / "job", tmp_path / "copy"
    train_some(job, 2)
    mirror_job(Job(job), copy)
    with pytest.raises(Superseded), CheckpointStore(job).writer() as unseen:  # noqa: PT012
        shutil.rmtree(job)
        restore_if_lost(Job(job), str(copy))
        train_some(job, 1)
        unseen.save(99, {})
    assert CheckpointStore(job).load().step == 3


def test_the_hub_gets_a_private_repository_one_commit_an_update_and_gives_the_job_back(hub, tmp_path, expected):
    job, copy = tmp_path / "job", "hf://org/backup/runs/job"
    for _ in range(2):
        train_some(job, 2)
        assert invoke("mirror", job, copy).returncode == 0
    repository = hub.repositories["org/backup"]
    first, second = (set(paths) for paths in repository.commits)
    assert repository.private
    assert not any("/data/" in path and path in repository.files for path in first & second)
    shutil.rmtree(job)
    assert train(job, mirror=copy) == [4, 5, 6, 7]
    assert outcome(job) == outcome(copy) == expected
    assert invoke("export", copy, tmp_path / "weights").returncode == 0
    assert len(repository.commits) <= 4

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stepsafe.storage.backends.hub.FILES_IN_A_COMMIT", 2)
        assert invoke("mirror", job, "hf://org/parts").returncode == 0
    assert max(map(len, hub.repositories["org/parts"].commits)) == 2
    assert outcome("hf://org/parts") == expected

    assert invoke("mirror", job, "hf://org/shared", "--public").returncode == 0
    assert not hub.repositories["org/shared"].private
    assert invoke("export", job, "hf://org/weights/model.safetensors").returncode == 0
    assert hub.repositories["org/weights"].commits == [["model.safetensors"]]


def test_without_a_token_a_private_mirror_is_not_taken_for_an_empty_one(hub, tmp_path, monkeypatch):
    train_some(tmp_path / "job", 1, mirror="hf://org/backup")
    shutil.rmtree(tmp_path / "job")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(StepsafeError, match="hf auth login"):
        train(tmp_path / "job", mirror="hf://org/backup")
