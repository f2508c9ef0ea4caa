"""Trying out, for real, each thing that the commit protocol asks of a store."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from stepsafe.storage.backends.files import Files
from stepsafe.storage.backends.local import LocalFiles, bucket_mount
from stepsafe.storage.errors import StepsafeError, StoreError, in_words

_RIVALS = 4
_TRIAL_BYTES = 8 << 20
_SLOW_MEGABITS = 50


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "warning", "failed"]
    detail: str


def check_store(files: Files) -> Iterator[Check]:
    """Works in a scratch folder of its own, which it removes."""
    trial = _Trial(files)
    yield (first := _timed("write", trial.write))
    if first.result == "ok":
        yield _timed("exclusive create", trial.create)
        yield _timed("list", trial.list)
        yield _timed("speed", trial.speed)
        yield _timed("delete", trial.delete)
        yield _timed("deleted files", trial.deleted_files)


class _Trial:
    """Each check raises if it fails, and returns a weakness if it finds one."""

    def __init__(self, files: Files) -> None:
        self._files, self._folder = files, f".stepsafe-doctor-{os.urandom(4).hex()}"
        self._written, self._created = f"{self._folder}/written", f"{self._folder}/created"

    def write(self) -> None:
        self._files.publish(self._written, data := os.urandom(1024))
        if self._files.read(self._written) != data:
            raise StoreError(f"{self._files.url} gave back other bytes than were written. Do not keep jobs there.")

    def create(self) -> str | None:
        files = self._files
        with ThreadPoolExecutor(_RIVALS) as rivals:
            winners = sum(rivals.map(lambda rival: files.create(self._created, b"%d" % rival), range(_RIVALS)))
        if isinstance(files, LocalFiles) and (mount := bucket_mount(files.url)):
            return mount
        if winners == 1 and files.exclusive:
            return None
        return "this store has none, so two attempts that start at the same instant may not notice each other"

    def list(self) -> None:
        if set(self._files.list(self._folder)) != {"written", "created"}:
            raise StoreError(f"{self._files.url} does not list new files at once, and fencing needs that.")

    def speed(self) -> str | None:
        data, began = os.urandom(_TRIAL_BYTES), time.perf_counter()
        self._files.write(self._written, data)
        if (rate := _TRIAL_BYTES / (time.perf_counter() - began)) >= _SLOW_MEGABITS * 1e6 / 8:
            return None
        return (
            f"{8 * rate / 1e6:.0f} Mbit/s: each GB takes {in_words(1e9 / rate)} to save, and a kill loses that much "
            "more. Keep the job on a nearer store, and name this one as its `checkpoint.mirror`"
        )

    def delete(self) -> None:
        self._files.delete_all([self._written, self._created])  # by name, in case listing is what is refused
        self._files.delete_tree(self._folder)
        if self._files.list(self._folder):
            raise StoreError(f"{self._files.url} still lists deleted files.")

    def deleted_files(self) -> str | None:
        try:
            return self._files.why_deleted_files_cost()
        except StoreError as error:
            return f"check yourself that versioning and soft delete are off, or expire soon. {error}"


def _timed(name: str, check: Callable[[], str | None]) -> Check:
    began = time.perf_counter()
    try:
        weakness = check()
    except (StepsafeError, FileNotFoundError) as error:
        return Check(name, "failed", str(error))
    return Check(name, "warning" if weakness else "ok", weakness or f"{1000 * (time.perf_counter() - began):.0f} ms")
