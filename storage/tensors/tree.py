"""A state as JSON plus numbered tensors, and back.

Values that JSON lacks become one-key objects, such as {"tuple": [1, 2]}. Decoding never imports or calls anything that
the tree names.
"""

from __future__ import annotations

import base64
import collections
import math
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.manifest import DTYPES, MOST_DIMENSIONS
from stepsafe.storage.tensors.jax import is_jax, to_plain

DEEPEST = 64
TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}
NUMPY_KINDS = "biufcmMSU"

# Other languages read JSON numbers as doubles.
_LARGEST_EXACT_INTEGER = 1 << 53
_LONGEST_INLINE_BYTES = 1024

# What decoding a malformed tree can raise.
MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RuntimeError, struct.error)
_MOST_FIELDS = 1024


@dataclass(frozen=True)
class LocalShards:
    """One tensor given in parts, each with its offset along every dimension. It loads as a whole tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: list[tuple[tuple[int, ...], torch.Tensor]]


class Flattened:
    """`tree` refers to `tensors` by index. The tensors are still the caller's: nothing has been copied."""

    def __init__(self, state: Any) -> None:
        self.names: list[str] = []
        self.tensors: list[torch.Tensor] = []
        self.tree = self._encode(state, "", 0)

    def add_bytes(self, data: bytes | bytearray, path: str) -> int:
        return self._add(torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)), path)

    def _add(self, tensor: torch.Tensor, path: str) -> int:
        self.names.append(path)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _encode(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if kind in PLAIN_TENSORS:
            return {"tensor": self._tensor(value, path)}
        if encode := _SCALARS.get(kind):
            return encode(value)
        if depth >= DEEPEST:
            raise _refusal(path[:200], f"is nested more than {DEEPEST} deep, or contains itself")
        if kind in (dict, collections.OrderedDict, collections.Counter, collections.defaultdict):
            return self._mapping(value, path, depth + 1)
        if kind is list:
            return self._items(value, path, depth + 1)
        if kind in (tuple, set, frozenset):
            return {kind.__name__: self._items(value, path, depth + 1)}
        return self._rarer(value, path, depth + 1)

    def _rarer(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if kind in (bytes, bytearray):
            return {kind.__name__: self._blob(value, path)}
        if kind is collections.deque:
            return {"deque": [self._items(value, path, depth), value.maxlen]}
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            fields = dict(zip(kind._fields, value, strict=True))
            return {"namedtuple": [kind.__module__, kind.__qualname__, self._pairs(fields, path, depth)]}
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, path)
        if isinstance(value, np.dtype):
            return {"numpy_dtype": _numpy_name(value, path)}
        if kind is LocalShards:
            shards = [[list(at), self._tensor(part, f"{path}{list(at)}")] for at, part in value.shards]
            return {"shards": [DTYPE_NAMES[value.dtype], list(value.shape), shards]}
        if is_jax(value):
            return self._encode(to_plain(value), path, depth)
        raise _refusal(path, f"is a {kind.__module__}.{kind.__qualname__}")

    def _tensor(self, tensor: torch.Tensor, path: str) -> int:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise _refusal(path, "is a sparse or nested tensor")
        if tensor.is_meta:
            raise _refusal(path, "is a meta tensor, which has no values")
        if tensor.dtype not in DTYPE_NAMES or tensor.ndim > MOST_DIMENSIONS:
            raise _refusal(path, f"is a tensor of {tensor.dtype} with {tensor.ndim} dimensions")
        return self._add(tensor, path)

    def _items(self, items: Iterable[Any], path: str, depth: int) -> list[Any]:
        return [self._encode(item, child_path(path, index), depth) for index, item in enumerate(items)]

    def _pairs(self, mapping: Mapping[Any, Any], path: str, depth: int) -> Any:
        prefix, encode = f"{path}." if path else "", self._encode
        if "$float" not in mapping and all(type(key) is str for key in mapping):
            return {key: encode(item, prefix + key, depth) for key, item in mapping.items()}
        return [
            [encode(key, f"{prefix}<key>", depth), encode(item, child_path(path, key), depth)]
            for key, item in mapping.items()
        ]

    def _mapping(self, mapping: Any, path: str, depth: int) -> Any:
        pairs = self._pairs(mapping, path, depth)
        if type(mapping) is collections.OrderedDict:
            # A module's state_dict keeps its layers' versions here, and load_state_dict reads them.
            versions = getattr(mapping, "_metadata", None)
            return {"ordered": [pairs, self._encode(versions, child_path(path, "_metadata"), depth)]}
        if type(mapping) is collections.defaultdict:
            factory = mapping.default_factory
            if factory is not None and factory not in FACTORIES.values():
                raise _refusal(path, f"is a defaultdict of {factory!r}")
            return {"defaultdict": [pairs, factory and factory.__name__]}
        return {"dict" if type(mapping) is dict else "counter": pairs}

    def _blob(self, data: bytes | bytearray, path: str) -> str | int:
        return base64.b64encode(data).decode() if len(data) <= _LONGEST_INLINE_BYTES else self.add_bytes(data, path)

    def _array(self, value: Any, path: str) -> Any:
        name = _numpy_name(value.dtype, path)
        if isinstance(value, np.generic):
            return {"numpy_scalar": [name, self._blob(value.tobytes()[: value.dtype.itemsize], path)]}
        fortran = value.flags.f_contiguous and not value.flags.c_contiguous
        in_memory_order = np.ascontiguousarray(value.T if fortran else value)
        dtype = TORCH_DTYPES.get(value.dtype.name) if value.dtype.isnative else None
        if value.size == 0:
            return {"ndarray": [name, list(value.shape), "C", ""]}
        raw = torch.from_numpy(np.require(in_memory_order.reshape(-1).view(np.uint8), requirements="W"))
        tensor = raw if dtype is None else raw.view(dtype).view(value.shape[::-1] if fortran else value.shape)
        return {"ndarray": [name, list(value.shape), "F" if fortran else "C", self._add(tensor, path)]}


def leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each value in nested mappings, lists and tuples, with its keys. What lies deeper than DEEPEST is one value.

    torch's pytree would not do: it has no depth limit, and gives no keys for subclasses such as diffusers' outputs.
    """
    if isinstance(tree, Mapping | list | tuple) and len(path) < DEEPEST:
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, (*path, key))
    else:
        yield path, tree


def child_path(path: str, key: Any) -> str:
    # str() refuses integers of more than 4,300 digits.
    try:
        return f"{path}.{key}" if path else str(key)
    except ValueError:
        return f"{path}.<key>"


def _float(value: float) -> Any:
    return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}


_SCALARS: dict[type, Callable[[Any], Any]] = {
    type(None): lambda value: value,
    bool: lambda value: value,
    str: lambda value: value,
    int: lambda value: value if abs(value) <= _LARGEST_EXACT_INTEGER else {"int": hex(value)},
    float: _float,
    complex: lambda value: {"complex": struct.pack(">dd", value.real, value.imag).hex()},
    torch.Size: lambda value: {"size": list(value)},
    torch.dtype: lambda value: {"dtype": str(value).removeprefix("torch.")},
    torch.device: lambda value: {"device": str(value)},
}


def _numpy_name(dtype: np.dtype[Any], path: str) -> str:
    if (extra := sys.modules.get("ml_dtypes")) and dtype.type is vars(extra).get(dtype.name):
        return dtype.name
    if dtype.kind not in NUMPY_KINDS:
        raise _refusal(path, f"has the NumPy dtype {dtype}")
    return dtype.str


def _refusal(path: str, problem: str) -> BadInput:
    return BadInput(
        f"Cannot save the state: {path or 'it'} {problem}. A checkpoint holds dense tensors, arrays, numbers, text "
        "and plain containers. Convert this value, or save its state_dict()."
    )


class Tensors(Protocol):
    """Where a decoder gets tensors. `target` is what stands at the same place in the caller's own state."""

    def tensor(self, index: int, target: Any, path: str) -> torch.Tensor | None: ...

    def sharded(
        self, dtype: torch.dtype, shape: list[int], shards: list[tuple[list[int], int]], target: Any, path: str
    ) -> torch.Tensor | None: ...

    def blob(self, index: int) -> np.ndarray[Any, Any] | None:
        """A tensor's bytes, or None while the decoder is only being asked what it will need."""


def only_keys(tree: Any, keys: Sequence[Any]) -> Any:
    """The tree of a dict, cut down to some of its keys."""
    if not (isinstance(tree, dict) and tree.keys() & {"dict", "ordered"}):
        return tree
    pairs = tree["dict"] if "dict" in tree else tree["ordered"][0]
    return {"dict": [[key, item] for key, item in (pairs.items() if type(pairs) is dict else pairs) if key in keys]}


def without_path(tree: Any, path: Sequence[Any]) -> Any:
    """The tree of nested dicts, less the value at these keys if there is one."""
    if not (isinstance(tree, dict) and "dict" in tree):
        return tree
    pairs = tree["dict"].items() if type(tree["dict"]) is dict else tree["dict"]
    if len(path) == 1:
        return {"dict": [[key, item] for key, item in pairs if key != path[0]]}
    return {"dict": [[key, without_path(item, path[1:]) if key == path[0] else item] for key, item in pairs]}


class Decoder:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def decode(self, node: Any, target: Any = None, path: str = "", depth: int = 0) -> Any:
        if type(node) not in (list, dict):
            return node
        if depth > DEEPEST:
            raise ValueError(f"nested more than {DEEPEST} deep")
        if type(node) is list:
            return self._items(node, target, path, depth)
        ((tag, body),) = node.items()
        if tag == "tensor":
            return self._tensors.tensor(body, target, path)
        if tag in ("tuple", "set", "frozenset"):
            return {"tuple": tuple, "set": set, "frozenset": frozenset}[tag](self._items(body, target, path, depth))
        if tag == "deque":
            return collections.deque(self._items(body[0], None, path, depth), body[1])
        if tag == "shards":
            return self._tensors.sharded(TORCH_DTYPES[body[0]], body[1], body[2], target, path)
        if tag in ("dict", "counter", "ordered", "defaultdict", "namedtuple"):
            return self._mapping(tag, body, target, path, depth)
        return (
            self._binary(tag, body) if tag in ("bytes", "bytearray", "ndarray", "numpy_scalar") else _scalar(tag, body)
        )

    def _items(self, nodes: list[Any], target: Any, path: str, depth: int) -> list[Any]:
        targets = target if isinstance(target, list | tuple) else ()
        return [
            self.decode(node, targets[index] if index < len(targets) else None, child_path(path, index), depth + 1)
            for index, node in enumerate(nodes)
        ]

    def _pairs(self, pairs: Any, target: Any, path: str, depth: int) -> dict[Any, Any]:
        targets = target if isinstance(target, Mapping) else {}
        keyed = pairs.items() if type(pairs) is dict else ((self.decode(k, depth=depth + 1), v) for k, v in pairs)
        return {key: self.decode(node, targets.get(key), child_path(path, key), depth + 1) for key, node in keyed}

    def _mapping(self, tag: str, body: Any, target: Any, path: str, depth: int) -> Any:
        if tag == "dict":
            return self._pairs(body, target, path, depth)
        if tag == "counter":
            return collections.Counter(self._pairs(body, target, path, depth))
        if tag == "namedtuple":
            fields = self._pairs(body[2], target._asdict() if hasattr(target, "_fields") else None, path, depth)
            return tuple.__new__(_named_tuple(body[0], body[1], tuple(fields)), fields.values())
        pairs = self._pairs(body[0], target, path, depth)
        if tag == "defaultdict":
            return collections.defaultdict(None if body[1] is None else FACTORIES[body[1]], pairs)
        ordered = collections.OrderedDict(pairs)
        if body[1] is not None:
            vars(ordered)["_metadata"] = self.decode(body[1], depth=depth + 1)
        return ordered

    def _binary(self, tag: str, body: Any) -> Any:
        stored = body if tag in ("bytes", "bytearray") else body[-1]
        if type(stored) is str:
            raw = np.frombuffer(bytearray(base64.b64decode(stored, validate=True)), np.uint8)
        elif (blob := self._tensors.blob(stored)) is None:
            return None
        else:
            raw = blob
        if tag in ("bytes", "bytearray"):
            return raw.tobytes() if tag == "bytes" else bytearray(raw.data)
        dtype = _numpy_dtype(body[0])
        shape = () if tag == "numpy_scalar" else tuple(body[1])
        if math.prod(shape) * dtype.itemsize != raw.size:
            raise ValueError("an array's shape does not match its bytes")
        if dtype.itemsize == 0:
            return dtype.type()
        array = np.ndarray(shape, dtype, raw, order="C" if tag == "numpy_scalar" else body[2])
        return array[()] if tag == "numpy_scalar" else array


def _scalar(tag: str, body: Any) -> Any:
    match tag:
        case "int":
            return int(body, 16)
        case "float":
            return struct.unpack(">d", bytes.fromhex(body))[0]
        case "complex":
            return complex(*struct.unpack(">dd", bytes.fromhex(body)))
        case "size":
            return torch.Size(body)
        case "device":
            return torch.device(str(body))
        case "numpy_dtype":
            return _numpy_dtype(body)
        case "dtype" if isinstance(dtype := vars(torch).get(body), torch.dtype):
            return dtype
    raise ValueError(f"unknown value {tag[:40]!r}")


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name[0] not in "<>|":
        import ml_dtypes  # whoever saved such an array had it; JAX brings it

        scalar: type[np.generic] = vars(ml_dtypes)[name]
        return np.dtype(scalar)
    if name[1] not in NUMPY_KINDS or "," in name:
        raise ValueError(f"unknown NumPy dtype {name[:40]!r}")
    return np.dtype(name)


def _named_tuple(module: str, qualified_name: str, fields: tuple[str, ...]) -> type[tuple[Any, ...]]:
    """The class itself if it is already loaded, and otherwise one that compares and unpacks the same."""
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", None) == fields:
        return found
    if len(fields) > _MOST_FIELDS:
        raise ValueError("a named tuple has too many fields")
    make: Any = collections.namedtuple
    stand_in: type[tuple[Any, ...]] = make(qualified_name.rpartition(".")[2], fields, rename=True, module=module)
    stand_in.__qualname__ = qualified_name
    return stand_in
