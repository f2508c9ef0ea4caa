"""Copying a snapshot, and writing the copy. The caller waits only for the copy; other threads hash and write."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import torch

from stepsafe.storage.errors import JobFailed
from stepsafe.storage.format.manifest import (
    FULL_FILE,
    Contents,
    DataFile,
    Piece,
    StoredTensor,
)
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.stream import Stream
from stepsafe.storage.tensors.buffers import Buffer, DeviceCopies, Place, tensor_in
from stepsafe.storage.tensors.shards import merge_shards
from stepsafe.storage.tensors.snapshot import FilePlan, Layout, Part, Snapshot

WRITERS = 4
FROZEN_CHECK_EVERY = 25
# Keeping an old file for less than this saves little, and makes every load read the rest of it.
_LEAST_REUSED_BYTES = 256 << 10
_LEAST_REUSED_FRACTION = 1 / 16


class Deferral(Protocol):
    """Tensors that may be copied after the save has returned. tasks/agent/overlap.py implements it."""

    tensors: dict[str, torch.Tensor]

    def start(self, copy: Callable[[dict[str, torch.Tensor]], None]) -> Future[str | None]:
        """Call `copy` on another thread. The result says why the save is void, if it is."""


Defer = Callable[[Mapping[str, torch.Tensor]], Deferral]


def data_file_name(prefix: str, number: int) -> str:
    return f"{prefix}-{number:04d}.safetensors"


class Placed(NamedTuple):
    piece: Piece
    file: DataFile


class _WrittenFile(NamedTuple):
    placed: dict[Part, Placed]
    bytes_written: int = 0
    cpu_seconds: float = 0.0


@dataclass
class _Slot:
    """A data file, and the buffer that it always passes through."""

    plan: FilePlan
    buffer: Buffer
    frozen: bool
    split: bool
    """Whether it holds only a part of some tensor."""
    places: list[Place] = field(init=False)

    def __post_init__(self) -> None:
        self.places = [
            Place(number, part, tensor_in(self.buffer.bytes, part.dtype, offset, part.size).view(part.shape))
            for number, part, offset in zip(self.plan.tensors, self.plan.parts, self.plan.offsets, strict=True)
        ]


class Written(NamedTuple):
    """A state whose data files are durable, ready to be committed."""

    contents: Contents
    bytes_written: int
    cpu_seconds: float
    stall_seconds: float

    def merged(self, others: Sequence[Written]) -> Written:
        """Rank 0's, with the shards that the other ranks wrote."""
        contents = merge_shards(self.contents, [other.contents for other in others])
        return self._replace(contents=contents, bytes_written=sum(each.bytes_written for each in (self, *others)))


class Stager:
    """Writes snapshots into a stream's data folder, one at a time. It needs no claim, so every rank can have one.

    copy = stager.start(snapshot, prefix)  # on the loop's thread
    written = copy.write()                 # on any thread. It must return before the next start
    """

    def __init__(self, stream: Stream, max_staging_bytes: int | None = None) -> None:
        self.layout: Layout | None = None
        self._files = _DataFiles(stream)
        self._most_buffers = sys.maxsize if max_staging_bytes is None else max_staging_bytes // FULL_FILE
        self._buffers: list[Buffer] = []
        self._slots: list[_Slot] = []
        self._saves = 0

    def allocate(self, snapshot: Snapshot) -> None:
        for slot in self._slots_for(snapshot.layout):
            slot.buffer.touch(slot.plan.size)
            if any(snapshot.sources[index].is_cuda for index in slot.plan.tensors):
                slot.buffer.pin()

    def start(self, snapshot: Snapshot, prefix: str, final: bool = False, defer: Defer | None = None) -> Copy:
        """Return once all is copied that `defer` has not taken. The files' names will start with `prefix`."""
        check_frozen = final or self._saves % FROZEN_CHECK_EVERY == 0
        self._saves += 1
        return Copy(snapshot, self._slots_for(snapshot.layout), self._files, prefix, check_frozen, defer)

    def close(self) -> None:
        self._files.threads.shutdown(cancel_futures=True)
        for buffer in self._buffers:
            buffer.unpin()
        self._buffers, self._slots, self.layout = [], [], None

    def _slots_for(self, layout: Layout) -> list[_Slot]:
        if layout is self.layout:
            return self._slots
        plans = [*layout.frozen_files, *layout.live_files]
        # Frozen tensors are seldom copied, so they pass through a few buffers instead of keeping their own.
        count = min(self._most_buffers, max(len(layout.live_files), min(WRITERS, len(plans))))
        self._buffers += [Buffer() for _ in range(count - len(self._buffers))]
        self.layout, self._slots = layout, []
        for number, plan in enumerate(plans):
            pairs = zip(plan.tensors, plan.parts, strict=True)
            split = any(layout.table.rows[index].size != part.size for index, part in pairs)
            self._slots.append(_Slot(plan, self._buffers[number % count], number < len(layout.frozen_files), split))
        return self._slots


