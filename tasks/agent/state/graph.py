"""A walk from variables to every object that holds state. It gives a graph, which JSON can hold.

A graph has a list of nodes, one for each object, and the variables of each scope. A value in either is a constant,
or `[n]` for the object of node n. So objects that were shared are shared again after a resume.
"""

from __future__ import annotations

import array
import collections
import functools
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..generators import state_of
from ..ownership import is_own_module
from ..packing import pack
from ..tensors import has_values, is_dense
from ..values import GENERATORS, fields_of, is_shared_generator, maker_of
from .constants import JSON, class_name, encode_constant, stable_name
from .reach import CONTAINERS, EVERY_FIELD, fields_to_keep, is_of_library, is_own_class

Node = dict[str, Any]
Scopes = Mapping[str, Mapping[str, Any]]
"""Variables by name, for each frame or module."""

LONGEST_INLINE_TEXT = 1 << 16

_SHORTEST_PACKED_LIST = 64
_SMALLEST_ADDRESS = 1 << 32
_OF_MODULES = ("_modules", "_parameters", "_buffers")


def fields_in(value: Any) -> dict[str, Any]:
    """The fields that a walk follows. They are also where a restore looks for the objects to fill."""
    kind = type(value)
    if issubclass(kind, type):
        own = vars(value).items() if is_own_class(value) else ()
        return {name: each for name, each in own if name[0] != "_" and not hasattr(type(each), "__get__")}
    if kind is types.FunctionType:
        if not is_own_module(str(value.__module__)):
            return {}
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {**vars(value), **{f"<{name}>": cell for name, cell in cells}, "<defaults>": value.__defaults__}
    if kind is types.CellType:
        return {} if value == types.CellType() else {"cell_contents": value.cell_contents}
    if kind is types.MethodType:
        return {"<self>": value.__self__}
    if kind is functools.partial:
        return {"<function>": value.func, "<arguments>": value.args, "<keywords>": value.keywords}
    if issubclass(kind, torch.Tensor):
        return _fields_of_tensor(value)
    if issubclass(kind, torch.jit.ScriptModule):
        return {f"<{name}>": each for name, each in value.state_dict(keep_vars=True).items()}
    if not (kept := fields_to_keep(kind)):
        return {}
    return (
        fields_of(value) if kept is EVERY_FIELD else {name: vars(value)[name] for name in kept if name in vars(value)}
    )


def _fields_of_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    # A subclass keeps its values in attributes, and those are stored by `pack`.
    own = fields_of(tensor) if vars(tensor) and is_dense(tensor) else {}
    return own | {"grad": tensor.grad} if tensor.requires_grad and tensor.is_leaf else own


def _is_code(kind: type) -> bool:
    return issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType)


