"""Which objects a walk looks into. A model's insides are state, while a logger's belong to one process."""

from __future__ import annotations

import argparse
import collections
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import data

from ..ownership import is_library, is_own_module
from ..values import package_of, per_class

EVERY_FIELD: Sequence[str] = ("*",)
CONTAINERS = (list, set, collections.deque, dict)

_STANDARD = (*CONTAINERS, collections.OrderedDict, collections.Counter, collections.defaultdict)
_FIELDS: dict[type | str, Sequence[str] | None] = {
    argparse.Namespace: EVERY_FIELD,
    collections.UserDict: EVERY_FIELD,
    types.SimpleNamespace: EVERY_FIELD,
    torch.nn.Module: EVERY_FIELD,
    torch.optim.Optimizer: EVERY_FIELD,
    torch.optim.lr_scheduler.LRScheduler: EVERY_FIELD,
    data.Sampler: EVERY_FIELD,
    data.Dataset: EVERY_FIELD,
    data.DataLoader: ("dataset", "sampler", "batch_sampler", "generator", "collate_fn"),
    torch.nn.DataParallel: ("_modules", "training"),
    # By name, because importing these takes seconds.
    "OptimizedModule": ("_modules",),
    **dict.fromkeys(["SchedulerMixin", "PretrainedConfig", "PreTrainedConfig", "GenerationConfig"], EVERY_FIELD),
    "tqdm": ("n", "last_print_n"),
}
# Their objects change as training goes on, and training does not depend on them.
_REPORTING = frozenset(
    [
        "tqdm",
        "rich",
        "logging",
        "loguru",
        "wandb",
        "tensorboard",
        "tensorboardX",
        "mlflow",
        "comet_ml",
        "clearml",
        "aim",
        "matplotlib",
        "PIL",
        "_io",
        "io",
        "threading",
        "_thread",
        "multiprocessing",
        "concurrent",
        "tempfile",
        "builtins",
        "tokenizers",
        "datasets",
        "accelerate",
        "transformers",
        "trl",
        "lightning",
        "pytorch_lightning",
        "lightning_fabric",
        "torch",
        "stepsafe",
        "_stepsafe",
    ]
)

_known: dict[type, Sequence[str] | None] = {}


def look_into(kind: type, fields: Sequence[str] | None = EVERY_FIELD) -> None:
    """Store these fields of a class and its subclasses. None closes the class."""
    _FIELDS[kind] = fields
    _known.clear()


def fields_to_keep(kind: type) -> Sequence[str] | None:
    """None if objects of this class are closed: they stay as the new process makes them."""
    if kind not in _known:
        _known[kind] = _fields_to_keep(kind)
    return _known[kind]


def _fields_to_keep(kind: type) -> Sequence[str] | None:
    if kind in _STANDARD:
        return ()
    if package_of(kind) in ("datasets", "stepsafe", "_stepsafe"):
        return None
    for base in kind.__mro__:
        for key in (base, base.__name__):
            if key in _FIELDS:
                return _FIELDS[key]
    is_open = is_own_class(kind) or hasattr(kind, "load_state_dict") or issubclass(kind, CONTAINERS)
    return EVERY_FIELD if is_open and not issubclass(kind, type | types.ModuleType) else None


def is_own_class(kind: Any) -> bool:
    return is_own_module(str(kind.__module__))


@per_class
def is_of_library(kind: type) -> bool:
    """Also a subclass of a framework's class, such as a Trainer's, since most of its fields are the framework's."""
    frameworks = {package for package in map(package_of, kind.__mro__) if is_library(package)} - {"torch"}
    return bool(frameworks) or not is_own_class(kind)


def only_reports(kind: type) -> bool:
    return package_of(kind) in _REPORTING
