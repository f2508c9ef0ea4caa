"""Mirrors: a copy of a job on a second store or the Hub, from which a lost job comes back.

Files are sent in an order that leaves the mirror a valid job at every instant.
"""

from __future__ import annotations

import logging
import math
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Protocol, Self

from stepsafe.storage.backends import on_hub
from stepsafe.storage.backends.files import Bytes, Files, is_temporary
from stepsafe.storage.collector import lasting_pins, pinned, release_holds
from stepsafe.storage.committer import Claim
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, Paused, StepsafeError, StoreError, StoreUnavailable
from stepsafe.storage.format.bundles import is_bundle, replaced_by
from stepsafe.storage.format.history import CheckpointId, Listing, Position, marker_name, position_of
from stepsafe.storage.format.manifest import is_outside_state
from stepsafe.storage.format.sealed import digest, read_sealed, seal, unseal
from stepsafe.storage.job import JOB_FILE, RECEIPTS, Identity, Job
from stepsafe.storage.reconcile import Side, mend
from stepsafe.storage.stream import Stream
from stepsafe.storage.verification import check_file

if TYPE_CHECKING:
    from stepsafe.storage.backends.hub import HubUpload

_THREADS = 4
_SMALL_FILE = 4096
_MOST_ROUNDS = 20
_LAST = Position(sys.maxsize, 0)

logger = logging.getLogger(__name__)

HUB_INTERVAL_SECONDS = 3600.0  # its history keeps every copy, and counts against the quota
RETRY_SECONDS = 30.0
GRACE_SECONDS = 10.0
# The other store may have claims that never reached the mirror, and a writer may still hold one.
_UNSEEN_CLAIMS = 1000


class Sink(Protocol):
    def publish(self, path: str, data: Bytes) -> None: ...

    def delete(self, path: str) -> None: ...


@dataclass
class Copied:
    files: int = 0
    bytes: int = 0
    deleted: int = 0
    damaged: dict[int, str] = field(default_factory=dict)
    """The steps that were left out, and why."""


@dataclass
class MirrorCache:
    """What one pass has read, which the next need not read again."""

    data_files: dict[str, dict[str, int]] = field(default_factory=dict)
    hashed_at_size: dict[str, int] = field(default_factory=dict)


class _Collected(Exception):
    """The source's newest checkpoint expired before it could be pinned."""


class _TakenOver(BadInput):
    """The target has a claim that fences the source's writer."""


