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
    folder = f".stepsafe-doctor-{os.urandom(4).hex()}"
    data = os.urandom(1024)

    def write() -> None:
        files.publish(f"{folder}/written", data)
        if files.read(f"{folder}/written") != data:
            raise StoreError(f"{files.url} gave back other bytes than were written. Do not keep jobs there.")

    def create() -> str | None:
        with ThreadPoolExecutor(_RIVALS) as rivals:
            winners = sum(rivals.map(lambda rival: files.create(f"{folder}/created", b"%d" % rival), range(_RIVALS)))
        if isinstance(files, LocalFiles) and (mount := bucket_mount(files.url)):
            return mount
        if winners == 1 and files.exclusive:
            return None
        return "this store has none, so two attempts that start at the same instant may not notice each other"

    def list_() -> None:
        if set(files.list(folder)) != {"written", "created"}:
            raise StoreError(f"{files.url} does not list new files at once, and fencing needs that.")

    def speed() -> str | None:
        trial, began = os.urandom(_TRIAL_BYTES), time.perf_counter()
        files.write(f"{folder}/written", trial)
        if (rate := _TRIAL_BYTES / (time.perf_counter() - began)) >= _SLOW_MEGABITS * 1e6 / 8:
            return None
        return (
            f"{8 * rate / 1e6:.0f} Mbit/s: each GB takes {in_words(1e9 / rate)} to save, and a kill loses that much "
            "more. Keep the job on a nearer store, and name this one as its `checkpoint.mirror`"
        )

    def delete() -> None:
        files.delete_all(f"{folder}/{name}" for name in ("written", "created"))
        files.delete_tree(folder)
        if files.list(folder):
            raise StoreError(f"{files.url} still lists deleted files.")

    def deleted_files() -> str | None:
        try:
            return files.why_deleted_files_cost()
        except StoreError as error:
            return f"check yourself that versioning and soft delete are off, or expire soon. {error}"

    yield (first := _timed("write", write))
    if first.result == "ok":
        later = {"exclusive create": create, "list": list_, "speed": speed, "delete": delete}
        yield from (_timed(*each) for each in (later | {"deleted files": deleted_files}).items())


def _timed(name: str, check: Callable[[], str | None]) -> Check:
    began = time.perf_counter()
    try:
        weakness = check()
    except (StepsafeError, FileNotFoundError) as error:
        return Check(name, "failed", str(error))
    return Check(name, "warning" if weakness else "ok", weakness or f"{1000 * (time.perf_counter() - began):.0f} ms")
