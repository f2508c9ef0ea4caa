"""What may be deleted from a stream, and in what order: manifests first, then their files.

Pins exempt a checkpoint. A pinner writes its pin and then looks for marks. A collector writes its mark and then looks
for pins. So at least one of them sees the other.
"""

from __future__ import annotations

import bisect
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stepsafe.storage.backends import on_hub
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, StoreError, StoreFull, StoreUnavailable
from stepsafe.storage.format.history import CheckpointId, Listing, Position, position_of
from stepsafe.storage.format.manifest import Manifest
from stepsafe.storage.format.retention import Reasons, Retention
from stepsafe.storage.format.sealed import read_sealed, seal
from stepsafe.storage.job import Job
from stepsafe.storage.processes import known_dead, this_process
from stepsafe.storage.stream import Stream

_PIN, _MARK = "pin", "drop"
_HELD = "held-"


def pin(stream: Stream, entry: CheckpointId) -> str:
    """Pin a checkpoint, and return the pin's path."""
    path = _place(stream, entry, _PIN)
    marks = _placed(stream, _MARK).get(entry.position, [])
    if not all(_owner_died(stream, mark) for mark in marks) or entry not in stream.listing().entries:
        stream.files.delete(path)
        raise _collected(stream, entry)
    return path


def _collected(stream: Stream, entry: CheckpointId) -> BadInput:
    return BadInput(
        f"Step {entry.step} of {stream.label} has just been collected, or is about to be. Choose a later step."
    )


def unpin(stream: Stream, entry: CheckpointId) -> int:
    """Remove every holder's pin, and count them."""
    paths = _placed(stream, _PIN).get(entry.position, [])
    stream.files.delete_all(paths)
    return len(paths)


@contextlib.contextmanager
def pinned(stream: Stream, entry: CheckpointId, holder: str = "reader") -> Iterator[None]:
    """Pin a checkpoint while reading it. Not in a read-only store, nor on the Hub, where each pin would be a commit.

    A mark does not stop a reader, since a killed collector may have left it. If the collector is alive, the read
    fails on a missing file.
    """
    path = None
    try:
        if not on_hub(stream.job.url):
            stream.files.delete_all(left_by_the_dead(stream))
            path = _place(stream, entry, _PIN, f"{_HELD}{holder}-")
    except StoreUnavailable:
        raise
    except StoreError:
        pass
    try:
        if path is not None and entry not in stream.listing().entries:
            raise _collected(stream, entry)
        yield
    finally:
        if path is not None:
            stream.files.delete(path)


def lasting_pins(stream: Stream) -> list[str]:
    """The names of the pins that stay until someone removes them, unlike a reader's."""
    return [name for name in stream.files.list(stream.pins) if name.endswith(f".{_PIN}") and f".{_HELD}" not in name]


def release_holds(stream: Stream, holder: str) -> None:
    """Remove what earlier readers of this kind left, wherever they ran."""
    names = (name for name in stream.files.list(stream.pins) if f".{_HELD}{holder}-" in name)
    stream.files.delete_all(f"{stream.pins}/{name}" for name in names)


def pinned_positions(stream: Stream) -> set[Position]:
    return set(_placed(stream, _PIN))


def drop_unpinned(stream: Stream, entries: Sequence[CheckpointId]) -> list[CheckpointId]:
    """Delete the manifests that nobody has pinned, and return their entries."""
    held = pinned_positions(stream) if entries else set()
    unpinned, marks = [entry for entry in entries if entry.position not in held], []
    if not unpinned:
        return []
    # A store that is too full for a mark is too full for a new pin, so go on: deleting is what makes room.
    with contextlib.suppress(StoreFull):
        for entry in unpinned:
            marks.append(_place(stream, entry, _MARK))
    dropped = []
    for index, entry in enumerate(unpinned):
        if index == 0 or index >= len(marks):  # with no mark, look for a pin at the last moment
            held = pinned_positions(stream)
        if entry.position not in held:
            stream.files.delete(stream.manifest_path(entry))
            dropped.append(entry)
    # After a power cut, a manifest must not come back without its files.
    stream.files.sync(stream.manifests)
    stream.files.delete_all(marks)
    return dropped


