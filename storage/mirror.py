"""Mirrors: a copy of a job on a second store or the Hub, from which a lost job comes back.

Files are sent in an order that leaves the mirror a valid job at every instant.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Protocol, Self

from stepsafe.storage.backends import on_hub
from stepsafe.storage.backends.files import Bytes, is_temporary
from stepsafe.storage.collector import lasting_pins, pinned, release_holds
from stepsafe.storage.committer import Claim
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, Paused, StepsafeError, StoreError, StoreUnavailable
from stepsafe.storage.format.history import CheckpointId, Listing, marker_name, position_of
from stepsafe.storage.format.manifest import is_view_path
from stepsafe.storage.format.sealed import digest, read_sealed, seal
from stepsafe.storage.job import JOB_FILE, Job
from stepsafe.storage.store import CheckpointStore
from stepsafe.storage.stream import Stream

if TYPE_CHECKING:
    from stepsafe.storage.backends.hub import HubUpload

_THREADS = 4
_SMALL_FILE = 4096
_MOST_ROUNDS = 20

logger = logging.getLogger(__name__)

HUB_INTERVAL_SECONDS = 300.0
RETRY_SECONDS = 30.0
GRACE_SECONDS = 10.0
# The lost store may have had attempts that never reached the mirror, and one of them may still be running.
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
    """What one update has read, which the next need not read again."""

    data_files: dict[str, frozenset[str]] = field(default_factory=dict)
    hashed_at_size: dict[str, int] = field(default_factory=dict)


class _Collected(Exception):
    """The source's newest checkpoint expired before it could be pinned."""


