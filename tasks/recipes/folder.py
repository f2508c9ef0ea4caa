"""A data folder as it was when an attempt began: on disk, on any fsspec URL, or zipped."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
from huggingface_hub import cached_assets_path

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import AttemptFailed, BadInput, StoreUnavailable
from stepsafe.storage.format.sealed import digest
from stepsafe.tasks.specs.recipe_parameters import no_data_at

_THREADS = 8
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "mtime", "created", "LastModified", "last_modified")


class DataFolder:
    """Files are known by the hash of their bytes. Each is read, and if remote downloaded, once for each version."""

    def __init__(self, url: str) -> None:
        self.url = url.removeprefix("file://")
        self._cache = open_files(cached_assets_path("stepsafe", "data"))
        self._downloads = Path(self._cache.locate("files"))
        self._index_name = f"{digest(self.url.encode())}.json"
        self._hashes: dict[str, str] = {}
        self._in_place = "://" not in self.url and not self._zipped
        listed = (
            self._list_zip() if self._zipped else _list_local(self.url) if self._in_place else _list_remote(self.url)
        )
        self._versions = {name: version for name, version in listed if not _is_hidden(name)}

    @property
    def names(self) -> list[str]:
        return sorted(self._versions)

    @property
    def _zipped(self) -> bool:
        return self.url.lower().endswith(".zip")

    def locate(self, name: str) -> str:
        return f"{self.url}/{name}"

    def take(self, names: Iterable[str], check: Callable[[str, bytes], object] | None = None) -> dict[str, str]:
        """Make these files readable, and return their hashes. `check` sees each new version, and may raise."""
        index = self._read_index()
        names = list(names)
        stale = [name for name in names if not self._is_current(name, index.get(name))]
        archive = self._open_zip() if self._zipped and stale else None
        files = open_files(self.url)

        def fetch(name: str) -> None:
            try:
                data = files.read(name) if archive is None else archive.read(self._zip_prefix + name)
            except (FileNotFoundError, zipfile.BadZipFile, RuntimeError) as error:
                raise BadInput(f"Cannot read {self.locate(name)} ({error}). Replace or remove it.") from None
            if check is not None:
                check(name, data)
            if not self._in_place:
                self._cache.publish(f"files/{digest(data)}", data)
            index[name] = [self._versions[name], digest(data)]

        try:
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(fetch, stale))
        finally:
            if stale:
                self._cache.publish(self._index_name, json.dumps(index).encode())
            if archive is not None:
                archive.close()
        hashes = {name: index[name][1] for name in names}
        self._hashes |= hashes
        return hashes

    def read(self, name: str) -> bytes:
        path = Path(self.locate(name)) if self._in_place else self._cached(self._hashes[name])
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            data = None
        if data is not None and digest(data) == self._hashes[name]:
            return data
        self._cache.delete(self._index_name)
        raise AttemptFailed(f"{path} was changed or removed during training. The next attempt reads the folder anew.")

    def _cached(self, name: str) -> Path:
        return self._downloads / name

    def _read_index(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(self._cache.read(self._index_name)))
        except (FileNotFoundError, ValueError):
            return {}

    def _is_current(self, name: str, known: list[str] | None) -> bool:
        return (
            known is not None
            and known[0] == self._versions[name]
            and (self._in_place or self._cached(known[1]).exists())
        )

    def _open_zip(self) -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(fsspec.open(self.url).open() if "://" in self.url else self.url)
        except FileNotFoundError:
            raise no_data_at(self.url) from None
        except (zipfile.BadZipFile, IsADirectoryError):
            raise BadInput(f"{self.url} is not a whole zip file. Make it again, or unpack it.") from None

    def _list_zip(self) -> list[tuple[str, str]]:
        with self._open_zip() as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir() and not _is_hidden(entry.filename)]
        # Zipping a folder puts everything under that folder's name.
        tops = {"".join(entry.filename.partition("/")[:2]) for entry in entries}
        self._zip_prefix = next(iter(tops)) if len(tops) == 1 and next(iter(tops)).endswith("/") else ""
        return [(entry.filename.removeprefix(self._zip_prefix), f"{entry.file_size} {entry.CRC}") for entry in entries]


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in name.split("/"))


def _list_local(folder: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Follows links, except back up the tree."""
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        raise no_data_at(folder) from None
    except OSError as error:
        raise BadInput(f"Cannot list {folder}: {error.strerror}.") from None
    above = (*above, os.path.realpath(folder))
    for entry in (entry for entry in entries if not _is_hidden(entry.name)):
        if entry.is_dir() and os.path.realpath(entry) not in above:
            yield from ((f"{entry.name}/{name}", version) for name, version in _list_local(entry.path, above))
        elif entry.is_file():
            yield entry.name, f"{entry.stat().st_size} {entry.stat().st_mtime_ns} {entry.stat().st_ctime_ns}"
        elif entry.is_symlink() and not entry.is_dir():
            yield entry.name, "broken link"


def _list_remote(url: str) -> list[tuple[str, str]]:
    # The store's own listing has deadlines and clear errors, but no versions.
    if not open_files(url).walk():
        raise no_data_at(url)
    try:
        filesystem, root = fsspec.url_to_fs(url)
        filesystem.invalidate_cache()
        found = filesystem.find(root, detail=True)
    except Exception as error:  # each filesystem has errors of its own
        raise StoreUnavailable(f"Cannot list {url}: {error}. Check that it is reachable, then run again.") from error
    return [
        (path.removeprefix(root.rstrip("/") + "/"), " ".join(str(details[f]) for f in _VERSION_FIELDS if f in details))
        for path, details in found.items()
        if details["type"] == "file"
    ]
