"""Where the chunks of each tensor in a stored tree lie. A tensor that was saved whole is one chunk."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from stepsafe.storage.format.manifest import Contents
from stepsafe.storage.tensors.tree import TORCH_DTYPES
from stepsafe.storage.tree_decoding import Decoder


class Chunked(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    chunks: list[Any]
    """Pairs of offsets and a tensor's number. For a sharded tensor this is the tree's own list."""


def whole(contents: Contents, number: int) -> Chunked:
    stored = contents.tensors[number]
    return Chunked(TORCH_DTYPES[stored.dtype], torch.Size(stored.shape), [([0] * len(stored.shape), number)])


def chunks_by_path(contents: Contents) -> dict[str, Chunked]:
    finder = _Finder(contents)
    Decoder(finder).decode(contents.tree)
    return finder.found


class _Finder:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.found: dict[str, Chunked] = {}

    def tensor(self, index: int, target: Any, path: str) -> None:
        self.found.setdefault(path, whole(self._contents, index))

    def shards(self, dtype: torch.dtype, shape: list[int], chunks: list[Any], target: Any, path: str) -> None:
        self.found[path] = Chunked(dtype, torch.Size(shape), chunks)

    def blob(self, index: int) -> None:
        return None
