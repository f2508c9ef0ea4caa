"""A folder on any store, with the few operations that the commit protocol needs, each retried within bounds."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import logging
import math
import os
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TypeVar

from stepsafe.storage.backends.patience import Patience, patience_with
from stepsafe.storage.errors import BadInput, StepsafeError, StoreError, StoreFull, StoreUnavailable, in_words

logger = logging.getLogger(__name__)
T = TypeVar("T")
Bytes = bytes | bytearray | memoryview

TRIES = 5
RETRY_STATUSES = (408, 409, 429)
"""The HTTP statuses below 500 that another try may cure."""
FIRST_BACKOFF_SECONDS = 0.25
_MOST_DOUBLINGS = 4
_DEFAULT_TIMEOUT_SECONDS = 20.0
_BYTES_PER_TIMEOUT = 16 << 20

NO_PERMISSION = "Check the permissions and credentials, or choose another store"
_NOT_A_FOLDER = "A file is where a folder should be, or the reverse: choose another place"
FULL = "Free some space and run again; earlier checkpoints are intact"
_FIXES: dict[int | None, str] = {
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], NO_PERMISSION),
    **dict.fromkeys([errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP], _NOT_A_FOLDER),
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], FULL),
    errno.ENAMETOOLONG: "Choose a shorter name",
    errno.ENOENT: "Check that the place exists and can be written",
}


class Files(ABC):
    """Paths are relative and use "/". Only a read raises FileNotFoundError, and only when the store said so.

    Any other failure is a StoreError, or StoreUnavailable once the tries and any `Patience` are spent.
    Nothing is cached.
    """

    url: str
    exclusive = True
    _has_tried_again = False

    def locate(self, path: str) -> str:
        return f"{self.url}/{path}" if path else self.url

    def read(self, path: str, limit: int | None = None) -> bytes:
        """The file's bytes, or its first `limit`."""
        return self._request("read", path, lambda: self._read(path, limit))

    def read_into(self, path: str, buffer: memoryview, limit: int) -> Bytes:
        """Like `read`, but free to use the given page-aligned buffer in place of fresh memory."""
        data = self._request("read", path, lambda: self._read_into(path, buffer, limit))
        patience_with(self.url).on_activity(0)
        return data

    def list(self, folder: str = "") -> dict[str, int]:
        """The names and sizes of the files directly in a folder. A missing folder is empty."""
        found = self._request("list", folder, lambda: self._list(folder))
        return {name: size for name, size in found.items() if size is not None}

    def folders(self, folder: str = "") -> tuple[str, ...]:
        found = self._request("list", folder, lambda: self._list(folder))
        return tuple(sorted(name for name, size in found.items() if size is None))

    def walk(self, folder: str = "") -> dict[str, int]:
        """Every file below a folder, by its path relative to that folder."""
        return self._request("list", folder, lambda: self._walk(folder))

    def write(self, path: str, data: Bytes) -> None:
        """Write a file whose name nobody else uses. It is durable once its folder has been `sync`ed."""
        self._request("write", path, lambda: self._write(path, data))
        patience_with(self.url).on_activity(0)

    def copy_on_server(self, source: Files, source_path: str, path: str) -> bool:
        """Have the store itself publish a copy of a file. False if it cannot, and the caller must send the bytes."""
        return False

    def sync(self, folder: str) -> None:
        self._request("write", folder, lambda: self._sync(folder))

    def publish(self, path: str, data: Bytes) -> None:
        """Durably create or replace a file. Readers see the old bytes or the new, never a part."""
        self._request("write", path, lambda: self._publish(path, data))

    def check_path(self, path: str) -> None:  # noqa: B027  (an object store takes any key)
        """Raise StoreError if no file can have this path. It sends no request."""

    def create(self, path: str, data: bytes, before_retry: Callable[[], None] | None = None) -> bool:
        """Durably create a file unless it exists. True if it now holds `data`.

        A request may succeed although its reply is lost, so after an error the file is read back. For that to tell
        who won, `data` must be something that nobody else would write.
        """
        tried = False

        def once() -> bool:
            nonlocal tried
            if tried and before_retry is not None:
                before_retry()
            tried = True
            try:
                self._create(path, data)
            except Exception as error:
                if self._fix(error) is not None and not isinstance(error, FileExistsError):
                    raise
                try:
                    won = self.read(path, len(data) + 1) == data
                except FileNotFoundError:
                    raise error from None
                if won:
                    self.sync(path.rpartition("/")[0])
                return won
            return True

        return self._request("create", path, once)

    def delete(self, path: str) -> None:
        """Deleting what is not there succeeds."""
        self._request("delete", path, lambda: self._delete(path))

    def delete_all(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.delete(path)

    def delete_tree(self, folder: str) -> None:
        self.delete_all(join(folder, name) for name in self.walk(folder))

    def delete_if_empty(self) -> None:  # noqa: B027  (an object store has no folders)
        """Remove this folder itself if nothing is in it."""

    def discard_unfinished(self, dry_run: bool = False) -> tuple[str, ...]:
        """Remove writes that began and never ended, and name them. A live writer just tries again."""
        unfinished = tuple(path for path in self.walk() if is_temporary(path))
        if not dry_run:
            self.delete_all(unfinished)
        return unfinished

    def check_fencing(self, path: str, data: bytes) -> None:  # noqa: B027  (most stores say what they lack)
        """Warn if a second writer could go unnoticed here. `path` was just created with `data`."""

    def why_deleted_files_cost(self) -> str | None:
        """If the store goes on billing for what is deleted: why, and the fix. Raises StoreError if it will not say."""
        return None

    def _request(self, verb: str, path: str, operation: Callable[[], T]) -> T:
        patience, began, request, answered = patience_with(self.url), time.monotonic(), object(), True
        try:
            for tries in itertools.count(1):
                try:
                    return operation()
                except StepsafeError as error:
                    answered = not isinstance(error, StoreUnavailable)
                    raise
                except Exception as error:
                    self._raise_if_final(verb, path, error)
                    waits = patience.failed(request, began, _describe(error))
                    if patience.is_spent or (tries >= TRIES and not waits):
                        answered = False
                        raise self._unavailable(f"Cannot {verb} {self.locate(path)}", tries, error, patience) from error
                    self._before_retry(error)
                # A private generator: the global one belongs to the user's training run.
                jitter = random.SystemRandom().uniform(0.5, 1)
                backoff = FIRST_BACKOFF_SECONDS * 2 ** min(tries - 1, _MOST_DOUBLINGS) * jitter
                patience.on_activity(backoff + request_timeout(_BYTES_PER_TIMEOUT))
                time.sleep(backoff)
            raise AssertionError
        finally:
            patience.ended(request, answered)

    def _raise_if_final(self, verb: str, path: str, error: Exception) -> None:
        if verb == "read" and isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, "no such file", self.locate(path)) from None
        if fix := self._fix(error):
            refusal = StoreFull if fix == FULL else StoreError
            raise refusal(f"Cannot {verb} {self.locate(path)}: {_describe(error)}. {fix}.") from error

    def _unavailable(self, what: str, tries: int, cause: Exception, patience: Patience) -> StoreUnavailable:
        spent = f"{in_words(patience.seconds)} (store_patience)" if patience.is_spent else f"{tries} tries"
        error = StoreUnavailable(
            f"{what} after {spent}: {_describe(cause)}. "
            f"{self._advice(cause)}, then run again; nothing committed is lost."
        )
        error.retryable = not patience.is_spent
        return error

    def _advice(self, error: Exception) -> str:
        """What the user can do about an error that retries have not cured."""
        return "Check that the store is up and reachable"

    def _before_retry(self, error: Exception) -> None:  # noqa: B027  (most stores need nothing)
        pass

    def _fix(self, error: Exception) -> str | None:
        """What the user must do about an error that no retry can cure; None if a retry may."""
        if isinstance(error, PermissionError):
            return NO_PERMISSION
        if isinstance(error, UnicodeEncodeError):
            return "Set LANG=C.UTF-8, or choose a name in plain letters"
        if isinstance(error, NotImplementedError):
            return "This kind of store does not support it: choose another"
        return _FIXES.get(error.errno) if isinstance(error, OSError) else None

    def _try_creating_again(self, path: str, data: bytes) -> None:
        """Some servers ignore the condition of a create, and report nothing."""
        if self.exclusive and not self._has_tried_again:
            self._has_tried_again = True
            with contextlib.suppress(Exception):  # a refusal is the good answer, and an outage is none
                self._create(path, data)
                self._lacks_exclusive_create()

    def _lacks_exclusive_create(self) -> None:
        self.exclusive = False
        say_once(
            f"{self.url} has no exclusive create, so fencing is weaker there: "
            "two attempts that start at the same instant may not notice each other."
        )

    def _walk(self, folder: str) -> dict[str, int]:
        found = {}
        for name, size in self._list(folder).items():
            if size is None:
                found.update({f"{name}/{path}": size for path, size in self._walk(join(folder, name)).items()})
            else:
                found[name] = size
        return found

    def _read_into(self, path: str, buffer: memoryview, limit: int) -> Bytes:
        return self._read(path, limit)

    def _write(self, path: str, data: Bytes) -> None:
        self._publish(path, data)

    def _sync(self, folder: str) -> None:  # noqa: B027  (an object store's writes are durable already)
        pass

    @abstractmethod
    def _read(self, path: str, limit: int | None) -> bytes: ...

    @abstractmethod
    def _list(self, folder: str) -> dict[str, int | None]:
        """Sizes by name, with None for a subfolder."""

    @abstractmethod
    def _publish(self, path: str, data: Bytes) -> None: ...

    @abstractmethod
    def _create(self, path: str, data: bytes) -> None:
        """Send the request once, and raise FileExistsError if the file is there."""

    @abstractmethod
    def _delete(self, path: str) -> None: ...


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def temporary_beside(path: str) -> str:
    folder, slash, _ = path.rpartition("/")
    return f"{folder}{slash}.{os.urandom(8).hex()}.stepsafe-tmp"


def is_temporary(path: str) -> bool:
    return path.endswith(".stepsafe-tmp")


def is_inside(path: str) -> bool:
    """Whether a relative path stays in the folder that it starts from."""
    return not set(path) & {"\\", "\0"} and not {"", ".", ".."} & set(path.split("/"))


def request_timeout(size: int = 0) -> float:
    """How long one request may take: the setting, and as much again for each 16 MiB that it carries."""
    setting = os.environ.get("STEPSAFE_STORE_TIMEOUT") or _DEFAULT_TIMEOUT_SECONDS
    try:
        seconds = float(setting)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise BadInput(f"STEPSAFE_STORE_TIMEOUT is {setting!r}. Set it to a number of seconds, such as 20.")
    return seconds * (1 + size / _BYTES_PER_TIMEOUT)


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError) or type(error).__name__.endswith("TimeoutError"):
        return "no answer in time"
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


@functools.cache
def say_once(message: str) -> None:
    logger.warning(message)
