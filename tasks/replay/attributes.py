"""The attributes of a model and of all its parts at one moment, with a quick check for whether any has changed."""

from __future__ import annotations

import copy
import inspect
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stepsafe.tasks.replay.values import is_cache_state

Slot = tuple[str, str]  # the path of an object in the model, and one of its attributes
ABSENT = object()
_MAX_DEPTH = 6
_LARGEST_COPIED_TENSOR = 1 << 14  # values
_CONTAINERS = (dict, list, tuple, set, deque)
_SCALARS = {type(None), bool, int, float, str}
_HOOKS = {"_hf_hook", "_diffusers_hook"}
_PLUMBING = (set(vars(torch.nn.Module())) - {"_buffers"}) | {
    *("forward", "_old_forward", "_compiled_call_impl", *_HOOKS, "_internal_dict"),
    *("fn_ref", "_metadata", "_context"),
}


@dataclass(frozen=True)
class _Tensor:
    """A tensor in an attribute. A small one is copied, so that a write in place can be undone."""

    live: torch.Tensor
    version: int
    copy: torch.Tensor | None

    @classmethod
    def of(cls, live: torch.Tensor) -> _Tensor:
        is_small = type(live) is torch.Tensor and live.numel() <= _LARGEST_COPIED_TENSOR
        return cls(live, live._version, live.detach().clone() if is_small else None)

    @property
    def is_written(self) -> bool:
        return self.live._version != self.version


@dataclass(frozen=True)
class Original:
    """What an attribute held: the object itself, and a copy of its containers, which may have changed in place."""

    owner: Any
    name: str
    value: Any
    contents: Any
    tensors: Sequence[_Tensor] = ()

    @classmethod
    def of(cls, owner: Any, name: str) -> Original:
        value = vars(owner).get(name, ABSENT)
        return cls(owner, name, value, frozen(value))

    def put_back(self) -> bool:
        """False if it holds a tensor that was written in place and was too large to copy."""
        _bind(self.owner, self.name, self.value)
        assign(self.owner, self.name, self.contents)
        written = [tensor for tensor in self.tensors if tensor.is_written]
        for tensor in written:
            if tensor.copy is not None:
                tensor.live.data = tensor.copy
        return all(tensor.copy is not None for tensor in written)


class Attributes:
    def __init__(self, model: torch.nn.Module, ignored: Collection[Slot]) -> None:
        self.owners = dict(_owners(model))
        self._values: dict[Slot, tuple[Any, Any]] = {}  # each value, and a frozen copy of it
        self._containers: list[Any] = []
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._tensors: dict[Slot, list[_Tensor]] = {}
        for path, owner in self.owners.items():
            if not is_watched(owner):
                continue
            attributes = vars(owner)
            self._containers.append(attributes)
            for name in attributes.keys() - _PLUMBING:
                if not name.startswith("__") and (path, name) not in ignored:
                    self._values[path, name] = attributes[name], frozen(attributes[name])
                    self._follow((path, name), attributes, name, 0)
        self._seen = list(map(operator.getitem, self._holders, self._keys))
        self._lengths = list(map(len, self._containers))
        self._live = [tensor.live for tensors in self._tensors.values() for tensor in tensors]
        self._versions = [tensor._version for tensor in self._live]
        self._weights = _weights(self.owners)

    def _follow(self, slot: Slot, holder: Any, key: Any, depth: int) -> None:
        self._holders.append(holder)
        self._keys.append(key)
        value = holder[key]
        if _is_constant(value):
            return
        if is_cache_state(type(value)):
            value = vars(value)
        if isinstance(value, torch.Tensor) and not value.is_inference():
            self._tensors.setdefault(slot, []).append(_Tensor.of(value))
        elif isinstance(value, _CONTAINERS) and depth < _MAX_DEPTH:
            self._containers.append(value)
            for inner in () if isinstance(value, set) else value if isinstance(value, dict) else range(len(value)):
                self._follow(slot, value, inner, depth + 1)

    def is_current(self) -> bool:
        """Whether nothing has changed. It is cheap enough for every call of the model."""
        try:
            return (
                list(map(len, self._containers)) == self._lengths
                and all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._seen))
                and [tensor._version for tensor in self._live] == self._versions
            )
        except LookupError:
            return False

    def renew(self) -> bool:
        """Make it stand for a reading taken now, which costs far more. False if an attribute has changed."""
        if is_current := self.is_current():
            self._weights = _weights(self.owners)
        return is_current

    def changes(self, later: Attributes) -> list[Slot]:
        """The slots that differ in a later reading."""
        written = {slot for slot, tensors in self._tensors.items() if any(tensor.is_written for tensor in tensors)}
        return [
            slot
            for slot in {**self._values, **later._values}
            if not self._is_of_replaced_parameter(slot, later)
            and (slot in written or not same(self._held(slot)[1], later._held(slot)[1]))
        ]

    def is_setup(self, slot: Slot, later: Attributes) -> bool:
        """Whether the slot belongs to a layer that has rewritten its weights since, as some do at first use."""
        path = slot[0]
        layer = path if isinstance(later.owners.get(path), torch.nn.Module) else path.rpartition(".")[0]
        return self._weights.get(layer) != later._weights.get(layer)

    def original(self, slot: Slot) -> Original | None:
        """None if the slot's owner was made after this reading."""
        path, name = slot
        if path not in self.owners:
            return None
        return Original(self.owners[path], name, *self._held(slot), self._tensors.get(slot, ()))

    def _held(self, slot: Slot) -> tuple[Any, Any]:
        return self._values.get(slot, (ABSENT, ABSENT))

    def _is_of_replaced_parameter(self, slot: Slot, later: Attributes) -> bool:
        """Sequential offloading makes new parameters at every call, and leaves their attributes behind."""
        owner = later.owners.get(slot[0])
        return isinstance(owner, torch.Tensor) and owner is not self.owners.get(slot[0])


