"""Reading stored chunks into tensors that are cut up in another way, or not at all.

torch.distributed.checkpoint's planner says which part of which chunk goes where. A rank reads only the chunks that
overlap its own, a few at a time, so none ever holds the whole model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from stepsafe.storage.format.manifest import Contents
from stepsafe.storage.stream import Stream
from stepsafe.storage.tensors.loading import load_tensors
from stepsafe.storage.tensors.shards import Chunked

# Chunks of which only a part is needed are read whole, this many bytes of them at a time.
_SCRATCH_BYTES = 64 << 20

Read = tuple[Chunked, ReadItem, torch.Tensor]
"""A stored tensor, the planner's choice of a region in one of its chunks, and the memory that the region goes to."""


def for_planner(contents: Contents, stored: Chunked) -> TensorStorageMetadata:
    chunks = [
        ChunkStorageMetadata(torch.Size(offsets), torch.Size(contents.tensors[number].shape))
        for offsets, number in stored.chunks
    ]
    return TensorStorageMetadata(TensorProperties(stored.dtype), stored.shape, chunks)


def assemble(stream: Stream, contents: Contents, wanted: Iterable[tuple[Chunked, Any]]) -> None:
    """Fill each tensor, or this rank's shard of each DTensor, from its stored chunks."""
    reads: list[Read] = []
    for stored, target in wanted:
        if hasattr(target, "to_local"):
            local, own = target.detach().to_local(), target.__create_chunk_list__()
        else:
            local, own = target.detach(), [ChunkStorageMetadata(torch.Size([0] * target.ndim), target.shape)]
        if local.numel():
            items = create_read_items_for_chunk_list("", for_planner(contents, stored), own)
            reads += [(stored, item, _region(local, item.dest_offsets, item.lengths)) for item in items]
    perform(stream, contents, reads)


def perform(stream: Stream, contents: Contents, reads: Iterable[Read]) -> None:
    direct: dict[int, torch.Tensor] = {}
    partial: dict[int, list[tuple[ReadItem, torch.Tensor]]] = defaultdict(list)
    for stored, item, target in reads:
        number = stored.chunks[item.storage_index.index or 0][1]
        if item.lengths == contents.tensors[number].shape and target.dtype == stored.dtype and number not in direct:
            direct[number] = target
        else:
            partial[number].append((item, target))
    load_tensors(stream, contents, direct, direct)
    for numbers in _batches(contents, sorted(partial)):
        with torch.no_grad():
            for number, chunk in load_tensors(stream, contents, numbers).items():
                for item, target in partial[number]:
                    target.copy_(_region(chunk, item.storage_offsets, item.lengths))


def _region(tensor: torch.Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))]


def _batches(contents: Contents, numbers: list[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    size = 0
    for number in numbers:
        batch.append(number)
        size += contents.tensors[number].size
        if size >= _SCRATCH_BYTES or number == numbers[-1]:
            yield batch
            batch, size = [], 0
