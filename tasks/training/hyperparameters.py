"""Hyperparameters as the user's code builds them. Loading a checkpoint overwrites them, so a change must be noticed."""

from __future__ import annotations

import copy
import numbers
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR, ReduceLROnPlateau
from torch.optim.swa_utils import SWALR

from stepsafe.tasks.training.members import KERNEL_CHOICES, Member, OptimizerMember, StatefulMember

Recorded = dict[str, dict[str, str]]  # by object and by key, each value as text

_SCHEDULED = re.compile(r"(^|_)(lr|momentum|betas)$")


class Change(NamedTuple):
    owner: str
    key: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.owner} {self.key}: was {self.old}, now {self.new}"


def changes(old: Recorded, new: Recorded) -> list[Change]:
    """Keys on one side only are passed over: libraries add and drop them between releases."""
    return [
        Change(owner, key, old[owner][key], value)
        for owner, settings in new.items()
        for key, value in settings.items()
        if old.get(owner, {}).get(key, value) != value
    ]


def _text(value: Any) -> str | None:
    """The same text for the same setting, or None for what is not a setting."""
    if isinstance(value, torch.Tensor):
        return _text(value.item()) if value.ndim == 0 else None
    if isinstance(value, bool | str | None):
        return repr(value)
    if isinstance(value, numbers.Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, Mapping):
        return _text([[key, item] for key, item in value.items() if _text(item) is not None])
    if isinstance(value, list | tuple) and len(value) <= 1000:
        items = [_text(item) for item in value]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    return None


class FreshSettings:
    """Taken before the objects are restored, and put back over the restored state on a fork or an extension."""

    def __init__(self) -> None:
        self._groups: dict[str, tuple[OptimizerMember, int, dict[str, Any]]] = {}
        self._objects: dict[str, tuple[StatefulMember, dict[str, Any]]] = {}

    def take(self, members: Iterable[Member]) -> None:
        for member in members:
            if isinstance(member, OptimizerMember):
                for index, group in enumerate(member.value.param_groups):
                    kept = {key: group[key] for key in group if key not in ("params", "param_names", *KERNEL_CHOICES)}
                    owner = f"{member.name}[{index}]" if index else member.name
                    self._groups[owner] = (member, index, copy.deepcopy(kept))
            elif isinstance(member, StatefulMember) and isinstance(state := member.state(), dict):
                if member.kind != "scheduler":
                    state = {key: value for key, value in state.items() if isinstance(value, numbers.Real)}
                self._objects[member.name] = (member, copy.deepcopy(state))

    def recorded(self) -> Recorded:
        owners = {owner: found[-1] for owner, found in (self._groups | self._objects).items()}
        return {
            owner: {str(key): text for key, value in settings.items() if (text := _text(value)) is not None}
            for owner, settings in owners.items()
        }

    def kind(self, owner: str) -> str:
        return "optimizer" if owner in self._groups else self._objects[owner][0].kind

    def learning_rates(self) -> list[float]:
        groups = [member.value.param_groups[index] for member, index, _ in self._groups.values()]
        return [float(group["lr"]) for group in groups if "lr" in group]

    def apply(self, changed: Iterable[Change], step: int, reset: bool) -> None:
        """Put the changed settings into effect. `reset` says that a fork had some objects start anew."""
        touched = set()
        for owner, key, _, _ in changed:
            if owner in self._groups:
                member, index, fresh = self._groups[owner]
                member.set_options(index, {key: copy.deepcopy(fresh[key])})
                touched.add(id(member.value))
            elif _replayable(stateful := self._objects[owner][0]):
                touched.add(id(stateful.value.optimizer))
            else:
                stateful.load(stateful.state() | {key: self._objects[owner][1][key]})
        schedules = defaultdict(list)
        for stateful, fresh in self._objects.values():
            if _replayable(stateful):
                schedules[id(stateful.value.optimizer)].append((stateful, fresh))
        for optimizer, its in schedules.items():
            # Rates that cannot have changed stay as they were saved, however the loop came by them.
            if reset or optimizer in touched or any(_hides_settings(each.value) for each, _ in its):
                self._replay(its, step)

    def _replay(self, schedules: list[tuple[StatefulMember, dict[str, Any]]], step: int) -> None:
        """Run one optimizer's schedules from their start to where they stood."""
        optimizer = schedules[0][0].value.optimizer
        distances = [(each.value, _epoch(each.state(), step) - _epoch(fresh, 0)) for each, fresh in schedules]
        turns = _turns(distances, step)
        saved = [(each, copy.deepcopy(each.state())) for each, _ in schedules]
        for member, fresh in schedules:
            member.value.load_state_dict(copy.deepcopy(fresh))  # loading may take its argument apart
        built = [(owner, index, fresh) for owner, index, fresh in self._groups.values() if owner.value is optimizer]
        reached = [
            copy.deepcopy({key: optimizer.param_groups[index].get(key, fresh[key]) for key in fresh})
            for _, index, fresh in built
        ]
        for owner, index, settings in built:
            owner.set_options(index, copy.deepcopy(settings))
        # Groups that were added in training did not follow the schedule from its start, so they stay as they are.
        count = len(built) or len(optimizer.param_groups)
        added, optimizer.param_groups[count:] = optimizer.param_groups[count:], []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for turn in turns:
                for done in range(max(distance for _, distance in turn)):
                    for scheduler in (scheduler for scheduler, distance in turn if done < distance):
                        scheduler.step()
        # Some optimizers keep what they have learnt among their options, as Prodigy does its step size.
        for (owner, index, settings), options in zip(built, reached, strict=True):
            untouched = {key for key in settings if _text(optimizer.param_groups[index][key]) == _text(settings[key])}
            owner.set_options(index, {key: options[key] for key in untouched if not _SCHEDULED.search(str(key))})
        optimizer.param_groups.extend(added)
        for member, state in saved if added else ():
            for key in ("base_lrs", "_last_lr"):
                getattr(member.value, key, []).extend(state.get(key, [])[count:])


def _turns(distances: list[tuple[Any, int]], step: int) -> list[list[tuple[Any, int]]]:
    """Schedules run side by side, unless one is SWALR or their steps add up to the job's. Then they took turns."""
    if sum(distance for _, distance in distances) != step and not any(isinstance(each, SWALR) for each, _ in distances):
        return [distances]

    def rates(scheduler: Any) -> list[float]:
        return [float(rate) for rate in getattr(scheduler, "_last_lr", ())]

    now = [float(group["lr"]) for group in distances[0][0].optimizer.param_groups]
    return [[pair] for pair in sorted(distances, key=lambda pair: (isinstance(pair[0], SWALR), rates(pair[0]) == now))]


def _hides_settings(scheduler: Any) -> bool:
    """Whether it runs code of the user's, such as a closure over the total number of steps."""
    users = not type(scheduler).__module__.startswith("torch.") or getattr(scheduler, "_scale_fn_custom", None)
    inner = getattr(scheduler, "_schedulers", ())
    return bool(users) or isinstance(scheduler, LambdaLR | MultiplicativeLR) or any(map(_hides_settings, inner))


def _replayable(member: Member) -> bool:
    return member.kind == "scheduler" and not isinstance(member.value, ReduceLROnPlateau)


def _epoch(state: Mapping[str, Any], default: int) -> int:
    if "last_epoch" not in state and state.get("_schedulers"):  # ChainedScheduler
        state = state["_schedulers"][0]
    return int(state.get("last_epoch", default))
