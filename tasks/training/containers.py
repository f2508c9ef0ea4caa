"""Tracked dicts and lists, and the choice of a member for any tracked value."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from stepsafe.storage.errors import BadInput
from stepsafe.storage.wording import dotted
from stepsafe.tasks.training.members import (
    GENERATORS,
    GeneratorMember,
    Member,
    Mismatch,
    ModuleMember,
    Path,
    StatefulMember,
    TensorMember,
)
from stepsafe.tasks.training.optimizers import OptimizerMember
from stepsafe.tasks.training.wrappers import without_accelerate

_PLAIN = (numbers.Number, str, bytes, np.generic, set, frozenset, type(None))
MAX_DEPTH = 32


def member_for(path: Path, value: Any) -> Member:
    value = without_accelerate(value)
    if isinstance(value, nn.Module):
        return ModuleMember(path, value)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerMember(path, value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return TensorMember(path, value)
    if isinstance(value, GENERATORS):
        return GeneratorMember(path, value)
    if isinstance(value, torch.utils.data.DataLoader):
        raise BadInput(f'Cannot track "{dotted(path)}", a DataLoader. Pass it to steps(data=...), which resumes it.')
    if _is_stateful(value):
        return StatefulMember(path, value)
    if isinstance(value, dict | list) or (isinstance(value, tuple) and not any(map(_is_plain, value))):
        return ContainerMember(path, value)
    advice = "Give it state_dict and load_state_dict"
    if isinstance(value, (*_PLAIN, tuple)):
        advice = "It cannot be restored in place: keep it in a dict, and track that"
    raise BadInput(f'Cannot track "{dotted(path)}", which is of type {type(value).__name__}. {advice}.')


def _is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it holds no object that has to be restored in place."""
    if depth > MAX_DEPTH:
        raise BadInput(f"A tracked dict or list holds itself, or is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, dict | list | tuple) and not _is_stateful(value):
        return all(_is_plain(item, depth + 1) for item in _items(value).values())
    return isinstance(value, _PLAIN)


def _items(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, Mapping) else dict(enumerate(container))


class ContainerMember(Member):
    """Objects in it are restored in place. Plain values, which may come and go, become those that were saved."""

    def __init__(self, path: Path, value: Any) -> None:
        super().__init__(path, value)
        self._known: dict[Any, Member] = {}

    def _children(self) -> dict[Any, Member]:
        """Looked up every time, because a loop may put another tensor under a key."""
        children = {}
        for key, item in _items(self.value).items():
            known = self._known.get(key)
            if known is not None and known.value is without_accelerate(item):
                children[key] = known
            elif not _is_plain(item):
                children[key] = self._child((*self.path, key), item)
        self._known = children
        return children

    @staticmethod
    def _child(path: Path, item: Any) -> Member:
        return ContainerMember(path, item) if type(item) is tuple else member_for(path, item)

    def _replaced(self, child: Member, saved: Any) -> bool:
        """A tensor of results may have grown, or given way to a number. A trained one may not."""
        if isinstance(child, TensorMember) and not isinstance(self.value, tuple):
            return not child.fits(saved) and not getattr(child.value, "requires_grad", False)
        return False

    def leaves(self) -> Iterator[Member]:
        for child in self._children().values():
            yield from child.leaves()

    def state(self) -> Any:
        items = _items(self.value) | {key: child.state() for key, child in self._children().items()}
        return items if isinstance(self.value, dict) else list(items.values())

    def compare(self, saved: Any, mismatch: Mismatch) -> None:
        if not isinstance(saved, dict if isinstance(self.value, dict) else list):
            mismatch.compare_tensors(self.path, self.value, saved)
            return
        children, items = self._children(), _items(saved)
        mismatch.missing += [child.name for key, child in children.items() if key not in items]
        if children and (isinstance(self.value, dict) or any(leaf.kind != "other" for leaf in self.leaves())):
            extra = [key for key in items if key not in _items(self.value) and not _is_plain(items[key])]
            mismatch.unexpected += [dotted((*self.path, key)) for key in extra]
        for key, child in children.items():
            if key in items and not self._replaced(child, items[key]):
                child.compare(items[key], mismatch)

    def targets(self, saved: Any) -> Any:
        items = _items(saved)
        targets = dict.fromkeys(items) | {key: child.targets(items[key]) for key, child in self._children().items()}
        return targets if isinstance(saved, dict) else list(targets.values())

    def load(self, saved: Any) -> None:
        items, fresh = _items(saved), _items(self.value)
        for key, child in self._children().items():
            if not self._replaced(child, items[key]):
                child.load(items[key])
                items[key] = fresh[key]
        if isinstance(self.value, dict):
            self.value.clear()
            for key, item in items.items():  # not `update`, which adds up in a Counter
                self.value[key] = item
        elif isinstance(self.value, list):
            self.value[:] = items.values()