def _owners(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Every object that may hold state: modules, parameters, hooks, and helpers such as attention processors."""
    yield "<class>", type(model)
    seen = set()
    for path, module in model.named_modules():
        yield from ((f"{path}.{name}", each) for name, each in module._parameters.items() if each is not None)
        for owner_path, owner in [(path, module), *_stateful_hooks(path, module)]:
            yield owner_path, owner
            for name, value in vars(owner).items():
                if name not in _PLUMBING and is_helper(value) and id(value) not in seen:
                    seen.add(id(value))
                    yield f"{owner_path}.{name}", value


def _weights(owners: dict[str, Any]) -> dict[str, list[Any]]:
    """By layer, what shows that its parameters were rewritten. Where hooks move them, only shape and dtype can."""
    has_hooks = any(not _HOOKS.isdisjoint(vars(owner)) for owner in owners.values())
    weights: dict[str, list[Any]] = {}
    for path, owner in owners.items():
        if isinstance(owner, torch.Tensor) and is_watched(owner):
            can_tell = not (has_hooks or owner.is_inference()) and owner.layout == torch.strided
            memory = (owner.data_ptr(), owner._version) if can_tell else None
            weights.setdefault(path.rpartition(".")[0], []).append((owner.shape, owner.dtype, memory))
    return weights


def is_watched(owner: Any) -> bool:
    """False for objects whose attributes are quantized weights.

    bitsandbytes moves and repacks its weights at first use, as it will again in any process. Undoing the part of that
    which attributes show would ruin them.
    """
    return not (hasattr(type(owner), "__tensor_flatten__") or type(owner).__module__.startswith("bitsandbytes."))


def _stateful_hooks(path: str, module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    registry = vars(module).get("_diffusers_hook")
    for name, hook in registry.hooks.items() if registry else ():
        source = type(hook).__module__
        # The text KV cache is left out: it can compute its values again, and its keys are memory addresses.
        if (hook._is_stateful or not source.startswith("diffusers.")) and source != "diffusers.hooks.text_kv_cache":
            yield f"{path}<{name}>", hook


def _is_constant(value: Any) -> bool:
    """True for nearly all of a model's thousands of attributes, so callers ask this first."""
    return type(value) in _SCALARS or (type(value) is tuple and _SCALARS.issuperset(map(type, value)))


def is_helper(value: Any) -> bool:
    """Whether this is a plain object, whose own attributes are watched."""
    return (
        hasattr(value, "__dict__")
        and not isinstance(value, torch.nn.Module | torch.Tensor | type | dict | list)
        and not (inspect.isroutine(value) or inspect.ismodule(value) or is_cache_state(type(value)))
    )


def frozen(value: Any, depth: int = 0) -> Any:
    """A copy of the containers, which holds the same tensors and objects."""
    if _is_constant(value) or depth >= _MAX_DEPTH:
        return value
    if type(value) in (list, tuple, set):
        return type(value)(frozen(item, depth + 1) for item in value)
    if type(value) is dict:
        return {key: frozen(item, depth + 1) for key, item in value.items()}
    if is_cache_state(type(value)):
        twin = copy.copy(value)
        vars(twin).update(frozen(vars(value), depth))
        return twin
    return copy.copy(value) if type(value) in (OrderedDict, defaultdict, deque) else value


def same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, torch.Tensor):  # offloading replaces buffers with equal ones
        return old.dtype == new.dtype and (old.is_meta or new.is_meta or torch.equal(old.cpu(), new.cpu()))
    if is_cache_state(type(old)):
        return same(vars(old), vars(new))
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(same(item, new[key]) for key, item in old.items())
    if isinstance(old, list | tuple | deque):
        return len(old) == len(new) and all(map(same, old, new))
    return isinstance(old, int | float | str | set | torch.device) and bool(old == new)


def assign(owner: Any, name: str, value: Any) -> None:
    """Set an attribute. A list or dict is filled in place, because something else may hold it too."""
    current = vars(owner).get(name, ABSENT)
    if current is value:
        return
    if type(current) is type(value) is list:
        current[:] = value
    elif isinstance(current, dict) and isinstance(value, dict):
        current.clear()
        current.update(value)
    else:
        _bind(owner, name, value)


def _bind(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        if value is not ABSENT:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)
    elif value is ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
