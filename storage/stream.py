"""One stream of checkpoints: its folders, its metric rows, and reading them with every hash checked."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from stepsafe.storage.backends.files import Bytes
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, StoreUnavailable
from stepsafe.storage.format.history import START, CheckpointId, Listing, Position, position_of
from stepsafe.storage.format.manifest import Contents, DataFile, Manifest
from stepsafe.storage.format.sealed import digest, read_sealed, seal
from stepsafe.storage.job import Identity, Job

logger = logging.getLogger(__name__)
T = TypeVar("T")

MAIN = "main"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
_MOST_RESTARTS = 100
_MOST_LISTED = 10
Row = dict[str, Any]
_READERS = 8


class Stream:
    def __init__(self, job: Job, identity: Identity, name: str = MAIN) -> None:
        if not _NAME.fullmatch(name):
            raise BadInput(f"{name!r} cannot name a stream. Use letters, digits, '-' and '_'.")
        self.job = job
        self.identity = identity
        self.files = job.files
        self.name = name
        self.label = job.url if name == MAIN else f"{job.url} ({name})"
        folder = f"{identity.folder}/streams/{name}"
        self.claims = f"{folder}/attempts"
        self.manifests = f"{folder}/manifests"
        self.data = f"{folder}/data"
        self.metrics = f"{folder}/metrics"
        self.pins = f"{folder}/pins"
        self.damaged: dict[CheckpointId, str] = {}

    def listing(self) -> Listing:
        return Listing.parse(self.files.list(self.manifests))

    def manifest_path(self, entry: CheckpointId) -> str:
        return f"{self.manifests}/{entry.name}"

    def manifest(self, entry: CheckpointId) -> Manifest:
        path = self.manifest_path(entry)
        where = self.files.locate(path)
        try:
            manifest = Manifest.from_json(read_sealed(self.files, path), where)
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{where} is missing") from None
        if (manifest.position, manifest.step) != (entry.position.name, entry.step):
            raise CorruptCheckpoint(f"{where} holds another checkpoint's manifest")
        return manifest

    def data_file(self, name: str, expected: DataFile, buffer: memoryview | None = None) -> Bytes:
        path, limit = f"{self.data}/{name}", expected.size + 1
        try:
            data = self.files.read(path, limit) if buffer is None else self.files.read_into(path, buffer, limit)
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{self.files.locate(path)} is missing") from None
        if len(data) != expected.size:
            raise CorruptCheckpoint(f"{self.files.locate(path)} does not have its {expected.size} bytes")
        if digest(data) != expected.xxh3:
            raise CorruptCheckpoint(f"{self.files.locate(path)} does not match its hash")
        return data

    def verify(self, entry: CheckpointId) -> Manifest:
        manifest = self.manifest(entry)
        for name, expected in manifest.contents.files.items():
            self.data_file(name, expected)
        return manifest

    def publish_views(self, contents: Contents, paths: Iterable[str] | None = None) -> None:
        """Make a checkpoint's views again from the bytes that it holds."""
        wanted = contents.attachments if paths is None else paths
        pieces = {path: contents.tensors[contents.attachments[path].tensor].pieces for path in wanted}
        names = {piece.file for each in pieces.values() for piece in each}
        data = {name: self.data_file(name, contents.files[name]) for name in names}
        for path, each in pieces.items():
            self.files.publish(path, b"".join(data[p.file][p.offset : p.offset + p.size] for p in each))

    def newest(self, read: Callable[[CheckpointId], T], step: int | None = None) -> T | None:
        """Read the newest checkpoint that verifies, or the given step, which never falls back."""
        listing, failed = self.listing(), set[CheckpointId]()
        for _ in range(_MOST_RESTARTS + len(listing.entries)):
            history = listing.history()
            if step is not None:
                entry = self.find(history, step)
            elif untried := [entry for entry in history if entry not in failed]:
                entry = untried[-1]
            else:
                self._refuse_unless_new(listing)
                return None
            try:
                result = read(entry)
            except CorruptCheckpoint as error:
                listing = self.listing()
                # Manifests are collected before their files, so one that is still listed is really damaged.
                if entry in listing.entries:
                    failed.add(entry)
                    self._found_damage(entry, error, fall_back=step is None)
            else:
                self.damaged.pop(entry, None)
                return result
        raise StoreUnavailable(f"The checkpoints of {self.label} are replaced faster than they can be read. Pin one.")

    def find(self, history: list[CheckpointId], step: int) -> CheckpointId:
        for entry in reversed(history):
            if entry.step == step:
                return entry
        steps = sorted({entry.step for entry in history})
        kept = ", ".join(["..."] * (len(steps) > _MOST_LISTED) + [str(each) for each in steps[-_MOST_LISTED:]])
        raise BadInput(f"{self.label} has no checkpoint at step {step}. Steps kept: {kept or 'none'}.")

    def _found_damage(self, entry: CheckpointId, error: CorruptCheckpoint, fall_back: bool) -> None:
        self.damaged[entry] = str(error)
        if not fall_back:
            raise CorruptCheckpoint(f"Step {entry.step} of {self.label} is damaged: {error}. Choose another step.")
        logger.warning(f"Skipping step {entry.step} of {self.label}, which is damaged: {error}.")

    def _refuse_unless_new(self, listing: Listing) -> None:
        if not listing.entries and all(parent == START for parent in listing.parents.values()):
            return
        newest = self.damaged[listing.entries[-1]] if listing.entries else "its manifests are gone"
        raise CorruptCheckpoint(
            f"No checkpoint of {self.label} verifies; of the newest, {newest}. Restore the files from a copy, "
            "or remove the job with `stepsafe rm` to start again."
        )


