"""Reading a user's file or folder: a path, any fsspec URL, or `org/repo/subpath` on the Hub."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from stepsafe.storage.backends.files import request_timeout, temporary_beside
from stepsafe.storage.errors import BadInput, StepsafeError, StoreUnavailable
from stepsafe.storage.format.sealed import json_digest

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[^/]+)?(/.*)?")
_PASSWORD = re.compile(r"://[^/\s@:]*:[^/\s@]*@|://[^/\s@:]+:(?!\d+(?:/|$))[^\s@]+@")
_SIGNED = re.compile(r"://\S*[?&](sig|signature|x-amz-signature|x-goog-signature|token|password)=", re.IGNORECASE)
_VERSION_FIELDS = "size CRC ETag etag generation blob_id mtime created LastModified last_modified Last-Modified".split()  # noqa: SIM905
_CHUNK_BYTES = 1 << 20


def read_file(location: str, largest: int) -> bytes:
    """Returns the file's bytes. Stops reading, and refuses it, once there are more than `largest`."""
    data = bytearray()
    with opened(location) as file:
        while len(data) <= largest and (chunk := file.read(_CHUNK_BYTES)):
            data += chunk
    if len(data) > largest:
        raise BadInput(f"{location} is larger than the {largest >> 20} MiB that such a file may be.")
    return bytes(data)


@contextmanager
def opened(location: str) -> Iterator[Any]:
    with _explaining(location):
        filesystem, path = _filesystem_of(location)
        with filesystem.open(path) as file:
            yield file


def local_copy(location: str) -> str:
    """Returns a path as it is. What lies behind a URL is downloaded once for each version of it."""
    if "://" not in location:
        if not os.path.exists(location):
            raise BadInput(f"{location} does not exist on the machine that runs the job. Check the path.")
        return location
    source = source_at(location, cache_folder("models"))
    if not (files := source.files()):
        raise BadInput(f"There is nothing at {location}. Check the URL.")
    downloads = source.downloads / json_digest([location, {name: file.version for name, file in files.items()}])
    for file in files.values():
        replace(file, downloads=downloads).local()
    return str(replace(source, downloads=downloads).target)


def cache_folder(name: str) -> Path:
    from huggingface_hub import cached_assets_path

    return Path(cached_assets_path("stepsafe", name))


@dataclass
class Source:
    """A file or folder. A remote one is listed when asked, and downloaded only when its bytes are needed."""

    filesystem: Any
    path: str
    is_folder: bool
    downloads: Path
    version: str = ""
    """Changes when the file does."""

    @classmethod
    def of(cls, filesystem: Any, info: dict[str, Any], downloads: Path) -> Source:
        """`info` is an entry of an fsspec listing."""
        is_web_page = "url" in info and info.get("mimetype") == "text/html"  # a web server's list of a folder
        version = " ".join(str(info[field]) for field in _VERSION_FIELDS if field in info)
        return cls(filesystem, info["name"].rstrip("/"), info["type"] == "directory" or is_web_page, downloads, version)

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
        """What is directly in this folder and is not hidden, by name."""
        return {child.name: child for child in self._list() if not child.name.startswith(".")}

    def files(self) -> dict[str, Source]:
        """Returns every file at any depth, by relative path. fsspec's `find` would omit a folder that fails to list."""
        if not self.is_folder:
            return {self.name: self}
        return {
            f"{child.name}/{name}" if child.is_folder else name: file
            for child in self._list()
            for name, file in child.files().items()
        }

    @property
    def target(self) -> Path:
        """The path that `local` returns, whether or not the download has happened."""
        parts = (part for part in self.path.split("/") if part not in ("", ".", ".."))
        return Path(self.path) if self.is_local else self.downloads.joinpath(*parts)

    def local(self) -> Path:
        """Returns its path on this machine. A download takes that name only once it is whole."""
        if self.is_folder and not self.is_local:
            self.target.mkdir(parents=True, exist_ok=True)
            for child in self.children.values():
                child.local()
        elif not self.is_local and not self.target.exists():
            self.target.parent.mkdir(parents=True, exist_ok=True)
            partial = Path(temporary_beside(str(self.target)))
            try:
                with self._reaching():
                    self.filesystem.get_file(self.path, str(partial))
                partial.replace(self.target)
            finally:
                partial.unlink(missing_ok=True)
        return self.target

    def _list(self) -> list[Source]:
        with self._reaching():
            entries = self.filesystem.ls(self.path, detail=True) if self.is_folder else []
        found = (self.of(self.filesystem, entry, self.downloads) for entry in sorted(entries, key=lambda e: e["name"]))
        return [child for child in found if child.path != self.path]

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """Raises StoreUnavailable for any failure. An import would take it for damage, and use an older file."""
        try:
            yield
        except Exception as error:
            raise StoreUnavailable(f"Could not read {self}: {_reason(error)}") from error


