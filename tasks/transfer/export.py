"""Weights out of a job: a diffusers folder, a LoRA, or one safetensors file."""

from __future__ import annotations

import json
import mmap
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from stepsafe.storage.backends import open_files
from stepsafe.storage.backends.hub import HubUpload, on_hub
from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job
from stepsafe.tasks.transfer.packaging import LORA_FILE, lora_header, lora_tensors, write_pipeline
from stepsafe.tasks.transfer.selection import Choice, Weights, read_weights
from stepsafe.tasks.transfer.weights import DTYPES, write_weights

IN_JOB = "outputs/model"
_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Exported:
    destination: str
    form: str
    step: int
    what: str
    tensors: int
    files: list[str]


def export(
    job: Job,
    destination: str,
    step: int | None = None,
    choice: Choice | None = None,
    dtype: str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Exported:
    """A destination that ends in .safetensors is one file. Any other is a folder."""
    if destination.lower().endswith((".pt", ".pth", ".ckpt", ".bin", ".pkl")):
        raise BadInput(
            f"Exports are never pickles. End the name in {_SUFFIX}, or give a folder in place of {destination}."
        )
    choice = choice or Choice()
    weights = read_weights(job, step, choice)
    if dtype is not None:
        weights = replace(weights, tensors={name: _cast(name, each, dtype) for name, each in weights.tensors.items()})
    if choice.key is not None:
        weights = replace(weights, metadata={})
    header = _header(job, weights) | dict(metadata or {})
    if "pipeline" in weights.metadata and not destination.endswith(_SUFFIX) and (metadata or choice.trainable_only):
        raise BadInput(f"--metadata and --trainable-only are for one file. End the destination in {_SUFFIX}.")
    return write_export(weights, destination, header)


def export_into_job(url: str) -> str:
    job = Job(url)
    export(job, job.files.locate(IN_JOB))
    return IN_JOB


def write_export(weights: Weights, destination: str, header: Mapping[str, str]) -> Exported:
    folder, name = destination, None
    if destination.endswith(_SUFFIX):
        folder, slash, name = destination.rpartition("/")
        folder = folder or slash or "."
    with tempfile.TemporaryDirectory(prefix="stepsafe-export-") as temporary:
        staged, form = Path(temporary), "safetensors"
        if lora := weights.metadata.get("lora"):
            form = "lora"
            write_weights(
                staged / (name or LORA_FILE), lora_tensors(lora, weights.tensors), {**lora_header(lora), **header}
            )
        elif name is None and "pipeline" in weights.metadata:
            form = "pipeline"
            write_pipeline(staged, weights.metadata["pipeline"], weights.tensors)
        else:
            write_weights(staged / (name or f"model{_SUFFIX}"), weights.tensors, header)
        files = _publish(staged, folder)
    return Exported(destination, form, weights.entry.step, weights.what, len(weights.tensors), files)


def _cast(name: str, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    cast = tensor.to(DTYPES[dtype])
    if dtype == "fp16" and (cast.isinf() & tensor.isfinite()).any():
        raise BadInput(f"{name} has values too large for fp16. Use `--dtype bf16`.")
    return cast


def _header(job: Job, weights: Weights) -> dict[str, str]:
    definition = job.require().definition
    own = definition.get("config") if isinstance(definition, dict) else None
    candidates: list[Any] = [own, weights.metadata.get("pipeline", {}).get("unet"), weights.metadata.get("config")]
    config = next((each for each in candidates if each is not None), None)
    return {"format": "pt", "step": str(weights.entry.step)} | (
        {} if config is None else {"config": json.dumps(config)}
    )


def _publish(staged: Path, folder: str) -> list[str]:
    """Each file appears whole, and the one that makes a folder a pipeline appears last."""
    names = [path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file()]
    names.sort(key=lambda name: (name == "model_index.json", name))
    target = HubUpload(folder) if on_hub(folder) else open_files(folder)
    for name in names:
        with (staged / name).open("rb") as file:
            target.publish(name, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    if isinstance(target, HubUpload):
        target.commit("Export weights")
    return names
