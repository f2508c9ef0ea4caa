"""How two states differ, bit for bit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stepsafe.storage.tensors.tree import child_path

_LONGEST_VALUE = 60


@dataclass(frozen=True)
class Difference:
    name: str
    how: str
    max_abs: float | None = None


def differences(first: Any, second: Any, path: str = "") -> Iterator[Difference]:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        for key in {**first, **second}:
            if key in first and key in second:
                yield from differences(first[key], second[key], child_path(path, key))
            else:
                yield Difference(child_path(path, key), f"only in the {'first' if key in first else 'second'}")
    elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
        yield from differences(dict(enumerate(first)), dict(enumerate(second)), path)
    elif isinstance(first, torch.Tensor | np.ndarray) and isinstance(second, torch.Tensor | np.ndarray):
        yield from _numbers(first, second, path)
    elif type(first) is not type(second) or (first != second and repr(first) != repr(second)):  # NaN != NaN
        yield Difference(path, f"{repr(first)[:_LONGEST_VALUE]} against {repr(second)[:_LONGEST_VALUE]}")


def _numbers(first: Any, second: Any, path: str) -> Iterator[Difference]:
    kinds = [f"{each.dtype} {list(each.shape)}" for each in (first, second)]
    if kinds[0] != kinds[1]:
        yield Difference(path, " against ".join(kinds))
        return
    changed = (_element_bytes(first) != _element_bytes(second)).any(axis=1)
    if changed.any():
        largest = _largest_gap(first, second)
        by = "" if largest is None else f", by up to {largest:.3g}"
        yield Difference(path, f"{int(changed.sum())} of {changed.size} values differ{by}", largest)


def _element_bytes(values: Any) -> np.ndarray[Any, Any]:
    flat = values.reshape(-1)
    raw = flat.contiguous().view(torch.uint8).numpy() if isinstance(flat, torch.Tensor) else flat.copy().view(np.uint8)
    return raw.reshape(-1, values.itemsize)


def _largest_gap(first: Any, second: Any) -> float | None:
    try:
        a, b = (each if isinstance(each, torch.Tensor) else torch.from_numpy(each + 0.0) for each in (first, second))
        wide = torch.complex128 if a.is_complex() else torch.float64
        gaps = (a.to(wide) - b.to(wide)).abs()
        return float(gaps[(a != b) & ((a == a) | (b == b))].max()) if bool((gaps != 0).any()) else 0.0
    except (TypeError, RuntimeError):
        return None  # text, dates and packed types have no distance
