"""A job's folder: its identity, which is all that defines its result, and its records."""

from __future__ import annotations

import json
import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from stepsafe.storage.backends import open_files
from stepsafe.storage.backends.files import Files, is_inside, temporary_beside
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, JobChanged, Superseded, some_lines
from stepsafe.storage.format.bundles import BundledFolder, is_bundle
from stepsafe.storage.format.history import Listing
from stepsafe.storage.format.sealed import as_stored, read_sealed, seal

logger = logging.getLogger(__name__)

ATTEMPTS = "attempts"
RECEIPTS = "receipts"

JOB_FILE = "job.json"
STATE_FOLDER = re.compile(r"state-[0-9a-f]{16}")
RESTORE_OR_REMOVE = (
    "Restore the files from a copy, as with `stepsafe mirror COPY JOB`, or remove the job with `stepsafe rm` "
    "to start again."
)
_ABSENT = object()


class Records:
    """A job's small sealed JSON values, by name."""

    def __init__(self, files: Files, state_folder: str) -> None:
        self._files = files
        self._folder = f"{state_folder}/records"

    def create(self, name: str, value: Any) -> bool:
        """Store a value unless the name is taken. Of several callers, exactly one gets True."""
        return self._files.create(self._path(name), seal({"nonce": os.urandom(8).hex(), "value": value}))

    def put(self, name: str, value: Any) -> None:
        self._files.publish(self._path(name), seal({"value": value}))

    def first(self, name: str, value: Any) -> Any:
        """Store the value unless another is there, and return the one that is stored."""
        if (stored := self.get(name)) is None:
            self.create(name, value)
            stored = self.get(name)
        return stored

    def update(self, name: str, value: Any) -> bool:
        """Like `put`, with no write if the value is there already. Returns whether it wrote."""
        if is_new := bool(self.get_or_ignore(name) != value):
            self.put(name, value)
        return is_new

    def get(self, name: str) -> Any:
        """The value, or None if there is no such record."""
        try:
            return read_sealed(self._files, self._path(name)).get("value")
        except FileNotFoundError:
            return None

    def get_or_ignore(self, name: str) -> Any:
        """Like `get`, for a record that can be made again: a damaged one counts as absent."""
        try:
            return self.get(name)
        except CorruptCheckpoint as error:
            logger.warning(f"Ignoring a damaged record: {error}.")
            return None

    def list(self, folder: str) -> list[str]:
        """The sorted names in a folder, without the folder. Those in bundles are left out."""
        names = (name for name in self._files.list(f"{self._folder}/{folder}") if not is_bundle(name))
        return sorted(name.removesuffix(".json") for name in names if name.endswith(".json") and name[0] != ".")

    def bundled(self, folder: str) -> BundledFolder:
        return BundledFolder(self._files, f"{self._folder}/{folder}")

    def delete(self, name: str) -> None:
        self._files.delete(self._path(name))

    def clear(self, folder: str) -> None:
        self._files.delete_tree(f"{self._folder}/{folder}")

    def _path(self, name: str) -> str:
        if not is_inside(name):
            raise BadInput(f"{name!r} cannot name a record: it would leave the job's folder.")
        return f"{self._folder}/{name}.json"


@dataclass(frozen=True)
class Identity:
    """`definition` is what the user asked for. `resolved` is what "auto" and the like meant on the first attempt."""

    id: str
    kind: str
    definition: Any
    resolved: dict[str, Any]

    @property
    def folder(self) -> str:
        return f"state-{self.id}"

    def to_bytes(self) -> bytes:
        return seal(asdict(self))