def stale_marks(stream: Stream) -> list[str]:
    """The marks of killed collectors, on manifests that are gone."""
    marks = _placed(stream, _MARK)
    present = {entry.position for entry in stream.listing().entries} if marks else set()
    return [path for position, paths in marks.items() if position not in present for path in paths]


def left_by_the_dead(stream: Stream) -> list[str]:
    """The readers' pins and collectors' marks of processes that have died on this machine."""
    names = (name for name in stream.files.list(stream.pins) if f".{_HELD}" in name or name.endswith(f".{_MARK}"))
    return [path for name in names if _owner_died(stream, path := f"{stream.pins}/{name}")]


def _owner_died(stream: Stream, path: str) -> bool:
    try:
        return known_dead(read_sealed(stream.files, path))
    except (FileNotFoundError, CorruptCheckpoint):
        return False


def _place(stream: Stream, entry: CheckpointId, kind: str, label: str = "") -> str:
    """Each holder has a file of its own, so that none can take back another's."""
    path = f"{stream.pins}/{entry.position.name}.{label}{os.urandom(8).hex()}.{kind}"
    stream.files.publish(path, seal(this_process()))
    return path


def _placed(stream: Stream, kind: str) -> dict[Position, list[str]]:
    found: dict[Position, list[str]] = {}
    for name in stream.files.list(stream.pins):
        if name.endswith(f".{kind}") and (position := position_of(name)):
            found.setdefault(position, []).append(f"{stream.pins}/{name}")
    return found


class _Known(NamedTuple):
    files: frozenset[str]
    metrics: Mapping[str, float]


class Collector:
    """Decides what to delete. It lists once, so a save costs the same however many checkpoints are kept.

    The head is a checkpoint that the caller has committed and fenced, or has verified.
    """

    def __init__(self, stream: Stream, listing: Listing, head: CheckpointId) -> None:
        self._stream = stream
        self._head = head
        self._line = listing.line(head.position)
        self._present = list(listing.entries)
        # Checkpoints to judge again at the next save. One that `keep_every` keeps drops out when it is no longer
        # among the last or the best.
        self._undecided = [entry for entry in listing.entries if entry <= head]
        self._known: dict[CheckpointId, _Known | None] = {}

    def advance(self, entry: CheckpointId, manifest: Manifest) -> None:
        """Make the writer's latest commit the head."""
        if entry != self._head:
            self._present.append(entry)
            self._undecided.append(entry)
        self._head = entry
        self._line[entry.claim_number] = entry.sequence
        self._known[entry] = _Known(frozenset(manifest.contents.files), manifest.metrics)

    def sound_history(self) -> list[CheckpointId]:
        on_line = (entry for entry in self._undecided if entry.sequence <= self._line.get(entry.claim_number, -1))
        return [entry for entry in on_line if entry not in self._stream.damaged]

    def metrics(self, entry: CheckpointId) -> Mapping[str, float]:
        known = self._know(entry)
        return known.metrics if known else {}

    def reasons(self, retention: Retention) -> Reasons:
        return {self._head: "the newest", **retention.reasons(self.sound_history(), self.metrics)}

    def expired(self, retention: Retention) -> list[CheckpointId]:
        kept = self.reasons(retention)
        expired = [entry for entry in self._undecided if entry not in kept]
        for entry in expired:
            self._know(entry)  # raises NewerFormat: what a later release wrote is not ours to judge
        return expired

    def drop_expired(self, retention: Retention) -> set[str]:
        """Delete the expired manifests that are not pinned, and return the names of their data files."""
        names = self.forget(drop_unpinned(self._stream, self.expired(retention)))
        history = self.sound_history()
        placed = {entry for places in retention.contested(history, self.metrics) for entry in places}
        settled = {entry for entry in history if retention.keeps_for_good(entry)} - placed
        self._undecided = [entry for entry in self._undecided if entry not in settled]
        self._known = {entry: self._known[entry] for entry in self._undecided if entry in self._known}
        return names

    def forget(self, dropped: Iterable[CheckpointId]) -> set[str]:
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
            and position.claim_number < self._head.claim_number
            and position.sequence > self._line.get(position.claim_number, -1)
            and self._next_in_claim(*position) is None
        ]
        return [*self.unneeded(stream.files.list(stream.data)), *abandoned, *stale_marks(stream)]

    def _needed(self, name: str) -> bool:
        written = position_of(name)
        if written is None or written > self._head.position:
            return True
        # A save reuses files only from the save before it, so the manifests that name a file follow one another.
        # If the next remaining one does not name it, none does.
        witness = self._next_in_claim(*written)
        if witness is None or witness.position == written:
            return witness is not None
        known = self._know(witness)
        return known is None or name in known.files

    def _next_in_claim(self, claim_number: int, sequence: int) -> CheckpointId | None:
        index = bisect.bisect_left(self._present, (claim_number, sequence))
        return (
            self._present[index]
            if index < len(self._present) and self._present[index].claim_number == claim_number
            else None
        )

    def _know(self, entry: CheckpointId) -> _Known | None:
        if entry not in self._known:
            try:
                manifest = self._stream.manifest(entry)
                self._known[entry] = _Known(frozenset(manifest.contents.files), manifest.metrics)
            except CorruptCheckpoint as error:
                self._stream.damaged[entry] = str(error)
                self._known[entry] = None
        return self._known[entry]