class MirrorPass:
    """Sends what `target` lacks to `sink`, which writes there. The copy is a job like any other."""

    def __init__(self, source: Job, target: Job, sink: Sink, cache: MirrorCache | None = None) -> None:
        self._source, self._target, self._sink = source, target, sink
        self._cache = cache or MirrorCache()
        self._identity = source.require()
        self._copied = Copied()
        there = target.identity()
        if there is not None and there.id != self._identity.id:
            raise BadInput(f"{target.url} holds another job. Choose another place, or remove it with `stepsafe rm`.")
        self._is_first = there is None
        # Listed before the source, so that it cannot seem to be ahead.
        self._present = target.files.walk()
        self._had: dict[str, list[str]] = defaultdict(list)
        for folder, _, name in (path.rpartition("/") for path in self._present):
            self._had[folder].append(name)
        self._index_path = f"{self._identity.folder}/mirrored.json"
        self._index = self._read_index()

    def run(self) -> Copied:
        indexed, folder = dict(self._index), f"{self._identity.folder}/records"
        # Records vouch for checkpoints and views, so they are listed before those and copied after them.
        records = {f"{folder}/{name}": size for name, size in self._source.files.walk(folder).items()}
        obsolete = self._copy_streams()
        self._copy_replaceable(records)
        if self._copied.damaged and not Listing.parse(path.rpartition("/")[2] for path in self._present).entries:
            # As a job with no checkpoint, the copy would start from zero.
            raise CorruptCheckpoint(
                f"No checkpoint of {self._source.url} verifies: {min(self._copied.damaged.values())}."
            )
        self._source.ensure_is(self._identity)
        # The identity goes last: until then, a first copy that was cut short is not taken for a job.
        self._copy_replaceable(dict.fromkeys([f"{self._identity.folder}/{JOB_FILE}", JOB_FILE], 0))
        if self._index != indexed:
            self._sink.publish(self._index_path, seal({"hashes": self._index}))
        obsolete += [path for path in self._present if path.startswith(f"{folder}/") and path not in records]
        for path in obsolete:
            self._sink.delete(path)
        self._copied.deleted = len(obsolete)
        return self._copied

    def _copy_streams(self) -> list[str]:
        """Returns what the target no longer needs."""
        for _ in range(_MOST_ROUNDS):
            streams = [CheckpointStore(self._source, stream=name) for name in self._source.streams()]
            listings = [checkpoints.stream().listing() for checkpoints in streams]
            for checkpoints, listing in zip(streams, listings, strict=True):
                self._copy_claims(checkpoints.stream(), listing)
            # A resume makes only its own checkpoint's views again, so earlier ones must be there before it is.
            self._copy_replaceable(self._views())
            try:
                return [path for pair in zip(streams, listings, strict=True) for path in self._copy_stream(*pair)]
            except _Collected:
                continue
        raise StoreUnavailable(f"The checkpoints of {self._source.url} expire before they can be copied. Keep more.")

    def _views(self) -> dict[str, int]:
        files = self._source.files
        found = files.list()
        for folder in filter(is_view_path, files.folders()):
            found |= {f"{folder}/{path}": size for path, size in files.walk(folder).items()}
        return {path: size for path, size in found.items() if path not in (JOB_FILE, ".gitattributes")}

    def _read_index(self) -> dict[str, str]:
        try:
            return dict(read_sealed(self._target.files, self._index_path)["hashes"])
        except (FileNotFoundError, CorruptCheckpoint):
            return {}

    def _copy_replaceable(self, sizes: dict[str, int]) -> None:
        """Such files may change under their names, so an index in the target says which bytes it has."""
        for path, size in sizes.items():
            seen = size > _SMALL_FILE and self._cache.hashed_at_size.get(path) == size == self._present.get(path)
            if seen or is_temporary(path):
                continue
            try:
                data = self._source.files.read(path)
            except FileNotFoundError:
                continue
            if self._index.get(path) != digest(data) or self._present.get(path) != len(data):
                self._send([path], {path: data}.__getitem__)
            self._index[path], self._cache.hashed_at_size[path] = digest(data), len(data)

    def _send(self, paths: Iterable[str], read: Callable[[str], Bytes]) -> None:
        def send(path: str) -> tuple[str, int]:
            data = read(path)
            self._sink.publish(path, data)
            return path, len(data)

        with ThreadPoolExecutor(_THREADS) as threads:
            for path, size in threads.map(send, paths):
                self._present[path] = size
                self._copied.files += 1
                self._copied.bytes += size

    def _send_missing(self, folder: str, names: Iterable[str]) -> None:
        paths = (f"{folder}/{name}" for name in names if not is_temporary(name))
        self._send([path for path in paths if path not in self._present], self._source.files.read)

    def _copy_claims(self, stream: Stream, ours: Listing) -> None:
        """A copy that was run as a job of its own, or that outlived an older backup of the source, is ahead."""
        claims = self._source.files.list(stream.claims)
        theirs = max((name for name in self._had[stream.claims] if name.isdecimal()), key=int, default=None)
        if not self._is_first and theirs is not None:
            path, newest = f"{stream.claims}/{theirs}", Listing.parse(self._had[stream.manifests]).entries[-1:]
            same = theirs in claims and self._target.files.read(path) == self._source.files.read(path)
            if not same or newest > ours.entries[-1:]:
                raise BadInput(
                    f"{self._target.url} holds work that {self._source.url} does not, so it was left as it is. "
                    "Mirror to another place, or remove the one that you do not want with `stepsafe rm`."
                )
        self._send_missing(stream.claims, claims)

    def _copy_stream(self, checkpoints: CheckpointStore, listing: Listing) -> list[str]:
        """Returns what the target no longer needs, with manifests before their files."""
        stream, history, damaged = checkpoints.stream(), listing.history(), False
        kept: dict[CheckpointId, frozenset[str]] = {}
        for entry in reversed(history):
            try:
                kept[entry] = self._copy_checkpoint(checkpoints, listing, entry)
            except (BadInput, CorruptCheckpoint) as error:
                if isinstance(error, CorruptCheckpoint) and entry in stream.listing().entries:
                    self._copied.damaged[entry.step], damaged = str(error), True
                elif entry == history[-1]:
                    raise _Collected from None
        pins = lasting_pins(stream)
        self._send_missing(stream.pins, pins)
        obsolete = [f"{stream.pins}/{name}" for name in self._had[stream.pins] if name not in pins]
        if damaged or not kept:  # the copy's older checkpoints may be the only good ones
            return obsolete
        theirs = Listing.parse(self._had[stream.manifests]).entries
        obsolete += [stream.manifest_path(entry) for entry in theirs if entry not in kept]
        unneeded = set(self._had[stream.data]).difference(*kept.values())
        head = history[-1].position
        return obsolete + [f"{stream.data}/{name}" for name in unneeded if (at := position_of(name)) and at <= head]

    def _copy_checkpoint(self, checkpoints: CheckpointStore, listing: Listing, entry: CheckpointId) -> frozenset[str]:
        """Returns the names of its data files."""
        stream = checkpoints.stream()
        path = stream.manifest_path(entry)
        if path not in self._cache.data_files:
            self._cache.data_files[path] = frozenset(stream.manifest(entry).contents.files)
        names = self._cache.data_files[path]
        if path in self._present and all(f"{stream.data}/{name}" in self._present for name in names):
            return names
        with pinned(checkpoints.stream(), entry, "mirror"):
            files = {f"{stream.data}/{item[0]}": item for item in stream.manifest(entry).contents.files.items()}
            missing = [each for each, (_, file) in files.items() if self._present.get(each) != file.size]
            self._send(missing, lambda each: stream.data_file(*files[each]))
            segments = stream.files.list(stream.metrics)
            self._send_missing(stream.metrics, (n for n in segments if (at := position_of(n)) and at <= entry.position))
            self._send_missing(stream.manifests, (marker_name(*branch) for branch in listing.parents.items()))
            self._send_missing(stream.manifests, [entry.name])
        return names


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


