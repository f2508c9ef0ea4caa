"""A state laid out as data files. Nothing here copies a tensor."""

from __future__ import annotations

import itertools
import json
import math
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.manifest import (
    DTYPES,
    FULL_FILE,
    LARGEST_FILE,
    SPARSEST_LAYOUT,
    Attachment,
    StoredTensor,
    is_view_path,
    overlaps_itself,
    span,
)
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.tensors.tree import DTYPE_NAMES, Flattened

_WIDEST_ELEMENT = 16
_LONGEST_NAME = 300
_SMALLEST_DEALT = 4 << 10

_ALIGNMENT = 64
_HEADER_ALLOWANCE = 128


@dataclass(frozen=True)
class Snapshot:
    """The state at one step, checked and laid out. Its tensors are still the caller's."""

    tree: Any
    attachments: dict[str, Attachment]
    sources: list[torch.Tensor]
    """The tensor to copy for each row of the layout's table."""
    layout: Layout

    @staticmethod
    def of(
        state: Any,
        frozen: Iterable[torch.Tensor] = (),
        views: Mapping[str, bytes] | None = None,
        layout: Layout | None = None,
        replicated: Iterable[torch.Tensor] = (),
        ranks: int = 1,
    ) -> Snapshot:
        """`layout` is an earlier snapshot's. It is used again if it still fits, which is much quicker.

        Each of the `ranks` gets a portion of the `replicated` tensors to write, and this snapshot holds the first.
        """
        flat, attachments = Flattened(state), {}
        for path, data in (views or {}).items():
            if not is_view_path(path):
                raise BadInput(f"{path!r} cannot be a view. Use a path inside the job, such as outputs/00000.png.")
            attachments[path] = Attachment(flat.add_bytes(data, path), digest(data))
        declared = {(tensor.data_ptr(), tensor.nbytes) for tensor in frozen}
        numbered = enumerate(flat.tensors if declared else ())
        frozen_numbers = {number for number, tensor in numbered if (tensor.data_ptr(), tensor.nbytes) in declared}
        same = set(map(id, replicated))
        shared = [number for number, tensor in enumerate(flat.tensors) if id(tensor) in same] if same else []
        signature = (flat.names, _geometry(flat.tensors), frozen_numbers, shared)
        if layout is None or layout.signature != signature:
            layout = Layout(signature, TensorTable(flat.names, flat.tensors), frozen_numbers, shared, ranks)
        return Snapshot(flat.tree, attachments, layout.table.sources(flat.tensors), layout)


class Portion(NamedTuple):
    """Elements of a replicated tensor, in row-major order, that one rank writes."""

    row: int
    path: str
    start: int
    end: int


class Layout:
    """Which tensors go into which data file. Frozen tensors get files of their own, so that saves can skip them."""

    def __init__(
        self, signature: Any, table: TensorTable, frozen_numbers: set[int], replicated: Sequence[int], ranks: int
    ) -> None:
        self.signature = signature
        self.table = table
        rows = range(len(table.rows))
        frozen = {row for row in rows if frozen_numbers.issuperset(table.users.get(row, [row]))}
        self.portions = _deal(table, [row for row in replicated if row not in frozen], ranks)
        """What each rank after the first writes."""
        own = [math.prod(row.shape) for row in table.rows]
        for portion in itertools.chain.from_iterable(self.portions):
            own[portion.row] = min(own[portion.row], portion.start)
        self.frozen_files = _pack(table.rows, sorted(frozen), own)
        self.live_files = _pack(table.rows, (row for row in rows if row not in frozen), own)