class MirrorPass:
    """Sends what `target` lacks to `sink`, which writes there. A target that is ahead is refused."""

    def __init__(self, source: Job, target: Job, sink: Sink, cache: MirrorCache | None = None) -> None:
        self._source, self._target, self._sink = source, target, sink
        self._cache = cache or MirrorCache()
        self._identity = source.require()
        self._copied = Copied()
        self._check_target()
        # Listed before the source, so that it cannot seem to be ahead.
        self._present = target.files.walk()
        self._had: dict[str, list[str]] = defaultdict(list)
        for folder, _, name in (path.rpartition("/") for path in self._present):
            self._had[folder].append(name)
        self._index_path = f"{self._identity.folder}/mirrored.json"
        self._index = self._read_index()
        self._records = f"{self._identity.folder}/records"
        self._streams: list[Stream] = []
        self._bundled: set[str] = set()
        """What the bundles that this pass has sent make needless."""

    def mend(self) -> None:
        """Read all that the target has, and replace what is damaged. `run` alone goes by names and sizes."""
        mend(self._source, self._target, lambda path, data: self._send([path], lambda _: data))
        for path, xxh3 in list(self._index.items()):
            with suppress(FileNotFoundError):
                if digest(self._target.files.read(path)) != xxh3:
                    del self._index[path]

    def run(self) -> Copied:
        indexed = dict(self._index)
        # Records vouch for checkpoints and views, so they are listed before those and copied after them.
        # A receipt changes to name a later checkpoint, so it must also be read before them.
        records = {f"{self._records}/{name}": size for name, size in self._source.files.walk(self._records).items()}
        receipts = {path: self._read(path) for path in records if path.startswith(f"{self._records}/{RECEIPTS}/")}
        obsolete = self._copy_streams()
        if self._copied.damaged and not Listing.parse(path.rpartition("/")[2] for path in self._present).entries:
            # As a job with no checkpoint, the copy would start from zero.
            raise CorruptCheckpoint(
                f"No checkpoint of {self._source.url} verifies: {min(self._copied.damaged.values())}."
            )
        self._fence()
        self._copy_replaceable(records, lambda path: receipts[path] if path in receipts else self._read(path))
        self._source.ensure_is(self._identity)
        # The identity goes last: until then, a first copy that was cut short is not taken for a job.
        identity = self._read(JOB_FILE)
        self._copy_replaceable({f"{self._identity.folder}/{JOB_FILE}": 0, JOB_FILE: 0}, lambda _: identity)
        if self._index != indexed:
            self._sink.publish(self._index_path, seal({"hashes": self._index}))
        # A job takes back only these records. Any other that the source lacks was lost there.
        obsolete += [
            path for path in self._present if path.startswith(f"{self._records}/done/") and path not in records
        ]
        obsolete += [path for path in self._bundled if path in self._present and path not in records]
        for path in obsolete:
            self._sink.delete(path)
        self._copied.deleted = len(obsolete)
        return self._copied

    def _check_target(self) -> None:
        """Refuse a place that holds another job, even one that has lost its job.json."""
        target, folder = self._target, self._identity.folder
        try:
            there = target.identity()
        except CorruptCheckpoint:
            if target.state_folders() != [folder]:
                raise
            there = self._identity
        folders = [there.folder] if there else target.whole_state_folders()
        if folders and folder not in folders:
            raise BadInput(f"{target.url} holds another job. Choose another place, or remove it with `stepsafe rm`.")

    def _refuse_if_ahead(self, theirs: Side, ours: Side) -> None:
        if theirs.is_ahead_of(ours):
            source, target = self._source.url, self._target.url
            fenced = theirs.highest_claim >= ours.highest_claim and not theirs.agrees_on(theirs.highest_claim, ours)
            raise (_TakenOver if fenced else BadInput)(
                f"{target} holds work that {source} does not, so nothing there was replaced but damaged files. "
                "Mirror the other way or to another place, or remove the one that you do not want with `stepsafe rm`."
            )

    def _fence(self) -> None:
        """Stop if a writer has claimed the target during this pass. It comes before replacing or deleting there."""
        for stream in self._streams:
            theirs = Stream(self._target, self._identity, stream.name)
            if any(theirs.claim_path(number) not in self._present for number in theirs.claim_numbers()):
                sides = (Side.of(job, self._identity, stream.name) for job in (self._target, self._source))
                self._refuse_if_ahead(*sides)

    def _copy_streams(self) -> list[str]:
        """Returns what the target no longer needs."""
        prefix = f"{self._identity.folder}/streams/"
        there = {folder.removeprefix(prefix).partition("/")[0] for folder in self._had if folder.startswith(prefix)}
        for _ in range(_MOST_ROUNDS):
            sides = [Side.of(self._source, self._identity, name) for name in sorted({*self._source.streams(), *there})]
            self._streams = [side.stream for side in sides]
            for side in sides:
                self._refuse_if_ahead(self._their_side(side.stream), side)
            for stream in self._streams:
                self._send_missing(stream.claims, stream.files.list(stream.claims))
            # A resume makes only its own checkpoint's views again, so earlier ones must be there before it is.
            self._copy_replaceable(self._views(), self._read)
            try:
                return [path for side in sides for path in self._copy_stream(side.stream, side.listing)]
            except _Collected:
                continue
        raise StoreUnavailable(f"The checkpoints of {self._source.url} expire before they can be copied. Keep more.")

    def _their_side(self, stream: Stream) -> Side:
        claims = {int(name) for name in self._had[stream.claims] if name.isdecimal()}
        return Side(
            Stream(self._target, self._identity, stream.name), Listing.parse(self._had[stream.manifests]), claims
        )

    def _views(self) -> dict[str, int]:
        files = self._source.files
        found = files.list()
        for folder in filter(is_outside_state, files.folders()):
            found |= {f"{folder}/{path}": size for path, size in files.walk(folder).items()}
        return {path: size for path, size in found.items() if path not in (JOB_FILE, ".gitattributes")}

    def _read_index(self) -> dict[str, str]:
        try:
            return dict(read_sealed(self._target.files, self._index_path)["hashes"])
        except (FileNotFoundError, CorruptCheckpoint):
            return {}

    def _read(self, path: str) -> bytes | None:
        """A file of the source. None if it has gone, or if it is damaged and would replace the target's."""
        try:
            data = self._source.files.read(path)
            if path in self._present and path.startswith(self._identity.folder):
                check_file(path, data, path)
        except (FileNotFoundError, CorruptCheckpoint):
            return None
        return data

    def _copy_replaceable(self, sizes: dict[str, int], read: Callable[[str], bytes | None]) -> None:
        """Such files may change under their names, so an index in the target says which bytes it has."""
        for path, size in sizes.items():
            seen = size > _SMALL_FILE and self._cache.hashed_at_size.get(path) == size == self._present.get(path)
            if seen or is_temporary(path) or (data := read(path)) is None:
                continue
            if self._index.get(path) != digest(data) or self._present.get(path) != len(data):
                self._send([path], {path: data}.__getitem__)
            self._index[path], self._cache.hashed_at_size[path] = digest(data), len(data)

    def _send(self, paths: Iterable[str], read: Callable[[str], Bytes | None], source: Files | None = None) -> None:
        """With `source`, the files never change, so once one has been read and checked the store may copy it."""

        def send(path: str) -> dict[str, int]:
            if (data := read(path)) is None:
                return {}
            if not (source and isinstance(self._sink, Files) and self._sink.copy_on_server(source, path, path)):
                self._sink.publish(path, data)
            if is_bundle(path):
                with suppress(CorruptCheckpoint):
                    folder = path.rpartition("/")[0]
                    self._bundled.update(f"{folder}/{name}" for name in replaced_by(unseal(bytes(data), path)))
            return {path: len(data)}

        with ThreadPoolExecutor(_THREADS) as threads:
            for sent in threads.map(send, paths):
                self._present |= sent
                self._copied.files += len(sent)
                self._copied.bytes += sum(sent.values())

    def _send_missing(self, folder: str, sizes: Mapping[str, int]) -> None:
        """For files that never change. One that the target has at another size counts as missing."""
        paths = {f"{folder}/{name}": size for name, size in sizes.items() if not is_temporary(name)}
        self._send([path for path, size in paths.items() if self._present.get(path) != size], self._read)

    def _copy_stream(self, stream: Stream, listing: Listing) -> list[str]:
        """Returns what the target no longer needs, with manifests before their files."""
        history, damaged = listing.history(), False
        sizes = stream.files.list(stream.manifests)
        self._copy_line(stream, listing)
        kept: dict[CheckpointId, Iterable[str]] = {}
        for entry in reversed(history):
            try:
                kept[entry] = self._copy_checkpoint(stream, entry, sizes.get(entry.name))
            except (BadInput, CorruptCheckpoint) as error:
                if isinstance(error, CorruptCheckpoint) and entry in stream.listing().entries:
                    self._copied.damaged[entry.step], damaged = str(error), True
                elif entry == history[-1]:
                    raise _Collected from None
        pins = lasting_pins(stream)
        self._send([path for name in pins if (path := f"{stream.pins}/{name}") not in self._present], self._read)
        obsolete = [f"{stream.pins}/{name}" for name in self._had[stream.pins] if name not in pins]
        if damaged or not kept:  # the copy's older checkpoints may be the only good ones
            return obsolete
        theirs = Listing.parse(self._had[stream.manifests]).entries
        obsolete += [stream.manifest_path(entry) for entry in theirs if entry not in kept]
        unneeded = set(self._had[stream.data]).difference(*kept.values())
        head = history[-1].position
        return obsolete + [f"{stream.data}/{name}" for name in unneeded if (at := position_of(name)) and at <= head]

    def _copy_line(self, stream: Stream, listing: Listing) -> None:
        """Send the metrics and markers that lead up to the newest checkpoint."""
        wanted: dict[str, int] | None = None
        # A segment may go into a bundle before it is read, and the next listing has that bundle.
        while wanted != (wanted := self._segments(stream, listing)):
            self._send_missing(stream.metrics, wanted)
            if all(f"{stream.metrics}/{name}" in self._present for name in wanted):
                break
        markers = (
            marker_name(*branch) for branch in listing.parents.items() if branch[0] <= listing.newest.claim_number
        )
        self._send_missing(stream.manifests, {name: len(name) for name in markers})

    @staticmethod
    def _segments(stream: Stream, listing: Listing) -> dict[str, int]:
        listed = stream.files.list(stream.metrics).items()
        return {
            name: size for name, size in listed if is_bundle(name) or (position_of(name) or _LAST) <= listing.newest
        }

    def _copy_checkpoint(self, stream: Stream, entry: CheckpointId, manifest_size: int | None) -> Iterable[str]:
        """Send its data files, each checked against its hash, and then its manifest. Returns the files' names."""
        path = stream.manifest_path(entry)
        if path not in self._cache.data_files:
            files = stream.manifest(entry).contents.files
            self._cache.data_files[path] = {name: file.size for name, file in files.items()}
        sizes = self._cache.data_files[path]
        missing = [name for name, size in sizes.items() if self._present.get(f"{stream.data}/{name}") != size]
        if missing or self._present.get(path, -1) != manifest_size:
            with pinned(stream, entry, "mirror"):
                files = stream.manifest(entry).contents.files
                names = {f"{stream.data}/{name}": name for name in missing}
                self._send(names, lambda each: stream.data_file(names[each], files[names[each]]), stream.files)
                self._send([path], self._read)
                if path not in self._present:
                    raise CorruptCheckpoint(f"{stream.files.locate(path)} is missing")
        return sizes