def _mirror_once(job: Job, target: Job, cache: MirrorCache | None = None, public: bool = False) -> Copied:
    upload = _hub_upload(target.url, public)
    copied = MirrorPass(job, target, upload or target.files, cache).run()
    if upload:
        upload.commit(f"Mirror {job.name}")
    for step, problem in copied.damaged.items():
        raise CorruptCheckpoint(f"All that verifies was copied to {target.url}, but not step {step}: {problem}.")
    return copied


def mirror_job(job: Job, destination: str, public: bool = False) -> Copied:
    """Make `destination` a copy of the job, sending only what it lacks."""
    return _mirror_once(job, _target(job, destination), public=public)


def mirror_quietly(job: Job, destination: str) -> None:
    try:
        mirror_job(job, destination)
    except StepsafeError as error:
        _warn(destination, error)


def _warn(destination: str, error: Exception) -> None:
    logger.warning("The mirror %s is behind, and will catch up when it can. %s", destination, error)


def restore_if_lost(job: Job, destination: str) -> None:
    """Copy the job back from its mirror if its own store answers and does not have it."""
    copy = _target(job, destination)
    if job.identity() is not None or not _holds_job(copy, job):
        return
    logger.warning("%s is not in its store, so it is restored from the mirror %s.", job.url, copy.url)
    identity = copy.require()
    streams = [Stream(job, identity, name) for name in copy.streams()]
    if JOB_FILE not in job.files.list(identity.folder):
        for stream in streams:
            _discard_strays(stream, copy)
    for step, problem in MirrorPass(copy, job, _Restoring(job, streams)).run().damaged.items():
        logger.warning("Step %d could not be restored: %s.", step, problem)


def _holds_job(copy: Job, job: Job) -> bool:
    try:
        _hub_upload(copy.url)  # to a reader without the right token, a private repository looks like none at all
        return copy.identity() is not None
    except StoreError as error:
        raise type(error)(
            f"There is no job at {job.url}, and its mirror cannot say whether there was one. {error} "
            "If the job is new, you can also start it without the mirror and add that later."
        ) from error


def _discard_strays(stream: Stream, copy: Job) -> None:
    """A writer that was running when the store vanished commits once more, on top of nothing, before it notices."""
    mirrored = Listing.parse(copy.files.list(stream.manifests)).entries
    stream.files.delete_all(stream.manifest_path(entry) for entry in stream.listing().entries if entry not in mirrored)


class _Restoring:
    """Writes to the lost store, and shuts out every earlier attempt just before the job exists again."""

    def __init__(self, job: Job, streams: list[Stream]) -> None:
        self._files = job.files
        self._streams = streams

    def publish(self, path: str, data: Bytes) -> None:
        if path == JOB_FILE:
            for stream in self._streams:
                Claim.take(stream, skipping=_UNSEEN_CLAIMS)
        self._files.publish(path, data)

    def delete(self, path: str) -> None:
        """Restoring only adds."""


class Mirror:
    """Keeps a running job's mirror up to date from a thread. No failure of it reaches the job."""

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
