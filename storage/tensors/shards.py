"""Tensors that several ranks write: shards of split ones, portions of replicated ones, and where they all end up."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.manifest import Contents, overlaps_itself
from stepsafe.storage.tensors.snapshot import Portion
from stepsafe.storage.tensors.tree import DEEPEST, TORCH_DTYPES, Decoder, Flattened, LocalShards, child_path

_PORTION = "_portion "
"""With the number of a row in rank 0's table after it, the path of another rank's portion of that tensor."""


class Sharded(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    shards: list[Any]
    """Pairs of offsets and a tensor's number. For a sharded tensor this is the tree's own list."""


def whole(contents: Contents, number: int) -> Sharded:
    """A tensor that was saved whole is one shard."""
    stored = contents.tensors[number]
    return Sharded(TORCH_DTYPES[stored.dtype], torch.Size(stored.shape), [([0] * len(stored.shape), number)])


def shards_by_path(contents: Contents) -> dict[str, Sharded]:
    finder = _Finder(contents)
    Decoder(finder).decode(contents.tree)
    return finder.found


class _Finder:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.found: dict[str, Sharded] = {}

    def tensor(self, index: int, target: Any, path: str) -> None:
        self.found.setdefault(path, whole(self._contents, index))

    def sharded(self, dtype: torch.dtype, shape: list[int], shards: list[Any], target: Any, path: str) -> None:
        self.found[path] = Sharded(dtype, torch.Size(shape), shards)

    def blob(self, index: int) -> None:
        return None


def with_local_shards(state: Any) -> tuple[Any, dict[str, LocalShards]]:
    """The state with this rank's shard in place of each DTensor, and those shards by their path."""
    found: dict[str, LocalShards] = {}
    with torch.no_grad():
        return _with_shards(state, "", found, 0), found


def _with_shards(value: Any, path: str, found: dict[str, LocalShards], depth: int) -> Any:
    if isinstance(value, LocalShards):
        found[path] = value
    elif isinstance(value, torch.Tensor):
        module = sys.modules.get("torch.distributed.tensor")
        if module is not None and isinstance(value, module.DTensor):
            value = found[path] = _own_shard(value, path)
    elif isinstance(value, dict | list | tuple) and depth < DEEPEST:
        before = len(found)
        pairs: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, dict) else enumerate(value)
        if hasattr(value, "_fields"):
            pairs = zip(value._fields, value, strict=True)
        items = {key: _with_shards(item, child_path(path, key), found, depth + 1) for key, item in pairs}
        if len(found) > before and isinstance(value, dict):
            value = copy.copy(value)
            value.update(items)
        elif len(found) > before:
            value = getattr(value, "_make", type(value))(items.values())
    return value


def _own_shard(tensor: Any, path: str) -> LocalShards:
    if any(placement.is_partial() for placement in tensor.placements):
        raise BadInput(f"Cannot save the state: {path} is a partial sum over ranks. Redistribute it first.")
    offsets = _offsets(tensor.shape, tensor.device_mesh, tensor.placements)
    local = tensor.to_local()
    return LocalShards(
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


def portions_of(state: Any, portions: Sequence[Portion]) -> dict[str, torch.Tensor]:
    """This rank's portions of replicated tensors, under the paths by which `merge_shards` knows them."""
    flat, found, seen = Flattened(state), {}, set()
    by_path = dict(zip(flat.names, flat.tensors, strict=True))
    for portion in portions:
        if (tensor := by_path.get(portion.path)) is None:
            continue  # a trial save assumes that all ranks have the same, and a real one is checked as it is merged
        is_whole = portion.end - portion.start == tensor.numel()
        part = tensor if is_whole else tensor.detach().reshape(-1)[portion.start : portion.end]
        # Tensors that look into one storage would be stored as windows, and a portion needs bytes of its own.
        storage = part.untyped_storage().data_ptr()
        is_window = storage in seen or overlaps_itself(part.shape, part.stride())
        found[f"{_PORTION}{portion.row} {portion.path}"] = part.detach().clone() if is_window else part
        seen.add(storage)
    return found


def merge_shards(own: Contents, others: Sequence[Contents]) -> Contents:
    """Enter the other ranks' shards in rank 0's tree, and their portions in its table."""
    tensors, files = list(own.tensors), dict(own.files)
    stored = shards_by_path(own)
    for other in others:
        found = shards_by_path(other)
        portions = {
            found.pop(path).shards[0][1]: int(path.split()[1]) for path in list(found) if path.startswith(_PORTION)
        }
        for number, row in portions.items():
            tensors[row] = replace(tensors[row], pieces=tensors[row].pieces + other.tensors[number].pieces)
        kept = [number for number in range(len(other.tensors)) if number not in portions]
        numbers = {old: new for new, old in enumerate(kept, len(tensors))}
        for each in (other.tensors[number] for number in kept):
            tensors.append(each if each.base is None else replace(each, base=numbers[each.base]))
        files |= other.files
        for path, theirs in found.items():
            if path not in stored or stored[path].shape != theirs.shape:
                raise _not_the_same(path)
            stored[path].shards.extend([offsets, numbers[number]] for offsets, number in theirs.shards)
    for tensor in tensors:
        if tensor.base is None and sum(piece.size for piece in tensor.pieces) != tensor.size:
            raise _not_the_same(tensor.name)
    for path, split in stored.items():
        if sum(torch.Size(tensors[number].shape).numel() for _, number in split.shards) != split.shape.numel():
            raise BadInput(f"Cannot save the state: the ranks' shards of {path} do not add up to one tensor.")
    return replace(own, tensors=tensors, files=files)


def _not_the_same(path: str) -> BadInput:
    return BadInput(f"Cannot save the state: the ranks do not all have the same {path}.")
