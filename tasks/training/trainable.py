"""`stepsafe.load_trainable`: an exported file, back into a model."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stepsafe.storage.errors import BadInput
from stepsafe.storage.wording import titled_lines
from stepsafe.tasks.inputs.fetch import open_source
from stepsafe.tasks.training.members import Mismatch, ModuleMember
from stepsafe.tasks.transfer.foreign import read_file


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
        if lines := titled_lines(problems):
            raise BadInput(f"{source} does not fit this {type(model).__name__}, so nothing was loaded.{lines}")
        for key, tensor in shared.items():
            entries[key].detach().copy_(tensor)
    return report
