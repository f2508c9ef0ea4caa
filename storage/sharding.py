"""Saving from many ranks. Each writes its own shards, and rank 0 commits one manifest once all of them are durable."""

from __future__ import annotations

import copy
import functools
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from stepsafe.storage.claim import Claim
from stepsafe.storage.committer import Commit
from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.history import Entry
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.ranks import Ranks
from stepsafe.storage.store import CheckpointStore
from stepsafe.storage.stream import Stream
from stepsafe.storage.tensors.shards import chunks_by_path
from stepsafe.storage.tensors.staging import Described, Snapshot, Stager
from stepsafe.storage.tensors.tree import DEEPEST, Shards, child_path
from stepsafe.storage.writer import Writer


def open_writer(store: CheckpointStore, ranks: Ranks, **options: Any) -> Writer:
    """`store.writer`, called by every rank. All must then make the same saves; what is not sharded is rank 0's."""
    if not dist.is_initialized():
        return store.writer(**options)
    keep = Retention.of(*(options.get(name) for name in ("keep_last", "keep_every", "keep_best")))

    def claim() -> tuple[Any, int, list[Entry]]:
        with store.writer(**options) as writer:
            return writer.claim.stream.identity, writer.claim.attempt, writer.history

    store.job.bound, attempt, history = ranks.first(claim)
    stager = ShardStager(store.stream(), ranks.rank, options.get("max_staging_bytes"))
    writer = _RanksWriter(Claim(store.stream(), attempt), keep, stager, Ranks(ranks.timeout))
    writer.history = history
    return writer


class ShardStager(Stager):
    """Rank 0 stages the whole tree with its own shards in it. Any other rank stages only its shards, by path."""

    def __init__(self, stream: Stream, rank: int, max_staging_bytes: int | None = None) -> None:
        super().__init__(stream.files, stream.data, max_staging_bytes)
        self._rank = rank

    def describe(
        self, state: Any, frozen: Iterable[torch.Tensor] = (), views: Mapping[str, bytes] | None = None
    ) -> Described:
        shards: dict[str, Shards] = {}
        with torch.no_grad():
            whole = _with_shards(state, "", shards, 0)
            frozen = [getattr(tensor, "to_local", tensor.detach)() for tensor in frozen]
        return super().describe(shards, frozen) if self._rank else super().describe(whole, frozen, views)

    def stage(self, described: Described, prefix: str, final: bool = False) -> Callable[[], Snapshot]:
        return super().stage(described, f"{prefix}-r{self._rank}", final)


def _with_shards(value: Any, path: str, found: dict[str, Shards], depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        module = sys.modules.get("torch.distributed.tensor")
        if module is not None and isinstance(value, module.DTensor):
            value = found[path] = _own_shard(value, path)
    elif isinstance(value, dict | list | tuple) and depth < DEEPEST:
        before = len(found)
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        items = {key: _with_shards(item, child_path(path, key), found, depth + 1) for key, item in pairs}
        if len(found) > before and isinstance(value, dict):
            value = copy.copy(value)
            value.update(items)
        elif len(found) > before:
            value = getattr(value, "_make", type(value))(items.values())
    return value


def _own_shard(tensor: Any, path: str) -> Shards:
    if any(placement.is_partial() for placement in tensor.placements):
        raise BadInput(f"Cannot save the state: {path} is a partial sum over ranks. Redistribute it first.")
    offsets = _offsets(tensor.shape, tensor.device_mesh, tensor.placements)
    local = tensor.to_local()
    return Shards(
        tuple(tensor.shape), tensor.dtype, [(offsets, local)] if offsets is not None and local.numel() else []
    )


@functools.lru_cache(maxsize=4096)
def _offsets(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> tuple[int, ...] | None:
    """Where this rank's shard begins. None if another rank holds the same one and writes it."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    place = mesh.get_coordinate()
    if place is None or any(index and each.is_replicate() for index, each in zip(place, placements, strict=True)):
        return None
    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def merge(whole: Snapshot, others: Sequence[Snapshot]) -> Snapshot:
    """Enter the other ranks' shards in rank 0's tree."""
    tensors, files = list(whole.contents.tensors), dict(whole.contents.files)
    stored = chunks_by_path(whole.contents)
    for other in others:
        first = len(tensors)
        tensors += [
            each if each.base is None else replace(each, base=first + each.base) for each in other.contents.tensors
        ]
        files |= other.contents.files
        for path, theirs in chunks_by_path(other.contents).items():
            if path not in stored or stored[path].shape != theirs.shape:
                raise BadInput(f"Cannot save the state: the ranks do not all have the same {path}.")
            stored[path].chunks.extend([offsets, first + number] for offsets, number in theirs.chunks)
    for path, each in stored.items():
        if sum(torch.Size(tensors[number].shape).numel() for _, number in each.chunks) != each.shape.numel():
            raise BadInput(f"Cannot save the state: the ranks' shards of {path} do not add up to one tensor.")
    written = whole.bytes_written + sum(other.bytes_written for other in others)
    return Snapshot(replace(whole.contents, tensors=tensors, files=files), written, whole.cpu_seconds)


class _RanksWriter(Writer):
    """Only its background thread talks to the other ranks, so `save` blocks for this rank's copy alone."""

    def __init__(self, claim: Claim, retention: Retention, stager: Stager, ranks: Ranks) -> None:
        super().__init__(claim, retention, stager)
        self._ranks = ranks

    def _finish(self, commit: Commit, make_durable: Callable[[], Snapshot], began: float) -> Entry:
        finish = super()._finish
        try:
            entry = self._ranks.combine(
                make_durable, lambda parts: finish(commit, lambda: merge(parts[0], parts[1:]), began)
            )
        except BaseException as error:
            self._failure = error
            raise
        if self._ranks.rank:
            self.stats.saves += 1
            self.stats.last_durable_seconds = time.perf_counter() - began
        return entry

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._ranks.close()
