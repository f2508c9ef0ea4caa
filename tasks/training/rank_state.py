"""The parts of a state in which a rank differs from rank 0, such as local experts or a generator."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from stepsafe.storage.errors import BadInput, dotted
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.ranks import Ranks
from stepsafe.storage.tensors.tree import DEEPEST, LocalShards, leaves
from stepsafe.tasks.agent.tensors import checksum, is_sharded

Patch = list[tuple[Any, ...]]
"""Pairs of a path into rank 0's state and the rank's own value there. A path alone says that the rank has none."""

RANK = "_rank"
"""With a rank's number after it, the key in the state that holds its patch."""
_SHARDED = "sharded"
_LARGEST_SENT = 64 << 10


class RankState:
    """Ranks are compared at every save, because what is equal at the first may differ at a later one."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._frozen: dict[tuple[int, int], Any] = {}
        self._summary: Any = None
        self._differing: set[tuple[Any, ...]] = set()

    def summarize(self, state: Mapping[str, Any], frozen: Iterable[torch.Tensor]) -> str:
        """A checksum of this rank's state, apart from its shards. Frozen tensors are read only once."""
        if self._ranks.size == 1:
            return ""
        whole = {_memory(tensor): tensor for tensor in frozen if not is_sharded(tensor)}
        self._frozen = {at: self._frozen.get(at) or checksum(tensor, digest) for at, tensor in whole.items()}
        self._summary = self._summary_of(state, 0)
        return digest(repr(self._summary).encode())

    def patches(self, state: Mapping[str, Any], checksums: Iterable[str]) -> dict[str, Patch]:
        """The keys to add to this rank's state. Every rank calls it, with what `summarize` returned on each."""
        self._differing = set()
        if len(set(checksums)) == 1:
            return {}
        first, own = self._ranks.first(lambda: self._summary), []

        def outline() -> Any:
            own.extend(
                _pytree.tree_map(_as_shard, list(_differences(state, self._summary, first, ())), is_leaf=_is_queue)
            )
            return _pytree.tree_map(_for_rank_zero, own)

        patches = {f"{RANK}{rank}": patch for rank, patch in enumerate(self._ranks.each(outline)) if patch}
        self._differing = {path for patch in patches.values() for path, *_ in patch}
        return {f"{RANK}{self._ranks.rank}": own} if self._ranks.rank else patches

    def replicated(self, state: Mapping[str, Any]) -> list[torch.Tensor]:
        """On rank 0, the tensors at whose places no rank differed when they were last compared."""
        if self._ranks.size == 1 or self._ranks.rank:
            return []
        tensors = [(path, each) for path, each in leaves(state) if isinstance(each, torch.Tensor)]
        own = {
            id(tensor)
            for path, tensor in (tensors if self._differing else ())
            if any(path[:length] in self._differing for length in range(1, len(path) + 1))
        }
        return [tensor for _, tensor in tensors if id(tensor) not in own]

    def _summary_of(self, value: Any, depth: int) -> Any:
        """The same dicts and lists, with text in place of each value."""
        if isinstance(value, torch.Tensor):
            if is_sharded(value):
                return _SHARDED
            return f"{value.dtype} {value.shape} {self._frozen.get(_memory(value)) or checksum(value, digest)}"
        if isinstance(value, np.ndarray):
            return f"{value.dtype} {value.shape} {digest(value.tobytes())}"
        if isinstance(value, dict) and depth < DEEPEST:
            return {key: self._summary_of(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | collections.deque) and depth < DEEPEST:
            items = [self._summary_of(item, depth + 1) for item in value]
            return items if type(value) is list or _has_shards(items) else repr(items)
        return repr(value)


def _memory(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes


def _has_shards(summary: Any) -> bool:
    return any(value == _SHARDED for _, value in leaves(summary))


def _differences(value: Any, own: Any, first: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """A dict with other keys is taken whole, which keeps their order, unless it holds shards or is the state itself."""
    if type(own) is type(first) is dict and (list(own) == list(first) or not path or _has_shards(own)):
        for key in own:
            yield from _differences(value[key], own[key], first.get(key), (*path, key))
        yield from (((*path, key),) for key in first if key not in own)
    elif type(own) is type(first) is list and len(own) == len(first):
        for index, pair in enumerate(zip(own, first, strict=True)):
            yield from _differences(value[index], *pair, (*path, index))
    elif own != first:
        if _has_shards(own):
            raise BadInput(f"Cannot save the state: the ranks do not all have the same {dotted(path)}.")
        yield path, value


def _is_queue(value: Any) -> bool:
    return isinstance(value, collections.deque)


def _as_shard(value: Any) -> Any:
    """A rank writes its large tensors itself, each as the only shard of a tensor that rank 0 lists."""
    if isinstance(value, torch.Tensor) and value.nbytes > _LARGEST_SENT:
        return LocalShards(tuple(value.shape), value.dtype, [((0,) * value.ndim, value)])
    return value


def _for_rank_zero(value: Any) -> Any:
    if isinstance(value, LocalShards):
        return LocalShards(value.shape, value.dtype, [])
    # A copy, because pickling a view would send all of the memory that it looks into.
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def patched(state: Mapping[str, Any], patch: Patch) -> dict[str, Any]:
    """Rank 0's state as the rank had it. The argument is left unchanged."""
    result, copied = dict(state), set[int]()
    for path, *value in patch:
        if len(path) > 1 and path[0] not in result:  # not read, or reset by a fork
            continue
        parent = result
        for key in path[:-1]:
            if id(parent[key]) not in copied:
                parent[key] = list(parent[key]) if isinstance(parent[key], tuple) else copy.copy(parent[key])
                copied.add(id(parent[key]))
            parent = parent[key]
        if value:
            parent[path[-1]] = value[0]
        else:
            parent.pop(path[-1], None)
    return result


def own_names(outline: Mapping[str, Any]) -> list[str]:
    """The dotted name of each value in which some rank differed."""
    patches = (patch for key, patch in outline.items() if key.removeprefix(RANK).isdigit() and key.startswith(RANK))
    return sorted({dotted(path) for patch in patches for path, *_ in patch})
