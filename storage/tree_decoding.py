"""From a stored tree back to a state. It never imports or calls anything that the tree names."""

from __future__ import annotations

import base64
import collections
import math
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from stepsafe.storage.tensors.tree import DEEPEST, FACTORIES, NUMPY_KINDS, TORCH_DTYPES, child_path

# What decoding a malformed tree can raise.
MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RuntimeError, struct.error)
_MOST_FIELDS = 1024


class Tensors(Protocol):
    """Where a decoder gets tensors. `target` is what stands at the same place in the caller's own state."""

    def tensor(self, index: int, target: Any, path: str) -> torch.Tensor | None: ...

    def shards(
        self, dtype: torch.dtype, shape: list[int], chunks: list[tuple[list[int], int]], target: Any, path: str
    ) -> torch.Tensor | None: ...

    def blob(self, index: int) -> np.ndarray[Any, Any] | None:
        """A tensor's bytes, or None while the decoder is only being asked what it will need."""


def only_keys(tree: Any, keys: Sequence[Any]) -> Any:
    """The tree of a dict, cut down to some of its keys."""
    if not (isinstance(tree, dict) and tree.keys() & {"dict", "ordered"}):
        return tree
    pairs = tree["dict"] if "dict" in tree else tree["ordered"][0]
    return {"dict": [[key, item] for key, item in (pairs.items() if type(pairs) is dict else pairs) if key in keys]}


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
            return self._tensors.shards(TORCH_DTYPES[body[0]], body[1], body[2], target, path)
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
