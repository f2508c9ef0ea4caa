"""Weights out of a job: a diffusers folder, a LoRA, or one safetensors file."""

from __future__ import annotations

import json
import logging
import mmap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from stepsafe.storage.backends import on_hub, open_files
from stepsafe.storage.backends.hub import HubUpload
from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job
from stepsafe.tasks.transfer.lora_file import for_diffusers, for_kohya
from stepsafe.tasks.transfer.scratch import scratch_folder
from stepsafe.tasks.transfer.weights import Choice, Weights, with_weights

logger = logging.getLogger(__name__)

LORA_FILE = "pytorch_lora_weights.safetensors"

IN_JOB = "outputs/model"
_SUFFIX = ".safetensors"


def write_weights(path: Path, weights: Weights, metadata: Mapping[str, str]) -> None:
    """The file that safetensors would write, which needs all tensors in memory. Equal weights give equal bytes."""
    dtypes = {name: weights.dtype_of(name) for name in weights.tensors}
    # A file with one element of each dtype shows what the library calls them, and in which order it puts them.
    sample = safetensors.torch.save({str(dtype): torch.empty(1, dtype=dtype) for dtype in set(dtypes.values())})
    known = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])
    entries, end = {}, 0
    for name in sorted(dtypes, key=lambda name: (known[str(dtypes[name])]["data_offsets"], name)):
        tensor, start = weights.tensors[name], end
        end += tensor.numel() * dtypes[name].itemsize
        entries[name] = {
            "dtype": known[str(dtypes[name])]["dtype"],
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    described = {"__metadata__": dict(sorted(metadata.items())), **entries}
    header = json.dumps(described, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in weights.values():
            file.seek(8 + len(header) + entries[name]["data_offsets"][0])
            file.write(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)


def unet_from(config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Any:
    from diffusers import UNet2DModel

    with torch.device("meta"):
        unet = UNet2DModel(**config)
    unet.load_state_dict(tensors, assign=True)
    return unet.eval()


def write_pipeline(folder: Path, described: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """ConsistencyModelPipeline is the one in diffusers that hands class labels to a UNet2DModel, with any scheduler."""
    from diffusers import ConsistencyModelPipeline, DDIMScheduler, DDPMPipeline, DDPMScheduler

    unet, scheduler = unet_from(described["unet"], tensors), DDPMScheduler(**described["scheduler"])
    if described["classes"]:
        ConsistencyModelPipeline(unet, DDIMScheduler.from_config(scheduler.config)).save_pretrained(folder)
        (folder / "classes.json").write_text(json.dumps(described["classes"], indent=2) + "\n")
    else:
        DDPMPipeline(unet, scheduler).save_pretrained(folder)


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
    as_kohya: bool = False,
) -> Exported:
    """A destination that ends in .safetensors is one file. Any other is a folder."""
    if destination.lower().endswith((".pt", ".pth", ".ckpt", ".bin", ".pkl")):
        raise BadInput(
            f"Exports are never pickles. End the name in {_SUFFIX}, or give a folder in place of {destination}."
        )
    choice = choice or Choice()

    def write(weights: Weights) -> Exported:
        weights = replace(weights, dtype=dtype, metadata=weights.metadata if choice.key is None else {})
        is_pipeline = "pipeline" in weights.metadata and not destination.endswith(_SUFFIX)
        if is_pipeline and (metadata or choice.trainable_only):
            raise BadInput(f"--metadata and --trainable-only are for one file. End the destination in {_SUFFIX}.")
        if as_kohya and "lora" not in weights.metadata:
            raise BadInput(
                f"--format kohya is for the adapters of a `lora` job, and {job.url} gives none. Leave it out."
            )
        return write_export(weights, destination, _header(job, weights) | dict(metadata or {}), as_kohya)

    return with_weights(job, step, choice, write)


def export_into_job(url: str) -> str:
    job = Job(url)
    export(job, job.files.locate(IN_JOB))
    return IN_JOB


def write_export(weights: Weights, destination: str, header: Mapping[str, str], as_kohya: bool = False) -> Exported:
    folder, name = destination, None
    if destination.endswith(_SUFFIX):
        folder, slash, name = destination.rpartition("/")
        folder = folder or slash or "."
    with scratch_folder() as staged:
        form = "safetensors"
        if "lora" in weights.metadata:
            form, (adapters, own) = ("kohya", for_kohya(weights)) if as_kohya else ("lora", for_diffusers(weights))
            write_weights(staged / (name or LORA_FILE), adapters, {**own, **header})
        elif name is None and "pipeline" in weights.metadata:
            form = "pipeline"
            write_pipeline(staged, weights.metadata["pipeline"], dict(weights.values()))
        else:
            write_weights(staged / (name or f"model{_SUFFIX}"), weights, header)
        files = _publish(staged, folder)
    return Exported(destination, form, weights.entry.step, weights.what, len(weights.tensors), files)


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