@dataclass(frozen=True)
class Verdict:
    stream: str
    step: int
    manifest: str
    reason: str


@dataclass
class Collection:
    kept: list[Verdict] = field(default_factory=list)
    removed: list[Verdict] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


def collect_garbage(job: Job, dry_run: bool = False) -> Collection:
    """Apply the retention that each stream was last saved with, and remove what killed attempts left."""
    identity, collection = job.require(), Collection()
    for name in job.streams():
        _collect_stream(Stream(job, identity, name), collection, dry_run)
    # A whole state folder is a job that has lost its job.json, and only `rm` may delete that.
    strays = sorted(set(job.state_folders()) - {identity.folder, *job.whole_state_folders()})
    job.ensure_is(identity)
    for folder in strays:
        collection.files += [f"{folder}/{path}" for path in job.files.walk(folder)]
        if not dry_run:
            job.files.delete_tree(folder)
    collection.files += job.files.discard_unfinished(dry_run)
    return collection


def _collect_stream(stream: Stream, collection: Collection, dry_run: bool) -> None:
    if (found := stream.newest(lambda entry: (entry, stream.verify(entry).retention))) is None:
        return
    head, retention = found
    listing = stream.listing()
    collector = Collector(stream, listing, head)
    _verify_what_counts(stream, collector, retention, {head})
    if not dry_run:
        stream.files.delete_all(left_by_the_dead(stream))
    kept, expired = collector.reasons(retention), collector.expired(retention)
    held = pinned_positions(stream)
    dropped = [entry for entry in expired if entry.position not in held]
    if not dry_run:
        dropped = drop_unpinned(stream, dropped)
    collector.forget(dropped)
    leftovers = collector.leftovers()
    if not dry_run:
        stream.files.delete_all(leftovers)
    collection.files += leftovers

    history, gone = set(listing.history(head.position)), set(dropped)
    for entry in listing.entries:
        if entry in gone:
            reason = "damaged" if entry in stream.damaged else "expired" if entry in history else "not in the history"
        elif entry > head:
            reason = "damaged, but above the newest good one" if entry in stream.damaged else "just saved"
        else:
            reason = ", ".join(filter(None, [kept.get(entry), "pinned" * (entry.position in held)])) or "pinned"
        verdict = Verdict(stream.name, entry.step, entry.name, reason)
        (collection.removed if entry in gone else collection.kept).append(verdict)


def _verify_what_counts(stream: Stream, collector: Collector, retention: Retention, sound: set[CheckpointId]) -> None:
    """Verify what `keep_last` and `keep_best` would keep, so that a damaged checkpoint never displaces a good one."""
    while not retention.keeps_everything:
        places = retention.contested(collector.sound_history(), collector.metrics)
        if not (unchecked := {entry for place in places for entry in place} - sound):
            return
        for entry in unchecked:
            try:
                stream.verify(entry)
                sound.add(entry)
            except CorruptCheckpoint as error:
                stream.damaged[entry] = str(error)
