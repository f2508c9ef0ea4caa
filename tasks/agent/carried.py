"""What a sampler or a data set carries from one batch to the next: its own generators, and attributes that change."""

from __future__ import annotations

import copy
import functools
import json
import logging
import random
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .values import GENERATORS

Path = tuple[Any, ...]
"""The attribute names, keys and indices that lead to a value."""

MOST_OBJECTS = 10_000
MOST_ITEMS = 256
"""A walk enters this many objects, and looks at this many items of each list or dict."""

_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = (list, tuple, set, deque, dict)
_OF_TORCH = (torch.Tensor, torch.optim.Optimizer, _BaseDataLoaderIter)
_CLOSED = (type, ModuleType, FunctionType, logging.Logger, *_OF_TORCH, *GENERATORS)
_UNREACHABLE = (LookupError, AttributeError, TypeError)


def walk(root: Any, skip: Any = None) -> Iterator[tuple[Path, Any]]:
    """Every value that can be reached from `root` without passing through `skip`, nearest first."""
    queue: deque[tuple[Path, Any]] = deque([((), root)])
    entered = {id(skip)}
    while queue:
        path, value = queue.popleft()
        if value is None or id(value) not in entered:
            yield path, value
            if len(entered) < MOST_OBJECTS and (children := _children(value)):
                entered.add(id(value))
                queue.extend(((*path, key), child) for key, child in children)


def _children(value: Any) -> list[tuple[Any, Any]]:
    if _is_plain(value) or issubclass(type(value), _CLOSED):
        return []
    if isinstance(value, dict):
        return [(key, child) for key, child in islice(value.items(), MOST_ITEMS) if _is_plain(key)]
    if isinstance(value, list | tuple):
        return list(enumerate(value[:MOST_ITEMS]))
    return list(_fields(value).items())


def _fields(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))  # plain getattr would wake a lazy proxy
    except AttributeError:
        return {}


def _is_plain(value: Any, depth: int = 8) -> bool:
    """Whether this is a number, text, or a container that starts with such values."""
    if type(value) not in _CONTAINERS:
        return type(value) in _SCALARS or issubclass(type(value), np.number | np.bool_)
    items = islice(value.items(), MOST_ITEMS) if type(value) is dict else islice(value, 8)
    return depth > 0 and all(_is_plain(item, depth - 1) for item in items)


def _get(owner: Any, key: Any) -> Any:
    return owner[key] if isinstance(owner, dict | list | tuple) else getattr(owner, key)


def find(root: Any, path: Path) -> Any:
    with suppress(*_UNREACHABLE):
        return functools.reduce(_get, path, root)
    return None


def _put(root: Any, path: Path, value: Any) -> None:
    owner = find(root, path[:-1])
    with suppress(*_UNREACHABLE):
        if isinstance(owner, dict | list):
            owner[path[-1]] = value
        else:
            setattr(owner, path[-1], value)


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), GENERATORS) and not isinstance(value, random.SystemRandom)


def generator_paths(root: Any, skip: Any = None) -> list[Path]:
    return [path for path, value in walk(root, skip) if _is_generator(value)]


def generator_states(root: Any, paths: Iterable[Path]) -> dict[Path, Any]:
    """Each state is a pair of the generator's kind and its numbers."""
    states: dict[Path, Any] = {}
    for path in paths:
        value = find(root, path)
        if isinstance(value, torch.Generator):
            states[path] = "torch", value.get_state().numpy()
        elif isinstance(value, np.random.Generator):
            states[path] = "numpy", value.bit_generator.state
        elif isinstance(value, np.random.RandomState):
            states[path] = "RandomState", value.get_state(legacy=False)
        elif isinstance(value, random.Random):
            version, words, gauss = value.getstate()
            states[path] = "python", (version, np.array(words), gauss)
    return states


def set_generator_states(root: Any, states: Mapping[Path, Any]) -> None:
    """A generator that its owner only makes at first use is made here."""
    for path, (kind, state) in states.items():
        value = find(root, path)
        if kind == "torch":
            value = value or torch.Generator()
            value.set_state(torch.tensor(state))
        elif kind == "numpy":
            value = value or np.random.default_rng()
            value.bit_generator.state = state
        elif kind == "RandomState":
            value = value or np.random.RandomState()
            value.set_state(state)
        else:
            value = value or random.Random()
            value.setstate((state[0], tuple(state[1].tolist()), state[2]))
        _put(root, path, value)


