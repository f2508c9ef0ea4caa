"""Finds the state of a training loop that its checkpoints do not hold, so that a failed drill can name it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from stepsafe.tasks.agent.ownership import is_own_module
from stepsafe.tasks.agent.values import (
    GENERATORS,
    Catalogue,
    Encoder,
    OutOfReach,
    fingerprint,
    generator_state,
    is_shared_generator,
)
from stepsafe.tasks.training.data import Step
from stepsafe.tasks.training.tracked import Tracked, untracked_state

_DEEPEST = 3
_WIDEST = 100
_ROLES: dict[Any, str] = {
    torch.optim.Optimizer: "optimizer",
    LRScheduler: "scheduler",
    torch.amp.GradScaler: "gradient scaler",
    GENERATORS: "random generator",
    torch.nn.Module: "module",
}


class Suspects:
    """Make one before the first step. It compares the loop's variables with what they were then."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked, self._steps = tracked, 0
        self._reported: set[str] = set()
        stored, reachable = tracked.extras.stored(), list(_reachable())
        known = {id(value) for value in stored.values()}
        self._names = {id(value): name for name, value in reversed(reachable)}
        self._untracked = untracked_state(tracked.objects())
        generators = {id(each): each for _, each in reachable if issubclass(type(each), GENERATORS)}
        self._generators = [
            (each, fingerprint(generator_state(each)))
            for each in generators.values()
            if id(each) not in known and not is_shared_generator(each)
        ]
        # These are judged by themselves, and not as a part of the variables that hold them.
        apart = {str(id(each)): each for each in (*self._untracked, *generators.values())}
        self._catalogue = Catalogue()
        self._catalogue.set_stored({**stored, **apart})
        self._before, _ = self._variables_now(building=True)

    def after_step(self) -> list[str]:
        """What has newly come under suspicion. It looks after steps 2, 4, 8 and so on."""
        self._steps += 1
        if self._steps < 2 or self._steps.bit_count() > 1:
            return []
        drawn = [each for each, before in self._generators if fingerprint(generator_state(each)) != before]
        found = [_untracked(each, self._names.get(id(each))) for each in (*self._untracked, *drawn)]
        (now, doubts), variables = self._variables_now(), _variables()
        found += [
            _untracked(variables[name], name)
            for name in self._before
            if now.get(name, self._before[name]) != self._before[name]
        ]
        lost = doubts | self._tracked.extras.capture()[0].get("out_of_reach", {})
        found += [f"`{name}` {reason}. Keep its state in an object with state_dict" for name, reason in lost.items()]
        new = [each for each in found if each not in self._reported]
        self._reported.update(new)
        return new

    def _variables_now(self, building: bool = False) -> tuple[dict[str, Any], dict[str, str]]:
        encoder, found = Encoder(self._catalogue, building), {}
        for name, value in _variables().items():
            with contextlib.suppress(OutOfReach):  # too large to look into
                found[name] = fingerprint(encoder.encode(value, name))
        return found, encoder.doubts


def _untracked(value: Any, name: str | None) -> str:
    role = next((role for kind, role in _ROLES.items() if isinstance(value, kind)), "variable")
    return f"the {role} {f'`{name}` ' if name else ''}({type(value).__name__}) is not tracked"


def _variables() -> dict[str, Any]:
    """The variables of the user's functions that are running now. Of two with one name, the innermost counts."""
    frame, found = inspect.currentframe(), dict[str, Any]()
    while frame := frame and frame.f_back:
        if (module := str(frame.f_globals.get("__name__"))) != "__main__" and is_own_module(module):
            found = {**frame.f_globals, **frame.f_locals, **found}
    return {name: value for name, value in found.items() if not name.startswith("__")}


def _reachable() -> Iterator[tuple[str, Any]]:
    """What those variables lead to, nearest first."""
    level = _variables()
    for _ in range(_DEEPEST):
        yield from level.items()
        level = {f"{name}{part}": inner for name, value in level.items() for part, inner in _parts(value)}


def _parts(value: Any) -> list[tuple[str, Any]]:
    if issubclass(type(value), type | ModuleType | FunctionType | Step):
        return []
    if issubclass(type(value), Mapping):
        return [(f"[{key!r}]", inner) for key, inner in value.items()] if len(value) <= _WIDEST else []
    if type(value) in (list, tuple):
        return [(f"[{index}]", inner) for index, inner in enumerate(value[:_WIDEST])]
    return [(f".{key}", inner) for key, inner in getattr(value, "__dict__", {}).items()]