def source_at(url: str, downloads: Path) -> Source:
    with _explaining(url):
        filesystem, path = _filesystem_of(url)
        return Source.of(filesystem, filesystem.info(path) | {"name": path}, downloads)


def open_source(text: str, downloads: Path) -> Source:
    """Returns the first of a URL, a path and a Hub repository that has something under this name."""
    try:
        refuse_credentials(text)
    except ValueError as error:
        raise BadInput(f"Cannot import: {error}.") from None
    failures = []
    for place, url in _places(text).items():
        try:
            return source_at(url, downloads)
        except StepsafeError as error:
            if error.retryable and "://" in text:
                raise
            failures.append(f"\n  {place}: {_reason(error.__cause__ or error)}")
    raise BadInput(f"Found nothing to import at {text}. Tried:{''.join(failures)}")


def _places(text: str) -> dict[str, str]:
    if "://" in text:
        return {text: text}
    path = os.path.abspath(os.path.expanduser(text))
    places = {f"the path {path}": f"file://{path}"}
    if _HUB_ID.fullmatch(text):
        places[f"the Hub repository {'/'.join(text.split('/')[:2])}"] = f"hf://{text}"
    return places


def _filesystem_of(location: str) -> tuple[Any, str]:
    if "://" not in location:
        return LocalFileSystem(), location
    options = {}
    if location.startswith(("http://", "https://")):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=request_timeout(), sock_read=request_timeout())
        options = {"block_size": 0, "client_kwargs": {"timeout": timeout, "trust_env": True}}
    filesystem, path = fsspec.url_to_fs(location, skip_instance_cache=True, **options)
    return filesystem, path


@contextmanager
def _explaining(location: str) -> Iterator[None]:
    """Raises BadInput for what only the user can mend, and StoreUnavailable for what another try may."""
    try:
        yield
    except StepsafeError:
        raise
    except Exception as error:  # each filesystem has errors of its own
        # fsspec reports any failure of a web server as a missing file, with the real error as its cause.
        cause = (error.__cause__ or error) if location.startswith(("http://", "https://")) else error
        status = getattr(cause, "status", 500)
        if isinstance(cause, FileNotFoundError):
            raise BadInput(f"{location} does not exist. A relative path starts from the file that names it.") from cause
        is_final = isinstance(cause, PermissionError | ImportError | ValueError) or "://" not in location
        if is_final or (status < 500 and status not in (408, 429)):
            raise BadInput(f"Cannot read {location}: {_reason(cause)}. Check its name and the credentials.") from cause
        raise StoreUnavailable(f"Cannot reach {location}: {_reason(cause)}. Run again once it answers.") from cause


def _reason(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such repository, or no access to it" if "repository not found" in str(error) else "nothing is there"
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def refuse_credentials(text: str) -> str:
    """Raises ValueError, without repeating the text, for a URL with a secret. Specs are stored and shown in the UI."""
    if "://" in text and (_PASSWORD.search(text[:4096]) or _SIGNED.search(text[:4096])):
        raise ValueError(
            "this URL holds a password or token, which would be stored with the job and shown in logs. "
            "Take it out, and give credentials through the environment or a Prefect block"
        )
    return text
