"""Laying tensors out as safetensors files of bounded size, so that a staging buffer is a file as it stands."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stepsafe.storage.dtypes import DTYPES
from stepsafe.storage.format.manifest import LARGEST_FILE, StoredTensor

_ALIGNMENT = 64
_HEADER_ALLOWANCE = 128
# Leaves room for one header entry with the longest name and shape.
_LARGEST_PART = LARGEST_FILE - (8 << 10)


class Part(NamedTuple):
    """A whole tensor, or some of its elements in row-major order. Equal parts of two saves are comparable."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


@dataclass(frozen=True)
class Shard:
    """One data file's worth of parts, each with its tensor's number and its offset in the file."""

    header: bytes
    parts: list[Part]
    tensors: list[int]
    offsets: list[int]
    size: int

    @staticmethod
    def of(numbered: Iterable[tuple[int, Part]]) -> Shard:
        # safetensors allows no gaps, so the widest elements go first and every part is aligned.
        ordered = sorted(numbered, key=lambda each: -DTYPES[each[1].dtype].itemsize)
        entries, offsets, end = [], [], 0
        for _, part in ordered:
            entries.append(_entry(part, end))
            offsets.append(end)
            end += part.size
        text = f"{{{','.join(entries)}}}".encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        header = struct.pack("<Q", len(text)) + text
        parts, tensors = [part for _, part in ordered], [index for index, _ in ordered]
        return Shard(header, parts, tensors, [len(header) + offset for offset in offsets], len(header) + end)


def pack(table: Sequence[StoredTensor], indices: Iterable[int]) -> list[Shard]:
    groups: list[list[tuple[int, Part]]] = []
    room = 0
    for index in indices:
        for part in _parts(table[index]):
            needed = part.size + len(_entry(part, LARGEST_FILE)) + 1
            if needed > room:
                groups.append([])
                room = LARGEST_FILE - _HEADER_ALLOWANCE
            groups[-1].append((index, part))
            room -= needed
    return [Shard.of(group) for group in groups]


def _parts(tensor: StoredTensor) -> Iterator[Part]:
    if tensor.base is not None or tensor.size == 0:
        return
    if tensor.size <= _LARGEST_PART:
        yield Part(tensor.name, tensor.dtype, tensor.shape, 0, tensor.size)
        return
    itemsize = DTYPES[tensor.dtype].itemsize
    for start in range(0, tensor.size, _LARGEST_PART):
        size = min(_LARGEST_PART, tensor.size - start)
        yield Part(f"{tensor.name}[{start // itemsize}:]", tensor.dtype, (size // itemsize,), start // itemsize, size)


def _entry(part: Part, offset: int) -> str:
    known = DTYPES[part.dtype].in_safetensors
    shape = ",".join(map(str, part.shape if known else [part.size]))
    where = f"[{offset},{offset + part.size}]"
    return f'{json.dumps(part.name)}:{{"dtype":"{known or "U8"}","shape":[{shape}],"data_offsets":{where}}}'