class Walk:
    """One pass, nearest objects first. Subclasses say how tensors are kept, and what is left out."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.paths: list[str] = []
        self.nodes: list[Node] = []
        self.generators: dict[str, Any] = {}
        self.numbers: dict[int, int] = {}
        self._in_library: list[bool] = []
        self._owner_is_library = False
        self._addresses: list[tuple[list[Any], int]] = []
        self._memories: dict[Any, int] = {}

    def graph(self, scopes: Scopes) -> dict[str, Any]:
        variables = {scope: self._values(names, scope) for scope, names in scopes.items()}
        while (number := len(self.nodes)) < len(self.objects):
            value = self.objects[number]
            self._owner_is_library = self._in_library[number]
            self.nodes.append({"class": class_name(type(value)), **self._contents(value, number)})
        # Optimizers often keep things under a parameter's `id`, which the next process does not have.
        for keys, index in self._addresses:
            if keys[index] in self.numbers:
                keys[index] = {"id": [self.numbers[keys[index]]]}
        return {"variables": variables, "nodes": self.nodes}

    def leaves_out(self, value: Any, number: int) -> Node | None:
        """The node to store in place of this object's contents, if they are not to be stored."""
        raise NotImplementedError

    def keep(self, tensor: torch.Tensor, number: int) -> Node:
        """Returns where the tensor's values are."""
        raise NotImplementedError

    def closed(self, value: Any, number: int) -> Node:
        """What to store of an object that is not looked into."""
        return {}

    def value(self, value: Any, parent: str, key: Any) -> Any:
        kind = type(value)
        if kind in JSON and not (kind is str and len(value) > LONGEST_INLINE_TEXT):
            return value
        if (number := self.numbers.get(id(value))) is None:
            if kind is not dict and kind is not torch.Tensor and (constant := encode_constant(value)):
                return constant
            number = self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
            self.paths.append(parent if key in _OF_MODULES else f"{parent}.{key}")
            self._in_library.append(self._owner_is_library)
        return [number]

    def _values(self, values: Mapping[str, Any], path: str) -> dict[str, Any]:
        return {name: self.value(each, path, name) for name, each in values.items()}

    def _contents(self, value: Any, number: int) -> Node:
        kind, path = type(value), self.paths[number]  # `isinstance` would wake a lazy proxy
        if (substitute := self.leaves_out(value, number)) is not None:
            return substitute
        if issubclass(kind, torch.Tensor):
            return self._tensor(value, number)
        if kind is np.ndarray and value.dtype.kind in "biufcmMSU":
            raw = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
            return {"array": value.dtype.str, "shape": value.shape, **self.keep(torch.from_numpy(raw), number)}
        if issubclass(kind, GENERATORS) and not is_shared_generator(value):
            self.generators[path] = value
            return {"generator": state_of(value), **maker_of(value)}
        if kind is str:
            return {"text": value}
        if issubclass(kind, tuple | frozenset):
            return {"immutable": True, **self._items(value, path)}
        return self._object(value, number)

    def _object(self, value: Any, number: int) -> Node:
        kind, path = type(value), self.paths[number]
        fields, kept = fields_in(value), fields_to_keep(kind)
        if kept is None and kind is not types.CellType:
            node = {"closed": True, **self.closed(value, number)}
            if _is_code(kind):
                node["code"] = stable_name(value)
        elif issubclass(kind, dict):
            node = self._pairs(value, path)
        elif issubclass(kind, CONTAINERS):
            node = self._items(value, path) | ({"maxlen": value.maxlen} if issubclass(kind, collections.deque) else {})
        else:
            node = {}
        if kept:
            self._owner_is_library = is_of_library(kind)
        if fields or kept:
            node["fields"] = self._values(fields, path)
        return node | {"library": True} if self._owner_is_library else node

    def _pairs(self, mapping: dict[Any, Any], path: str) -> Node:
        if not mapping and type(mapping) is not collections.defaultdict:
            return {"keys": (), "items": ()}
        base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
        keys, items = [self.value(key, path, "<key>") for key in base.keys(mapping)], base.values(mapping)
        self._addresses += [(keys, i) for i, key in enumerate(keys) if type(key) is int and key > _SMALLEST_ADDRESS]
        labels = (key if type(key) in (str, int) else index for index, key in enumerate(keys))
        node = {
            "keys": keys,
            "items": [self.value(item, path, label) for label, item in zip(labels, items, strict=True)],
        }
        if type(mapping) is collections.defaultdict:
            node["factory"] = self.value(mapping.default_factory, path, "<factory>")
        return node

    def _items(self, items: Any, path: str) -> Node:
        kinds = set(map(type, items))
        if len(items) >= _SHORTEST_PACKED_LIST and kinds in ({int}, {float}):
            code = "q" if kinds == {int} else "d"
            if code == "d" or -(1 << 63) <= min(items) <= max(items) < 1 << 63:
                return {"numbers": code, "data": array.array(code, items).tobytes()}
        if kinds <= JSON:
            return {"items": list(items)}
        return {"items": [self.value(item, path, index) for index, item in enumerate(items)]}

    def _tensor(self, tensor: torch.Tensor, number: int) -> Node:
        path = self.paths[number]
        packed = None if is_dense(tensor) else pack(tensor.detach())
        if not has_values(tensor) or isinstance(packed, torch.Tensor):  # `pack` returns what it cannot take apart
            return {"closed": True, "library": True, **self.closed(tensor, number)}
        node: Node = {"tensor": str(tensor.device), "trained": tensor.requires_grad and tensor.is_leaf}
        if fields := fields_in(tensor):
            node["fields"] = self._values(fields, path)
        if packed is not None:
            return node | {"packed": self.value(packed, path, "<packed>")}
        if tensor.numel():
            memory = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if (first := self._memories.setdefault(memory, number)) != number:
                node["alias"] = first
            storage = tensor.untyped_storage()
            block = self._memories.setdefault(storage.data_ptr(), number)
            node["memory"] = [block, tensor.storage_offset(), storage.nbytes()]
        if not tensor.is_contiguous():
            node["stride"] = tensor.stride()
        if not tensor.is_leaf:
            node["computed"] = True
        return node if "alias" in node else node | self.keep(tensor, number)


def inline(tensor: torch.Tensor) -> Node:
    """A copy of the tensor's values, to be stored in its node."""
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach()).view(-1)
    data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    return {"values": [str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data]}
