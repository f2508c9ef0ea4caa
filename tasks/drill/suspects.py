"""Finding, in a running loop, the state that a resume would lose."""

from __future__ import annotations

import inspect
import random
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from stepsafe.tasks.drill.trace import fingerprints
from stepsafe.tasks.training.step import Step
from stepsafe.tasks.training.untracked import untracked_state

_DEEPEST = 3
_WIDEST = 100
_STATE_OF = {
    torch.Generator: lambda generator: generator.get_state(),
    np.random.Generator: lambda generator: generator.bit_generator.state,
    np.random.RandomState: lambda generator: generator.get_state(),
    random.Random: lambda generator: generator.getstate(),
}


class Suspects:
    """It looks after two steps: a generator matters only if it was drawn from between them."""

    def __init__(self) -> None:
        self._looks = 0
        self._generators: list[tuple[str, Any, dict[str, str]]] = []

    def look(self, tracked: list[Any]) -> list[str]:
        self._looks += 1
        if self._looks == 1:
            reseeded = [torch.default_generator, *torch.cuda.default_generators]
            known = {id(each) for each in (*tracked, *reseeded)}
            found = {id(value): (name, value) for name, value in reversed(list(_variables())) if id(value) not in known}
            self._generators = [(name, each, _state(each)) for name, each in found.values() if type(each) in _STATE_OF]
        if self._looks != 2:
            return []
        names = {id(value): name for name, value in reversed(list(_variables()))}
        objects = [_describe(value, names.get(id(value))) for value in untracked_state(tracked)]
        drawn = [_describe(value, name) for name, value, before in self._generators if _state(value) != before]
        return [*objects, *drawn]


def _state(generator: Any) -> dict[str, str]:
    return fingerprints(_STATE_OF[type(generator)](generator))


def _describe(value: Any, name: str | None) -> str:
    roles = {torch.optim.Optimizer: "optimizer", LRScheduler: "scheduler", torch.amp.GradScaler: "gradient scaler"}
    role = next((role for kind, role in roles.items() if isinstance(value, kind)), "random generator")
    return f"the {role} {f'`{name}` ' if name else ''}({type(value).__name__}) is not tracked"


def _variables() -> Iterator[tuple[str, Any]]:
    """What the user's functions that are running now can reach, nearest first."""
    frame, level = inspect.currentframe(), dict[str, Any]()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("stepsafe", "__main__"):
            level = {**frame.f_globals, **frame.f_locals, **level}
    for _ in range(_DEEPEST):
        yield from level.items()
        level = {f"{name}{part}": inner for name, value in level.items() for part, inner in _parts(name, value)}


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    if name.startswith("__") or issubclass(type(value), type | ModuleType | FunctionType | Step):
        return []
    if issubclass(type(value), Mapping):
        return [(f"[{key!r}]", inner) for key, inner in value.items()] if len(value) <= _WIDEST else []
    if type(value) in (list, tuple):
        return [(f"[{index}]", inner) for index, inner in enumerate(value[:_WIDEST])]
    return [(f".{key}", inner) for key, inner in getattr(value, "__dict__", {}).items()]