def write_segment(stream: Stream, position: Position, previous: str | None, rows: list[Row]) -> str:
    name = f"{position.name}.json"
    stream.files.publish(f"{stream.metrics}/{name}", seal({"previous": previous, "rows": rows}))
    return name


def segment_names(stream: Stream, head: CheckpointId) -> list[str]:
    """The segments committed on the way to a checkpoint. One listing finds them, so they can be read side by side."""
    line = stream.listing().line(head.position)
    found = {position: name for name in stream.files.list(stream.metrics) if (position := position_of(name))}
    return [found[each] for each in sorted(found) if each.sequence <= line.get(each.claim_number, -1)]


def read_log(stream: Stream, head: CheckpointId) -> list[Row]:
    """Lost rows get a warning and no more: weights are worth more than the curve that led to them."""
    rows, problems = check_log(stream, head)
    for problem in problems:
        logger.warning(f"The metrics of {stream.label} have a gap: {problem}.")
    return rows


def check_log(stream: Stream, head: CheckpointId) -> tuple[list[Row], list[str]]:
    problems: list[str] = []

    def read(name: str) -> dict[str, Any]:
        path = f"{stream.metrics}/{name}"
        try:
            segment = read_sealed(stream.files, path)
            if isinstance(segment.get("rows"), list) and isinstance(segment.get("previous"), str | None):
                return segment
            problems.append(f"{stream.files.locate(path)} is malformed")
        except (CorruptCheckpoint, FileNotFoundError) as error:
            problems.append(str(error))
        return {"rows": []}

    names = segment_names(stream, head)
    with ThreadPoolExecutor(_READERS) as readers:
        segments = list(readers.map(read, names))
    linked = {segment.get("previous") for segment in segments}
    try:
        linked.add(stream.manifest(head).log)
    except CorruptCheckpoint:
        logger.debug("The head's manifest is gone or damaged; that is reported where it is loaded.")
    missing = sorted(name for name in linked - set(names) if name is not None)
    problems.extend(f"{stream.files.locate(stream.metrics)}/{name} is missing" for name in missing)
    return list(itertools.chain.from_iterable(segment["rows"] for segment in segments)), problems
