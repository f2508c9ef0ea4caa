"""Deleting what is no longer needed: manifests first, then their files, and nothing above the head."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stepsafe.storage import pins
from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.history import Entry, Listing, position_of
from stepsafe.storage.format.manifest import Manifest
from stepsafe.storage.format.retention import Reasons, Retention
from stepsafe.storage.stream import Stream


class _Known(NamedTuple):
    files: frozenset[str]
    metrics: Mapping[str, float]


class Collector:
    """Works from memory after one listing, so a save costs the same however many checkpoints are kept.

    The head is a checkpoint that the caller has committed and fenced, or has verified.
    """

    def __init__(self, stream: Stream, listing: Listing, head: Entry) -> None:
        self._stream = stream
        self._head = head
        self._line = listing.line(head.position)
        self._present = list(listing.entries)
        # The checkpoints that may yet expire, or that hold a place which decides whether others do.
        self._undecided = [entry for entry in listing.entries if entry <= head]
        self._known: dict[Entry, _Known | None] = {}

    def advance(self, entry: Entry, manifest: Manifest) -> None:
        """Make the writer's latest commit the head."""
        if entry != self._head:
            self._present.append(entry)
            self._undecided.append(entry)
        self._head = entry
        self._line[entry.attempt] = entry.sequence
        self._known[entry] = _Known(frozenset(manifest.contents.files), manifest.metrics)

    def sound_history(self) -> list[Entry]:
        on_line = (entry for entry in self._undecided if entry.sequence <= self._line.get(entry.attempt, -1))
        return [entry for entry in on_line if entry not in self._stream.damaged]

    def metrics(self, entry: Entry) -> Mapping[str, float]:
        known = self._know(entry)
        return known.metrics if known else {}

    def reasons(self, retention: Retention) -> Reasons:
        return {self._head: "the newest", **retention.reasons(self.sound_history(), self.metrics)}

    def expired(self, retention: Retention) -> list[Entry]:
        kept = self.reasons(retention)
        expired = [entry for entry in self._undecided if entry not in kept]
        for entry in expired:
            self._know(entry)  # raises NewerFormat: what a later release wrote is not ours to judge
        return expired

    def drop_expired(self, retention: Retention) -> set[str]:
        """Delete the expired manifests that are not pinned, and return the names of their data files."""
        names = self.forget(pins.drop_unpinned(self._stream, self.expired(retention)))
        history = self.sound_history()
        placed = {entry for places in retention.contested(history, self.metrics) for entry in places}
        settled = {entry for entry in history if retention.keeps_for_good(entry)} - placed
        self._undecided = [entry for entry in self._undecided if entry not in settled]
        self._known = {entry: self._known[entry] for entry in self._undecided if entry in self._known}
        return names

    def forget(self, dropped: Iterable[Entry]) -> set[str]:
        names: set[str] = set()
        gone = set(dropped)
        for entry in gone:
            del self._present[bisect.bisect_left(self._present, entry)]
            if known := self._known.pop(entry, None):
                names |= known.files
        self._undecided = [entry for entry in self._undecided if entry not in gone]
        return names

    def unneeded(self, names: Iterable[str]) -> list[str]:
        """The paths of those data files that no remaining manifest names."""
        return [f"{self._stream.data}/{name}" for name in sorted(names) if not self._needed(name)]

    def leftovers(self) -> list[str]:
        """The paths of all that killed attempts and collectors left behind."""
        stream = self._stream
        abandoned = [
            f"{stream.metrics}/{name}"
            for name in stream.files.list(stream.metrics)
            if (position := position_of(name))
            and position.attempt < self._head.attempt
            and position.sequence > self._line.get(position.attempt, -1)
            and self._next_in_attempt(*position) is None
        ]
        return [*self.unneeded(stream.files.list(stream.data)), *abandoned, *pins.stale_marks(stream)]

    def _needed(self, name: str) -> bool:
        written = position_of(name)
        if written is None or written > self._head.position:
            return True
        # A save shares files only with the one before it, so the manifests that name a file are an unbroken run.
        # If the next remaining one does not name it, none does.
        witness = self._next_in_attempt(*written)
        if witness is None or witness.position == written:
            return witness is not None
        known = self._know(witness)
        return known is None or name in known.files

    def _next_in_attempt(self, attempt: int, sequence: int) -> Entry | None:
        index = bisect.bisect_left(self._present, (attempt, sequence))
        return self._present[index] if index < len(self._present) and self._present[index].attempt == attempt else None

    def _know(self, entry: Entry) -> _Known | None:
        if entry not in self._known:
            try:
                manifest = self._stream.manifest(entry)
                self._known[entry] = _Known(frozenset(manifest.contents.files), manifest.metrics)
            except CorruptCheckpoint as error:
                self._stream.damaged[entry] = str(error)
                self._known[entry] = None
        return self._known[entry]
