"""Live Python values as plain data and tensors, and back.

A value that cannot change, such as a number, stands for itself. Any other becomes a dict, called a node. An object that
the program built before training is named by where it was first seen, and is filled in place, so that every variable
that refers to it still does. An object that was made later is made again. Nothing is imported, and no constructor runs.
"""

from __future__ import annotations

import argparse
import collections
import enum
import functools
import io
import pathlib
import random
import types
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from .ownership import is_own_module
from .tensors import Digest, checksum, fill, has_values, is_dense, is_sharded

T = TypeVar("T")

DEEPEST = 12
MOST_VALUES = 100_000
"""In one attribute. A list or dict of numbers or text counts as one."""
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

_SCALARS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_CONTAINERS = (list, set, bytearray, collections.deque, collections.OrderedDict, dict)
_FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}
_STANDARD = (*_CONTAINERS, collections.Counter, collections.defaultdict, types.SimpleNamespace, argparse.Namespace)
_OPEN_PARTS_OF_TORCH = ("torch.nn.", "torch.optim.", "torch.ao.", "torch.amp.", "torch.distributions.")
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)

# What torch keeps on every module or optimizer for its own use, or sets as a side effect.
TORCHS_OWN = frozenset(
    {name for name in vars(torch.nn.Module()) if "hook" in name}
    | {
        f"_optimizer_{event}_{when}_hooks"
        for event in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    }
    | {
        "_initialize_hook",
        "_load_hook",
        "_flat_weight_refs",
        "_compiled_call_impl",
        "_is_param",
        "_opt_called",
        "_st_info",
    }
    | {"_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured", "_dynamo_static_input_type"}
)


class OutOfReach(Exception):
    """The value cannot be stored, or cannot be made again. The message says why."""


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """`functools.cache`, typed so that it takes a class."""
    return functools.cache(function)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind in _SCALARS or issubclass(kind, np.number | np.bool_ | np.str_):
        return True
    return kind in (tuple, frozenset) and all(map(is_constant, value))


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def loaded_class(name: str, base: type = object) -> Any:
    """The subclass of `base` with this name. Of several, as when a function defines it, the newest."""
    found, waiting, seen = None, [base], set()
    while waiting:
        kind = waiting.pop()
        if id(kind) not in seen:
            seen.add(id(kind))
            found = kind if class_name(kind) == name else found
            waiting += reversed(type.__subclasses__(kind))
    if found is None:
        raise OutOfReach(f"is a {name}, and that class is not loaded")
    return found


def is_shared_generator(value: Any) -> bool:
    """The global generators are seeded or stored by others, and the system's has no state."""
    shared = (torch.default_generator, vars(random)["_inst"], vars(np.random.mtrand)["_rand"])
    return isinstance(value, random.SystemRandom) or any(
        value is each for each in (*shared, *torch.cuda.default_generators)
    )


def fields_of(value: Any) -> dict[str, Any]:
    found = {name: field for name, field in getattr(value, "__dict__", {}).items() if name not in TORCHS_OWN}
    return found | {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}


@per_class
def _slots(kind: type) -> list[str]:
    declared = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return [name for name, slot in declared if isinstance(slot, types.MemberDescriptorType)]


def set_field(value: Any, name: str, field: Any) -> None:
    """Past `__setattr__`, which a frozen class or a torch module would have a say in."""
    if name in _slots(type(value)):
        object.__setattr__(value, name, field)
    else:
        vars(value)[name] = field


def is_only_fields(kind: type) -> bool:
    """Whether its items and fields are all that there is to such an object, so that it can be made from them."""
    native = next(each for each in kind.__mro__ if isinstance(vars(each).get("__new__"), types.BuiltinFunctionType))
    return (native is object or native in _STANDARD) and not hasattr(kind, "__del__")


def blank(kind: Any) -> Any:
    """An object with no items or fields yet. No constructor of its class runs."""
    value = next((each for each in _STANDARD if issubclass(kind, each)), object).__new__(kind)
    if isinstance(value, torch.nn.Module):
        torch.nn.Module.__init__(value)
    return value


def refill(container: Any, keys: list[Any] | None, items: list[Any]) -> None:
    """Through the base class's methods, which a frozen subclass cannot refuse."""
    base: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    base.clear(container)
    if keys is None:
        (base.update if base is set else base.extend)(container, items)
    else:
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(container, key, item)


