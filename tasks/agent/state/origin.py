"""How things stood when an iterator was made, so that the same iterator can be made again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..generators import host_generators, set_states, states_of
from .graph import Node, Walk, inline
from .reach import CONTAINERS
from .restoring import Restore

MOST_OBJECTS = 20_000
LONGEST_ORDER = 1 << 21
"""A list or array of this many whole numbers may be an order of samples, and is kept."""

_LONGEST_COLLECTION = 256
_LARGEST_TENSOR = 1 << 14
_NOT_OF_DATA = (torch.nn.Module, torch.optim.Optimizer, DataLoader)


class Origin:
    """A copy of the global generators, and of what is small in some variables. The data itself is left out."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        walk = _SmallWalk()
        self.record = {"generators": states_of(host_generators()), **walk.graph({"": variables})}
        self.generators = walk.generators
        """The generators that the variables lead to, by path."""


def put_back(record: Mapping[str, Any], variables: Mapping[str, Any]) -> dict[str, Any]:
    """Fill the objects as an `Origin` recorded them, and return the variables that must be assigned."""
    assigned = Restore(record, {}).into({"": variables})[""]
    set_states(host_generators(), record["generators"])
    return assigned


class _SmallWalk(Walk):
    def leaves_out(self, value: Any, number: int) -> Node | None:
        return {"closed": True} if number > MOST_OBJECTS or _is_large(value) else None

    def keep(self, tensor: torch.Tensor, number: int) -> Node:
        return inline(tensor)


def _is_large(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        if isinstance(value, torch.nn.Parameter) or value.layout is not torch.strided:
            return True
        return bool(
            value.numel() > (LONGEST_ORDER if value.ndim == 1 and value.dtype == torch.int64 else _LARGEST_TENSOR)
        )
    if kind is np.ndarray:
        return bool(value.size > (LONGEST_ORDER if value.ndim == 1 and value.dtype.kind == "i" else _LARGEST_TENSOR))
    if issubclass(kind, (*CONTAINERS, tuple)):
        return len(value) > _LONGEST_COLLECTION and not (kind is list and _is_order(value))
    return kind is str or issubclass(kind, _NOT_OF_DATA)


def _is_order(items: list[Any]) -> bool:
    """Whether it holds numbers, or batches of indices."""
    first = items[0]
    if type(first) is list and first and type(first[0]) is int:
        return len(items) <= MOST_OBJECTS and len(items) * len(first) <= LONGEST_ORDER
    return type(first) in (int, float) and len(items) <= LONGEST_ORDER