def _hub_upload(url: str, public: bool = False) -> HubUpload | None:
    if not on_hub(url):
        return None
    from stepsafe.storage.backends.hub import HubUpload  # the Hub's client is slow to import

    return HubUpload(url, public)


def _target(job: Job, destination: str) -> Job:
    target = Job(destination)
    first, second = sorted(f"{url if '://' in url else os.path.realpath(url)}/" for url in (job.url, target.url))
    if second.startswith(first):
        raise BadInput(f"{target.url} cannot mirror {job.url}, since one is inside the other. Choose another place.")
    return target


def _mirror_once(
    job: Job, target: Job, cache: MirrorCache | None = None, public: bool = False, mending: bool = False
) -> Copied:
    upload = _hub_upload(target.url, public)
    update = MirrorPass(job, target, upload or target.files, cache)
    if mending:
        update.mend()
        if upload:
            upload.commit(f"Mend {job.name}")
    copied = update.run()
    if upload:
        upload.commit(f"Mirror {job.name}")
    for step, problem in copied.damaged.items():
        raise CorruptCheckpoint(f"All that verifies was copied to {target.url}, but not step {step}: {problem}.")
    return copied


def mirror_job(job: Job, destination: str, public: bool = False) -> Copied:
    """Make `destination` a sound copy of the job. It reads what is there, and sends what is missing or damaged."""
    return _mirror_once(job, _target(job, destination), public=public, mending=True)


