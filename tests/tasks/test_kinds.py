"""What `verify` checks for each kind of job."""

import shutil
from pathlib import Path

import pytest
import torch

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from tests.support.command import invoke
from tests.support.tiny import save_ddpm


def trained(folder):
    with stepsafe.Run(folder / "job") as run:
        run.track(weights=torch.zeros(1))
        for step in run.steps(3):
            run.log(loss=step.index / 2)
    return folder / "job/metrics.jsonl"


def generated(folder):
    save_ddpm(folder / "model")
    (folder / "job.yaml").write_text("{kind: generate, name: job, store: ., model: ./model, count: 3, steps: 2}")
    assert invoke("run", folder / "job.yaml", "--direct").returncode == 0
    return folder / "job/outputs/index.jsonl"


@pytest.mark.parametrize("finished", [trained, pytest.param(generated, marks=pytest.mark.e2e)])
def test_a_changed_summary_is_found_and_made_again(finished, tmp_path):
    path = finished(tmp_path)
    original = path.read_bytes()
    assert invoke("verify", tmp_path / "job").returncode == 0
    path.write_bytes(original.partition(b"\n")[2])
    result = invoke("verify", tmp_path / "job")
    assert (result.returncode, path.name in result.stdout) == (1, True)
    assert invoke("verify", tmp_path / "job", "--repair").returncode == 0
    assert path.read_bytes() == original


@pytest.mark.parametrize(
    "pattern", ["records/plan/000000.json", "records/fingerprint.json", "streams/batch-00000/manifests/*.json"]
)
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"{}")], ids=["lost", "damaged"])
def test_what_a_generation_job_depends_on_is_checked(tmp_path, pattern, harm):
    job = shutil.copytree(Path(__file__).with_name("generation") / "stored/format-1", tmp_path / "job")
    assert invoke("verify", job).returncode == 0
    harm(max(job.glob(f"state-*/{pattern}")))
    result = invoke("verify", job, "--repair")
    assert (result.returncode, pattern.split("/")[1] in result.stdout) == (1, True)


def test_a_gap_in_a_journal_is_found(url):
    Job(url).identify("call", {})
    checkpoints = CheckpointStore(url)
    with checkpoints.writer() as writer:
        for position in range(3):
            writer.save(position + 1, {}, metadata={"position": position})
    assert invoke("verify", url).returncode == 0
    Job(url).files.delete(checkpoints.stream().manifest_path(checkpoints.history()[1]))
    assert "has lost 1 of the manifests" in invoke("verify", url).stdout
