"""The job's files for people: outputs, their index and a contact sheet. All can be made again with no model."""

from __future__ import annotations

import hashlib
import io
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from PIL import Image, ImageOps

from stepsafe.storage.errors import CorruptCheckpoint, JobFailed
from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import Job
from stepsafe.storage.status import Done, batch_stream, batch_summary, done_batches, unmark_done
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks import media
from stepsafe.tasks.generation.plan import Batch, Item
from stepsafe.tasks.media import grid_png

_DEFAULT_FPS = 16
_RATE_NAMES = ("output_sampling_rate", "sampling_rate", "sample_rate")

logger = logging.getLogger(__name__)

INDEX = "outputs/index.jsonl"
CONTACT_SHEET = "samples/contact-sheet.png"
_MOST_TILES = 64
_LARGEST_TILE = 256

Row = dict[str, Any]


def files_of(pipeline: Any, output: Any, arguments: Mapping[str, Any], batch: Batch, fps: float | None) -> list[Any]:
    """The name and the bytes of each item's file."""
    images, videos = _field(output, arguments, "images"), _field(output, arguments, "frames", "videos", "video")
    sounds = _field(output, arguments, "audios", "audio", "sound")
    main = next((each for each in (videos, images, sounds) if each is not None), None)
    if main is None:
        raise JobFailed(
            f"{type(pipeline).__name__} returned no images, frames or audio, so there is no file to write. "
            "Use stepsafe.resumable for other kinds of output."
        )
    if len(main) != len(batch.items):
        raise JobFailed(f"The pipeline made {len(main)} outputs for {len(batch.items)} items. Use batch_size: 1.")
    if not all(media.is_finite(each) for each in (main, sounds) if each is not None):
        raise media.Overflow(f"{type(pipeline).__name__} returned values that are not finite (NaN or infinity)")
    fps = fps or arguments.get("frame_rate") or arguments.get("fps") or getattr(pipeline, "fps", None) or _DEFAULT_FPS
    files = []
    for position, item in enumerate(batch.items):
        sound = None if sounds is None else media.Sound(sounds[position], _sampling_rate(pipeline, output))
        if videos is not None:
            suffix, data = "mp4", media.mp4(videos[position], fps, sound)
        elif sound is not None:
            suffix, data = "wav", media.wav(sound)
        else:
            suffix, data = "png", media.png(images[position], _png_text(item))
        files.append((f"{item['index']:05d}.{suffix}", data))
    return files


def index_row(item: Item, batch: Batch, name: str, data: bytes, inexact: bool) -> dict[str, Any]:
    facts = {"batch": batch.number, "bytes": len(data), "hash": f"sha256:{hashlib.sha256(data).hexdigest()}"}
    return {"index": item["index"], "file": name, **item, **facts, **({"inexact": True} if inexact else {})}


def _png_text(item: Item) -> dict[str, str]:
    return {key: str(item[key]) for key in ("prompt", "negative_prompt", "seed") if item.get(key) is not None}


def _field(output: Any, arguments: Mapping[str, Any], *names: str) -> Any:
    """The first of these fields that the output has. A modular pipeline returns its inputs too; they are skipped."""
    return next(
        (value for name in names if (value := getattr(output, name, None)) is not None and name not in arguments), None
    )


def _sampling_rate(pipeline: Any, output: Any) -> int:
    models = [getattr(pipeline, name, None) for name in ("vocoder", "audio_vae", "sound_tokenizer", "vae", "unet")]
    for holder in (output, *(getattr(model, "config", None) for model in models), pipeline):
        for name in _RATE_NAMES:
            if isinstance(rate := getattr(holder, name, None), int):
                return rate
    raise JobFailed(f"{type(pipeline).__name__} does not say at what rate its sound plays. Set its `sampling_rate`.")


class Outputs:
    """The finished batches. Their rows are read from the index, so that a resume needs no request for each batch."""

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
        """Publish a grid of the first items. Returns False if there are no pictures or videos."""
        names = [row["file"] for row in self._in_order() if not row["file"].endswith(".wav")][:_MOST_TILES]
        folder, _, name = CONTACT_SHEET.partition("/")
        if names and (self._changed_sheet or name not in self._job.files.list(folder)):
            self._job.files.publish(CONTACT_SHEET, grid_png(self._tiles(names)))
            self._changed_sheet = False
        return bool(names)

    def _in_order(self) -> list[Row]:
        return sorted((row for rows in list(self.rows.values()) for row in rows), key=lambda row: row["index"])

    def _publish_again(self, stream: str, done: Done) -> None:
        checkpoints = CheckpointStore(self._job, stream=stream)
        history = checkpoints.history()
        if not history or not history[-1].final:
            raise CorruptCheckpoint(f"An output of {stream} is missing from {self._job.url}, and so is its checkpoint")
        checkpoints.publish_views(history[-1])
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
