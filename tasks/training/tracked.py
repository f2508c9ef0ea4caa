"""Everything that a run has been asked to track."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from stepsafe.storage.errors import BadInput
from stepsafe.storage.wording import dotted, suggestion
from stepsafe.tasks.training.containers import member_for
from stepsafe.tasks.training.hyperparameters import FreshSettings
from stepsafe.tasks.training.members import Member, ModuleMember, Path, TensorMember
from stepsafe.tasks.training.optimizers import OptimizerMember

Selector = str | torch.Tensor | nn.Module
M = TypeVar("M", bound=Member)


class Tracked:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.settings = FreshSettings()
        self._frozen: list[Path] = []

    def add(
        self, objects: Mapping[str, Any], frozen: Selector | Iterable[Selector], omit: Selector | Iterable[Selector]
    ) -> None:
        for name in objects:
            if name in self.members:
                raise BadInput(f'"{name}" is tracked already. Track each object once, under a name of its own.')
            if name.startswith("_"):
                raise BadInput(f'Cannot track "{name}": names that start with "_" are stepsafe\'s own.')
        added = {name: member_for((name,), value) for name, value in objects.items()}
        leaves = [leaf for member in added.values() for leaf in member.leaves()]
        self.members |= added
        self.settings.take(leaves)

        weights = self._weights()
        omitted = _select("omit", omit, weights)
        for module in self.leaves(ModuleMember):
            module.omitted |= {path[-1] for path in omitted if path[:-1] == module.path}
        self._frozen += [path for path in _select("frozen", frozen, weights) if path not in omitted]
        # Of a tensor's several names, the same one must be chosen in whatever order they were made.
        names = {id(weights[path]): dotted(path) for path in sorted(weights, key=dotted, reverse=True)}
        for optimizer in self.leaves(OptimizerMember):
            optimizer.names = [names.get(id(parameter)) for parameter in optimizer.parameters()]

    def leaves(self, of: type[M]) -> list[M]:
        return [leaf for leaf in self.all_leaves() if isinstance(leaf, of)]

    def all_leaves(self) -> Iterator[Member]:
        for member in self.members.values():
            yield from member.leaves()

    def objects(self) -> list[Any]:
        """Each tracked object, out of its dicts and lists."""
        return [leaf.value for leaf in self.all_leaves()]

    def state(self) -> dict[str, Any]:
        return {name: member.state() for name, member in self.members.items()}

    def frozen_in(self, state: Mapping[str, Any]) -> list[torch.Tensor]:
        found: list[Any] = [functools.reduce(operator.getitem, path, state) for path in self._frozen]
        return found

    def kinds(self) -> dict[str, str]:
        """By tracked name. A dict or list has a kind other than "other" only if all in it have that kind."""
        found = {name: {leaf.kind for leaf in member.leaves()} for name, member in self.members.items()}
        return {name: kinds.pop() if len(kinds) == 1 else "other" for name, kinds in found.items()}

    def trained(self) -> dict[Path, torch.Tensor]:
        """The weights that training changes, stored or not."""
        weights = self._weights()
        named = {id(weight) for weight in weights.values()}
        for optimizer in self.leaves(OptimizerMember):
            for index, parameter in enumerate(optimizer.parameters()):
                if id(parameter) not in named:
                    weights[(*optimizer.path, "params", index)] = parameter
        return {path: weight for path, weight in weights.items() if weight.requires_grad}

    def trainable_keys(self) -> dict[str, list[str]]:
        return {
            module.name: [key for key, entry in module.entries().items() if getattr(entry, "requires_grad", False)]
            for module in self.leaves(ModuleMember)
        }

    def _weights(self) -> dict[Path, torch.Tensor]:
        found = {member.path: member.value for member in self.leaves(TensorMember)}
        for module in self.leaves(ModuleMember):
            found |= {(*module.path, key): entry for key, entry in module.entries().items()}
        return {path: value for path, value in found.items() if isinstance(value, torch.Tensor)}


def _select(argument: str, selectors: Selector | Iterable[Selector], weights: dict[Path, torch.Tensor]) -> set[Path]:
    """The paths of the chosen tensors, under every name that they have."""
    known = {id(weight) for weight in weights.values()}
    chosen: set[int] = set()
    for selector in [selectors] if isinstance(selectors, str | torch.Tensor | nn.Module) else selectors:
        hint = ""
        if isinstance(selector, str):
            found = {id(weight) for path, weight in weights.items() if f"{dotted(path)}.".startswith(f"{selector}.")}
            what, hint = f'"{selector}"', "" if found else suggestion(selector, map(dotted, weights))
        else:
            tensors = [*selector.parameters(), *selector.buffers()] if isinstance(selector, nn.Module) else [selector]
            found = {id(tensor) for tensor in tensors} & known
            what = f"a {type(selector).__name__}"
        if not found:
            raise BadInput(f"{argument}= names {what}, which is no part of anything tracked.{hint}")
        chosen |= found
    return {path for path, weight in weights.items() if id(weight) in chosen}
