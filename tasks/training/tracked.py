"""Everything that a run has been asked to track."""

from __future__ import annotations

import functools
import gc
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from stepsafe.storage.errors import BadInput, dotted, suggestion
from stepsafe.storage.tensors.tree import leaves
from stepsafe.tasks.agent.packing import pack
from stepsafe.tasks.agent.tensors import inner_tensors, is_dense, is_sharded
from stepsafe.tasks.training.extras import Extras
from stepsafe.tasks.training.hyperparameters import FreshSettings
from stepsafe.tasks.training.members import (
    M,
    Member,
    ModuleMember,
    OptimizerMember,
    Path,
    TensorMember,
    member_for,
    without_accelerate,
)
from stepsafe.tasks.transfer.trees import is_array

Selector = str | torch.Tensor | nn.Module


class Tracked:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.settings = FreshSettings()
        self.extras = Extras(self.members)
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
        self.extras.watch(added)

        weights = self._weights()
        omitted = _select("omit", omit, weights)
        for module in self.leaves(ModuleMember):
            module.omitted |= {path[-1] for path in omitted if path[:-1] == module.path}
        self._frozen += [path for path in _select("frozen", frozen, weights) if path not in omitted]
        self.name_parameters(weights)

    def name_parameters(self, weights: dict[Path, torch.Tensor] | None = None) -> None:
        """Tell each optimizer the names of the parameters that it now has."""
        weights = weights or self._weights()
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
        state: dict[str, Any] = pack({name: member.state() for name, member in self.members.items()})
        return state

    def frozen_in(self, state: Mapping[str, Any]) -> list[torch.Tensor]:
        found: list[Any] = [functools.reduce(operator.getitem, path, state) for path in self._frozen]
        packed = [part for each in found if isinstance(each, dict) for _, part in leaves(each)]
        return [each for each in (*found, *packed) if isinstance(each, torch.Tensor)]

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
    named = [(f"{dotted(path)}.", id(weight)) for path, weight in weights.items()]
    chosen: set[int] = set()
    for selector in [selectors] if isinstance(selectors, str | torch.Tensor | nn.Module) else selectors:
        hint = ""
        if isinstance(selector, str):
            found = {weight for name, weight in named if name.startswith(f"{selector}.")}
            what, hint = f'"{selector}"', "" if found else suggestion(selector, map(dotted, weights))
        else:
            tensors = [*selector.parameters(), *selector.buffers()] if isinstance(selector, nn.Module) else [selector]
            found = {id(tensor) for tensor in tensors} & known
            what = f"a {type(selector).__name__}"
        if not found:
            raise BadInput(f"{argument}= names {what}, which is no part of anything tracked.{hint}")
        chosen |= found
    return {path for path, weight in weights.items() if id(weight) in chosen}


def trained_arrays(weights: Mapping[str, torch.Tensor], state: Callable[[], Any]) -> dict[str, Any]:
    """What must stay finite, as dense tensors and arrays. Masks and best scores may hold infinities on purpose.

    With no torch weights, as under JAX, nothing tells which are trained, and every array of the state counts.
    """
    trained = {name: each for name, each in weights.items() if each.requires_grad and not nn.parameter.is_lazy(each)}
    found: dict[str, Any] = {}
    for name, value in (trained or _float_arrays(state())).items():
        if isinstance(value, torch.Tensor):
            found |= _dense_parts(name, value.detach())
        elif isinstance(value, np.ndarray):
            found[name] = value
    return found


def non_finite(arrays: Mapping[str, Any]) -> list[str]:
    """The names of those that hold NaN or infinity."""
    broken = [name for name, value in arrays.items() if isinstance(value, np.ndarray) and not np.isfinite(value).all()]
    by_device: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, value in arrays.items():
        if isinstance(value, torch.Tensor):
            by_device[value.device][name] = value
    for tensors in by_device.values():
        # A sum reads once, allocates nothing and waits for the device once. It can overflow, hence the second look.
        sums = torch.stack([tensor.sum() for tensor in tensors.values()]).isfinite().tolist()
        broken += [path for path, ok in zip(tensors, sums, strict=True) if not (ok or tensors[path].isfinite().all())]
    return broken


def _dense_parts(name: str, tensor: Any) -> dict[str, torch.Tensor]:
    if is_dense(tensor):
        return {name: tensor}
    if is_sharded(tensor):
        return _dense_parts(name, tensor.to_local())
    inner = {key: part for key, part in inner_tensors(tensor).items() if part.is_floating_point() and part.itemsize > 1}
    return {path: part for key in inner for path, part in _dense_parts(f"{name}.{key}", inner[key]).items()}


def _float_arrays(state: Any) -> dict[str, Any]:
    arrays = ((path, each) for path, each in leaves(state) if is_array(each))
    return {dotted(path): each for path, each in arrays if each.ndim and "float" in str(each.dtype)}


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
