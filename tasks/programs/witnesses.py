"""Checksums of the first steps after each checkpoint. A kill loses those steps, and a resume must repeat them."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from stepsafe.storage.errors import StoreError
from stepsafe.storage.job import Job

STEPS_AFTER_A_SAVE = 8

_RECORD = "witnesses"
_MOST_KEPT = 256


class Witnesses:
    def __init__(self, job: Job, resumes: bool) -> None:
        self._job = job
        self._expected: dict[str, dict[str, int]] = (job.records.get_or_ignore(_RECORD) or {}) if resumes else {}
        self._kept = dict(self._expected)
        self._ignored: Collection[str] = ()
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "stepsafe-witnesses")
        self._is_queued = False

    def ignore(self, kinds: Collection[str] | None = None) -> None:
        """Compare these no more, or nothing at all, once the resume is known to differ in them."""
        if kinds is None:
            self._expected, self._kept = {}, {}
        self._ignored = kinds or ()

    def differences(self, phase: str, step: int, rank: int, checksums: Mapping[str, int]) -> list[str]:
        """The kinds in which this step differs from the same step of an earlier attempt. If none, it is noted."""
        key = f"{phase}, step {step}, rank {rank}"
        expected = self._expected.get(key, {})
        kinds = [
            kind for kind, now in checksums.items() if expected.get(kind, now) != now and kind not in self._ignored
        ]
        if not kinds and checksums != expected:
            with self._lock:
                self._kept = dict(islice(self._kept.items(), max(0, len(self._kept) - _MOST_KEPT), None))
                self._kept[key] = dict(checksums)
                if not self._is_queued:
                    self._is_queued = True
                    self._writer.submit(self._write)
        return kinds

    def _write(self) -> None:
        with self._lock:
            kept, self._is_queued = dict(self._kept), False
        with suppress(StoreError):  # the next save will meet the same error
            self._job.records.put(_RECORD, kept)

    def close(self) -> None:
        self._writer.shutdown()
