"""A checkpoint's data under other names, or in another job. The files are copied whole, and no tensor is built."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from stepsafe.storage.format.manifest import Contents, StoredTensor
from stepsafe.storage.stream import COPIERS, Stream
from stepsafe.storage.tensors.staging import Written, data_file_name
from stepsafe.storage.tensors.tree import Decoder, without_path


def without(contents: Contents, paths: Collection[Sequence[Any]]) -> Contents:
    """Less the values at these keys of the state, its views, and the files that only they need."""
    tree = contents.tree
    for path in paths:
        tree = without_path(tree, path)
    table = contents.tensors
    needed = _numbers_in(tree)
    needed |= {base for number in needed if (base := table[number].base) is not None}
    # The tree knows tensors by their numbers, so one that has gone leaves an empty row.
    tensors = [row if number in needed else StoredTensor("", "uint8", (0,)) for number, row in enumerate(table)]
    used = {piece.file for row in tensors for piece in row.pieces}
    return Contents(tree, tensors, {name: file for name, file in contents.files.items() if name in used})


def copy_files(source: Stream, contents: Contents, target: Stream, prefix: str) -> Written:
    """Verify them first: a store that copies by itself checks none of our hashes."""
    names = {name: data_file_name(prefix, number) for number, name in enumerate(contents.files)}

    def copy(name: str) -> None:
        path = f"{target.data}/{names[name]}"
        if not target.files.copy_on_server(source.files, f"{source.data}/{name}", path):
            target.files.write(path, source.data_file(name, contents.files[name]))

    with ThreadPoolExecutor(COPIERS, "stepsafe-copy") as threads:
        list(threads.map(copy, names))
    if names:
        target.files.sync(target.data)
    tensors = [
        replace(row, pieces=tuple(piece._replace(file=names[piece.file]) for piece in row.pieces))
        for row in contents.tensors
    ]
    files = {names[name]: file for name, file in contents.files.items()}
    return Written(replace(contents, tensors=tensors, files=files), sum(file.size for file in files.values()), 0, 0)


def _numbers_in(tree: Any) -> set[int]:
    """Of all the tensors that a tree refers to."""
    found = _Numbers()
    Decoder(found).decode(tree)
    return found.all


class _Numbers:
    def __init__(self) -> None:
        self.all: set[int] = set()

    def tensor(self, index: int, target: Any, path: str) -> None:
        self.all.add(index)

    def sharded(self, dtype: Any, shape: list[int], shards: list[Any], target: Any, path: str) -> None:
        self.all.update(number for _, number in shards)

    def blob(self, index: int) -> None:
        self.all.add(index)