class Catalogue:
    """The objects that nodes refer to by name."""

    def __init__(self, packages: Collection[str] = ()) -> None:
        self.packages = set(packages)
        """The installed packages whose objects are looked into, as the program's own are."""
        self.built: dict[str, Any] = {}
        self.built_names: dict[int, str] = {}
        self.made: dict[int, Any] = {}
        """What a Decoder made, which the program therefore did not build."""
        self.foreign_fields: dict[str, str] = {}
        self.set_stored({})

    def set_stored(self, stored: Mapping[str, Any]) -> None:
        """Name the objects whose state is stored elsewhere, such as modules and parameters."""
        self.stored = stored
        self.stored_names = {id(value): name for name, value in reversed(list(stored.items()))}
        self._by_memory: dict[Any, str] | None = None
        weights = (value for value in stored.values() if isinstance(value, torch.Tensor))
        self.device = next((weight.device for weight in weights), torch.device("cpu"))

    def add_built(self, value: Any, name: str) -> None:
        if id(value) not in self.built_names and id(value) not in self.made:
            while name in self.built:
                name += "'"
            self.built[name], self.built_names[id(value)] = value, name

    def aliased(self, tensor: torch.Tensor) -> str | None:
        """The name of the stored tensor that has the same memory and layout."""
        if self._by_memory is None:
            tensors = ((name, each) for name, each in self.stored.items() if isinstance(each, torch.Tensor))
            self._by_memory = {_memory(each): name for name, each in tensors if is_dense(each) and each.numel()}
        return self._by_memory.get(_memory(tensor)) if is_dense(tensor) else None

    def is_open(self, kind: type) -> bool:
        """Whether objects of this class are looked into. A logger's insides, say, belong to one process."""
        if kind in _STANDARD or str(kind.__module__).startswith(_OPEN_PARTS_OF_TORCH):
            return True
        package = package_of(kind)
        return is_own_module(kind.__module__) or (package in self.packages and package not in ("torch", "stepsafe"))

    def can_make(self, kind: type) -> bool:
        return self.is_open(kind) and is_only_fields(kind)