def mirror_quietly(job: Job, destination: str) -> None:
    """Send what `destination` lacks, going by names and sizes. A failure is only a warning."""
    try:
        _mirror_once(job, _target(job, destination))
    except StepsafeError as error:
        _warn(destination, error)


def _warn(destination: str, error: Exception) -> None:
    logger.warning("The mirror %s is behind, and will catch up when it can. %s", destination, error)


def restore_if_lost(job: Job, destination: str) -> None:
    """Before a run, bring back from the mirror what the store lacks: the whole job, or work done on another store."""
    mirror, stored = _target(job, destination), job.identity()
    if stored is not None and not _is_behind(job, stored, mirror):
        return
    if stored is None and not _holds_job(mirror, job):
        return
    identity = mirror.require()
    if stored is None:
        for name in mirror.streams():
            _discard_strays(Side.of(job, identity, name), Side.of(mirror, identity, name))
    pairs = _pairs(mirror, job, identity)
    own_work = [(theirs, ours) for theirs, ours in pairs if ours.has_work_missing_from(theirs)]
    if any(theirs.is_ahead_of(ours) and theirs.has_work_missing_from(ours) for theirs, ours in own_work):
        raise BadInput(
            f"{job.url} and its mirror {mirror.url} each hold work that the other does not, and both are untouched. "
            "Compare them with `stepsafe status`, and remove the one that you do not want with `stepsafe rm`."
        )
    how = "is not up to date" if stored else "is not in its store"
    logger.warning("%s %s, so it is restored from the mirror %s.", job.url, how, mirror.url)
    # A store with newer checkpoints has newer records and views too, so it gets only the files that it lacks.
    sink = _Restoring(job, spared={JOB_FILE, *(job.files.walk() if own_work else ())})
    for step, problem in _RestoringPass(mirror, job, sink).run().damaged.items():
        logger.warning("Step %d could not be restored: %s.", step, problem)
    # Fence every earlier writer, in either store. Only then may a lost job exist again.
    for theirs, ours in pairs:
        Claim.take(ours.stream, above=max(theirs.highest_claim, ours.highest_claim) + _UNSEEN_CLAIMS)
    job.files.publish(JOB_FILE, identity.to_bytes())


