"""What a denoiser remembers from one call to the next.

Feature caches keep such state in hooks, and patches such as TeaCache in plain attributes. A replayed call never
reaches the model, so the state has to be saved and put back. It is found by watching which attributes calls change.
"""

from __future__ import annotations

import copy
import inspect
import logging
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stepsafe.tasks.replay.pipeline import uncompiled
from stepsafe.tasks.replay.values import Unstorable, is_cache_state, pack, unpack

logger = logging.getLogger(__name__)

Slot = tuple[str, str]  # the path of an object in the model, and one of its attributes
_ABSENT = object()
_MAX_DEPTH = 6
_CONTAINERS = (dict, list, tuple, set, deque)
_SCALARS = {type(None), bool, int, float, str}
_PLUMBING = (set(vars(torch.nn.Module())) - {"_buffers"}) | {
    *("forward", "_old_forward", "_compiled_call_impl", "_hf_hook", "_diffusers_hook", "_internal_dict"),
    *("fn_ref", "_metadata", "_context"),
}
_OUT_OF_REACH = (
    'The forward of %s changes "%s", a variable outside the model, which cannot be saved. If its value affects the '
    "output, a resumed call will NOT be exact: keep it in an attribute of the model."
)


class ModelState:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = uncompiled(model)
        self._attributes: _Attributes | None = None
        self._originals: dict[Slot, Any] = {}  # every slot that a call has changed, with its value before that
        self._owners: dict[str, Any] = {}
        self._unchecked_forward: Any = self._model.forward

    def __bool__(self) -> bool:
        return bool(self._originals)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around one live call. What the pipeline changes between calls is not state: replay repeats that."""
        before = self._attributes if self._attributes and self._attributes.is_current() else self._read_attributes()
        forward, self._unchecked_forward = self._unchecked_forward, None
        outside = _frozen(_outer_variables(forward))
        try:
            yield
        finally:
            for name, value in _outer_variables(forward).items():
                if not _same(outside.get(name), value):
                    logger.warning(_OUT_OF_REACH, type(self._model).__name__, name)
            if not before.is_current():
                self._originals.update(before.changes(self._read_attributes()))

    def capture(self, home: torch.device) -> dict[Slot, Any]:
        """Raises Unstorable. Tensors are not copied, so save them before the model is called again."""
        captured = {}
        for path, name in self._originals:
            value = vars(self._owners[path]).get(name, _ABSENT)
            try:
                captured[path, name] = [] if value is _ABSENT else [pack(value, home, "reference")]
            except Unstorable as error:
                raise Unstorable(f"{error} in {f'{path}.{name}'.lstrip('.')}") from None
        return captured

    def restore(self, captured: dict[Slot, Any], home: torch.device) -> None:
        self._owners.update(_owners(self._model))
        for (path, name), packed in captured.items():
            if path not in self._owners:
                raise Unstorable(f"state for {path}, which this model lacks")
            owner = self._owners[path]
            self._originals.setdefault((path, name), _frozen(vars(owner).get(name, _ABSENT)))
            _assign(owner, name, unpack(packed[0], home) if packed else _ABSENT)

    def roll_back(self) -> None:
        """Forget an interrupted loop, so that the next call of the pipeline starts as this one did."""
        for (path, name), value in self._originals.items():
            _assign(self._owners[path], name, value)
        self._originals.clear()
        self._attributes = None

    def _read_attributes(self) -> _Attributes:
        owners = dict(_owners(self._model))
        self._owners.update(owners)
        self._attributes = _Attributes(owners, ignored=set(self._originals))
        return self._attributes


class _Attributes:
    """The attributes of some objects, with a check for changes that is cheap enough for every call."""

    def __init__(self, owners: dict[str, Any], ignored: set[Slot]) -> None:
        self._ignored = ignored
        self._values: dict[Slot, Any] = {}
        self._containers: list[Any] = []
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._tensors: list[torch.Tensor] = []
        self._tensor_slots: list[Slot] = []
        for path, owner in owners.items():
            attributes = vars(owner)
            self._containers.append(attributes)
            for name in attributes.keys() - _PLUMBING:
                if not name.startswith("__") and (path, name) not in ignored:
                    self._values[path, name] = _frozen(attributes[name])
                    self._follow((path, name), attributes, name, 0)
        self._seen = list(map(operator.getitem, self._holders, self._keys))
        self._lengths = list(map(len, self._containers))
        self._versions = [tensor._version for tensor in self._tensors]

    def _follow(self, slot: Slot, holder: Any, key: Any, depth: int) -> None:
        self._holders.append(holder)
        self._keys.append(key)
        value = holder[key]
        if _is_constant(value):
            return
        if is_cache_state(type(value)):
            value = vars(value)
        if isinstance(value, torch.Tensor) and not value.is_inference():
            self._tensors.append(value)
            self._tensor_slots.append(slot)
        elif isinstance(value, _CONTAINERS) and depth < _MAX_DEPTH:
            self._containers.append(value)
            for inner in () if isinstance(value, set) else value if isinstance(value, dict) else range(len(value)):
                self._follow(slot, value, inner, depth + 1)

    def is_current(self) -> bool:
        try:
            return (
                list(map(len, self._containers)) == self._lengths
                and all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._seen))
                and [tensor._version for tensor in self._tensors] == self._versions
            )
        except LookupError:
            return False

    def changes(self, later: _Attributes) -> dict[Slot, Any]:
        """The slots that differ in a later snapshot, with their values in this one."""
        versions = zip(self._tensor_slots, self._tensors, self._versions, strict=True)
        written = {slot for slot, tensor, version in versions if tensor._version != version}
        return {
            slot: self._values.get(slot, _ABSENT)
            for slot in {**self._values, **later._values}
            if slot not in later._ignored
            and (slot in written or not _same(self._values.get(slot, _ABSENT), later._values.get(slot, _ABSENT)))
        }


def _owners(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Every object that may hold state: modules, their hooks, and the helpers of both, such as attention processors."""
    yield "<class>", type(model)
    seen = set()
    for path, module in model.named_modules():
        for owner_path, owner in [(path, module), *_stateful_hooks(path, module)]:
            yield owner_path, owner
            for name, value in vars(owner).items():
                if name not in _PLUMBING and _is_helper(value) and id(value) not in seen:
                    seen.add(id(value))
                    yield f"{owner_path}.{name}", value