def _memory(tensor: torch.Tensor) -> Any:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Encoder:
    """One pass over live values. Tensors and arrays in its nodes are still the caller's.

    With `building`, every object that it meets is entered in the catalogue as built.
    """

    def __init__(self, catalogue: Catalogue, building: bool = False) -> None:
        self.doubts: dict[str, str] = {}
        """By path, why a part of an encoded value may not come back as it is."""
        self._catalogue, self._building = catalogue, building
        self._seen: dict[int, tuple[str, Any]] = {}
        self._room = 0

    def encode(self, value: Any, path: str) -> Any:
        seen, self._room = len(self._seen), MOST_VALUES
        try:
            return self._node(value, path, 0)
        except OutOfReach:
            while len(self._seen) > seen:  # no later node may refer to a part of this one
                self._seen.popitem()
            raise

    def _node(self, value: Any, path: str, depth: int) -> Any:
        if is_constant(value):
            return value
        catalogue = self._catalogue
        if name := catalogue.stored_names.get(id(value)):
            return {"stored": name}
        self._room -= 1
        if depth > DEEPEST or self._room < 0:
            raise OutOfReach(f"is nested more than {DEEPEST} deep, or holds more than {MOST_VALUES:,} objects")
        if node := self._immutable(value, path, depth + 1):
            return node
        if self._building:
            catalogue.add_built(value, path)
        built = catalogue.built_names.get(id(value))
        if id(value) in self._seen:
            return {"built": built} if built else {"again": self._seen[id(value)][0]}
        self._seen[id(value)] = path, value
        contents = self._contents(value, path, depth + 1, is_new=not built)
        if built:
            return {"built": built, **contents}
        if not contents:
            raise OutOfReach(f"holds a new {type(value).__name__}, which cannot be stored")
        return {"new": path, **contents}

    def _immutable(self, value: Any, path: str, depth: int) -> dict[str, Any] | None:
        kind = type(value)
        if issubclass(kind, enum.Enum) and value.name in kind.__members__:
            return {"enum": value.name, "class": class_name(kind)}
        if issubclass(kind, pathlib.Path):
            return {"path": str(value)}
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            return {"tuple": self._items(value, path, depth), "class": class_name(kind)}
        return None

    def _contents(self, value: Any, path: str, depth: int, is_new: bool) -> dict[str, Any]:
        """Empty for an object that cannot be looked into."""
        kind = type(value)  # `isinstance` would wake a lazy proxy
        if issubclass(kind, torch.Tensor):
            return self._tensor(value, is_new)
        if kind is np.ndarray and value.dtype.kind in "biufcmMSU":
            return {"array": value}
        if issubclass(kind, GENERATORS):
            return {} if is_shared_generator(value) else {"generator": generator_state(value), **maker_of(value)}
        if issubclass(kind, _CODE):
            return {}
        is_open = self._catalogue.is_open(kind)
        if is_new and not self._catalogue.can_make(kind):
            return {}
        if not (is_open or issubclass(kind, _CONTAINERS)):
            self._note_foreign(value, path)
            return {}
        contents = self._container(value, path, depth, is_new)
        if is_open:
            contents["fields"] = {
                name: self._node(each, f"{path}.{name}", depth) for name, each in fields_of(value).items()
            }
        return contents | ({"class": class_name(kind)} if is_new else {})

    def _tensor(self, tensor: torch.Tensor, is_new: bool) -> dict[str, Any]:
        if not has_values(tensor) or (is_new and is_sharded(tensor)):
            return {}
        if name := self._catalogue.aliased(tensor):
            return {"alias": name}
        device = None if tensor.device == self._catalogue.device else str(tensor.device)
        found = {"tensor": tensor.detach(), "device": device, "trained": tensor.requires_grad and tensor.is_leaf}
        return found | ({"parameter": True} if isinstance(tensor, torch.nn.Parameter) else {})

    def _container(self, value: Any, path: str, depth: int, is_new: bool) -> dict[str, Any]:
        if isinstance(value, dict):
            found = self._pairs(value, path, depth)
            if is_new and (factory := getattr(value, "default_factory", None)):
                if factory not in _FACTORIES.values():
                    raise OutOfReach("holds a new defaultdict with a factory of its own")
                found["factory"] = factory.__name__
            return found
        if isinstance(value, _CONTAINERS):
            longest = {"maxlen": value.maxlen} if isinstance(value, collections.deque) else {}
            return {"items": self._items(value, path, depth), **longest}
        return {}

    def _pairs(self, mapping: dict[Any, Any], path: str, depth: int) -> dict[str, Any]:
        names = self._catalogue.stored_names
        if _SCALARS.issuperset(map(type, mapping)) and names.keys().isdisjoint(mapping):
            keys = list(mapping)
        else:  # optimizers often keep things under a parameter's `id`, which the next process does not have
            keys = [
                {"id": names[key]} if type(key) is int and key in names else self._node(key, f"{path}.<key>", depth)
                for key in mapping
            ]
        return {"keys": keys, "items": self._items(mapping.values(), path, depth, keys)}

    def _items(self, items: Any, path: str, depth: int, keys: list[Any] | None = None) -> list[Any]:
        if _SCALARS.issuperset(map(type, items)):
            return list(items)
        labels = [key if type(key) is str else index for index, key in enumerate(keys or range(len(items)))]
        return [self._node(item, f"{path}.{label}", depth) for label, item in zip(labels, items, strict=True)]

    def _note_foreign(self, value: Any, path: str) -> None:
        kind = type(value)
        now = repr([(name, each) for name, each in getattr(value, "__dict__", {}).items() if type(each) in _SCALARS])
        if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            self.doubts[path] = "is an iterator, whose position cannot be stored"
        elif self._catalogue.foreign_fields.setdefault(path, now) != now and package_of(kind) != "stepsafe":
            self.doubts[path] = f"is a {kind.__name__} of the library {package_of(kind)}, and has changed"


def maker_of(generator: Any) -> dict[str, str]:
    if isinstance(generator, torch.Generator):
        return {"of": "torch", "device": str(generator.device)}
    if isinstance(generator, random.Random):
        return {"of": "python"}
    if isinstance(generator, np.random.Generator):
        return {"of": "numpy", "bits": type(generator.bit_generator).__name__}
    return {"of": "legacy numpy", "bits": type(generator._bit_generator).__name__}


