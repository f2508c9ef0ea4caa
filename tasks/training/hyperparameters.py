"""Hyperparameters as the user's code builds them. Loading a checkpoint overwrites them, so a change must be noticed."""

from __future__ import annotations

import copy
import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stepsafe.tasks.training.members import KERNEL_CHOICES, Member, OptimizerMember, StatefulMember

Recorded = dict[str, dict[str, str]]  # by object and by key, each value as text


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

    def apply(self, changed: Iterable[Change], step: int) -> None:
        for owner, key, _, _ in changed:
            if owner in self._groups:
                member, index, fresh = self._groups[owner]
                member.value.param_groups[index][key] = copy.deepcopy(fresh[key])
            elif not _replayable(stateful := self._objects[owner][0]):
                stateful.load(stateful.state() | {key: self._objects[owner][1][key]})
        self._replay_schedules(step)

    def _replay_schedules(self, step: int) -> None:
        """Run each schedule from its start to where it stood. That works for all, even one whose shape is a closure."""
        distances = []
        for member, fresh in self._objects.values():
            if _replayable(member):
                distances.append((member.value, _epoch(member.state(), step) - _epoch(fresh, 0)))
                # Loading may take its argument apart.
                member.value.load_state_dict(copy.deepcopy(fresh))
                for owner, index, settings in self._groups.values():
                    if owner.value is member.value.optimizer:
                        owner.value.param_groups[index].update(copy.deepcopy(settings))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for done in range(max((distance for _, distance in distances), default=0)):
                for scheduler, distance in distances:
                    if done < distance:
                        scheduler.step()


def _replayable(member: Member) -> bool:
    return member.kind == "scheduler" and not isinstance(member.value, ReduceLROnPlateau)


def _epoch(state: Mapping[str, Any], default: int) -> int:
    if "last_epoch" not in state and state.get("_schedulers"):  # ChainedScheduler
        state = state["_schedulers"][0]
    return int(state.get("last_epoch", default))
