"""How each kind of tracked object gives up its state and takes it back."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from stepsafe.storage.wording import dotted
from stepsafe.tasks.training.wrappers import plain_key

Path = tuple[Any, ...]
# Kinds that training can go on without, though not exactly.
DISPENSABLE = ("optimizer", "scheduler", "scaler")
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


@dataclass
class Mismatch:
    """How the tracked objects differ from a checkpoint, by dotted name."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)

    def compare_keys(self, path: Path, fresh: Mapping[Any, Any], saved: Mapping[Any, Any]) -> None:
        self.missing += [dotted((*path, key)) for key in fresh if key not in saved]
        self.unexpected += [dotted((*path, key)) for key in saved if key not in fresh]

    def compare_tensors(self, path: Path, fresh: Any, saved: Any) -> None:
        if _describe(fresh) != _describe(saved):
            self.different.append(f"{dotted(path)} (was {_describe(saved)}, is {_describe(fresh)})")


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return type(value).__name__


def fillable(fresh: Any, saved: Any) -> Any:
    """The part of a fresh state that saved tensors can be read straight into, so that memory holds them once."""
    if isinstance(fresh, torch.Tensor):
        return fresh.detach() if isinstance(saved, torch.Tensor) and _describe(fresh) == _describe(saved) else None
    if isinstance(fresh, Mapping) and isinstance(saved, Mapping):
        return {key: fillable(value, saved[key]) for key, value in fresh.items() if key in saved}
    if isinstance(fresh, list | tuple) and isinstance(saved, list | tuple):
        return [fillable(*pair) for pair in zip(fresh, saved, strict=False)]
    return None


class Member(ABC):
    """One tracked object. In `compare` and `targets`, the saved state's tensors have shapes but no values."""

    kind = "other"

    def __init__(self, path: Path, value: Any) -> None:
        self.path = path
        self.value = value

    @property
    def name(self) -> str:
        return dotted(self.path)

    def leaves(self) -> Iterator[Member]:
        yield self

    @abstractmethod
    def state(self) -> Any: ...

    @abstractmethod
    def compare(self, saved: Any, mismatch: Mismatch) -> None: ...

    def targets(self, saved: Any) -> Any:
        return fillable(self.state(), saved)

    @abstractmethod
    def load(self, saved: Any) -> None: ...


class ModuleMember(Member):
    kind = "module"

    def __init__(self, path: Path, value: nn.Module) -> None:
        super().__init__(path, value)
        self.omitted: set[str] = set()
        self._plain_keys: dict[str, str] = {}

    def _plain(self, key: str) -> str:
        if key not in self._plain_keys:
            self._plain_keys[key] = plain_key(self.value, key)
        return self._plain_keys[key]

    def entries(self) -> dict[str, Any]:
        """The parameters and buffers themselves, by plain key, omitted ones included."""
        return {self._plain(key): entry for key, entry in self.value.state_dict(keep_vars=True).items()}

    def state(self) -> dict[str, Any]:
        entries = ((self._plain(key), entry) for key, entry in self.value.state_dict().items())
        return {key: entry for key, entry in entries if key not in self.omitted}

    def compare(self, saved: Any, mismatch: Mismatch) -> None:
        if not isinstance(saved, Mapping):
            mismatch.compare_tensors(self.path, self.value, saved)
            return
        fresh = self.state()
        mismatch.compare_keys(self.path, fresh, {key: None for key in saved if key not in self.omitted})
        for key, entry in fresh.items():
            if key in saved and isinstance(entry, torch.Tensor) and not nn.parameter.is_lazy(entry):
                mismatch.compare_tensors((*self.path, key), entry, saved[key])

    def load(self, saved: Any) -> None:
        state = self.value.state_dict()
        for key in list(state):
            if self._plain(key) in self.omitted:
                del state[key]
            else:
                state[key] = saved[self._plain(key)]
        self.value.load_state_dict(state, strict=False)  # `compare` was strict, and knows what is omitted


class StatefulMember(Member):
    """Anything else with `state_dict` and `load_state_dict`."""

    def __init__(self, path: Path, value: Any) -> None:
        super().__init__(path, value)
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            self.kind = "scheduler"
        elif isinstance(value, torch.amp.GradScaler):
            self.kind = "scaler"

    def state(self) -> Any:
        return self.value.state_dict()

    def compare(self, saved: Any, mismatch: Mismatch) -> None:
        _compare_tensor_keys(self.path, self.state(), saved, mismatch)

    def load(self, saved: Any) -> None:
        if saved or self.kind != "scaler":  # a disabled scaler saves nothing, which an enabled one refuses
            self.value.load_state_dict(saved)


def _compare_tensor_keys(path: Path, fresh: Any, saved: Any, mismatch: Mismatch) -> None:
    """Other entries, and tensors made on first use, come and go as such an object works."""
    if not (isinstance(fresh, Mapping) and isinstance(saved, Mapping)):
        return
    if any(isinstance(value, torch.Tensor) for value in fresh.values()):
        wanted = {key: None for key, value in fresh.items() if key in saved or isinstance(value, torch.Tensor)}
        held = {key: None for key, value in saved.items() if key in fresh or isinstance(value, torch.Tensor)}
        mismatch.compare_keys(path, wanted, held)
    for key in fresh:
        _compare_tensor_keys((*path, key), fresh[key], saved.get(key), mismatch)


class TensorMember(Member):
    """A tensor or a NumPy array, restored in place."""

    def state(self) -> Any:
        return self.value.detach() if isinstance(self.value, torch.Tensor) else self.value

    def fits(self, saved: Any) -> bool:
        return _describe(self.value) == _describe(saved)

    def compare(self, saved: Any, mismatch: Mismatch) -> None:
        mismatch.compare_tensors(self.path, self.value, saved)

    def load(self, saved: Any) -> None:
        if isinstance(self.value, torch.Tensor):
            self.value.detach().copy_(saved)
        else:
            np.copyto(self.value, saved)


class GeneratorMember(Member):
    def state(self) -> Any:
        if isinstance(self.value, torch.Generator):
            return self.value.get_state()
        if isinstance(self.value, random.Random):
            return self.value.getstate()
        if isinstance(self.value, np.random.RandomState):
            return self.value.get_state(legacy=False)
        return self.value.bit_generator.state

    def compare(self, saved: Any, mismatch: Mismatch) -> None:
        mismatch.compare_tensors(self.path, self.state(), saved)

    def load(self, saved: Any) -> None:
        if isinstance(self.value, random.Random):
            self.value.setstate(saved)
        elif isinstance(self.value, np.random.Generator):
            self.value.bit_generator.state = saved
        else:
            self.value.set_state(saved)