def _deal(table: TensorTable, replicated: Sequence[int], ranks: int) -> list[list[Portion]]:
    """Lay the tensors end to end, and cut that into a stretch for each rank. Returns all but the first."""
    uses = Counter(table.paths)  # the other ranks find a tensor by its path
    rows = [row for row in replicated if uses[table.paths[row]] == 1 and table.rows[row].base is None]
    rows = [row for row in rows if table.rows[row].size >= _SMALLEST_DEALT]
    portions: list[list[Portion]] = [[] for _ in range(ranks)]
    stretch, before = -(-sum(table.rows[row].size for row in rows) // ranks), 0
    for row in rows:
        size, itemsize = table.rows[row].size, DTYPES[table.rows[row].dtype].itemsize
        for rank in range(before // stretch, (before + size - 1) // stretch + 1):
            start, end = (min(max(cut * stretch - before, 0), size) // itemsize for cut in (rank, rank + 1))
            portions[rank] += [Portion(row, table.paths[row], start, end)] * (start < end)
        before += size
    return portions[1:]


def _geometry(tensors: Sequence[torch.Tensor]) -> list[tuple[Any, ...]]:
    """All that `TensorTable` depends on, cheap enough to compare at every save."""
    first_user: dict[int, int] = {}
    found = []
    for index, tensor in enumerate(tensors):
        offset = int(tensor.storage_offset())
        # A lazily conjugated or negated view does not hold the values that its memory does.
        alone = tensor.is_conj() or tensor.is_neg() or not tensor.numel()
        owner = index if alone else first_user.setdefault(tensor.data_ptr() - offset * tensor.itemsize, index)
        found.append((tensor.dtype, tensor.shape, tensor.stride(), offset, -1 if alone else owner))
    return found


@dataclass(frozen=True)
class _Span:
    """Bytes of a storage that several tensors look into, and none covers."""

    farthest_user: int
    start: int
    size: int


class TensorTable:
    """The manifest's list of tensors, without their pieces. Memory that tensors alias is stored once.

    If no single tensor covers that memory, it gets a row of its own, after those of the state's tensors.
    """

    def __init__(self, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> None:
        self.paths = names
        self._taken = {"__metadata__"}  # safetensors reserves it
        self._spans: list[_Span] = []
        self.rows = [self._by_value(name, tensor) for name, tensor in zip(names, tensors, strict=True)]
        self.users: dict[int, list[int]] = {}
        groups: dict[int, list[int]] = defaultdict(list)
        for index, (*_, owner) in enumerate(_geometry(tensors)):
            if owner >= 0:
                groups[owner].append(index)
        for group in groups.values():
            if len(group) > 1 or overlaps_itself(tensors[group[0]].shape, tensors[group[0]].stride()):
                self._alias(group, tensors)

    def sources(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What to copy for each row of the table."""
        spans = []
        for each in self._spans:
            user = tensors[each.farthest_user]
            raw = torch.empty(0, dtype=torch.uint8, device=user.device)
            spans.append(raw.set_(user.untyped_storage(), each.start, (each.size,), (1,)))
        return [*tensors, *spans]

    def _by_value(self, name: str, tensor: torch.Tensor) -> StoredTensor:
        shape, stride = tuple(tensor.shape), tensor.stride()
        usual = stride == torch.empty(shape, device="meta").stride()
        keep = not overlaps_itself(shape, stride) and span(shape, stride) <= SPARSEST_LAYOUT * tensor.numel()
        return StoredTensor(
            self._unique(name), DTYPE_NAMES[tensor.dtype], shape, (), stride if keep and not usual else None
        )

    def _alias(self, group: list[int], tensors: Sequence[torch.Tensor]) -> None:
        starts = {index: int(tensors[index].storage_offset()) * tensors[index].itemsize for index in group}
        ends = {i: starts[i] + span(tensors[i].shape, tensors[i].stride()) * tensors[i].itemsize for i in group}
        start, end = min(starts.values()), max(ends.values())
        widest = max(tensors[index].itemsize for index in group)
        base = next((i for i in group if start % widest == 0 and _fills(tensors[i], starts[i], start, end)), None)
        if base is None:
            start -= start % _WIDEST_ELEMENT
            base = len(self.rows)
            self._spans.append(_Span(max(group, key=ends.__getitem__), start, end - start))
            self.rows.append(StoredTensor(self._unique(f"{self.rows[group[0]].name}:shared"), "uint8", (end - start,)))
        self.users[base] = group
        for index in group:
            if index != base:
                stride, offset = tensors[index].stride(), starts[index] - start
                self.rows[index] = replace(self.rows[index], stride=stride, base=base, offset=offset)

    def _unique(self, path: str) -> str:
        name = candidate = path.encode(errors="replace").decode()[-_LONGEST_NAME:] or "state"
        while candidate in self._taken:
            candidate = f"{name}#{len(self._taken)}" if candidate == name else f"{candidate}#"
        self._taken.add(candidate)
        return candidate


def _fills(tensor: torch.Tensor, at: int, start: int, end: int) -> bool:
    dense = span(tensor.shape, tensor.stride()) == tensor.numel() and not overlaps_itself(tensor.shape, tensor.stride())
    return dense and at == start and tensor.nbytes == end - start


class Part(NamedTuple):
    """A whole tensor, or some of its elements in row-major order. Equal parts of two saves are comparable."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


@dataclass(frozen=True)
class FilePlan:
    """One data file's worth of parts, each with its tensor's number and its offset in the file."""

    header: bytes
    parts: list[Part]
    tensors: list[int]
    offsets: list[int]
    size: int

    @staticmethod
    def of(numbered: Iterable[tuple[int, Part]]) -> FilePlan:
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
        return FilePlan(header, parts, tensors, [len(header) + offset for offset in offsets], len(header) + end)


def _pack(rows: Sequence[StoredTensor], indices: Iterable[int], own: Sequence[int]) -> list[FilePlan]:
    groups: list[list[tuple[int, Part]]] = []
    room = 0
    for index in indices:
        for part in _parts(rows[index], own[index]):
            needed = part.size + len(_entry(part, LARGEST_FILE)) + 1
            if needed > room:
                groups.append([])
                room = LARGEST_FILE - _HEADER_ALLOWANCE
            groups[-1].append((index, part))
            room -= needed
    return [FilePlan.of(group) for group in groups]


def _parts(tensor: StoredTensor, count: int) -> Iterator[Part]:
    """Of its first `count` elements."""
    itemsize = DTYPES[tensor.dtype].itemsize
    if tensor.base is not None:
        return
    if 0 < count * itemsize == tensor.size <= FULL_FILE:
        yield Part(tensor.name, tensor.dtype, tensor.shape, 0, tensor.size)
        return
    for start in range(0, count, FULL_FILE // itemsize):
        length = min(FULL_FILE // itemsize, count - start)
        yield Part(f"{tensor.name}[{start}:]", tensor.dtype, (length,), start, length * itemsize)


def _entry(part: Part, offset: int) -> str:
    known = DTYPES[part.dtype].in_safetensors
    shape = ",".join(map(str, part.shape if known else [part.size]))
    where = f"[{offset},{offset + part.size}]"
    return f'{json.dumps(part.name)}:{{"dtype":"{known or "U8"}","shape":[{shape}],"data_offsets":{where}}}'
