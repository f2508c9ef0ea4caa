"""Accelerate. Its loops are the program's own, so this only shows its state and keeps its own resume out of the way."""

from __future__ import annotations

import os
import shutil
import sys
from types import ModuleType
from typing import Any

from .. import witness
from ..patching import around
from ..phase import SHARDED
from ..state.reach import look_into
from .common import Process, attach_to_command, before_own_save

_FIELDS = {
    "accelerator.Accelerator": (
        *("step", "scaler", "gradient_state", "project_configuration", "flag_tensor"),
        *("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects"),
    ),
    "optimizer.AcceleratedOptimizer": ("optimizer", "scaler", "_is_overflow"),
    "scheduler.AcceleratedScheduler": ("scheduler",),
    "data_loader.DataLoaderAdapter": ("iteration", "base_dataloader"),
    "state.GradientState": ("sync_gradients", "_sync_gradients"),
    "utils.dataclasses.ProjectConfiguration": ("iteration",),
}
_SHARDING = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


def show_state() -> None:
    for path, fields in _FIELDS.items():
        module, _, name = path.rpartition(".")
        if kind := getattr(sys.modules.get(f"accelerate.{module}"), name, None):
            look_into(kind, fields)


def install(module: ModuleType) -> None:
    show_state()
    around(module.Accelerator, "prepare")(_prepare)
    around(module.Accelerator, "load_state")(_load_state)
    around(module.Accelerator, "save_state")(_save_state)
    around(module.Accelerator, "save_state")(before_own_save)
    around(module.Accelerator, "log")(_log)


def _prepare(theirs: Any, accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    if accelerator.distributed_type.name in _SHARDING:
        attach_to_command().refuse(SHARDED)
    return theirs(accelerator, *arguments, **keywords)


def _load_state(theirs: Any, accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Our checkpoint replaces the program's, which a kill may have cut short."""
    resume = attach_to_command().ask("resume_ahead")
    if resume["untouched"]:
        return None
    try:
        return theirs(accelerator, *arguments, **keywords)  # between two phases, it may load the best model
    except Exception:
        if not resume["ahead"]:
            raise
        return None


def _save_state(theirs: Any, accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    """With automatic names, Accelerate refuses to write over the folder that a lost step has left."""
    if accelerator.project_configuration.automatic_checkpoint_naming and attach_to_command().recorded:
        if accelerator.is_main_process:
            name = f"checkpoint_{accelerator.save_iteration}"
            shutil.rmtree(os.path.join(accelerator.project_dir, "checkpoints", name), ignore_errors=True)
        accelerator.wait_for_everyone()
    return theirs(accelerator, *arguments, **keywords)


def _log(theirs: Any, accelerator: Any, values: Any, *arguments: Any, **keywords: Any) -> Any:
    if Process.in_loops and isinstance(values, dict):
        witness.log.add(values)
    return theirs(accelerator, values, *arguments, **keywords)
