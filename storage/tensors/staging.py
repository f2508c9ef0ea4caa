"""Taking a snapshot. The caller waits for one copy into reused buffers; hashing and writing happen on other threads."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from stepsafe.storage.backends.files import Files
from stepsafe.storage.errors import BadInput, JobFailed
from stepsafe.storage.format.manifest import (
    LARGEST_FILE,
    Attachment,
    Contents,
    DataFile,
    Piece,
    StoredTensor,
    is_view_path,
)
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.tensors.buffers import Buffer, DeviceCopies, tensor_in
from stepsafe.storage.tensors.shards import shards_by_path
from stepsafe.storage.tensors.snapshot import FilePlan, Part, TensorTable, geometry, pack
from stepsafe.storage.tensors.tree import Flattened

WRITERS = 4
FROZEN_CHECK_EVERY = 25
# Keeping an old file for less than this saves little, and makes every load read the rest of it.
_LEAST_REUSED_BYTES = 256 << 10
_LEAST_REUSED_FRACTION = 1 / 16


class Placed(NamedTuple):
    piece: Piece
    file: DataFile


class _WrittenFile(NamedTuple):
    placed: dict[Part, Placed]
    bytes_written: int = 0
    cpu_seconds: float = 0.0


@dataclass
class _Slot:
    """A shard, and the buffer that it always passes through."""

    plan: FilePlan
    buffer: Buffer
    frozen: bool
    windows: list[torch.Tensor] = field(init=False)
    split: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.windows = [
            tensor_in(self.buffer.bytes, part.dtype, offset, part.size).view(part.shape)
            for part, offset in zip(self.plan.parts, self.plan.offsets, strict=True)
        ]


@dataclass(frozen=True)
class Snapshot:
    """A state that can be saved. Its tensors are still the caller's."""

    tree: Any
    attachments: dict[str, Attachment]
    sources: list[torch.Tensor]


class Written(NamedTuple):
    contents: Contents
    bytes_written: int
    cpu_seconds: float


