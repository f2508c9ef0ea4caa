"""Reading pickles and torch files without importing or running anything that they name.

A file gets stand-ins that only record what it says. Even NumPy's own constructors can be talked into making object
arrays out of raw bytes, so arrays are built afterwards, from checked values.
"""

from __future__ import annotations

import argparse
import collections
import logging
import pickle
import posixpath
import re
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stepsafe.storage.errors import BadInput, dotted, some

logger = logging.getLogger(__name__)

MAX_DEPTH = 48
MAX_VALUES = 2_000_000
MAX_CLASSES = 200
# Classes whose names look like those of functions.
_LOWER_CASE_CLASSES = re.compile(r"datetime\.\w+|builtins\.(range|slice|object)|functools\.partial|collections\.deque")
_SETTINGS_KEYS = {"args", "cfg", "config", "hparams", "hyper_parameters"}


class _Dtype:
    def __init__(self, name: str, *_flags: object) -> None:
        self.name, self.big_endian = name, False

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.big_endian = state[1] == ">"

    def build(self, path: Path) -> Any:
        if self.name == "bfloat16":
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        if not re.fullmatch(r"[biufc]\d{1,2}", self.name):
            raise _refusal(path, f"numpy.dtype({self.name!r})")
        return np.dtype(self.name).newbyteorder(">" if self.big_endian else "<")


class _Array:
    """A `shape` of None stands for a NumPy scalar."""

    def __init__(self, data: Any = None, dtype: Any = None, shape: Any = None, order: Any = "C") -> None:
        self.data, self.dtype, self.shape, self.order = data, dtype, shape, order

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, fortran, self.data = state[-4:]
        self.order = "F" if fortran else "C"

    def build(self, path: Path) -> Any:
        dtype = self.dtype.build(path)
        flat = np.frombuffer(self.data, dtype).astype(dtype if dtype.isnative else dtype.newbyteorder("="))
        return flat[0] if self.shape is None else flat.reshape(self.shape, order=self.order)


class _Unknown:
    """Stands in for an object of any other class, such as a path or a config library's node."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **_: Any) -> _Unknown:
        unknown = super().__new__(cls)
        unknown.arguments, unknown.entries, unknown.elements = arguments, {}, []
        return unknown

    def __init__(self, *_: Any) -> None:
        is_class = self.name.rpartition(".")[2].lstrip("_")[:1].isupper() or _LOWER_CASE_CLASSES.fullmatch(self.name)
        if not is_class or self.name.startswith("subprocess."):
            raise _CallsFunction(self.name)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.elements.append(value)

    def __str__(self) -> str:
        shown = [str(each) for each in self.arguments if isinstance(each, str | int | float)]
        return posixpath.join("", *shown) if self.name.startswith("pathlib.") else f"{self.name}({', '.join(shown)})"

    def holds_arrays(self) -> bool:
        waiting, seen = list[Any]([self]), set()
        while waiting:
            if isinstance(value := waiting.pop(), torch.Tensor) or (isinstance(value, _Array) and value.shape):
                return True
            if id(value) not in seen:  # such objects often point back at their parents
                seen.add(id(value))
                parts = vars(value) if isinstance(value, _Unknown | argparse.Namespace) else value
                waiting += parts.values() if isinstance(parts, dict) else parts if type(parts) in (list, tuple) else ()
        return False


class _CallsFunction(Exception):
    """The file asks for this function to be called."""


def _stand_in(name: str) -> type:
    return type(name, (_Unknown,), {"name": name, "__module__": "stand-in"})


def _stand_in_as(container: type) -> type:
    """torch fills only the built-in containers, so for a subclass of one this makes the built-in itself."""
    return type(container.__name__, (), {"__new__": lambda *_: container()})


def _empty_array(*_: object) -> _Array:
    return _Array()


def _scalar(dtype: _Dtype, data: bytes) -> _Array:
    return _Array(data, dtype)


def _jax_array(_function: object, _arguments: object, state: tuple[Any, ...], _abstract: object) -> _Array:
    array = _Array()
    array.__setstate__(state)
    return array


def _latin1(text: str, _encoding: str) -> bytes:
    return text.encode("latin1")


def _empty_bytes() -> bytes:
    return b""


def _plain_dict(_factory: object = None) -> dict[Any, Any]:
    return {}


_ARRAYS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "builtins.bytes": _empty_bytes,
    **{f"numpy.{core}.multiarray._reconstruct": _empty_array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _Array for core in ("core", "_core")},
}
_CONTAINERS: dict[str, Callable[..., Any]] = {
    **{f"builtins.{kind.__name__}": kind for kind in (dict, list, int, float, frozenset)},
    "collections.defaultdict": _plain_dict,
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
}
_IN_PLAIN_PICKLES: dict[str, Any] = {
    **_ARRAYS,
    **_CONTAINERS,
    "builtins.set": set,
    "builtins.complex": complex,
    "collections.OrderedDict": collections.OrderedDict,
    "_codecs.encode": _latin1,
    "flax.core.frozen_dict.FrozenDict": dict,
    "jax._src.array._reconstruct_array": _jax_array,
    "ml_dtypes.bfloat16": "bfloat16",
}


def _refusal(path: Path, needed: str) -> BadInput:
    return BadInput(
        f"{path.name} needs {needed}, and loading that could run code from the file. Only tensors, arrays and plain "
        "containers are imported. Load it with the code that wrote it, and save it again without that object."
    )


def read_pickle(path: Path) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            needed = f"{module.replace('__builtin__', 'builtins')}.{name}"
            return _IN_PLAIN_PICKLES.get(needed) or _stand_in(needed)

    try:
        with path.open("rb") as file:
            return plain_tree(Unpickler(file).load(), path)
    except _CallsFunction as call:
        raise _refusal(path, str(call)) from None


def read_torch(path: Path, zipped: bool) -> Any:
    """torch's restricted loader stops at each class that it does not know. It is then given a stand-in for it."""
    stand_ins: dict[str, Any] = {}
    for _ in range(MAX_CLASSES):
        admitted: list[Any] = [(stand_in, name) for name, stand_in in (_ARRAYS | _CONTAINERS | stand_ins).items()]
        try:
            with torch.serialization.safe_globals(admitted):
                return plain_tree(torch.load(path, map_location="cpu", weights_only=True, mmap=zipped), path)
        except pickle.UnpicklingError as error:
            _add_stand_in(stand_ins, error, path)
        except _CallsFunction as call:
            raise _refusal(path, str(call)) from None
        except (TypeError, AttributeError):
            if not stand_ins:
                raise
            raise _refusal(path, list(stand_ins)[-1]) from None  # torch itself needs it, as for a tensor subclass
    raise BadInput(f"{path.name} needs over {MAX_CLASSES} classes. Save only its tensors and plain values again.")


