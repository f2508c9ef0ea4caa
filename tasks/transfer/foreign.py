"""Reading another tool's file or Orbax folder as a tree, without running anything that it names.

The format is told by the first bytes, since suffixes vary. NumPy's own constructors can be talked into making object
arrays out of raw bytes, so a pickle gets stand-ins that only record what it says. The arrays are built afterwards, from
checked values.
"""

from __future__ import annotations

import argparse
import collections
import importlib
import json
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from stepsafe.storage.errors import BadInput, StepsafeError
from stepsafe.tasks.inputs.fetch import Source

MAX_DEPTH = 48
MAX_VALUES = 2_000_000

_LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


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


class Incomplete(BadInput):
    """Cut short or malformed, as a save that was killed leaves it. An earlier step may still be whole."""


@contextmanager
def _parsing(source: Source) -> Iterator[None]:
    try:
        yield
    except (StepsafeError, MemoryError):
        raise
    except PermissionError as error:
        raise BadInput(f"No permission to read {source}.") from error
    except Exception as error:  # each parser has its own ways to fail
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise Incomplete(f"{source} is cut short or damaged ({reason})") from error


def read_file(source: Source) -> tuple[str, Any, dict[str, Any]]:
    """The format's name, the tree, and the metadata in the file's header."""
    path = source.local()
    with _parsing(source):
        with path.open("rb") as file:
            start = file.read(32)
        if start[8:9] == b"{" and not start[7]:
            return "safetensors", *_read_safetensors(path)
        if start.startswith(b"PK\3\4") or _LEGACY_TORCH_MAGIC in start:
            return "torch", read_torch(path, zipped=start.startswith(b"PK")), {}
        if start.startswith(b"\x80") and len(start) > 1:
            return "pickle", read_pickle(path), {}
        if start and (0x81 <= start[0] <= 0x8F or start[0] in (0xDE, 0xDF)):
            return (
                "flax-msgpack",
                plain_tree(_jax_extra("flax.serialization").msgpack_restore(path.read_bytes()), path),
                {},
            )
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"{source} is a Git LFS pointer, not the file itself. Run `git lfs pull` there first.")
    raise Incomplete(f"{source} is {'not a torch, safetensors, Flax or pickle file' if start else 'empty'}")


def read_json(source: Source) -> Any:
    path = source.local()
    with _parsing(source):
        return plain_tree(json.loads(path.read_bytes()), path)


def _read_safetensors(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, parse_header(file.metadata())


def parse_header(metadata: dict[str, str] | None) -> dict[str, Any]:
    """A safetensors header holds only text, so people put a config there as JSON."""

    def parsed(text: str) -> Any:
        try:
            return json.loads(text) if text.lstrip().startswith(("{", "[")) else text
        except (ValueError, RecursionError):
            return text

    return {key: parsed(text) for key, text in (metadata or {}).items()}


def read_orbax(source: Source) -> Any:
    orbax, jax = _jax_extra("orbax.checkpoint"), _jax_extra("jax")
    path = source.local()

    def as_numpy(leaf: Any) -> Any:
        """Orbax would otherwise ask for the devices that the run was saved from."""
        is_array = isinstance(leaf, orbax.metadata.ArrayMetadata) and not isinstance(
            leaf, orbax.metadata.ScalarMetadata
        )
        return orbax.RestoreArgs(restore_type=np.ndarray if is_array else None)

    with _parsing(source), orbax.PyTreeCheckpointer() as checkpointer:
        layout = checkpointer.metadata(path).item_metadata.tree
        return plain_tree(checkpointer.restore(path, restore_args=jax.tree.map(as_numpy, layout)), path)


def _jax_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BadInput('Flax and Orbax checkpoints need the jax extra: pip install ".[jax]"') from None