def fingerprint(node: Any, digest: Digest = zlib.crc32) -> Any:
    """Equal for two nodes only if their values are, and are held by the same built objects."""
    if isinstance(node, dict):
        return object() if "new" in node else [(key, fingerprint(part, digest)) for key, part in node.items()]
    if isinstance(node, list | tuple):
        return list(node) if _SCALARS.issuperset(map(type, node)) else [fingerprint(part, digest) for part in node]
    if isinstance(node, torch.Tensor):
        # A rank cannot tell whether another rank's shard has changed.
        return object() if is_sharded(node) else (node.dtype, node.shape, checksum(node, digest))
    if isinstance(node, np.ndarray):
        return node.dtype, node.shape, digest(np.ascontiguousarray(node).reshape(-1).view(np.uint8).data)
    return type(node), node


class Decoder:
    """One pass over nodes, in the order in which they were encoded. It copies their tensors and arrays."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._new: dict[str, Any] = {}
        self._class = functools.cache(loaded_class)

    def decode(self, node: Any) -> Any:
        if type(node) is not dict:
            return node
        if "stored" in node or "id" in node:
            found = _named(self._catalogue.stored, node.get("stored") or node["id"])
            return id(found) if "id" in node else found
        if "again" in node:
            return _named(self._new, node["again"])
        if "enum" in node:
            return self._class(node["class"], enum.Enum)[node["enum"]]
        if "path" in node:
            return pathlib.Path(node["path"])
        if "tuple" in node:
            return tuple.__new__(self._class(node["class"], tuple), map(self.decode, node["tuple"]))
        if "built" in node:
            value = _named(self._catalogue.built, node["built"])
        else:
            value = self._new[node["new"]] = self._make(node)
            self._catalogue.made[id(value)] = value
        self._fill(value, node)
        return value

    def _make(self, node: dict[str, Any]) -> Any:
        if "alias" in node:
            return _named(self._catalogue.stored, node["alias"]).detach()
        if "tensor" in node:
            tensor = node["tensor"].to(node["device"] or self._catalogue.device, copy=True)
            return torch.nn.Parameter(tensor, node["trained"]) if "parameter" in node else tensor
        if "array" in node:
            return np.empty_like(node["array"])
        if "generator" in node:
            return new_generator(node)
        kind = self._class(node["class"])
        if not self._catalogue.can_make(kind):
            raise OutOfReach(f"is a {node['class']}, which cannot be made again")
        value = blank(kind)
        if "maxlen" in node:
            collections.deque.__init__(value, (), node["maxlen"])
        if "factory" in node:
            value.default_factory = _FACTORIES[node["factory"]]
        return value

    def _fill(self, value: Any, node: dict[str, Any]) -> None:
        if "tensor" in node:
            _fill_tensor(value, node)
        elif "array" in node:
            if value.shape != node["array"].shape:
                raise OutOfReach("is an array that was built with another shape")
            if value.flags.writeable:
                value[...] = node["array"]
        elif "generator" in node:
            set_generator_state(value, node["generator"])
        if "items" in node:
            keys = list(map(self.decode, node["keys"])) if "keys" in node else None
            refill(value, keys, list(map(self.decode, node["items"])))
        if "fields" in node:
            fields = {name: self.decode(field) for name, field in node["fields"].items()}
            for name in fields_of(value).keys() - fields.keys():
                object.__delattr__(value, name)
            for name, field in fields.items():
                set_field(value, name, field)


def _named(objects: Mapping[str, Any], name: str) -> Any:
    if name not in objects:
        raise OutOfReach(f"refers to {name}, which has not been built")
    return objects[name]


def _fill_tensor(tensor: torch.Tensor, node: dict[str, Any]) -> None:
    saved = node["tensor"]
    if (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
        tensor.data = saved.to(tensor.device, copy=True)
    elif "built" in node and checksum(tensor) != checksum(saved):  # an expanded constant cannot be written to
        fill(tensor, saved)
    if tensor.is_leaf and tensor.requires_grad != node["trained"]:
        tensor.requires_grad_(node["trained"])


def new_generator(node: dict[str, Any]) -> Any:
    if node["of"] == "torch":
        return torch.Generator(node["device"])
    if node["of"] == "python":
        return random.Random()
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = _named(kinds, node.get("bits") or node["generator"]["bit_generator"])()
    return np.random.Generator(bits) if node["of"] == "numpy" else np.random.RandomState(bits)
