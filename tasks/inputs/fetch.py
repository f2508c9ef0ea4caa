"""Reading a user's file or folder: a path, any fsspec URL, or `org/repo/subpath` on the Hub."""

from __future__ import annotations

import os
import posixpath
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from stepsafe.storage.backends import open_files
from stepsafe.storage.backends.files import request_timeout
from stepsafe.storage.errors import BadInput, StoreError, StoreUnavailable

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[^/]+)?(/.*)?")
_PASSWORD = re.compile(r"://[^/\s@:]*:[^/\s@]*@|://[^/\s@:]+:(?!\d+(?:/|$))[^\s@]+@")
_SIGNED = re.compile(r"://\S*[?&](sig|signature|x-amz-signature|x-goog-signature|token|password)=", re.IGNORECASE)


def read_file(location: str, largest: int) -> bytes:
    read = _download if location.startswith(("http://", "https://")) else _read_stored
    data = read(location, largest + 1)
    if len(data) > largest:
        raise BadInput(f"{location} is larger than the {largest >> 20} MiB that such a file may be.")
    return data


def _read_stored(location: str, limit: int) -> bytes:
    folder, _, name = location.rpartition("/")
    try:
        return open_files(folder or "/").read(name, limit)
    except FileNotFoundError:
        raise BadInput(f"{location} does not exist. A relative path starts from the file that names it.") from None
    except StoreUnavailable:
        raise
    except StoreError as error:
        raise BadInput(str(error)) from None


def _download(url: str, limit: int) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=request_timeout()) as response:
            data: bytes = response.read(limit)
            return data
    except OSError as error:
        is_final = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429)
        raise (BadInput if is_final else StoreUnavailable)(f"Cannot download {url}: {error}. Check the URL.") from None


@dataclass
class Source:
    """A file or folder. A remote one is listed when asked, and downloaded only when its bytes are needed."""

    filesystem: Any
    path: str
    is_folder: bool
    downloads: Path

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.filesystem.unstrip_protocol(self.path))

    @property
    def parent(self) -> Source:
        return Source(self.filesystem, posixpath.dirname(self.path), True, self.downloads)

    @cached_property
    def children(self) -> dict[str, Source]:
        if not self.is_folder:
            return {}
        with self._reaching():
            entries = self.filesystem.ls(self.path, detail=True)
        found = [
            Source(self.filesystem, entry["name"].rstrip("/"), entry["type"] == "directory", self.downloads)
            for entry in sorted(entries, key=lambda entry: entry["name"])
        ]
        return {child.name: child for child in found if child.path != self.path and not child.name.startswith(".")}

    def local(self) -> Path:
        if self.is_local:
            return Path(self.path)
        target = self.downloads.joinpath(*(part for part in self.path.split("/") if part not in ("", ".", "..")))
        if self.is_folder:
            target.mkdir(parents=True, exist_ok=True)
            for child in self.children.values():
                child.local()
        elif not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with self._reaching():
                self.filesystem.get_file(self.path, str(target))
        return target

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """A request that fails must not pass for a half-written checkpoint, or an older one would be taken."""
        try:
            yield
        except Exception as error:
            raise StoreUnavailable(f"Could not read {self}: {_reason(error)}") from error


def open_source(text: str, downloads: Path) -> Source:
    """The first place that has something under this name."""
    try:
        refuse_credentials(text)
    except ValueError as error:
        raise BadInput(f"Cannot import: {error}.") from None
    failures = []
    for place, url in _places(text).items():
        try:
            filesystem, path = fsspec.url_to_fs(url, skip_instance_cache=True)
            is_folder = filesystem.info(path)["type"] == "directory"
            return Source(filesystem, path.rstrip("/"), is_folder, downloads)
        except Exception as error:  # each filesystem has errors of its own
            failures.append(f"\n  {place}: {_reason(error)}")
    raise BadInput(f"Found nothing to import at {text}. Tried:{''.join(failures)}")


def _places(text: str) -> dict[str, str]:
    if "://" in text:
        return {text: text}
    path = os.path.abspath(os.path.expanduser(text))
    places = {f"the path {path}": f"file://{path}"}
    if _HUB_ID.fullmatch(text):
        places[f"the Hub repository {'/'.join(text.split('/')[:2])}"] = f"hf://{text}"
    return places


def _reason(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such repository, or no access to it" if "repository not found" in str(error) else "nothing is there"
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def refuse_credentials(text: str) -> str:
    """Job specs are stored and shown in the UI, so a URL in one must hold no secret. The message does not repeat it."""
    if "://" in text and (_PASSWORD.search(text[:4096]) or _SIGNED.search(text[:4096])):
        raise ValueError(
            "this URL holds a password or token, which would be stored with the job and shown in logs. "
            "Take it out, and give credentials through the environment or a Prefect block"
        )
    return text
