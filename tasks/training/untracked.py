"""Finding training state that the user's code has built but not tracked."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from stepsafe.tasks.training.wrappers import without_accelerate


def untracked_state(tracked: Iterable[Any]) -> list[Any]:
    """Optimizers of tracked weights, schedulers of those optimizers, and scalers in use, that are not tracked."""
    known = list(tracked)
    if not _untracked(known):
        return []
    gc.collect()  # what an earlier run left may only be waiting for this
    return _untracked(known)


def _untracked(tracked: list[Any]) -> list[Any]:
    known = list(tracked)
    known += [inner for value in known if isinstance(value, LRScheduler) for inner in getattr(value, "_schedulers", ())]
    modules = [value for value in known if isinstance(value, torch.nn.Module)]
    weights = {id(value) for value in known} | {id(weight) for module in modules for weight in module.parameters()}

    def trains(optimizer: Any) -> bool:
        groups = getattr(optimizer, "param_groups", ())
        return any(id(weight) in weights for group in groups for weight in group["params"])

    def matters(value: Any) -> bool:
        if isinstance(value, torch.amp.GradScaler):
            return value.is_enabled()
        return trains(getattr(value, "optimizer", value))

    # `type`, because `isinstance` would wake every lazy module and proxy.
    kinds = (torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)
    found = {id(value): value for value in map(without_accelerate, _instances(kinds))}
    return [value for value in found.values() if not any(value is other for other in known) and matters(value)]


def _instances(kinds: tuple[type, ...]) -> list[Any]:
    return [value for value in gc.get_objects() if issubclass(type(value), kinds)]
