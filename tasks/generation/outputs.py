"""The files that a job has made. Each is stored once, and its batch's `done` record holds its size and hash."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from stepsafe.storage.errors import CorruptCheckpoint, some
from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import RECEIPTS, Job
from stepsafe.storage.status import SIDE_STREAM_SUFFIX, WITHDRAWN, Done, batch_summary, done_batches, unmark_done
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks.generation.batches import Batch
from stepsafe.tasks.generation.items import Item, id_of
from stepsafe.tasks.generation.plan import Plan

logger = logging.getLogger(__name__)

FOLDER = "outputs"
INDEX = f"{FOLDER}/index.jsonl"
DAMAGED = "damaged"
"""The record in which `verify` names the files that the next run must look at."""
AT_ONCE = 8

_CLEARED = "cleared"
_SUFFIXES = ("png", "jpg", "webp", "mp4", "wav")

Row = dict[str, Any]
"""An item, and the facts of its file."""


class File(NamedTuple):
    name: str
    size: int
    hash: str
    inexact: bool = False

    @classmethod
    def of(cls, name: str, data: bytes, inexact: bool = False) -> File:
        return cls(name, len(data), f"sha256:{hashlib.sha256(data).hexdigest()}", inexact)

    def row(self, item: Item, batch: Batch) -> Row:
        facts = {"batch": batch.number, "bytes": self.size, "hash": self.hash}
        return {
            "index": item["index"],
            "file": self.name,
            **item,
            **facts,
            **({"inexact": True} if self.inexact else {}),
        }


def write_outputs(job: Job, files: Sequence[tuple[str, bytes]], ensure_current: Callable[[], None]) -> None:
    """Only an attempt that is still current may replace a file, or one that woke late could bring an old row back."""

    def write(file: tuple[str, bytes]) -> None:
        if not job.files.create(path := f"{FOLDER}/{file[0]}", file[1]):
            ensure_current()
            job.files.publish(path, file[1])

    with ThreadPoolExecutor(AT_ONCE, "stepsafe-outputs") as writers:
        list(writers.map(write, files))


def read_sound(job: Job, row: Row) -> bytes | None:
    """The file's bytes, if it is there and has its hash."""
    with suppress(FileNotFoundError):
        if File.of("", data := job.files.read(f"{FOLDER}/{row['file']}")).hash == row["hash"]:
            return data
    return None


def live_rows(batch: Batch, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if id_of(row) not in batch.retired]


def restore_copies(job: Job, stream: str, rows: Collection[Row]) -> bool:
    """Put files back from the copies that release 0.1 kept in a batch's last checkpoint. False if it has none."""
    checkpoints, paths = CheckpointStore(job, stream=stream), [f"{FOLDER}/{row['file']}" for row in rows]
    with suppress(CorruptCheckpoint):
        for final in checkpoints.history()[-1:]:
            if set(paths) <= (contents := checkpoints.manifest(final).contents).attachments.keys():
                checkpoints.stream().publish_views(contents, paths)
                return True
    return False


class Outputs:
    """The rows of the plan's finished batches, by stream. The index spares a request for each batch."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self.plan = job, plan
        self.rows: dict[str, list[Row]] = {}
        self.steps: dict[str, int] = {}
        self.has_cleared = False
        self.index = b""
        """As it was found."""
        with suppress(FileNotFoundError):
            self.index = job.files.read(INDEX)
        self._indexed = _files_in(self.index)

    @property
    def pending(self) -> list[Batch]:
        return [batch for batch in self.plan.batches.values() if batch.stream not in self.rows]

    def add(self, stream: str, steps: int, rows: list[Row]) -> None:
        self.rows[stream], self.steps[stream] = rows, steps

    def refresh(self) -> None:
        """Take in the batches that have finished since the last look. One that has lost a file is pending again."""
        done = done_batches(self.job)
        if not (new := [batch for batch in self.pending if batch.stream in done]):
            return
        sizes, suspects = self.job.files.list(FOLDER), set(self.job.records.get_or_ignore(DAMAGED) or ())
        for batch, rows in zip(new, self._rows_of(new, done), strict=True):
            lost = [
                row
                for row in rows or ()
                if sizes.get(row["file"]) != row["bytes"] or (row["file"] in suspects and not read_sound(self.job, row))
            ]
            if rows is not None and (not lost or restore_copies(self.job, batch.stream, lost)):
                self.add(batch.stream, done[batch.stream].steps, rows)
                continue
            what = some([row["file"] for row in lost]) or f"the record of {batch.label}"
            logger.warning("Missing or damaged in %s: %s. That batch will be generated again.", self.job.url, what)
            self.job.records.delete(f"{RECEIPTS}/{batch.stream}")
            unmark_done(self.job, batch.stream, done[batch.stream])
        if suspects:
            self.job.records.delete(DAMAGED)

    def clear_away(self, publish_views: Callable[[], None]) -> None:
        """Delete what the plan has taken out. It comes before any new batch, which may use the same names."""
        job, streams = self.job, {batch.stream for batch in self.plan.batches.values()}
        if not self.plan.removed:
            return
        cleared = job.records.get_or_ignore(_CLEARED) or 0
        if names := {name for name, record in self.plan.removed.items() if record >= cleared}:
            publish_views()  # first, so that the index never names a file that is gone
            names -= {id_of(row) for rows in self.rows.values() for row in rows}
            stale = job.files.list(FOLDER).keys() & {f"{name}.{suffix}" for name in names for suffix in _SUFFIXES}
            with ThreadPoolExecutor(AT_ONCE) as deleters:
                list(deleters.map(job.files.delete, (f"{FOLDER}/{name}" for name in stale)))
            if stale:
                job.files.sync(FOLDER)
            job.records.put(_CLEARED, self.plan.records)
            self.has_cleared = True
        job.records.update(
            WITHDRAWN, sorted({name.removesuffix(SIDE_STREAM_SUFFIX) for name in job.streams()} - streams)
        )
        for stream, done in done_batches(job).items():
            if stream not in streams:
                unmark_done(job, stream, done)

    def _rows_of(self, batches: Sequence[Batch], done: Mapping[str, Done]) -> list[list[Row] | None]:
        """None where the record is damaged."""

        def recorded(batch: Batch) -> list[Row] | None:
            with suppress(CorruptCheckpoint):
                return live_rows(batch, batch_summary(self.job, batch.stream, done[batch.stream]))
            return None

        found: dict[int, list[Row] | None] = {}
        for batch in batches:
            rows = [file.row(item, batch) for item in batch.live if (file := self._indexed.get(id_of(item)))]
            if len(rows) == len(batch.live) and json_digest(rows) == done[batch.stream].digest:
                found[batch.number] = rows
        others = [batch for batch in batches if batch.number not in found]
        with ThreadPoolExecutor(AT_ONCE) as readers:
            found |= zip((batch.number for batch in others), readers.map(recorded, others), strict=True)
        return [found[batch.number] for batch in batches]


def _files_in(index: bytes) -> dict[str, File]:
    """Whatever can be read. Each batch's rows are checked against their digest before they are believed."""
    files = {}
    for line in index.splitlines():
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            row = json.loads(line)
            files[id_of(row)] = File(row["file"], row["bytes"], row["hash"], "inexact" in row)
    return files
