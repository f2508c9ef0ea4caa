"""The job's files for people: outputs, their index and a contact sheet. All can be made again with no model."""

from __future__ import annotations

import io
import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from PIL import Image, ImageOps

from stepsafe.storage.batches import Done, batch_stream, batch_summary, done_batches, unmark_done
from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import Job
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks import media
from stepsafe.tasks.grid import grid_png

logger = logging.getLogger(__name__)

INDEX = "outputs/index.jsonl"
CONTACT_SHEET = "samples/contact-sheet.png"
_MOST_TILES = 64
_LARGEST_TILE = 256

Row = dict[str, Any]


class Outputs:
    """The finished batches. The index doubles as their cache, so a resume makes no request for each."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._published = b""
        with suppress(FileNotFoundError):
            self._published = job.files.read(INDEX)
        self.rows: dict[str, list[Row]] = {}
        self.steps: dict[str, int] = {}
        self._cached = _rows_by_stream(self._published)
        self._changed_sheet = False

    def refresh(self) -> None:
        """Take in the batches that have finished since the last look, and put back their files if any are missing."""
        new = {stream: done for stream, done in done_batches(self._job).items() if stream not in self.rows}
        sizes = self._job.files.list("outputs") if new else {}
        for stream, done in new.items():
            try:
                rows = self._cached.pop(stream, None)
                if json_digest(rows) != done.digest:
                    rows = batch_summary(self._job, stream, done)
                    self._changed_sheet = True
                assert rows is not None
                if any(sizes.get(row["file"]) != row["bytes"] for row in rows):
                    self._publish_again(stream, done)
                self.rows[stream], self.steps[stream] = rows, done.steps
            except CorruptCheckpoint as damage:
                logger.warning("%s. That batch will be generated again.", str(damage).rstrip("."))
                unmark_done(self._job, stream, done)

    def add(self, stream: str, steps: int, rows: list[Row]) -> None:
        self.rows[stream], self.steps[stream] = rows, steps
        self._changed_sheet = True

    def publish_index(self) -> None:
        index = index_lines(self._in_order())
        if index != self._published:
            self._job.files.publish(INDEX, index)
            self._published = index

    def publish_contact_sheet(self) -> bool:
        """Of the first items. False if there is nothing to look at."""
        names = [row["file"] for row in self._in_order() if not row["file"].endswith(".wav")][:_MOST_TILES]
        folder, _, name = CONTACT_SHEET.partition("/")
        if names and (self._changed_sheet or name not in self._job.files.list(folder)):
            self._job.files.publish(CONTACT_SHEET, grid_png(self._tiles(names)))
            self._changed_sheet = False
        return bool(names)

    def _in_order(self) -> list[Row]:
        return sorted((row for rows in list(self.rows.values()) for row in rows), key=lambda row: row["index"])

    def _publish_again(self, stream: str, done: Done) -> None:
        store = CheckpointStore(self._job, stream=stream)
        history = store.history()
        if not history or not history[-1].final:
            raise CorruptCheckpoint(f"An output of {stream} is missing from {self._job.url}, and so is its checkpoint")
        store.publish_views(history[-1])
        logger.info("Restored the outputs of %s from its checkpoint.", stream)

    def _tiles(self, names: Iterable[str]) -> list[Image.Image]:
        tiles: list[Image.Image] = []
        for name in names:
            data = self._job.files.read(f"outputs/{name}")
            try:
                picture = (
                    media.decode_frames(data, most=1)[0] if name.endswith(".mp4") else Image.open(io.BytesIO(data))
                )
                picture = picture.convert("RGB")
            except (OSError, ValueError, SyntaxError):
                logger.warning("outputs/%s is damaged. Delete it and run the job again to restore it.", name)
                picture = Image.new("RGB", (_LARGEST_TILE, _LARGEST_TILE), "white")
            picture.thumbnail((_LARGEST_TILE, _LARGEST_TILE))
            tiles.append(ImageOps.pad(picture, tiles[0].size, color="white") if tiles else picture)
        return tiles


def index_lines(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in sorted(rows, key=lambda row: row["index"])).encode()


def _rows_by_stream(index: bytes) -> dict[str, list[Row]]:
    """Whatever can be read. Each batch's rows are checked against their digest before they are believed."""
    rows = defaultdict(list)
    for line in index.splitlines():
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            row = json.loads(line)
            rows[batch_stream(row["batch"])].append(row)
    return rows
