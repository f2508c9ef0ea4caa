"""Values that cannot change, as JSON. Each kind that JSON lacks becomes an object with one telling key."""

from __future__ import annotations

import enum
import pathlib
import sys
from typing import Any

import numpy as np
import torch

from ..values import loaded_class, per_class

JSON = frozenset({type(None), bool, int, float, str})


def stable_name(named: Any) -> str:
    """The name of a class or function. The main script has another module name in a spawned process."""
    return f"{str(named.__module__).replace('__mp_main__', '__main__')}:{named.__qualname__}"


class_name = per_class(stable_name)


def named(name: str) -> Any:
    """The class or function with this `stable_name`, if it is loaded and not defined inside a function."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def class_named(name: str, base: type = object) -> Any:
    found = named(name)
    return found if isinstance(found, type) and issubclass(found, base) else loaded_class(name, base)


def encode_constant(value: Any) -> dict[str, Any] | None:
    """None if the value is not a constant."""
    kind = type(value)
    if kind is bytes:
        return {"data": value}
    if issubclass(kind, np.generic) and value.dtype.kind in "biufcmMSU":
        return {"scalar": value.dtype.str, "data": value.tobytes()}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind is torch.Size:
        return {"size": list(value)}
    if kind is torch.dtype or kind is torch.device:
        return {kind.__name__: str(value).removeprefix("torch.")}
    if issubclass(kind, pathlib.Path):
        return {"path": str(value)}
    if issubclass(kind, enum.Enum) and value.name in kind.__members__:
        return {"enum": value.name, "class": stable_name(kind)}
    return None


_DECODERS: dict[str, Any] = {
    "scalar": lambda node: np.frombuffer(node["data"], node["scalar"])[0] if node["data"] else np.str_(),
    "data": lambda node: node["data"],
    "complex": lambda node: complex(*node["complex"]),
    "range": lambda node: range(*node["range"]),
    "size": lambda node: torch.Size(node["size"]),
    "dtype": lambda node: getattr(torch, node["dtype"]),
    "device": lambda node: torch.device(node["device"]),
    "path": lambda node: pathlib.Path(node["path"]),
    "enum": lambda node: class_named(node["class"], enum.Enum)[node["enum"]],
}


def decode_constant(node: dict[str, Any]) -> Any:
    return _DECODERS[next(iter(node))](node)
