"""Files on any fsspec filesystem that has no class of its own here."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from stepsafe.storage.backends.files import Bytes, Files, join, request_timeout, temporary_beside

T = TypeVar("T")

# fsspec's memory filesystem is one unguarded dict.
_MEMORY_LOCK = threading.RLock()


class FsspecFiles(Files):
    _object_store = False
    """Whether an upload appears whole or not at all, and can be made conditional."""

    def __init__(self, url: str, filesystem: Any, root: str) -> None:
        self.url = url
        self._filesystem = filesystem
        self._root = root.rstrip("/")
        protocols = {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
        self._in_memory = "memory" in protocols
        self._object_store |= self._in_memory

    def _read(self, path: str, limit: int | None) -> bytes:
        def read() -> bytes:
            if limit is None or self._in_memory:
                return bytes(self._filesystem.cat_file(self._full(path))[:limit])
            with self._filesystem.open(self._full(path), "rb") as file:
                return bytes(file.read(limit))

        return self._call(read, limit or 0)

    def _list(self, folder: str) -> dict[str, int | None]:
        full = self._full(folder)
        try:
            entries = self._call(lambda: self._filesystem.ls(full, detail=True))
        except FileNotFoundError:
            return {}
        return {
            entry["name"].rstrip("/").rpartition("/")[2]: None if entry["type"] == "directory" else entry["size"] or 0
            for entry in entries
            if entry["name"].strip("/") != full.strip("/")
        }

    def _publish(self, path: str, data: Bytes) -> None:
        self._upload(path, bytes(data), exclusive=False)

    def _create(self, path: str, data: bytes) -> None:
        if not self._object_store:
            self._lacks_exclusive_create()
        self._upload(path, data, exclusive=True)

    def _delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(lambda: self._filesystem.rm_file(self._full(path)))

    def _upload(self, path: str, data: bytes, exclusive: bool) -> None:
        filesystem, target = self._filesystem, self._full(path)

        def upload() -> None:
            if self._object_store:
                filesystem.pipe_file(target, data, mode="create" if exclusive else "overwrite")
                return
            if exclusive and filesystem.exists(target):
                raise FileExistsError(target)
            temporary = temporary_beside(target)
            filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
            filesystem.pipe_file(temporary, data)
            filesystem.mv(temporary, target)

        self._call(upload, len(data))

    def _full(self, path: str) -> str:
        return join(self._root, path)

    def _call(self, request: Callable[[], T], size: int = 0) -> T:
        """fsspec has no timeout common to its filesystems, so a request runs on a thread that can be left behind."""
        if self._in_memory:
            with _MEMORY_LOCK:
                return request()
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                self._filesystem.invalidate_cache()
                outcome.set_result(request())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return outcome.result(request_timeout(size))
