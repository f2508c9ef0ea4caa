"""Claiming a stream, and turning written data files into checkpoints: branch, commit, fence, publish, collect."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

from stepsafe.storage.collector import Collector
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, NewerFormat, StoreError, Superseded
from stepsafe.storage.format.bundles import FILES_IN_A_BUNDLE
from stepsafe.storage.format.history import START, CheckpointId, marker_name
from stepsafe.storage.format.manifest import Contents, Manifest
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.format.sealed import read_sealed, seal, unseal
from stepsafe.storage.metric_log import Row, bundle_segments, write_segment
from stepsafe.storage.stream import Stream

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    """The numbered right to write one stream. A higher one fences every lower one."""

    stream: Stream
    number: int
    is_of_new_stream: bool = False
    """Nothing came before it, so its writer has nothing to list, and needs no marker."""

    @staticmethod
    def take(
        stream: Stream, above: int = 0, attempt: int | None = None, leave_it: Callable[[int], bool] = lambda _: False
    ) -> Claim:
        """Take the next number after every stored claim, and after `above`.

        Raises Superseded instead if `leave_it` says so of the highest number.
        """
        while True:
            number = max([above, *stream.claim_numbers()]) + 1
            if number > 1 and leave_it(number - 1):
                raise Superseded(f"Another attempt is at work on {stream.label}.")
            if _create_claim(stream, number, attempt):
                return Claim(stream, number)

    @staticmethod
    def first(stream: Stream, attempt: int) -> Claim | None:
        """In one request, for a stream that the caller has seen to be absent. None if another was quicker."""
        return Claim(stream, 1, is_of_new_stream=True) if _create_claim(stream, 1, attempt) else None

    def fence(self) -> None:
        """Raise Superseded unless this is still the highest claim on the same job."""
        stream = self.stream
        if max(stream.claim_numbers(), default=0) > self.number:
            raise Superseded(f"A newer attempt has taken over {stream.label}, so this one has stopped.")
        if mirror := stream.job.taken_over_at:
            raise Superseded(
                f"An attempt on another store has taken over {stream.label} by way of the mirror {mirror}, "
                "so this one has stopped."
            )
        stream.job.ensure_is(stream.identity)


def _create_claim(stream: Stream, number: int, attempt: int | None) -> bool:
    path = stream.claim_path(number)
    data = seal({"nonce": os.urandom(16).hex(), **({"attempt": attempt} if attempt else {})})
    if is_ours := stream.files.create(path, data):
        stream.files.check_fencing(path, data)
    return is_ours


def holder_of(stream: Stream, number: int) -> int | None:
    """The number of the attempt that made a claim, if the claim names one."""
    try:
        return read_sealed(stream.files, stream.claim_path(number)).get("attempt")
    except (FileNotFoundError, CorruptCheckpoint):
        return None


def nonce_of(claim: bytes, where: str) -> str | None:
    """What tells two claims of one number apart. None for a claim that `verify --repair` has made again."""
    if re.fullmatch(rb"[0-9a-f]{32}", claim):  # as format 1 wrote it
        return claim.decode()
    return unseal(claim, where).get("nonce")


@dataclass(frozen=True)
class SaveRequest:
    """All of a save but its state, copied when `save` was called."""

    entry: CheckpointId
    metrics: dict[str, float]
    metadata: dict[str, Any]
    environment: dict[str, Any]
    rows: list[Row]
    views: dict[str, bytes]


class Committer:
    """Used by one thread, one commit after another."""

    def __init__(self, claim: Claim, retention: Retention) -> None:
        self._claim = claim
        self._stream = claim.stream
        self._retention = retention
        self._head: CheckpointId | None = None
        self._log: str | None = None
        self._collector: Collector | None = None
        self._unnamed: set[str] = set()
        self._swept = claim.number == 1
        # Short attempts must not each leave their segments loose, so a later claim bundles at its first one.
        self._segments_until_bundling = FILES_IN_A_BUNDLE if claim.number == 1 else 1

    def branch(self, history: list[CheckpointId]) -> None:
        """Record what this claim goes on from: the newest of `history` that is not known to be damaged."""
        if self._claim.is_of_new_stream:
            return
        for entry in reversed(history):
            if entry not in self._stream.damaged:
                try:
                    self._head, self._log = entry, self._stream.manifest(entry).log
                    break
                except CorruptCheckpoint as error:
                    self._stream.damaged[entry] = str(error)
        marker = marker_name(self._claim.number, self._head.position if self._head else START)
        self._stream.files.publish(f"{self._stream.manifests}/{marker}", marker.encode())

    def commit(self, request: SaveRequest, contents: Contents) -> Manifest:
        stream, entry = self._stream, request.entry
        self._check_views(request)
        if request.rows:
            self._log = write_segment(stream, entry.position, self._log, request.rows)
            self._segments_until_bundling -= 1
        manifest = Manifest(
            step=entry.step,
            position=entry.position.name,
            parent=self._head.name if self._head else None,
            created=datetime.now(UTC).isoformat(),
            metrics=request.metrics,
            metadata=request.metadata,
            environment=request.environment,
            retention=self._retention,
            log=self._log,
            contents=contents,
        )
        if not stream.files.create(stream.manifest_path(entry), manifest.to_bytes(), before_retry=self._claim.fence):
            raise Superseded(f"Another process writes to {stream.label} under this claim's number, so it has stopped.")
        self._claim.fence()
        self._head = entry
        for path, data in request.views.items():
            stream.files.publish(path, data)
        return manifest

    def _check_views(self, request: SaveRequest) -> None:
        """Refuse views that cannot be written. They are published after the commit, and again by every resume."""
        refusal = (
            f"Step {request.entry.step} of {self._stream.label} was not saved, because of a file that it publishes"
        )
        for path in request.views:
            for folder in map(str, PurePosixPath(path).parents):
                if folder in request.views:
                    raise BadInput(
                        f'{refusal}. "{folder}" cannot be both a file and the folder of "{path}". Rename one.'
                    )
            try:
                self._stream.files.check_path(path)
            except StoreError as error:
                raise BadInput(f"{refusal}. {error}") from error

    def expire(self, entry: CheckpointId, manifest: Manifest, retention: Retention | None = None) -> None:
        """Delete the manifests that this commit has made needless. Their files wait for `tidy`."""
        if retention is not None:
            self._collector = None  # it no longer judges the checkpoints that the usual retention keeps for good
        retention = retention or self._retention
        if retention.keeps_everything and self._swept:
            self._collector = None
            return
        try:
            self._collector = self._collector or Collector(self._stream, self._stream.listing(), entry)
            self._collector.advance(entry, manifest)
            self._unnamed |= self._collector.drop_expired(retention)
        except (StoreError, NewerFormat) as error:
            self._give_up(error)

    def tidy(self) -> None:
        try:
            if self._collector is not None:
                paths = self._collector.unneeded(self._unnamed) if self._swept else self._collector.leftovers()
                self._stream.files.delete_all(paths)
                self._unnamed, self._swept = set(), True
            if self._segments_until_bundling <= 0 and self._head is not None:
                self._segments_until_bundling = FILES_IN_A_BUNDLE
                bundle_segments(self._stream, self._head)
        except (StoreError, NewerFormat) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Warn and go on, since the save itself is durable. The next save collects from a fresh listing."""
        logger.warning(f"Old checkpoints stay for now. {error}")
        self._collector, self._swept = None, False