def _add_stand_in(stand_ins: dict[str, Any], error: pickle.UnpicklingError, path: Path) -> None:
    text = str(error)
    if filled := re.search(r"Can only (\w+) .* <class 'stand-in\.(\S+)'>", text):
        stand_ins[filled[2]] = _stand_in_as(collections.OrderedDict if filled[1].startswith("SET") else list)
    elif needed := re.search(r"GLOBAL (\S+)|(?:to load|for) (DTensors|nested jagged tensors)", text):
        name = needed[2] or (needed[1] if "." in needed[1] else f"builtins.{needed[1]}")
        if needed[2] or name in stand_ins:  # torch admits nothing at all under some names
            raise _refusal(path, name) from None
        stand_ins[name] = _stand_in(name)
    elif "Unsupported operand" in text:
        raise BadInput(f"{path.name} has a pickle protocol that torch cannot read safely. Save it with protocol 2.")
    else:
        raise error


def plain_tree(tree: Any, path: Path) -> Any:
    """The same values in built-in containers. A small file can describe a huge or endless tree, hence the limits."""
    values, left_out = 0, list[str]()

    def convert(value: Any, keys: tuple[Any, ...]) -> Any:
        nonlocal values
        values += 1
        if len(keys) > MAX_DEPTH or values > MAX_VALUES:
            raise BadInput(f"{path.name} nests deeper than {MAX_DEPTH} levels or holds over {MAX_VALUES:,} values.")
        if isinstance(value, _Unknown):
            value = value.entries or value.elements or _as_text(value, keys, path, left_out)
        if isinstance(value, argparse.Namespace | types.SimpleNamespace):
            value = vars(value)
        if isinstance(value, Mapping):
            converted = {convert(key, (*keys, "")): convert(item, (*keys, key)) for key, item in value.items()}
            if len(converted) < len(value):
                raise _refusal(path, f"the class of the keys of {dotted(keys) or 'its tree'}")
            return converted
        for kind in (list, tuple, set, frozenset):
            if isinstance(value, kind):
                return kind(convert(item, (*keys, index)) for index, item in enumerate(value))
        return _plain_leaf(value, path)

    plain = convert(tree, ())
    if left_out:
        logger.warning("%s holds objects of which only the class's name is imported: %s.", path.name, some(left_out))
    return plain


def _as_text(unknown: _Unknown, keys: tuple[Any, ...], path: Path, left_out: list[str]) -> str:
    """Tensors inside such an object are lost with it, which only a script's settings can afford."""
    if unknown.holds_arrays() and not _SETTINGS_KEYS.intersection(map(str, keys)):
        raise _refusal(path, unknown.name)
    if not unknown.name.startswith("pathlib."):
        left_out.append(f"{dotted(keys)} ({unknown.name})")
    return str(unknown)


def _plain_leaf(value: Any, path: Path) -> Any:
    if isinstance(value, _Array):
        return value.build(path)
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, bytearray):
        return bytes(value)
    if callable(value):  # a class or function that is only named, such as an activation in a config
        return str(getattr(value, "__qualname__", type(value).__qualname__))
    return value
