"""A manifest's tree and tensors, put together again as a state."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stepsafe.storage.errors import BadInput, CorruptCheckpoint
from stepsafe.storage.format.history import Entry
from stepsafe.storage.format.manifest import Contents
from stepsafe.storage.stream import Stream
from stepsafe.storage.tensors.jax import rebuild
from stepsafe.storage.tensors.loading import load_tensors
from stepsafe.storage.tensors.shards import Chunked, whole
from stepsafe.storage.tensors.tree import DEEPEST, PLAIN_TENSORS, TORCH_DTYPES, child_path
from stepsafe.storage.tree_decoding import MALFORMED, Decoder, only_keys
from stepsafe.storage.wording import some_lines

_Chunks = list[tuple[list[int], int]]


def restore(
    stream: Stream,
    entry: Entry,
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
    absent = [path for path, tensor in _tensors_in(into) if id(tensor) not in needs.matched]
    if problems := [*needs.mismatches, *(f"{path} is not in the checkpoint" for path in absent)]:
        listed = some_lines(problems)
        raise BadInput(f"Step {entry.step} of {stream.label} does not fit the given state, which is unchanged:{listed}")
    loaded = load_tensors(stream, contents, needs.blobs if outline else needs.blobs | needs.tensors, needs.targets)
    assembled = [] if outline else _assemble(stream, contents, needs.assemblies)
    return rebuild(into, decode(_Loaded(contents, loaded, iter(assembled), outline)))


def _assemble(stream: Stream, contents: Contents, assemblies: list[tuple[Chunked, Any]]) -> list[torch.Tensor]:
    if not assemblies:
        return []
    # Imported here because torch's planners take a second to load, and most checkpoints have no shards.
    from stepsafe.storage.resharding import assemble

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
        self._chunks: set[int] = set()
        self.assemblies: list[tuple[Chunked, Any]] = []
        self.tensors: set[int] = set()
        self.blobs: set[int] = set()
        self.targets: dict[int, torch.Tensor] = {}
        self.matched: set[int] = set()
        self.mismatches: list[str] = []

    def tensor(self, index: int, target: Any, path: str) -> None:
        self._use(index, self._chunks if _is_sharded(target) else self.tensors)
        if self._fits(target, TORCH_DTYPES[self._table[index].dtype], self._table[index].shape, path):
            if _is_sharded(target):
                self.assemblies.append((whole(self._contents, index), target))
            else:
                self.targets[index] = target

    def shards(self, dtype: torch.dtype, shape: list[int], chunks: _Chunks, target: Any, path: str) -> None:
        for offsets, index in chunks:
            self._use(index, self._chunks)
            bounds = zip(offsets, self._table[index].shape, shape, strict=True)
            if self._table[index].base is not None and self._table[index].size > self._table[index].extent:
                raise ValueError(f"a chunk of {path} repeats its elements")
            if not all(0 <= start <= start + size <= end for start, size, end in bounds):
                raise ValueError(f"a chunk of {path} lies outside it")
        if sum(math.prod(self._table[index].shape) for _, index in chunks) != math.prod(shape):
            raise ValueError(f"the chunks of {path} do not add up to it")
        self._fits(target, dtype, tuple(shape), path)
        self.assemblies.append((Chunked(dtype, torch.Size(shape), chunks), target))

    def blob(self, index: int) -> None:
        self._use(index, self.blobs)
        if self._table[index].size > self._table[index].extent:
            raise ValueError("an array repeats its elements")

    def _use(self, index: int, uses: set[int]) -> None:
        # Once each, or a small tree could ask for any number of copies.
        known = type(index) is int and 0 <= index < len(self._table)
        if not known or index in self.tensors or index in self.blobs or index in self._chunks:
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
            return torch.empty(self._table[index].shape, dtype=TORCH_DTYPES[self._table[index].dtype], device="meta")
        return next(self._assembled) if _is_sharded(target) else self._loaded[index]

    def shards(self, dtype: torch.dtype, shape: list[int], chunks: _Chunks, target: Any, path: str) -> torch.Tensor:
        if self._outline:
            return torch.empty(shape, dtype=dtype, device="meta")
        return next(self._assembled)

    def blob(self, index: int) -> np.ndarray[Any, Any]:
        return self._loaded[index].reshape(-1).contiguous().view(torch.uint8).numpy()


def _tensors_in(state: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if _is_target(state):
        yield path or "the tensor", state
    elif isinstance(state, Mapping | list | tuple) and depth < DEEPEST:
        for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _tensors_in(item, child_path(path, key), depth + 1)
