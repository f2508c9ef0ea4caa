"""From a checkpoint back to a state. Each file is verified before a byte of it reaches a tensor."""

from __future__ import annotations

import logging
import math
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from stepsafe.storage.errors import BadInput, CorruptCheckpoint, dotted, some_lines
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.manifest import Contents, Piece, StoredTensor
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.stream import Stream
from stepsafe.storage.tensors.buffers import Buffer, tensor_in
from stepsafe.storage.tensors.jax import rebuild
from stepsafe.storage.tensors.shards import Sharded, whole
from stepsafe.storage.tensors.tree import (
    MALFORMED,
    PLAIN_TENSORS,
    TORCH_DTYPES,
    Decoder,
    leaves,
    only_keys,
)

T = TypeVar("T")
_Shards = list[tuple[list[int], int]]

# torch's planners take a second to load and most checkpoints have no shards, so functions import them as needed.
if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata
    from torch.distributed.checkpoint.planner import ReadItem

logger = logging.getLogger(__name__)

READERS = 4
_ORIGIN = "stored_as"
_SMALLEST_BUFFERED = 1 << 20
_Transfer = tuple[Piece, torch.Tensor]

# Tensors that only pass through memory, such as shards of which a part is needed, are read this many bytes at a time.
_SCRATCH_BYTES = 64 << 20

Read = tuple[Sharded, "ReadItem", torch.Tensor]
"""A stored tensor, the planner's choice of a region in one of its shards, and the memory that the region goes to."""


def restore(
    stream: Stream,
    entry: CheckpointId,
    contents: Contents,
    into: Any = None,
    only: Sequence[Any] | None = None,
    outline: bool = False,
) -> Any:
    """The tree is decoded twice: to learn what it needs and check `into` before anything is changed, then for real."""

    def decode(tensors: _Needs | _Loaded) -> Any:
        try:
            return Decoder(tensors).decode(contents.tree if only is None else only_keys(contents.tree, only), into)
        except MALFORMED as error:
            where = stream.files.locate(stream.manifest_path(entry))
            raise CorruptCheckpoint(f"{where} has a malformed tree: {str(error)[:200]}") from None

    if only is not None and isinstance(into, Mapping):
        into = {key: value for key, value in into.items() if key in only}
    needs = _Needs(contents)
    decode(needs)
    absent = [
        dotted(path) or "the tensor"
        for path, each in leaves(into)
        if _is_target(each) and id(each) not in needs.matched
    ]
    if problems := [*needs.mismatches, *(f"{path} is not in the checkpoint" for path in absent)]:
        listed = some_lines(problems)
        raise BadInput(f"Step {entry.step} of {stream.label} does not fit the given state, which is unchanged:{listed}")
    loaded = load_tensors(stream, contents, needs.blobs if outline else needs.blobs | needs.tensors, needs.targets)
    assembled = [] if outline else _assemble(stream, contents, needs.assemblies)
    return rebuild(into, decode(_Loaded(contents, loaded, iter(assembled), outline)))


def _assemble(stream: Stream, contents: Contents, assemblies: list[tuple[Sharded, Any]]) -> list[torch.Tensor]:
    if not assemblies:
        return []
    wanted = [
        (stored, target if _is_target(target) else torch.zeros(stored.shape, dtype=stored.dtype, device="cpu"))
        for stored, target in assemblies
    ]
    assemble(stream, contents, wanted)
    return [target for _, target in wanted]