class Attributes:
    """The numbers, lists and arrays under `root` that have changed since this was made.

    Values of more than `largest` items are taken for the data itself, and are not watched. Nor is anything inside a
    torch module or an object of the `datasets` library.
    """

    def __init__(self, root: Any, largest: int, skip: Any = None) -> None:
        self._root, self._largest, self._skip = root, largest, skip
        self._built = {path: _copy(value) for path, value in self._values().items()}
        self._changed: set[Path] = set()

    def _values(self) -> dict[Path, Any]:
        found: dict[Path, Any] = {}
        closed: set[Path] = set()
        for path, value in walk(self._root, self._skip):
            if path[:-1] in closed or isinstance(value, torch.nn.Module) or is_from_datasets(value):
                closed.add(path)
            elif path and (_is_plain(value) or _is_array(value)) and _size(value) <= self._largest:
                found[path] = value
        return found

    def capture(self) -> dict[Path, Any]:
        # An item added to a list of objects, such as a buffer of samples, could not be put back by itself.
        values = {path: value for path, value in self._values().items() if path in self._built or type(path[-1]) is str}
        unchanged = {path: built for path, built in self._built.items() if path not in self._changed}
        self._changed |= {path for path in values if path not in unchanged or not _same(values[path], unchanged[path])}
        return {path: _pack(value) for path, value in values.items() if path in self._changed}

    def completed(self, earlier: Mapping[Path, Any]) -> dict[Path, Any]:
        """An earlier capture, with the first value of everything that has changed only since."""
        since = [path for path in self._built if path in self._changed and path not in earlier]
        return {**earlier, **{path: _pack(self._built[path]) for path in since}}

    def restore(self, captured: Mapping[Path, Any]) -> None:
        """Containers and arrays are filled in place, since the program may hold them too."""
        self._changed |= set(captured)
        for path, packed in captured.items():
            old, new = find(self._root, path), json.loads(packed) if isinstance(packed, bytes) else _copy(packed)
            if type(old) is not type(new):
                _put(self._root, path, new)
            elif _is_array(new) and (old.shape, old.dtype) == (new.shape, new.dtype):
                (old.detach() if isinstance(old, torch.Tensor) else old)[...] = new
            elif isinstance(old, list | deque | set | dict):
                old.clear()
                (old.update if isinstance(old, set | dict) else old.extend)(new)
            else:
                _put(self._root, path, new)

    def drop_added(self, paths: Iterable[Path]) -> None:
        """Delete those of these attributes that did not exist at first."""
        for path in paths:
            if path not in self._built:
                with suppress(*_UNREACHABLE):
                    delattr(find(self._root, path[:-1]), path[-1])


def is_from_datasets(value: Any) -> bool:
    return str(type(value).__module__).startswith("datasets.")


def _is_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta


def _size(value: Any) -> int:
    """The number of items, judging a container by its first."""
    if _is_array(value):
        return int(np.prod(value.shape))
    if type(value) not in _CONTAINERS or not value:
        return 1
    return len(value) * _size(next(iter(value.values() if type(value) is dict else value)))


def _copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def _same(value: Any, built: Any) -> bool:
    if type(value) is not type(built):
        return False
    if isinstance(value, torch.Tensor):
        return value.dtype == built.dtype and torch.equal(value.cpu(), built)
    return bool(np.array_equal(value, built) if isinstance(value, np.ndarray) else value == built)


def _pack(value: Any) -> Any:
    """A long list becomes JSON bytes, which are far quicker to store than its items one by one."""
    if type(value) is list and _size(value) > MOST_ITEMS:
        with suppress(TypeError):
            if json.loads(text := json.dumps(value)) == value:
                return text.encode()
    return _copy(value)


def checksum(value: Any, start: int = 0, depth: int = 6) -> int:
    """A CRC of a sample or of a batch of indices that is the same in every process, continuing from `start`."""
    if isinstance(value, (*_SCALARS, np.number)) or (type(value) is list and all(type(item) is int for item in value)):
        return zlib.crc32(ascii(value).encode(), start)
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return start
        flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).view(-1)
        return zlib.crc32(flat.view(torch.uint8).numpy().tobytes(), start)
    if isinstance(value, bytes):
        return zlib.crc32(value, start)
    if hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
        return zlib.crc32(array.tobytes(), start)
    fields = value if isinstance(value, Mapping) else _fields(value)
    for item in (value if isinstance(value, list | tuple | range) else fields.values()) if depth else ():
        start = checksum(item, start, depth - 1)
    return start
