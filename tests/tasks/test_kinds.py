"""`verify` checks the files that sum up a finished job, and makes them again."""

import pytest
import torch

import stepsafe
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
