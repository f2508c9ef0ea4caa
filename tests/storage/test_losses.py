"""Files that go missing or rot: `verify` names each, and a resume never goes back without saying so."""

import json
import shutil

import pytest
import torch

from stepsafe import BadInput, CorruptCheckpoint, Paused, Run
from stepsafe.storage import CheckpointStore
from stepsafe.storage.committer import Committer
from stepsafe.storage.job import Job
from stepsafe.storage.verification import verify_job
from tests.storage.helpers import flip_bit, paths_of, save_steps
from tests.support.command import invoke

MAIN = "state-*/streams/main"


def train(url, steps, each=lambda run: None, **options):
    """Train for so many more steps, and return the step that it began at."""
    with pytest.raises(Paused), Run(url, device="cpu", every_steps=2, max_steps=steps, **options) as run:  # noqa: PT012
        run.track(weights=(weights := torch.zeros(2)))
        began = run.step
        for _ in run.steps(100):
            weights += torch.randn(2)
            run.log(first=weights[0])
            each(run)
    return began


def delete(job, pattern):
    paths = list(job.glob(pattern))
    assert paths
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture
def job(tmp_path):
    return tmp_path / "job"


def test_a_lost_newest_manifest_is_reported_until_its_work_is_done_again(job, caplog):
    train(job, 6)
    delete(job, f"{MAIN}/manifests/*-step-6.json")
    assert "step-6.json is missing" in verify_job(Job(job)).damaged[0]
    assert train(job, 2) == 4
    assert caplog.text.count("lost its newest checkpoint") == 1
    assert verify_job(Job(job)).ok


def test_with_no_receipt_the_data_files_show_a_loss(url, caplog):
    store = save_steps(url, [1, 2, 3])
    store.job.files.delete_all([paths_of(store, step)[0] for step in (2, 3)])
    CheckpointStore(url).writer().close()
    assert "The newest one left is step 1" in caplog.text


@pytest.mark.parametrize("lost", [f"{MAIN}/manifests/*.json", f"{MAIN}/manifests", MAIN, "state-*"])
def test_a_job_that_lost_every_checkpoint_never_starts_again(job, lost):
    train(job, 2)
    delete(job, lost)
    for _ in range(2):
        with pytest.raises(CorruptCheckpoint, match="stepsafe rm"):
            train(job, 2)
    assert invoke("verify", job).returncode == 1


def test_a_writer_that_loads_nothing_is_told_that_its_stream_was_lost(job, caplog):
    train(job, 2)
    delete(job, MAIN)
    CheckpointStore(job).writer().close()
    assert "None is left" in caplog.text


def test_the_number_of_a_lost_claim_is_not_used_again(job):
    for _ in range(2):
        train(job, 2)
    delete(job, f"{MAIN}/attempts/000002")
    assert train(job, 2) == 4
    assert [row["step"] for row in CheckpointStore(job).log()] == [1, 2, 3, 4, 5, 6]


def test_a_lost_marker_does_not_bring_back_rewound_metrics(job):
    train(job, 6)
    assert invoke("rewind", f"{job}@2").returncode == 0
    delete(job, f"{MAIN}/manifests/000002-from-*")
    assert [row["step"] for row in CheckpointStore(job).log()] == [1, 2]


def test_verify_names_any_damaged_file_and_repair_mends_what_it_can(job, tmp_path):
    for _ in range(2):
        train(job, 2)
    paths = [path for path in Job(job).files.walk() if path not in ("latest.json", "metrics.jsonl")]
    assert {"job.json", "000002", "main.json", "goal.json"} <= {path.rpartition("/")[2] for path in paths}
    for number, path in enumerate(paths):
        copy = shutil.copytree(job, tmp_path / str(number))
        flip_bit(Job(copy).files, path, at=-5)
        found = invoke("verify", copy)
        assert (found.returncode, path in found.stdout) == (1, True), path
        invoke("verify", copy, "--repair")
        beyond_repair = any(part in path for part in ("/data/", "/metrics/", "-step-"))
        assert verify_job(Job(copy)).ok != beyond_repair, path


@pytest.mark.parametrize("lost", ["job.json", "state-*/job.json", f"{MAIN}/attempts/*", f"{MAIN}/manifests/*-from-*"])
def test_repair_makes_lost_bookkeeping_again(job, lost):
    for _ in range(2):
        train(job, 2)
    delete(job, lost)
    assert "is missing (--repair" in invoke("verify", job).stdout
    assert invoke("verify", job, "--repair").returncode == 0
    assert verify_job(Job(job)).ok
    assert train(job, 2) == 4


@pytest.mark.parametrize("path", ["é" * 128, "a/" * 400 + "a", "job.json/a", "latest.json/a", "outputs", "\ud83d", 7])
def test_a_path_that_no_store_could_hold_is_refused_at_once(job, path):
    with pytest.raises(BadInput, match="Cannot publish"):
        train(job, 2, lambda run: run.publish(path, b""))


@pytest.mark.parametrize("paths", [{3: ["a", "a/b"]}, {1: ["a"], 3: ["a/b"]}, {1: ["a/b"], 3: ["a"]}])
def test_a_file_and_a_folder_of_one_name_are_never_committed(job, paths):
    train(job, 1)
    with pytest.raises(BadInput, match="was not saved"):
        train(job, 6, lambda run: [run.publish(path, b"") for path in paths.get(run.step, ())])
    assert verify_job(Job(job)).ok
    assert train(job, 1) < 4


def test_a_stored_job_with_a_path_that_cannot_be_written_resumes(job, monkeypatch, caplog):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Committer, "_check_views", lambda *_: None)
        for module in ("tasks.training.run", "storage.tensors.snapshot"):
            earlier_release.setattr(f"stepsafe.{module}.is_view_path", bool)
        with pytest.raises(Exception, match="shorter name"):
            train(job, 2, lambda run: [run.publish(path, b"text") for path in ("a" * 300, "good")])
    assert invoke("verify", job, "--repair").returncode == 1
    (job / "good").unlink()
    assert train(job, 2) == 1
    assert (job / "good").read_bytes() == b"text"
    assert "is left out" in caplog.text


def test_half_a_surrogate_pair_is_logged_as_it_is(job):
    row = {"cut \ud83d": 1.5, "text": "é \udc00"}
    with Run(job, device="cpu") as run:
        run.track(weights=torch.zeros(1))
        for _ in run.steps(1):
            run.log(**row)
    assert json.loads((job / "metrics.jsonl").read_text("utf-8")) == {"step": 1, **row}
    assert [invoke(command, job).returncode for command in ("verify", "status", "show")] == [0, 0, 0]