class Copy:
    """A snapshot's bytes in staging memory. It keeps none of the caller's tensors."""

    def __init__(
        self,
        snapshot: Snapshot,
        slots: list[_Slot],
        files: _DataFiles,
        prefix: str,
        check_frozen: bool,
        defer: Defer | None,
    ) -> None:
        self._tree, self._attachments, self._layout = snapshot.tree, snapshot.attachments, snapshot.layout
        self._files = files
        self._device = DeviceCopies(snapshot.sources)
        self._placed: dict[Part, Placed] = {}
        self._filled: dict[Buffer, tuple[_Slot, str]] = {}
        self._busy: dict[Buffer, Future[_WrittenFile]] = {}
        self._writes: list[Future[_WrittenFile]] = []
        self._late_cpu_seconds = 0.0
        needed: dict[str, _Slot] = {}
        for number, slot in enumerate(slots):
            if slot.frozen and not check_frozen and all(part in files.previous for part in slot.plan.parts):
                self._placed.update({part: files.previous[part] for part in slot.plan.parts})
            else:
                needed[data_file_name(prefix, number)] = slot
        offered = self._deferrable(list(needed.values())) if defer else {}
        deferral = defer({name: snapshot.sources[number] for name, number in offered.items()}) if defer else None
        late = {offered[name] for name in deferral.tensors} if deferral else set()
        with torch.no_grad():
            for name, slot in needed.items():
                self._fill(slot, name, [each for each in slot.places if each.number not in late])
        self._device.finish()
        self._late = deferral.start(partial(self._fill_late, list(needed.values()), offered)) if deferral else None

    def why_void(self) -> str | None:
        """Wait for what is copied late. Returns why the copy must not be written, if it must not."""
        return self._late.result() if self._late else None

    def abandon(self) -> None:
        """In place of `write`. The buffers are free once it returns."""
        self._device.wait()
        wait(self._writes)

    def write(self) -> Written:
        """Hash the copy, write what the previous save does not hold, and return once that is durable."""
        self._start_writes()
        # After one failure the rest would only fail too, each taking its time about it.
        for write in wait(self._writes, return_when=FIRST_EXCEPTION).not_done:
            write.cancel()
        wait(self._writes)
        written = [write.result() for write in self._writes]  # they start in order, so a failure comes first
        if size := sum(each.bytes_written for each in written):
            self._files.stream.files.sync(self._files.stream.data)
        for each in written:
            self._placed.update(each.placed)
        self._files.previous = self._placed
        cpu_seconds = self._late_cpu_seconds + sum(each.cpu_seconds for each in written)
        return Written(self._contents(), size, cpu_seconds, self._device.stall_seconds())

    def _deferrable(self, slots: list[_Slot]) -> dict[str, int]:
        """Tensors' numbers by name. None if buffers take turns, since the loop would then wait for the store."""
        if len({slot.buffer for slot in slots}) < len(slots):
            return {}
        rows = self._layout.table.rows
        return {rows[number].name: number for slot in slots for number in slot.plan.tensors}

    def _fill_late(self, slots: list[_Slot], numbers: dict[str, int], tensors: dict[str, torch.Tensor]) -> None:
        began, sources = time.thread_time(), {numbers[name]: tensor for name, tensor in tensors.items()}
        device = DeviceCopies(sources)
        for slot in slots:
            device.fill(slot.buffer, [each for each in slot.places if each.number in sources], slot.split)
        device.wait()
        self._late_cpu_seconds = time.thread_time() - began

    def _fill(self, slot: _Slot, name: str, places: list[Place]) -> None:
        # Writers compete with the copy for cores and memory, so they start early only to free a buffer.
        if slot.buffer in self._filled:
            self._start_writes()
        if slot.buffer in self._busy:
            self._busy.pop(slot.buffer).result()
        self._device.fill(slot.buffer, places, slot.split)
        self._filled[slot.buffer] = slot, name

    def _start_writes(self) -> None:
        self._device.wait()
        for slot, name in self._filled.values():
            self._writes.append(self._files.threads.submit(self._files.write, slot, name))
            self._busy[slot.buffer] = self._writes[-1]
        self._filled.clear()

    def _contents(self) -> Contents:
        rows = self._layout.table.rows
        pieces: list[list[Piece]] = [[] for _ in rows]
        for plan in (*self._layout.frozen_files, *self._layout.live_files):
            for index, part in zip(plan.tensors, plan.parts, strict=True):
                pieces[index].append(self._placed[part].piece)
        tensors = [
            StoredTensor(row.name, row.dtype, row.shape, tuple(its), row.stride, row.base, row.offset)
            for row, its in zip(rows, pieces, strict=True)
        ]
        files = dict(sorted({each.piece.file: each.file for each in self._placed.values()}.items()))
        return Contents(self._tree, tensors, files, self._attachments)


class _DataFiles:
    """Writes filled buffers as data files, leaving out the parts that the previous save holds."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.threads = ThreadPoolExecutor(WRITERS, "stepsafe-write")
        self.previous: dict[Part, Placed] = {}

    def write(self, slot: _Slot, name: str) -> _WrittenFile:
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
        self.stream.files.write(f"{self.stream.data}/{name}", data[: plan.size])
        for part, offset in zip(plan.parts, plan.offsets, strict=True):
            placed[part] = Placed(Piece(name, offset, part.size, hashes[part]), file)
        return _WrittenFile(placed, plan.size, time.thread_time() - began)

    def _reusable(self, hashes: dict[Part, str], frozen: bool) -> dict[Part, Placed]:
        """The parts that the previous save holds already."""
        known = {part: self.previous[part] for part in hashes if part in self.previous}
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