class Job:
    """All that lies at STORE/NAME.

    `identify` and `require` bind this object to one identity, so it never touches a later job of the same name.
    """

    def __init__(self, url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> None:
        self.files = open_files(url, storage_options)
        self.url = self.files.url
        self.name = self.url.rpartition("/")[2]
        self.bound: Identity | None = None
        self.taken_over_at: str | None = None
        """The URL of a mirror that has a higher claim than this store. The next fence then stops the writer."""

    @property
    def records(self) -> Records:
        return Records(self.files, self.require().folder)

    def identity(self) -> Identity | None:
        """What job.json says now."""
        try:
            identity = Identity(**read_sealed(self.files, JOB_FILE))
            if not STATE_FOLDER.fullmatch(identity.folder):
                raise TypeError
        except FileNotFoundError:
            return None
        except (CorruptCheckpoint, TypeError):
            raise CorruptCheckpoint(
                f"{self.files.locate(JOB_FILE)} is damaged or edited, or is not stepsafe's. Restore it from the "
                "copy in the job's state folder with `stepsafe verify --repair`, or use another name."
            ) from None
        return identity

    def require(self) -> Identity:
        self.bound = self.bound or self.identity()
        if self.bound is None:
            parent = shlex.quote(self.url.rpartition("/")[0])
            hint = f"`stepsafe ls {parent}` lists the jobs beside it."
            if self.url == os.path.abspath(self.name):
                hint = (
                    f"Name a job with its store, such as {shlex.quote(f'runs/{self.name}')}: `stepsafe ls` lists them."
                )
            raise BadInput(f"There is no job at {self.url}. {hint}")
        return self.bound

    def ensure_is(self, identity: Identity) -> None:
        """Raise Superseded if the job was removed or replaced."""
        current = self.identity()
        if current is None or current.id != identity.id:
            raise Superseded(f"{self.url} was removed or replaced while this attempt ran, so the attempt has stopped.")

    def check(self, kind: str, definition: Any) -> Identity | None:
        """The stored identity, if this definition may go on from it. Writes nothing."""
        stored, definition = self.identity(), as_stored(definition, "What defines a job")
        if stored is None or (stored.kind, kind) == ("import", "train"):
            return stored
        changes = list(_differences({"kind": stored.kind}, {"kind": kind}) if stored.kind != kind else ())
        changes = changes or list(_differences(stored.definition, definition))
        if not changes:
            return stored
        if self._failed_with_nothing_saved(stored):
            return None
        raise JobChanged(_refusal(self.url, stored.kind == kind == "train", changes))

    def identify(self, kind: str, definition: Any, resolve: Callable[[], dict[str, Any]] = dict) -> Identity:
        """Create the job, or make sure that the stored one is the same. `resolve` runs only for a new job."""
        definition = as_stored(definition, "What defines a job")
        while (identity := self.check(kind, definition)) is None:
            new = Identity(os.urandom(8).hex(), kind, definition, as_stored(resolve(), "Resolved settings"))
            self._clear_the_way(kind, definition)
            # The spare copy goes first, so that a job always has its state folder.
            self.keep_copy(new)
            if not self.files.create(JOB_FILE, new.to_bytes()):
                self.files.delete_tree(new.folder)
        self.require_state(identity)
        if identity.kind != kind:
            # Training goes on from an import in place: the id stays, and with it the checkpoint.
            identity = replace(identity, kind=kind, definition=definition, resolved={**identity.resolved, **resolve()})
            self.keep_copy(identity)
            self.files.publish(JOB_FILE, identity.to_bytes())
        self.bound = identity
        return identity

    def require_state(self, identity: Identity) -> None:
        """Raise if the whole state folder is gone, since the job would then pass for a new one."""
        if identity.folder not in self.state_folders():
            self.ensure_is(identity)
            raise CorruptCheckpoint(
                f"{self.files.locate(identity.folder)} is missing, and with it every checkpoint. {RESTORE_OR_REMOVE}"
            )

    def discard(self, identity: Identity) -> None:
        """Delete a job that has saved nothing. If this is killed, `gc` removes what is left."""
        self.files.delete_tree(f"{identity.folder}/streams")
        self.files.delete(JOB_FILE)
        self.files.delete_tree(identity.folder)

    def has_saved(self, identity: Identity) -> bool:
        """Whether the job has a checkpoint, or a receipt to show that it once had one."""
        streams = f"{identity.folder}/streams"
        listings = (
            Listing.parse(self.files.list(f"{streams}/{name}/manifests")) for name in self.files.folders(streams)
        )
        return any(each.entries for each in listings) or bool(Records(self.files, identity.folder).list(RECEIPTS))

    def probe(self) -> None:
        """Raise StoreError now if the store cannot be written."""
        path = temporary_beside(JOB_FILE)
        self.files.write(path, b"probe")
        self.files.delete(path)
        self.files.delete_if_empty()

    def streams(self) -> tuple[str, ...]:
        return self.files.folders(f"{self.require().folder}/streams")

    def state_folders(self) -> list[str]:
        return [name for name in self.files.folders() if STATE_FOLDER.fullmatch(name)]

    def whole_state_folders(self) -> list[str]:
        """The state folders that hold streams and a spare job.json, from which a job can be brought back."""
        return [folder for folder in self._folders_with_streams() if JOB_FILE in self.files.list(folder)]

    def keep_copy(self, identity: Identity) -> None:
        self.files.publish(f"{identity.folder}/{JOB_FILE}", identity.to_bytes())

    def _clear_the_way(self, kind: str, definition: Any) -> None:
        stored = self.identity()
        if stored is None and (orphans := self._folders_with_streams()) and self.identity() is None:
            logger.warning(
                f"{self.url} has no {JOB_FILE}, so a new job starts there. {orphans[0]} is left from an earlier one: "
                f"if that was not removed on purpose, stop this run and restore {orphans[0]}/{JOB_FILE}."
            )
        elif stored is not None and self._failed_with_nothing_saved(stored) and self.check(kind, definition) is None:
            self.discard(stored)

    def _folders_with_streams(self) -> list[str]:
        return [folder for folder in self.state_folders() if "streams" in self.files.folders(folder)]

    def _failed_with_nothing_saved(self, identity: Identity) -> bool:
        """Such a job may be defined anew: it has nothing to lose, and the user's next move is to correct its file."""
        records = Records(self.files, identity.folder)
        attempts = records.list(ATTEMPTS)
        if not attempts or (records.get_or_ignore(f"{ATTEMPTS}/{attempts[-1]}") or {}).get("ended") != "failed":
            return False
        return not self.has_saved(identity)


def _differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}" if path else key)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(pair[0], pair[1], f"{path}[{index}]")
    elif old != new and repr(old) != repr(new):  # NaN is not equal to itself
        yield path or "config", old, new


def _refusal(url: str, can_fork: bool, changes: list[tuple[str, Any, Any]]) -> str:
    def shown(value: Any) -> str:
        text = "not set" if value is _ABSENT else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= 200 else f"{text[:200]}..."

    lines = some_lines([f"{path}: was {shown(old)}, now {shown(new)}" for path, old, new in changes])
    advice = f"Undo the change, give the job a new name, or remove the old one with `stepsafe rm {shlex.quote(url)}`."
    if can_fork:
        settings = [f"{path}={json.dumps(new)}" for path, _, new in changes if new is not _ABSENT]
        command = shlex.join(["stepsafe", "fork", url, f"{url}-2", *(x for each in settings for x in ("--set", each))])
        advice = f"Undo the change, or go on from its checkpoint under a new name:\n  {command}"
    return f"{url} was started with other settings, and is untouched:{lines}\n{advice}"