def _is_sharded(value: Any) -> bool:
    """Nothing can be a DTensor unless its module is loaded."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _is_target(value: Any) -> bool:
    return type(value) in PLAIN_TENSORS or _is_sharded(value)


class _Needs:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._table = contents.tensors
        self._shards: set[int] = set()
        self.assemblies: list[tuple[Sharded, Any]] = []
        self.tensors: set[int] = set()
        self.blobs: set[int] = set()
        self.targets: dict[int, torch.Tensor] = {}
        self.matched: set[int] = set()
        self.mismatches: list[str] = []

    def tensor(self, index: int, target: Any, path: str) -> None:
        self._use(index, self._shards if _is_sharded(target) else self.tensors)
        if self._fits(target, TORCH_DTYPES[self._table[index].dtype], self._table[index].shape, path):
            if _is_sharded(target):
                self.assemblies.append((whole(self._contents, index), target))
            else:
                self.targets[index] = target

    def sharded(self, dtype: torch.dtype, shape: list[int], shards: _Shards, target: Any, path: str) -> None:
        for offsets, index in shards:
            self._use(index, self._shards)
            bounds = zip(offsets, self._table[index].shape, shape, strict=True)
            if self._table[index].base is not None and self._table[index].size > self._table[index].extent:
                raise ValueError(f"a chunk of {path} repeats its elements")
            if not all(0 <= start <= start + size <= end for start, size, end in bounds):
                raise ValueError(f"a chunk of {path} lies outside it")
        if sum(math.prod(self._table[index].shape) for _, index in shards) != math.prod(shape):
            raise ValueError(f"the chunks of {path} do not add up to it")
        self._fits(target, dtype, tuple(shape), path)
        self.assemblies.append((Sharded(dtype, torch.Size(shape), shards), target))

    def blob(self, index: int) -> None:
        self._use(index, self.blobs)
        if self._table[index].size > self._table[index].extent:
            raise ValueError("an array repeats its elements")

    def _use(self, index: int, uses: set[int]) -> None:
        # Once each, or a small tree could ask for any number of copies.
        known = type(index) is int and 0 <= index < len(self._table)
        if not known or index in self.tensors or index in self.blobs or index in self._shards:
            raise ValueError("a tensor's number is unknown or repeated")
        uses.add(index)

    def _fits(self, target: Any, dtype: torch.dtype, shape: tuple[int, ...], path: str) -> bool:
        if not _is_target(target):
            return False
        self.matched.add(id(target))
        if target.is_meta:
            self.mismatches.append(f"{path} is a meta tensor, which cannot hold values")
        elif target.dtype != dtype or target.shape != shape:
            self.mismatches.append(f"{path} is {target.dtype} {list(target.shape)}, stored as {dtype} {list(shape)}")
        return True


class _Loaded:
    def __init__(
        self, contents: Contents, loaded: Mapping[int, torch.Tensor], assembled: Iterator[torch.Tensor], outline: bool
    ) -> None:
        self._assembled = assembled
        self._table = contents.tensors
        self._loaded = loaded
        self._outline = outline

    def tensor(self, index: int, target: Any, path: str) -> torch.Tensor:
        if self._outline:
            stored = self._table[index]
            first = stored.base if stored.base is not None and _is_alias(stored, self._table[stored.base]) else index
            return _outlined(stored.shape, TORCH_DTYPES[stored.dtype], first)
        return next(self._assembled) if _is_sharded(target) else self._loaded[index]

    def sharded(self, dtype: torch.dtype, shape: list[int], shards: _Shards, target: Any, path: str) -> torch.Tensor:
        if self._outline:
            return _outlined(shape, dtype, Sharded(dtype, torch.Size(shape), shards))
        return next(self._assembled)

    def blob(self, index: int) -> np.ndarray[Any, Any]:
        return self._loaded[index].reshape(-1).contiguous().view(torch.uint8).numpy()


def _outlined(shape: Sequence[int], dtype: torch.dtype, origin: int | Sharded) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    vars(tensor)[_ORIGIN] = origin
    return tensor


def tie_of(tensor: torch.Tensor) -> object:
    """Equal for two tensors of one outline if they were the same tensor when saved."""
    origin = vars(tensor).get(_ORIGIN)
    return origin if type(origin) is int else tensor


def read_outlined(
    stream: Stream, contents: Contents, tensors: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """The values of an outline's tensors, in their order. Only a few are in memory at a time."""
    for names in _batches({name: tensor.nbytes for name, tensor in tensors.items()}):
        origins = {name: vars(tensors[name]).get(_ORIGIN) for name in names}
        whole = load_tensors(stream, contents, [each for each in origins.values() if type(each) is int])
        parts = _assemble(stream, contents, [(each, None) for each in origins.values() if isinstance(each, Sharded)])
        for name, origin in origins.items():
            yield name, tensors[name] if origin is None else whole[origin] if type(origin) is int else parts.pop(0)
        del whole


def load_tensors(
    stream: Stream, contents: Contents, indices: Iterable[int], targets: Mapping[int, torch.Tensor] | None = None
) -> dict[int, torch.Tensor]:
    """The tensors with these numbers. Each of `targets` must have its number's dtype and shape, and is filled."""
    table, given, wanted = contents.tensors, dict(targets or {}), set(indices)
    windows = {index: base for index in wanted if (base := table[index].base) is not None}
    cut_up = {base for index, base in windows.items() if not _is_alias(table[index], table[base])}
    loaded: dict[int, torch.Tensor] = {}
    for index in sorted((wanted - set(windows)) | set(windows.values())):
        target = given.get(index)
        fits = target is not None and index not in cut_up and (len(table[index].pieces) < 2 or target.is_contiguous())
        loaded[index] = target if fits and target is not None else _allocate(stream, contents, index)
    _Reader(stream, contents, loaded, given).read()
    with torch.no_grad():
        for index, tensor in loaded.items():
            if tensor is not given.get(index) and table[index].stride not in (None, tensor.stride()):
                loaded[index] = _strided(table[index]).copy_(tensor)
        for index, base in windows.items():
            loaded[index] = (
                loaded[base] if _is_alias(table[index], table[base]) else _window(table[index], loaded[base])
            )
        for index, target in given.items():
            _fill(target, loaded[index])
    return {index: given.get(index, loaded[index]) for index in wanted}