def _outer_variables(forward: Any) -> dict[str, Any]:
    """The closure and globals that a user's own forward reads. They may be counters, so they are never put back."""
    function = getattr(forward, "__func__", getattr(forward, "func", forward))
    if not inspect.isfunction(function):
        return dict(getattr(function, "__dict__", {}))
    if function.__globals__.get("__name__", "").partition(".")[0] in ("diffusers", "accelerate", "torch", "peft"):
        return {}
    variables = inspect.getclosurevars(function)
    named = {**variables.globals, **variables.nonlocals}
    return {name: dict(vars(value)) if _is_helper(value) else value for name, value in named.items()}


def _stateful_hooks(path: str, module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    registry = vars(module).get("_diffusers_hook")
    for name, hook in registry.hooks.items() if registry else ():
        source = type(hook).__module__
        # The text KV cache only remembers what it can compute again, and under memory addresses.
        if (hook._is_stateful or not source.startswith("diffusers.")) and source != "diffusers.hooks.text_kv_cache":
            yield f"{path}<{name}>", hook


def _is_constant(value: Any) -> bool:
    """Nearly all of a model's thousands of attributes are, so this comes first everywhere."""
    return type(value) in _SCALARS or (type(value) is tuple and _SCALARS.issuperset(map(type, value)))


def _is_helper(value: Any) -> bool:
    return (
        hasattr(value, "__dict__")
        and not isinstance(value, torch.nn.Module | torch.Tensor | type | dict | list)
        and not (inspect.isroutine(value) or inspect.ismodule(value) or is_cache_state(type(value)))
    )


def _frozen(value: Any, depth: int = 0) -> Any:
    """A copy of the containers, sharing what they hold."""
    if _is_constant(value) or depth >= _MAX_DEPTH:
        return value
    if type(value) in (list, tuple, set):
        return type(value)(_frozen(item, depth + 1) for item in value)
    if type(value) is dict:
        return {key: _frozen(item, depth + 1) for key, item in value.items()}
    if is_cache_state(type(value)):
        twin = copy.copy(value)
        vars(twin).update(_frozen(vars(value), depth))
        return twin
    return copy.copy(value) if type(value) in (OrderedDict, defaultdict, deque) else value


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, torch.Tensor):  # offloading replaces buffers with equal ones
        return old.dtype == new.dtype and (old.is_meta or new.is_meta or torch.equal(old.cpu(), new.cpu()))
    if is_cache_state(type(old)):
        return _same(vars(old), vars(new))
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_same(item, new[key]) for key, item in old.items())
    if isinstance(old, list | tuple | deque):
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, int | float | str | set | torch.device) and bool(old == new)


def _assign(owner: Any, name: str, value: Any) -> None:
    current = vars(owner).get(name, _ABSENT)
    # Containers are filled in place, because something else may hold them too.
    if type(current) is type(value) is list:
        current[:] = value
    elif isinstance(current, dict) and isinstance(value, dict):
        if current is not value:
            current.clear()
            current.update(value)
    elif isinstance(owner, type):
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif current is not _ABSENT:
            delattr(owner, name)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
