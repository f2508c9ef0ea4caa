"""Collecting a job from outside. It never claims, so it is safe beside a live writer."""

from __future__ import annotations

from dataclasses import dataclass, field

from stepsafe.storage import pins
from stepsafe.storage.collector import Collector
from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.history import Entry
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.job import Job
from stepsafe.storage.stream import Stream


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
    strays = [folder for folder in job.state_folders() if folder != identity.folder]
    job.ensure_is(identity)
    for folder in strays:
        # With its copy of job.json it is a whole job whose name was lost, which only `rm` may delete.
        if "job.json" not in (found := job.files.walk(folder)):
            collection.files += [f"{folder}/{path}" for path in found]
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
        stream.files.delete_all(pins.abandoned_holds(stream))
    kept, expired = collector.reasons(retention), collector.expired(retention)
    held = pins.pinned_positions(stream)
    dropped = [entry for entry in expired if entry.position not in held]
    if not dry_run:
        dropped = pins.drop_unpinned(stream, dropped)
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


def _verify_what_counts(stream: Stream, collector: Collector, retention: Retention, sound: set[Entry]) -> None:
    """A damaged checkpoint must not take one of the last or best places from a good one."""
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