class _Reader:
    def __init__(
        self,
        stream: Stream,
        contents: Contents,
        destinations: Mapping[int, torch.Tensor],
        given: Mapping[int, torch.Tensor],
    ) -> None:
        self._stream = stream
        self._contents = contents
        self._local = threading.local()
        self._failed = False
        self._transfers: dict[str, list[_Transfer]] = defaultdict(list)
        self._dtypes: dict[Piece, str] = {}
        self._fresh: set[str] = set()
        for index, destination in destinations.items():
            stored, start = contents.tensors[index], 0
            whole = destination.detach()
            for piece in stored.pieces:
                count = piece.size // whole.itemsize
                part = whole if len(stored.pieces) == 1 else whole.view(-1)[start : start + count]
                self._transfers[piece.file].append((piece, part))
                self._dtypes[piece] = stored.dtype
                start += count
                if given.get(index) is not destination:
                    self._fresh.add(piece.file)

    def read(self) -> None:
        if len(self._transfers) < 2:
            for name in self._transfers:
                self._read_file(name)
            return
        with ThreadPoolExecutor(READERS, "stepsafe-read") as threads:
            list(threads.map(self._read_file, self._transfers))

    def _read_file(self, name: str) -> None:
        if self._failed:
            return
        try:
            data = self._verified(name)
        except BaseException as error:
            if isinstance(error, CorruptCheckpoint) and self._already_there(name):
                logger.warning(f"{error}, but the tensors being loaded into hold its values already.")
                return
            self._failed = True
            raise
        with torch.inference_mode():
            sources = [
                tensor_in(data, self._dtypes[piece], piece.offset, piece.size).view(part.shape)
                for piece, part in self._transfers[name]
            ]
            torch._foreach_copy_([part for _, part in self._transfers[name]], sources)

    def _verified(self, name: str) -> memoryview:
        expected = self._contents.files[name]
        if expected.size < _SMALLEST_BUFFERED:
            return memoryview(bytearray(self._stream.data_file(name, expected)))
        if not hasattr(self._local, "buffer"):
            self._local.buffer = Buffer()
        buffer: memoryview = self._local.buffer.bytes
        data = self._stream.data_file(name, expected, buffer)
        if not isinstance(data, memoryview):
            buffer[: len(data)] = data  # torch takes only memory that it may write to
        return buffer

    def _already_there(self, name: str) -> bool:
        """A frozen base model, freshly built, can stand in for the damaged file that every checkpoint reuses."""
        return name not in self._fresh and all(
            digest(part.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data) == piece.xxh3
            for piece, part in self._transfers[name]
        )


def _allocate(stream: Stream, contents: Contents, index: int) -> torch.Tensor:
    stored = contents.tensors[index]
    try:
        # Several pieces can only be laid into contiguous memory. The strides come afterwards.
        return _strided(stored if len(stored.pieces) < 2 else replace(stored, stride=None))
    except RuntimeError:
        # Too little memory for a real checkpoint is no damage; a size that no file bears out is.
        for piece in stored.pieces:
            stream.data_file(piece.file, contents.files[piece.file])
        raise


def _strided(stored: StoredTensor) -> torch.Tensor:
    dtype = TORCH_DTYPES[stored.dtype]
    if stored.stride is None:
        return torch.empty(stored.shape, dtype=dtype, device="cpu")
    return torch.empty_strided(stored.shape, stored.stride, dtype=dtype, device="cpu")


def _is_alias(window: StoredTensor, base: StoredTensor) -> bool:
    stride = base.stride or torch.empty(base.shape, device="meta").stride()
    return (window.dtype, window.shape, window.stride, window.offset) == (base.dtype, base.shape, stride, 0)


def _window(stored: StoredTensor, base: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=TORCH_DTYPES[stored.dtype], device="cpu")
    return empty.set_(base.untyped_storage(), stored.offset // empty.itemsize, stored.shape, stored.stride or ())


def _fill(target: torch.Tensor, source: torch.Tensor) -> None:
    if target is not source and (target.data_ptr(), target.stride()) != (source.data_ptr(), source.stride()):
        target.copy_(source)


def for_planner(contents: Contents, stored: Sharded) -> TensorStorageMetadata:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata

    shards = [
        ChunkStorageMetadata(torch.Size(offsets), torch.Size(contents.tensors[number].shape))
        for offsets, number in stored.shards
    ]
    return TensorStorageMetadata(TensorProperties(stored.dtype), stored.shape, shards)


def assemble(stream: Stream, contents: Contents, wanted: Iterable[tuple[Sharded, Any]]) -> None:
    """Fill each tensor, or this rank's shard of each DTensor, from stored shards that may be cut in another way.

    torch.distributed.checkpoint's planner says which part goes where. A rank reads only the shards that overlap its
    own, a few at a time, so none ever holds the whole model.
    """
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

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
        number = stored.shards[item.storage_index.index or 0][1]
        if item.lengths == contents.tensors[number].shape and target.dtype == stored.dtype and number not in direct:
            direct[number] = target
        else:
            partial[number].append((item, target))
    load_tensors(stream, contents, direct, direct)
    for numbers in _batches({number: contents.tensors[number].size for number in sorted(partial)}):
        with torch.no_grad():
            for number, shard in load_tensors(stream, contents, numbers).items():
                for item, target in partial[number]:
                    target.copy_(_region(shard, item.storage_offsets, item.lengths))


def _region(tensor: torch.Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))]


def _batches(sizes: Mapping[T, int]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for key in sizes:
        batch.append(key)
        size += sizes[key]
        if size >= _SCRATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
