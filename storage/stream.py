"""One stream of checkpoints: its folders, and reading them with every hash checked."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stepsafe.storage.backends.files import Bytes
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, StoreError, StoreUnavailable
from stepsafe.storage.format.history import START, CheckpointId, Listing, Position, position_of
from stepsafe.storage.format.manifest import Contents, DataFile, Manifest
from stepsafe.storage.format.sealed import digest, read_sealed
from stepsafe.storage.job import RECEIPTS, RESTORE_OR_REMOVE, Identity, Job, Records

logger = logging.getLogger(__name__)
T = TypeVar("T")

MAIN = "main"
COPIERS = 4
"""Threads that check or copy whole data files, each with one in memory."""
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
_MOST_RESTARTS = 100
_MOST_LISTED = 10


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
        self._records = Records(job.files, identity.folder)
        self._checked_for_loss = False

    def listing(self) -> Listing:
        return Listing.parse(self.files.list(self.manifests))

    def claim_numbers(self) -> set[int]:
        return {int(name) for name in self.files.list(self.claims) if name.isdecimal()}

    def claim_path(self, number: int) -> str:
        return f"{self.claims}/{number:06d}"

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
        with ThreadPoolExecutor(COPIERS, "stepsafe-verify") as threads:
            list(threads.map(lambda file: len(self.data_file(*file)), manifest.contents.files.items()))
        return manifest

    def publish_views(self, contents: Contents, paths: Iterable[str] | None = None) -> None:
        """Make a checkpoint's views again from the bytes that it holds."""
        wanted = contents.attachments if paths is None else paths
        pieces = {path: contents.tensors[contents.attachments[path].tensor].pieces for path in wanted}
        names = {piece.file for each in pieces.values() for piece in each}
        data = {name: self.data_file(name, contents.files[name]) for name in names}
        for path, each in pieces.items():
            self.files.publish(path, b"".join(data[p.file][p.offset : p.offset + p.size] for p in each))

    def restore_views(self, entry: CheckpointId) -> None:
        """Publish a checkpoint's views on a resume. One that cannot be made gets a warning, and the work goes on."""
        try:
            contents = self.manifest(entry).contents
            writable = [path for path in contents.attachments if self._can_hold(path)]
            self.publish_views(contents, writable)
        except StoreUnavailable:
            raise
        except (CorruptCheckpoint, StoreError) as error:
            logger.warning(f"Some files of {self.label} cannot be made again: {str(error).rstrip('.')}.")

    def _can_hold(self, path: str) -> bool:
        try:
            self.files.check_path(path)
        except StoreError as error:
            logger.warning(f"A published file of {self.label} is left out. {error}")
            return False
        return True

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
                if step is None:
                    self.warn_of_loss(listing)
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
        if listing.entries:
            newest = self.damaged[listing.entries[-1]]
            raise CorruptCheckpoint(
                f"No checkpoint of {self.label} verifies; of the newest, {newest}. {RESTORE_OR_REMOVE}"
            )
        if self._is_lost(self._last_commit(listing), listing):
            raise CorruptCheckpoint(f"{self.label} had checkpoints, but their manifests are gone. {RESTORE_OR_REMOVE}")
        self.job.require_state(self.identity)

    def write_receipt(self, entry: CheckpointId) -> None:
        """Note outside the stream's folder that this checkpoint exists, so that its loss would be noticed."""
        if entry.position > self._receipt():
            self._records.put(f"{RECEIPTS}/{self.name}", entry.name)

    def missing_manifest(self, listing: Listing) -> str | None:
        """The path of the manifest that the receipt names, if that one is gone and nothing newer has replaced it."""
        name = self._records.get_or_ignore(f"{RECEIPTS}/{self.name}") or ""
        return f"{self.manifests}/{name}" if self._is_lost(position_of(name) or START, listing) else None

    def warn_of_loss(self, listing: Listing) -> None:
        """Say, once, if there was a newer checkpoint than any in the listing."""
        if not self._checked_for_loss and self._is_lost(last := self._last_commit(listing), listing):
            left = f"The newest one left is step {listing.entries[-1].step}" if listing.entries else "None is left"
            logger.warning(
                f"{self.label} has lost its newest checkpoint: {self.files.locate(self.manifests)}/{last.name}-* "
                f"was committed, and is missing. {left}, so the work after that must be done again."
            )
        self._checked_for_loss = True

    def _receipt(self) -> Position:
        return position_of(self._records.get_or_ignore(f"{RECEIPTS}/{self.name}") or "") or START

    def _last_commit(self, listing: Listing) -> Position:
        """The highest commit that files other than manifests are proof of."""
        # A save starts only once the one before it is committed.
        started = filter(None, map(position_of, self.files.list(self.data)))
        before = [Position(each.claim_number, each.sequence - 1) for each in started if each.sequence > 1]
        return max([self._receipt(), *listing.parents.values(), *before])

    def _is_lost(self, commit: Position, listing: Listing) -> bool:
        """The newest manifest is never collected. List again, since a live writer may have committed meanwhile."""
        return commit > listing.newest and commit > self.listing().newest
