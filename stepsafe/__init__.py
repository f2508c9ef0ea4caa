"""Diffusion generation and training that survive being killed, and end with the same bytes.

    output = stepsafe.resumable(pipe, "runs/fox")("a fox in snow", generator=generator)

Names that need torch or Prefect are imported when first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from stepsafe.storage.errors import (
    BadInput,
    CorruptCheckpoint,
    Diverged,
    JobChanged,
    NewerFormat,
    Paused,
    StepsafeError,
    StoreError,
    StoreUnavailable,
    Superseded,
)

if TYPE_CHECKING:
    from stepsafe.flows.task import task
    from stepsafe.tasks.drill.drill import drill
    from stepsafe.tasks.programs.callbacks import LightningCallback, TrainerCallback
    from stepsafe.tasks.replay.resumable import resumable
    from stepsafe.tasks.rng import capture_generators, restore_generators
    from stepsafe.tasks.specs.job_file import load_job
    from stepsafe.tasks.training.adopt import load_trainable
    from stepsafe.tasks.training.holder import Holder
    from stepsafe.tasks.training.run import Run

_HOMES = {
    "Holder": "stepsafe.tasks.training.holder",
    "LightningCallback": "stepsafe.tasks.programs.callbacks",
    "TrainerCallback": "stepsafe.tasks.programs.callbacks",
    "Run": "stepsafe.tasks.training.run",
    "capture_generators": "stepsafe.tasks.rng",
    "drill": "stepsafe.tasks.drill.drill",
    "load_job": "stepsafe.tasks.specs.job_file",
    "load_trainable": "stepsafe.tasks.training.adopt",
    "restore_generators": "stepsafe.tasks.rng",
    "resumable": "stepsafe.tasks.replay.resumable",
    "task": "stepsafe.flows.task",
}

__all__ = [
    "BadInput",
    "CorruptCheckpoint",
    "Diverged",
    "Holder",
    "JobChanged",
    "LightningCallback",
    "NewerFormat",
    "Paused",
    "Run",
    "StepsafeError",
    "StoreError",
    "StoreUnavailable",
    "Superseded",
    "TrainerCallback",
    "capture_generators",
    "drill",
    "load_job",
    "load_trainable",
    "restore_generators",
    "resumable",
    "task",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepsafe' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
