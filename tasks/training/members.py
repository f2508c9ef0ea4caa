"""How each kind of tracked object gives up its state and takes it back."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from stepsafe.storage.errors import BadInput, dotted
from stepsafe.tasks.agent.attributes import wrapped_in
from stepsafe.tasks.agent.tensors import fill, is_dense, is_sharded
from stepsafe.tasks.agent.values import GENERATORS, generator_state, set_generator_state

# By name, because importing these classes takes seconds.
_ACCELERATED = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}
_CHECKPOINTED = "_checkpoint_wrapped_module"  # torch leaves this one out of keys by itself

Path = tuple[Any, ...]
# The kinds that a resume may lack. It goes on, and warns that it is not exact.
DISPENSABLE = ("optimizer", "scheduler", "scaler")

# These choose kernels, so they follow the device of this attempt and not the checkpoint.
KERNEL_CHOICES = ("foreach", "fused", "capturable")

_PLAIN = (numbers.Number, str, bytes, np.generic, set, frozenset, type(None))
MAX_DEPTH = 32


def without_accelerate(value: Any) -> Any:
    attribute = _ACCELERATED.get(type(value).__name__)
    return value if attribute is None else getattr(value, attribute)


def plain_key(root: nn.Module, key: str) -> str:
    """A state_dict key as it would be with no wrappers. Text is never matched: a real child may be named `module`."""
    kept = []
    module: nn.Module | None = root
    for name in key.split("."):
        if module is not None and name != _CHECKPOINTED and _CHECKPOINTED in module._modules:
            module = module._modules[_CHECKPOINTED]
        if module is None or name != wrapped_in(module):
            kept.append(name)
        # A scripted module's children have no `get`.
        module = module._modules[name] if module is not None and name in module._modules else None
    return ".".join(kept)


def is_compiled(root: nn.Module) -> bool:
    return any(wrapped_in(module) == "_orig_mod" or module._compiled_call_impl for module in root.modules())


def regroups_gradients(root: nn.Module) -> bool:
    """Whether it holds a DDP that orders its buckets anew after the first step."""
    wrappers = [module for module in root.modules() if isinstance(module, nn.parallel.DistributedDataParallel)]
    return any(wrapper.static_graph or not wrapper.find_unused_parameters for wrapper in wrappers)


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
        fits = (
            isinstance(saved, torch.Tensor) and not nn.parameter.is_lazy(fresh) and _describe(fresh) == _describe(saved)
        )
        return fresh.detach() if fits else None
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


M = TypeVar("M", bound=Member)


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
        """A lazy layer has no weights until its first call. Any other dense weight is stored as a plain tensor."""
        entries = ((self._plain(key), entry) for key, entry in self.value.state_dict().items())
        return {
            key: entry if type(entry) is torch.Tensor else _without_subclass(entry)
            for key, entry in entries
            if key not in self.omitted and not nn.parameter.is_lazy(entry)
        }

    def compare(self, saved: Any, mismatch: Mismatch) -> None:
        if not isinstance(saved, Mapping):
            mismatch.compare_tensors(self.path, self.value, saved)
            return
        fresh = self.state()
        free = self.omitted | {key for key, entry in self.entries().items() if nn.parameter.is_lazy(entry)}
        mismatch.compare_keys(self.path, fresh, {key: None for key in saved if key not in free})
        for key, entry in fresh.items():
            if key in saved and isinstance(entry, torch.Tensor):
                mismatch.compare_tensors((*self.path, key), entry, saved[key])

    def load(self, saved: Any) -> None:
        state = self.value.state_dict(keep_vars=True)
        for key, live in list(state.items()):
            plain = self._plain(key)
            if plain in self.omitted or plain not in saved:
                del state[key]
            elif _copies_badly(live) and type(live.detach()) is type(saved[plain]):
                fill(state.pop(key), saved[plain])
            else:
                state[key] = saved[plain]
        self.value.load_state_dict(state, strict=False)  # `compare` was strict, and knows what is omitted


def _copies_badly(entry: Any) -> bool:
    """Whether it is a sparse or subclass tensor, for which the `copy_` of `load_state_dict` may fail."""
    if not isinstance(entry, torch.Tensor) or is_sharded(entry) or nn.parameter.is_lazy(entry):
        return False
    return entry.layout is not torch.strided or hasattr(entry, "__tensor_flatten__")


def _without_subclass(entry: Any) -> Any:
    return entry.as_subclass(torch.Tensor) if isinstance(entry, torch.Tensor) and is_dense(entry) else entry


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
    """Compares only keys that hold tensors, once some are built. Such an object may add or drop others as it works."""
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
            fill(self.value, saved)
        else:
            np.copyto(self.value, saved)


class GeneratorMember(Member):
    def state(self) -> Any:
        return generator_state(self.value)

    def compare(self, saved: Any, mismatch: Mismatch) -> None:
        mismatch.compare_tensors(self.path, self.state(), saved)

    def load(self, saved: Any) -> None:
        set_generator_state(self.value, saved)


class OptimizerMember(Member):
    kind = "optimizer"

    def __init__(self, path: Path, value: torch.optim.Optimizer) -> None:
        super().__init__(path, value)
        self.names: list[str | None] = []
        """Of each parameter; None for one that belongs to nothing tracked."""
        self.saved_names: list[str | None] = []
        self.rebound: set[str] = set()
        """Of `tensor_options`, those that the loop replaced instead of filling them."""

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def tensor_options(self) -> dict[str, torch.Tensor]:
        """The options that are tensors, such as the learning rate of a captured step, by dotted name."""
        return {
            f"{self.name}.{index}.{key}": option
            for index, group in enumerate(self.value.param_groups)
            for key, option in group.items()
            if isinstance(option, torch.Tensor)
        }

    def set_options(self, index: int, options: Mapping[str, Any]) -> None:
        """Update a group. A tensor in it is filled, because the loop may hold it and write the next rate there."""
        group = self.value.param_groups[index]
        for key, option in options.items():
            group[key] = option if f"{self.name}.{index}.{key}" in self.rebound else _filled(group.get(key), option)

    def regroup(self, parameters: list[list[torch.Tensor]]) -> None:
        groups = self.value.param_groups
        groups += [dict(self.value.defaults) for _ in parameters[len(groups) :]]
        del groups[len(parameters) :]
        for group, own in zip(groups, parameters, strict=True):
            group["params"] = list(own)

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.value.state_dict()
        return state

    @property
    def matched_by_name(self) -> bool:
        return bool(self.saved_names) and None not in self.names and None not in self.saved_names

    def _places(self) -> dict[int, int]:
        """Where each saved parameter is now."""
        if not self.matched_by_name:
            return {index: index for index in range(len(self.parameters()))}
        now = {name: index for index, name in enumerate(self.names)}
        return {index: now[name] for index, name in enumerate(self.saved_names) if name in now}

    def compare(self, saved: Any, mismatch: Mismatch) -> None:
        if not (isinstance(saved, Mapping) and "param_groups" in saved):
            mismatch.compare_tensors(self.path, self.value, saved)
            return
        if self.matched_by_name:
            mismatch.compare_keys(self.path, dict.fromkeys(self.names), dict.fromkeys(self.saved_names))
        places = self._places()
        old = [sorted(places.get(index, -1) for index in group["params"]) for group in saved["param_groups"]]
        new = [group["params"] for group in self.state()["param_groups"]]
        if old != new:
            sizes = [[len(group) for group in groups] for groups in (old, new)]
            mismatch.different.append(f"{self.name} (its groups held {sizes[0]} parameters, and hold other {sizes[1]})")

    def targets(self, saved: Any) -> Any:
        """Moments are laid out like their parameter: on its device, and sharded as it is."""
        parameters, places = self.parameters(), self._places()
        moments = {}
        for index, entries in saved["state"].items():
            if index in places:
                parameter = parameters[places[index]]
                self.value.state.pop(parameter, None)  # Adagrad makes its sums at once
                moments[index] = {
                    key: torch.empty_like(parameter, dtype=entry.dtype, requires_grad=False)
                    for key, entry in entries.items()
                    if isinstance(entry, torch.Tensor) and entry.ndim and entry.shape == parameter.shape
                }
        return {"state": moments}

    def load(self, saved: Any) -> None:
        places = self._places()
        groups = [
            old | {key: new[key] for key in ("params", "param_names", *KERNEL_CHOICES) if key in new}
            for old, new in zip(saved["param_groups"], self.state()["param_groups"], strict=True)
        ]
        state = {places.get(index, index): entries for index, entries in saved["state"].items()}
        held, held_groups = self.value.state, self.value.param_groups
        before = [dict(group) for group in held_groups]
        self.value.load_state_dict(saved | {"state": state, "param_groups": groups})
        loaded = [dict(group) for group in self.value.param_groups]
        # torch makes new containers, but the loop or an inner optimizer may hold the old ones.
        if type(self.value).load_state_dict is torch.optim.Optimizer.load_state_dict and self.value.state is not held:
            held.clear()
            held.update(self.value.state)
            self.value.state, self.value.param_groups = held, held_groups
        for index, (group, options) in enumerate(zip(self.value.param_groups, loaded, strict=True)):
            group.clear()
            group.update({key: before[index].get(key) for key in options})
            self.set_options(index, options)
        for index, parameter in enumerate(self.parameters()):
            _undo_casts(self.value.state.get(parameter, {}), state.get(index, {}))


def _filled(live: Any, saved: Any) -> Any:
    if type(live) is type(saved) is tuple and len(live) == len(saved):  # betas
        return tuple(map(_filled, live, saved))
    if isinstance(live, torch.Tensor) and _describe(live) == _describe(saved):
        fill(live, saved)
        return live
    return saved


def _undo_casts(loaded: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """`load_state_dict` casts state to its parameter's dtype, which rounds float32 moments of bfloat16 weights."""
    for key, entry in saved.items():
        now = loaded.get(key)
        if isinstance(entry, torch.Tensor) and isinstance(now, torch.Tensor) and now.dtype != entry.dtype:
            loaded[key] = entry.to(now.device)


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
    """A dict or list. Objects in it are restored in place, and its plain values become those that were saved."""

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
        """Whether the saved value takes this tensor's place, as when a result has grown. A trained one must fit."""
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
