"""Bringing a copy of a job up to date, object for object, in an order that leaves the copy valid at every instant."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

from stepsafe.storage import CheckpointStore
from stepsafe.storage.errors import BadInput, CorruptCheckpoint
from stepsafe.storage.files import Bytes, is_temporary
from stepsafe.storage.history import Entry, Listing, marker_name, position_of
from stepsafe.storage.job import JOB_FILE, Job
from stepsafe.storage.manifest import is_view_path
from stepsafe.storage.pins import pinned
from stepsafe.storage.sealed import digest, read_sealed, seal
from stepsafe.storage.stream import Stream

log = logging.getLogger(__name__)

_THREADS = 4
_SMALL_FILE = 4096


class Sink(Protocol):
    def publish(self, path: str, data: Bytes) -> None: ...

    def delete(self, path: str) -> None: ...


@dataclass
class Copied:
    files: int = 0
    bytes: int = 0
    deleted: int = 0


class Replica:
    """The copy is a job like any other. One object serves many updates, and remembers what it has read."""

    def __init__(self, source: Job, target: Job) -> None:
        self._source, self._target = source, target
        self._folder = source.require().folder
        self._index_path = f"{self._folder}/mirrored.json"
        self._data_of: dict[str, frozenset[str]] = {}
        self._hashed: dict[str, int] = {}

    def update(self, sink: Sink) -> Copied:
        """Send what the target lacks to `sink`, which writes to the target."""
        self._is_job = self._target_is_this_job()
        self._sink, self._copied = sink, Copied()
        # Listed in this order, the target is never ahead of the source, and no record is ahead of its checkpoint.
        self._present = self._target.files.walk()
        loose = self._loose_files()
        index = self._read_index()
        known = dict(index)
        obsolete = [path for name in self._source.streams() for path in self._update_stream(name)]
        for path, size in loose.items():
            self._update_loose(path, size, index)
        # The identity goes last: until then, a first copy that was cut short is not taken for a job.
        self._source.ensure_is(self._source.require())
        for path in (f"{self._folder}/{JOB_FILE}", JOB_FILE):
            self._update_loose(path, 0, index, source_path=JOB_FILE)
        if index != known:
            sink.publish(self._index_path, seal({"hashes": index}))
        obsolete += [
            path for path in self._present if path.startswith(f"{self._folder}/records/") and path not in loose
        ]
        for path in obsolete:
            sink.delete(path)
        self._copied.deleted = len(obsolete)
        return self._copied

    def forget(self) -> None:
        """After a failed update, when what was sent may not have arrived."""
        self._hashed.clear()

    def _target_is_this_job(self) -> bool:
        there = self._target.identity()
        if there is not None and there.id != self._source.require().id:
            raise BadInput(
                f"{self._target.url} holds another job. Choose another place, or remove it with `stepsafe rm`."
            )
        return there is not None

    def _loose_files(self) -> dict[str, int]:
        """Views and records, which may be replaced under their names. Records vouch for views, so they follow."""
        files = self._source.files
        found = files.list()
        for folder in (*filter(is_view_path, files.folders()), f"{self._folder}/records"):
            found |= {f"{folder}/{path}": size for path, size in files.walk(folder).items()}
        return {path: size for path, size in found.items() if path != JOB_FILE and not _is_incidental(path)}

    def _read_index(self) -> dict[str, str]:
        try:
            return dict(read_sealed(self._target.files, self._index_path)["hashes"])
        except (FileNotFoundError, CorruptCheckpoint):
            return {}

    def _update_loose(self, path: str, size: int, index: dict[str, str], source_path: str | None = None) -> None:
        if size > _SMALL_FILE and self._hashed.get(path) == size == self._present.get(path):
            return
        try:
            data = self._source.files.read(source_path or path)
        except FileNotFoundError:
            return
        if index.get(path) != digest(data) or self._present.get(path) != len(data):
            self._send([path], lambda _: data)
        index[path], self._hashed[path] = digest(data), len(data)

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

    def _names_in(self, folder: str) -> list[str]:
        return [path.rpartition("/")[2] for path in self._present if path.rpartition("/")[0] == folder]

    def _update_stream(self, name: str) -> list[str]:
        """Returns what the target no longer needs, manifests first."""
        store = CheckpointStore(self._source, stream=name)
        stream, files = store.stream(), self._source.files
        listing, claims = stream.listing(), files.list(stream.claims)
        theirs = Listing.parse(self._names_in(stream.manifests))
        if self._is_job:
            self._refuse_if_ahead(stream, listing, theirs, claims)
        self._send_missing(stream.claims, claims)
        history = listing.history()
        kept = []
        for entry in reversed(history):
            if self._update_checkpoint(store, listing, entry):
                kept.append(entry)
        pins = [name for name in files.list(stream.pins) if name.endswith(".pin") and ".held-" not in name]
        self._send_missing(stream.pins, pins)
        obsolete = [f"{stream.pins}/{name}" for name in self._names_in(stream.pins) if name not in pins]
        if kept[:1] != history[-1:] or not kept:
            return obsolete
        needed = frozenset().union(*(self._data_of[stream.manifest_path(entry)] for entry in kept))
        # A checkpoint that is damaged only in the source is worth most in the copy.
        if any(
            entry in history and entry not in kept and entry in stream.listing().entries for entry in theirs.entries
        ):
            return obsolete
        obsolete += [stream.manifest_path(entry) for entry in theirs.entries if entry not in kept]
        unneeded = (name for name in self._names_in(stream.data) if name not in needed)
        return obsolete + [f"{stream.data}/{n}" for n in unneeded if (at := position_of(n)) and at <= kept[0].position]

    def _refuse_if_ahead(self, stream: Stream, ours: Listing, theirs: Listing, claims: dict[str, int]) -> None:
        """A copy that was run as a job of its own, or that outlived an older backup of the source, holds other work."""
        their_claims = sorted(name for name in self._names_in(stream.claims) if name.isdecimal())
        ahead = theirs.entries[-1:] > ours.entries[-1:]
        if their_claims and not ahead:
            path = f"{stream.claims}/{their_claims[-1]}"
            ahead = their_claims[-1] not in claims or self._target.files.read(path) != self._source.files.read(path)
        if ahead:
            raise BadInput(
                f"{self._target.url} holds work that {self._source.url} does not, so it was left as it is. "
                "Mirror to another place, or remove the one that you do not want with `stepsafe rm`."
            )

    def _update_checkpoint(self, store: CheckpointStore, listing: Listing, entry: Entry) -> bool:
        """False if it was collected before it could be copied, or is damaged."""
        stream = store.stream()
        path = stream.manifest_path(entry)
        try:
            if path not in self._data_of:
                self._data_of[path] = frozenset(stream.manifest(entry).contents.files)
            if path in self._present and all(f"{stream.data}/{name}" in self._present for name in self._data_of[path]):
                return True
            with ExitStack() as holding:
                if not self._source.url.startswith("hf://"):  # a pin there would be a commit
                    holding.enter_context(pinned(store, entry, holder="mirror"))
                self._copy_checkpoint(stream, listing, entry)
        except (BadInput, CorruptCheckpoint) as error:
            if entry in stream.listing().entries and isinstance(error, CorruptCheckpoint):
                log.warning("Step %d was not copied to %s: %s.", entry.step, self._target.url, error)
            return False
        return True

    def _copy_checkpoint(self, stream: Stream, listing: Listing, entry: Entry) -> None:
        expected = {
            f"{stream.data}/{name}": (name, file) for name, file in stream.manifest(entry).contents.files.items()
        }
        missing = [path for path, (_, file) in expected.items() if self._present.get(path) != file.size]
        self._send(missing, lambda path: stream.data_file(*expected[path]))
        segments = stream.files.list(stream.metrics)
        self._send_missing(stream.metrics, (n for n in segments if (at := position_of(n)) and at <= entry.position))
        self._send_missing(stream.manifests, (marker_name(*branch) for branch in listing.parents.items()))
        self._send_missing(stream.manifests, [entry.name])


def _is_incidental(path: str) -> bool:
    return is_temporary(path) or path == ".gitattributes"
