"""The files that describe a job's outputs: the index, metadata.jsonl, the gallery and the contact sheet."""

from __future__ import annotations

import io
import json
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from PIL import Image, ImageOps

from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import Job
from stepsafe.tasks import media
from stepsafe.tasks.generation.gallery import gallery_page
from stepsafe.tasks.generation.items import Layout, id_of
from stepsafe.tasks.generation.outputs import FOLDER, INDEX, Outputs, Row, read_sound
from stepsafe.tasks.generation.plan import in_parts
from stepsafe.tasks.generation.scores import Scores

logger = logging.getLogger(__name__)

METADATA, GALLERY, CONTACT_SHEET = f"{FOLDER}/metadata.jsonl", "gallery.html", "samples/contact-sheet.png"

_LAYOUT, _SHEET = "layout", "sheet"
_OWN_KEYS = {"index", "id", "file", "prompt", "negative_prompt", "seed", "steps", "arguments", "row", "grid", "batch"}
_OWN_KEYS |= {"bytes", "hash", "inexact", "scores"}
_EVERY_SECONDS = 30
_MOST_TILES = 64
_SMALLEST_TILE, _LARGEST_TILE = 64, 256


def store_layout(job: Job, layout: Layout) -> None:
    """For `verify`, which has no job file. The names hold a digest, so one listing shows whether anything changed."""
    parts = {f"{number:06d}-{json_digest(part)}": part for number, part in enumerate(in_parts(layout.items()))}
    stored = job.records.list(_LAYOUT)
    for name in parts.keys() - stored:
        job.records.put(f"{_LAYOUT}/{name}", parts[name])
    for name in stored - parts.keys():
        job.records.delete(f"{_LAYOUT}/{name}")


def stored_layout(job: Job) -> Layout:
    parts = (job.records.get_or_ignore(f"{_LAYOUT}/{name}") for name in job.records.list(_LAYOUT))
    return {name: notes for part in parts for name, notes in part or ()}


def index_rows(rows: Iterable[Row], layout: Layout, scores: Scores) -> list[Row]:
    """In the order of the job's rows, with their notes and scores."""
    places, found = {name: place for place, name in enumerate(layout)}, []
    for row in rows:
        name = id_of(row)
        notes = {f"row_{key}" if key in _OWN_KEYS else key: value for key, value in layout.get(name, {}).items()}
        line = {"index": 0, "id": name} | row | {"index": places.get(name, row["index"])} | notes
        found.append(line | {"scores": scores.of(line) or {}})
    return sorted(found, key=lambda row: (row["index"], row["id"]))


def tables(rows: Sequence[Row]) -> dict[str, bytes]:
    captions = ({"file_name": row["file"], "text": row["prompt"] or ""} for row in rows)
    return {INDEX: as_lines(rows), METADATA: as_lines(captions)}


def as_lines(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


class Views:
    def __init__(self, outputs: Outputs, layout: Layout, scores: Scores) -> None:
        self.outputs, self.scores, self._layout = outputs, scores, layout
        self._job, self._published = outputs.job, {INDEX: outputs.index}
        self._due = time.monotonic() + _EVERY_SECONDS

    def rows(self) -> list[Row]:
        return index_rows((row for rows in list(self.outputs.rows.values()) for row in rows), self._layout, self.scores)

    def add(self, stream: str, steps: int, rows: list[Row]) -> None:
        self.outputs.add(stream, steps, rows)
        self.publish_if_due()

    def publish_if_due(self) -> None:
        """A long index is written less often, so that it never takes more than 1% of the run."""
        if (began := time.monotonic()) > self._due:
            self.publish()
            self._due = began + max(_EVERY_SECONDS, 100 * (time.monotonic() - began))

    def publish(self) -> None:
        if not (rows := self.rows()) and not self._published[INDEX]:
            return
        for path, data in (tables(rows) | {GALLERY: gallery_page(rows)}).items():
            with suppress(FileNotFoundError):
                self._published[path] = self._published.get(path) or self._job.files.read(path)
            if self._published.get(path) != data:
                self._job.files.publish(path, data)
                self._published[path] = data

    def publish_contact_sheet(self) -> bool:
        """A grid of the first items. Returns False if there are no pictures or videos."""
        rows = [row for row in self.rows() if not row["file"].endswith(".wav")][:_MOST_TILES]
        job, shown, (folder, _, name) = (
            self._job,
            json_digest([row["hash"] for row in rows]),
            CONTACT_SHEET.partition("/"),
        )
        if rows and (job.records.get_or_ignore(_SHEET) != shown or name not in job.files.list(folder)):
            tiles = list(map(self._tile, rows))
            job.files.publish(
                CONTACT_SHEET, media.grid_png([ImageOps.pad(each, tiles[0].size, color="white") for each in tiles])
            )
            job.records.put(_SHEET, shown)
        return bool(rows)

    def _tile(self, row: Row) -> Image.Image:
        """At a quarter of the side, the sheet adds at most a sixteenth to the job's size."""
        if (data := read_sound(self._job, row)) is None:
            logger.warning("%s/%s is damaged. Run `stepsafe verify`, then the job again.", FOLDER, row["file"])
            return Image.new("RGB", (_SMALLEST_TILE, _SMALLEST_TILE), "white")
        picture = media.decode_frames(data, most=1)[0] if row["file"].endswith(".mp4") else Image.open(io.BytesIO(data))
        side = min(max(max(picture.size) // 4, _SMALLEST_TILE), _LARGEST_TILE)
        picture = picture.convert("RGB")
        picture.thumbnail((side, side))
        return picture
