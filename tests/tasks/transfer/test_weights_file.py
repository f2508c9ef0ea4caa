"""An export is written a few tensors at a time, and is the file that safetensors writes."""

import pytest
import safetensors.torch
import torch

from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.storage.tensors import loading
from stepsafe.tasks.transfer.export import write_weights
from stepsafe.tasks.transfer.weights import Choice, with_weights


@pytest.fixture
def stored(tmp_path):
    dtypes = (torch.bool, torch.int8, torch.bfloat16, torch.float16, torch.int32, torch.float32, torch.float64)
    tensors = {f"é{-number}": torch.randn(30, number + 1).to(dtype) for number, dtype in enumerate(dtypes)}
    tensors |= {"scalar": torch.tensor(3), "empty": torch.zeros(0, 2), "turned": torch.randn(5, 7).T}
    tensors |= {"tied": tensors["turned"], "row": tensors["turned"][2]}
    with CheckpointStore(tmp_path / "job").writer() as writer:
        writer.save(1, {"model": tensors})
    return tensors


def export(tmp_path):
    def write(weights):
        write_weights(tmp_path / "out", weights, {"format": "pt"})
        return (tmp_path / "out").read_bytes()

    return with_weights(Job(tmp_path / "job"), None, Choice(), write)


def test_the_bytes_are_the_librarys(tmp_path, stored):
    separate = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in stored.items()}
    assert export(tmp_path) == safetensors.torch.save(separate, {"format": "pt"})


def test_only_a_few_tensors_are_read_at_a_time(tmp_path, stored, monkeypatch):
    at_once, sizes, load = export(tmp_path), [], loading.load_tensors
    monkeypatch.setattr(loading, "_SCRATCH_BYTES", 500)
    monkeypatch.setattr(loading, "load_tensors", lambda *given: sizes.append(len(given[2])) or load(*given))
    assert export(tmp_path) == at_once
    assert max(sizes) < len(stored) / 2
