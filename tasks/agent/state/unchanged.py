"""Telling that large things have not changed, so that saves need not copy them."""

from __future__ import annotations

import operator
import zlib
from typing import Any

import numpy as np
import torch

from ..tensors import checksum, is_dense, sampled
from .reach import CONTAINERS

LEAST_DATA_BYTES = 128 << 20
LEAST_DATA_ITEMS = 10_000


def is_data(value: Any) -> bool:
    """Whether it is so large that it is taken for the program's data, which the program builds again by itself."""
    kind = type(value)
    if kind is np.ndarray or (kind is torch.Tensor and is_dense(value) and not value.requires_grad):
        return bool(value.nbytes >= LEAST_DATA_BYTES) and not (kind is np.ndarray and value.dtype.hasobject)
    if kind is str:
        return True  # a walk takes only very long text for an object
    if issubclass(kind, (*CONTAINERS, tuple)) and len(value) > LEAST_DATA_ITEMS:
        first = next(iter(value.items())) if isinstance(value, dict) else (next(iter(value)),)
        return not any(issubclass(type(each), torch.Tensor) for each in first)  # else it may be weights or moments
    return False


def glance(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Changes with any write that torch counts, and with one through `.data` that touches more than a few values."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version, tensor.shape, sampled(tensor)


def summary(data: Any) -> Any:
    """The same in any process for the same data."""
    if isinstance(data, torch.Tensor):
        return repr(checksum(data))
    if isinstance(data, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
    return len(data)


class AsBuilt:
    """The data as it was when training began."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Any, Any]] = {}
        self._met: set[int] = set()

    def add(self, data: Any) -> Any:
        self._known[id(data)] = data, _contents(data), summary(data)
        self._met.add(id(data))
        return self._known[id(data)][2]

    def summary_if_same(self, data: Any, thorough: bool) -> Any:
        """None if it is new or has changed. `thorough` reads every byte of a tensor."""
        if id(data) not in self._known:
            return None
        _, before, built = self._known[id(data)]
        now = _contents(data)
        if isinstance(now, list):
            same = len(now) == len(before) and all(map(operator.is_, now, before))
        else:
            same = now == before and not ((thorough or now is None) and summary(data) != built)
        if same:
            self._met.add(id(data))
        return built if same else None

    def forget_the_rest(self) -> None:
        """Call after each walk, so that data which the program has dropped is freed."""
        self._known, self._met = {key: self._known[key] for key in self._met}, set()


def _contents(data: Any) -> Any:
    """What is compared at each save. An array counts no writes, so it has None, and is read whole."""
    if isinstance(data, torch.Tensor):
        return glance(data)
    if isinstance(data, np.ndarray | str):
        return None
    return [*data, *data.values()] if isinstance(data, dict) else list(data)
