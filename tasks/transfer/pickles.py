"""Reading pickles and torch files without running anything that they name.

NumPy's own constructors can be talked into making object arrays out of raw bytes, so a file gets stand-ins that only
record what it says. The arrays are built afterwards, from checked values.
"""

from __future__ import annotations

import argparse
import collections
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stepsafe.storage.errors import BadInput

MAX_DEPTH = 48
MAX_VALUES = 2_000_000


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
            if needed not in _IN_PLAIN_PICKLES:
                raise _refusal(path, needed)
            return _IN_PLAIN_PICKLES[needed]

    with path.open("rb") as file:
        return plain_tree(Unpickler(file).load(), path)


def read_torch(path: Path, zipped: bool) -> Any:
    admitted: list[Any] = [(stand_in, name) for name, stand_in in (_ARRAYS | _CONTAINERS).items()]
    try:
        with torch.serialization.safe_globals(admitted):
            return plain_tree(torch.load(path, map_location="cpu", weights_only=True, mmap=zipped), path)
    except pickle.UnpicklingError as error:
        if needed := re.search(r"GLOBAL (\S+)|(?:to load|for) (DTensors|nested jagged tensors)", str(error)):
            raise _refusal(path, needed[1] or needed[2]) from None
        if "Unsupported operand" in str(error):
            raise BadInput(
                f"{path.name} has a pickle protocol that torch cannot read safely. Save it again with protocol 2."
            ) from None
        raise


def plain_tree(tree: Any, path: Path) -> Any:
    """The same values in built-in containers. A small file can describe a huge or endless tree, hence the limits."""
    values = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal values
        values += 1
        if depth > MAX_DEPTH or values > MAX_VALUES:
            raise BadInput(f"{path.name} nests deeper than {MAX_DEPTH} levels or holds over {MAX_VALUES:,} values.")
        if isinstance(value, argparse.Namespace):
            value = vars(value)
        if isinstance(value, Mapping):
            return {convert(key, depth + 1): convert(item, depth + 1) for key, item in value.items()}
        for kind in (list, tuple, set, frozenset):
            if isinstance(value, kind):
                return kind(convert(item, depth + 1) for item in value)
        return _plain_leaf(value, path)

    return convert(tree, 0)


def _plain_leaf(value: Any, path: Path) -> Any:
    if isinstance(value, _Array):
        return value.build(path)
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, bytearray):
        return bytes(value)
    if callable(value):
        raise _refusal(path, getattr(value, "__qualname__", type(value).__qualname__))
    return value
