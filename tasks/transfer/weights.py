"""One safetensors file of weights: writing it, and loading it into a model."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.training.members import Mismatch, ModuleMember
from stepsafe.tasks.training.wording import some
from stepsafe.tasks.transfer.formats import read_file
from stepsafe.tasks.transfer.sources import open_source

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def write_weights(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    """The same tensors and metadata always give the same bytes."""
    seen: set[int] = set()
    separate = {}
    for name, tensor in tensors.items():  # safetensors refuses tied weights
        address = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone().contiguous() if address in seen else tensor.contiguous()
        seen.add(address)
    safetensors.torch.save_file(separate, path, dict(metadata))
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        # safetensors writes the metadata in an order that differs from one process to the next.
        header["__metadata__"] = dict(sorted(metadata.items()))
        file.seek(8)
        file.write(json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(size))


@dataclass(frozen=True)
class LoadReport:
    missing: list[str]
    """Trainable parameters that the file does not have."""
    unexpected: list[str]
    """Tensors in the file that the model does not have."""
    metadata: dict[str, Any]
    """The file's header, with JSON values such as `config` parsed."""


def load_trainable(model: torch.nn.Module, path: str | os.PathLike[str], *, strict: bool = True) -> LoadReport:
    """Load a file from `stepsafe export`, which need hold only the parameters that require gradients.

        config = stepsafe.load_trainable(model, "predictor.safetensors").metadata["config"]

    The path may be a URL or `org/repo/file` on the Hub, and the model may be wrapped or compiled. Missing and
    unexpected keys are an error that loads nothing, or with `strict=False` are only reported.
    """
    with tempfile.TemporaryDirectory(prefix="stepsafe-weights-") as downloads:
        source = open_source(os.fspath(path), Path(downloads))
        layout, tensors, metadata = ("folder", {}, {}) if source.is_folder else read_file(source)
        if layout != "safetensors":
            raise BadInput(f"{source} is not a safetensors file. `stepsafe export JOB FILE.safetensors` writes one.")
        entries = ModuleMember((), model).entries()
        filled = {id(entries[key]) for key in tensors if key in entries}
        trainable = [key for key, entry in entries.items() if getattr(entry, "requires_grad", False)]
        missing = [key for key in trainable if id(entries[key]) not in filled]
        report = LoadReport(missing, [key for key in tensors if key not in entries], metadata)
        shared = {key: tensor for key, tensor in tensors.items() if key in entries}
        shapes = Mismatch()
        for key, tensor in shared.items():
            shapes.compare_tensors((key,), entries[key], tensor.to("meta", entries[key].dtype))
        problems = {"Missing trainable keys": missing, "Unexpected keys": report.unexpected} if strict else {}
        problems["Other shapes"] = shapes.different
        if lines := "".join(f"\n  {title}: {some(keys)}" for title, keys in problems.items() if keys):
            raise BadInput(f"{source} does not fit this {type(model).__name__}, so nothing was loaded.{lines}")
        for key, tensor in shared.items():
            entries[key].detach().copy_(tensor)
    return report