def _pairs(mirror: Job, job: Job, identity: Identity) -> list[tuple[Side, Side]]:
    return [(Side.of(mirror, identity, name), Side.of(job, identity, name)) for name in mirror.streams()]


def _is_behind(job: Job, identity: Identity, mirror: Job) -> bool:
    """False if the mirror cannot be read: the job has its own state, and copying to the mirror will warn."""
    with suppress(StoreError, CorruptCheckpoint):
        if (there := mirror.identity()) and there.id == identity.id:
            return any(theirs.is_ahead_of(ours) for theirs, ours in _pairs(mirror, job, identity))
    return False


def _holds_job(copy: Job, job: Job) -> bool:
    try:
        _hub_upload(copy.url)  # to a reader without the right token, a private repository looks like none at all
        return copy.identity() is not None
    except StoreError as error:
        raise type(error)(
            f"There is no job at {job.url}, and its mirror cannot say whether there was one. {error} "
            "If the job is new, you can also start it without the mirror and add that later."
        ) from error


def _discard_strays(ours: Side, theirs: Side) -> None:
    """Delete what a writer committed after its store had vanished. Such a manifest has neither claim nor marker."""
    known = ours.claims | set(ours.listing.parents)
    strays = (each for each in ours.listing.entries if each.claim_number not in known)
    ours.stream.files.delete_all(
        ours.stream.manifest_path(each) for each in strays if each not in theirs.listing.entries
    )


class _RestoringPass(MirrorPass):
    """`restore_if_lost` has compared the checkpoints already, and the claims are taken over at the end."""

    def _check_target(self) -> None:
        pass

    def _refuse_if_ahead(self, theirs: Side, ours: Side) -> None:
        pass


@dataclass(frozen=True)
class _Restoring:
    """Writes to the job's own store, except at the `spared` paths. It deletes nothing."""

    job: Job
    spared: set[str]

    def publish(self, path: str, data: Bytes) -> None:
        if path not in self.spared:
            self.job.files.publish(path, data)

    def delete(self, path: str) -> None:
        pass


class Mirror:
    """Keeps a running job's mirror up to date from a thread.

    A failure is only a warning. But if the mirror has a higher claim, the job's writer stops at its next commit.
    """

    def __init__(self, job: Job, destination: str) -> None:
        self._job = job
        self._target = _target(job, destination)
        self._cache = MirrorCache()
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="stepsafe-mirror", daemon=True)
        self._problem: str | None = None

    def __enter__(self) -> Self:
        self.poke()
        self._thread.start()
        return self

    def poke(self) -> None:
        """Say that there is something new to copy."""
        self._wanted.set()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Catch up. A job that was signalled or has failed cannot wait long for that."""
        self._closing.set()
        self.poke()
        at_leisure = error is None or (isinstance(error, Paused) and error.reason != "signal")
        self._thread.join(None if at_leisure else GRACE_SECONDS)

    def _work(self) -> None:
        not_before, last = -math.inf, False
        while not last:
            self._wanted.wait()
            self._closing.wait(max(0.0, not_before - time.monotonic()))
            self._wanted.clear()
            last = self._closing.is_set()
            if self._try_pass():
                not_before = time.monotonic() + (HUB_INTERVAL_SECONDS if on_hub(self._target.url) else 0)
            else:
                not_before = time.monotonic() + RETRY_SECONDS
                self.poke()

    def _try_pass(self) -> bool:
        try:
            # An attempt that was killed while copying leaves its pin, which would keep that checkpoint for ever.
            release_holds(Stream(self._job, self._job.require()), "mirror")
            _mirror_once(self._job, self._target, self._cache)
        except _TakenOver as error:
            if self._job.taken_over_at is None:
                logger.warning("%s", error)
            self._job.taken_over_at = self._target.url
            return False
        except Exception as error:
            self._cache = MirrorCache()  # what was sent may not have arrived
            if self._problem != type(error).__name__:
                _warn(self._target.url, error)
            self._problem = type(error).__name__
            return False
        if self._problem is not None:
            logger.info("The mirror %s has caught up.", self._target.url)
        self._problem = None
        return True