class Stager:
    """Writes states into a data folder, one at a time. It needs no claim, so every rank can have one."""

    def __init__(self, files: Files, folder: str, max_staging_bytes: int | None = None) -> None:
        self._files = files
        self._folder = folder
        self._most_buffers = sys.maxsize if max_staging_bytes is None else max_staging_bytes // LARGEST_FILE
        self._buffers: list[Buffer] = []
        self._threads = ThreadPoolExecutor(WRITERS, "stepsafe-write")
        self._signature: Any = None
        self._table = TensorTable([], [])
        self._slots: list[_Slot] = []
        self._previous: dict[Part, Placed] = {}
        self._saves = 0

    def describe(
        self, state: Any, frozen: Iterable[torch.Tensor] = (), views: Mapping[str, bytes] | None = None
    ) -> Snapshot:
        """Check a state and lay it out. A refusal here leaves the stager as it was."""
        flat, attachments = Flattened(state), {}
        for path, data in (views or {}).items():
            if not is_view_path(path):
                raise BadInput(f"{path!r} cannot be a view. Use a path inside the job, such as outputs/00000.png.")
            attachments[path] = Attachment(flat.add_bytes(data, path), digest(data))
        declared = {(tensor.data_ptr(), tensor.nbytes) for tensor in frozen}
        fixed = (
            {i for i, each in enumerate(flat.tensors) if (each.data_ptr(), each.nbytes) in declared}
            if declared
            else set()
        )
        signature = (flat.names, geometry(flat.tensors), fixed)
        if signature != self._signature:
            self._lay_out(TensorTable(flat.names, flat.tensors), fixed)
            self._signature = signature
        return Snapshot(flat.tree, attachments, self._table.sources(flat.tensors))

    def allocate(self, snapshot: Snapshot) -> None:
        for slot in self._slots:
            slot.buffer.touch(slot.plan.size)
            if any(snapshot.sources[index].is_cuda for index in slot.plan.tensors):
                slot.buffer.pin()

    def stage(self, snapshot: Snapshot, prefix: str, final: bool = False) -> Callable[[], Written]:
        """Copy the state last described. The function returned makes it durable, and must return before the next."""
        check_frozen = final or self._saves % FROZEN_CHECK_EVERY == 0
        self._saves += 1
        rows, placed = self._table.rows, {}
        copies = DeviceCopies(snapshot.sources)
        copied: list[tuple[_Slot, str]] = []
        filled: set[Buffer] = set()
        writes: list[Future[_WrittenFile]] = []
        busy: dict[Buffer, Future[_WrittenFile]] = {}

        def start_writes() -> None:
            copies.wait()
            for slot, name in copied:
                writes.append(self._threads.submit(self._write, slot, name))
                busy[slot.buffer] = writes[-1]
            copied.clear()
            filled.clear()

        with torch.no_grad():
            for number, slot in enumerate(self._slots):
                if slot.frozen and not check_frozen and all(part in self._previous for part in slot.plan.parts):
                    placed.update({part: self._previous[part] for part in slot.plan.parts})
                    continue
                # Writers compete with the copy for cores and memory, so they start early only to free a buffer.
                if slot.buffer in filled:
                    start_writes()
                if slot.buffer in busy:
                    busy.pop(slot.buffer).result()
                copies.fill(slot.buffer, slot.windows, slot.plan, slot.split)
                copied.append((slot, f"{prefix}-{number:04d}.safetensors"))
                filled.add(slot.buffer)
        copies.finish()
        tree, attachments, plans = snapshot.tree, snapshot.attachments, [slot.plan for slot in self._slots]

        def make_durable() -> Written:
            start_writes()
            # After one failure the rest would only fail too, each taking its time about it.
            for write in wait(writes, return_when=FIRST_EXCEPTION).not_done:
                write.cancel()
            wait(writes)
            written = [write.result() for write in writes]  # they start in order, so a failure comes first
            if size := sum(each.bytes_written for each in written):
                self._files.sync(self._folder)
            for each in written:
                placed.update(each.placed)
            self._previous = placed
            contents = _contents(tree, attachments, rows, plans, placed)
            return Written(contents, size, sum(each.cpu_seconds for each in written))

        return make_durable

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for buffer in self._buffers:
            buffer.unpin()
        self._buffers, self._slots, self._signature = [], [], None

    def _lay_out(self, table: TensorTable, fixed: set[int]) -> None:
        rows = range(len(table.rows))
        frozen = {row for row in rows if fixed.issuperset(table.users.get(row, [row]))}
        live_plans = pack(table.rows, (row for row in rows if row not in frozen))
        frozen_plans = pack(table.rows, sorted(frozen))
        # Frozen tensors are seldom copied, so they pass through a few buffers instead of keeping their own.
        count = min(self._most_buffers, max(len(live_plans), min(WRITERS, len(frozen_plans) + len(live_plans))))
        self._buffers += [Buffer() for _ in range(count - len(self._buffers))]
        self._table = table
        self._slots = [
            _Slot(plan, self._buffers[number % count], frozen=number < len(frozen_plans))
            for number, plan in enumerate([*frozen_plans, *live_plans])
        ]
        for slot in self._slots:
            pairs = zip(slot.plan.tensors, slot.plan.parts, strict=True)
            slot.split = any(table.rows[index].size != part.size for index, part in pairs)

    def _write(self, slot: _Slot, name: str) -> _WrittenFile:
        began = time.thread_time()
        plan, data = slot.plan, slot.buffer.bytes
        offsets = dict(zip(plan.parts, plan.offsets, strict=True))
        hashes = {part: digest(data[offset : offset + part.size]) for part, offset in offsets.items()}
        placed = self._reusable(hashes, slot.frozen)
        if len(placed) == len(plan.parts):
            return _WrittenFile(placed, 0, time.thread_time() - began)
        if placed:
            # Close the gaps in place. The header only shrinks, so every part moves towards the start.
            plan = FilePlan.of(each for each in zip(plan.tensors, plan.parts, strict=True) if each[1] not in placed)
            for part, offset in zip(plan.parts, plan.offsets, strict=True):
                slot.buffer.move(offset, offsets[part], part.size)
        data[: len(plan.header)] = plan.header
        file = DataFile(plan.size, digest(data[: plan.size]))
        self._files.write(f"{self._folder}/{name}", data[: plan.size])
        for part, offset in zip(plan.parts, plan.offsets, strict=True):
            placed[part] = Placed(Piece(name, offset, part.size, hashes[part]), file)
        return _WrittenFile(placed, plan.size, time.thread_time() - began)

    def _reusable(self, hashes: dict[Part, str], frozen: bool) -> dict[Part, Placed]:
        """The parts that the previous save holds already."""
        known = {part: self._previous[part] for part in hashes if part in self._previous}
        same = {part: old for part, old in known.items() if old.piece.xxh3 == hashes[part]}
        if frozen:
            if changed := [part.name for part in known if part not in same]:
                raise JobFailed(
                    f"{changed[0]} was declared frozen, but has changed. Checkpoints since it changed hold its old "
                    "value: remove it from `frozen`, and go back to a step from before the change."
                )
            return same
        reused: dict[str, int] = {}
        for old in same.values():
            reused[old.piece.file] = reused.get(old.piece.file, 0) + old.piece.size
        return {
            part: old
            for part, old in same.items()
            if reused[old.piece.file] >= max(_LEAST_REUSED_BYTES, _LEAST_REUSED_FRACTION * old.file.size)
        }


def _contents(
    tree: Any,
    attachments: dict[str, Attachment],
    rows: list[StoredTensor],
    plans: list[FilePlan],
    placed: dict[Part, Placed],
) -> Contents:
    pieces: list[list[Piece]] = [[] for _ in rows]
    for plan in plans:
        for index, part in zip(plan.tensors, plan.parts, strict=True):
            pieces[index].append(placed[part].piece)
    tensors = [
        StoredTensor(row.name, row.dtype, row.shape, tuple(its), row.stride, row.base, row.offset)
        for row, its in zip(rows, pieces, strict=True)
    ]
    files = dict(sorted({each.piece.file: each.file for each in placed.values()}.items()))
    return Contents(tree, tensors, files, attachments)


def merge(whole: Written, others: Sequence[Written]) -> Written:
    """Enter the other ranks' shards in rank 0's tree."""
    tensors, files = list(whole.contents.tensors), dict(whole.contents.files)
    stored = shards_by_path(whole.contents)
    for other in others:
        first = len(tensors)
        tensors += [
            each if each.base is None else replace(each, base=first + each.base) for each in other.contents.tensors
        ]
        files |= other.contents.files
        for path, theirs in shards_by_path(other.contents).items():
            if path not in stored or stored[path].shape != theirs.shape:
                raise BadInput(f"Cannot save the state: the ranks do not all have the same {path}.")
            stored[path].shards.extend([offsets, first + number] for offsets, number in theirs.shards)
    for path, each in stored.items():
        if sum(torch.Size(tensors[number].shape).numel() for _, number in each.shards) != each.shape.numel():
            raise BadInput(f"Cannot save the state: the ranks' shards of {path} do not add up to one tensor.")
    written = whole.bytes_written + sum(other.bytes_written for other in others)
    return Written(replace(whole.contents, tensors=tensors, files=files), written, whole.cpu_seconds)
