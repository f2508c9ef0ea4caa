"""Judging whether a resume is exact, and what follows if it is not.

A kill loses the first steps after a checkpoint. Their checksums are kept, and the resume must repeat them.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

from stepsafe.storage.errors import AttemptFailed, Diverged, JobChanged, StoreError, some, some_lines
from stepsafe.storage.job import Job
from stepsafe.storage.status import CHECKSUMS, INEXACT
from stepsafe.tasks.programs.stored import ProgramMetadata

logger = logging.getLogger(__name__)

CHECKED_STEPS = 8
"""After each checkpoint."""

_MOST_CHECKSUMS = 256
_READS_AGAIN = "reads-again"


class ReadAgain(AttemptFailed):
    """The resume must start over, and read the batches that it skipped."""


class Exactness:
    """`step` is that of the restored checkpoint. `how_to_allow` is None if the user allows an inexact resume."""

    def __init__(self, job: Job, step: int | None, how_to_allow: str | None) -> None:
        self.skips_batches = step is None or not job.records.get_or_ignore(_READS_AGAIN)
        self._job, self._step, self._how_to_allow = job, step, how_to_allow
        self._expected: dict[str, dict[str, int]] = {} if step is None else job.records.get_or_ignore(CHECKSUMS) or {}
        self._kept = dict(self._expected)
        self._unchecked: Collection[str] = ()
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "stepsafe-checksums")
        self._is_queued = False
        self._warned: set[str] = set()

    def close(self) -> None:
        self._writer.shutdown()

    def warn(self, text: str) -> None:
        """Once, however many ranks say it."""
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)

    def compare_start(self, before: ProgramMetadata, now: ProgramMetadata) -> None:
        """How this start of a phase differs from the one that saved."""
        if changes := _changes({"ranks": before.ranks, **before.settings}, {"ranks": now.ranks, **now.settings}):
            if self._how_to_allow:
                raise JobChanged(
                    f"{self._job.url} was started with other settings, and is untouched:{some_lines(changes)}\n"
                    f"Undo the change, or give the job a new name. To go on all the same, {self._how_to_allow}."
                )
            self.go_on_inexactly(some(changes))
        if self._how_to_allow and (before.conditions["device"], now.conditions["device"]) == ("cuda", "cpu"):
            raise AttemptFailed(
                f"{self._job.url} ran on a GPU, and torch finds none here. Check the driver, or use another machine. "
                f"To go on on the CPU, {self._how_to_allow}"
            )
        if not before.ended and (moved := _changes(before.conditions, now.conditions)):
            self.go_on_inexactly(f"low bits may differ, since {some(moved)}", ["weights", "random numbers"])
        if edited := [name for name, checksum in now.sources.items() if before.sources.get(name, checksum) != checksum]:
            self.warn(f"{some(edited)} has changed since the checkpoint. Its new code runs, on the stored variables.")

    def compare_step(self, key: str, checksums: Mapping[str, int]) -> list[str]:
        """The kinds in which a step differs from the same step of an earlier attempt. If none, it is noted."""
        expected = self._expected.get(key, {})
        kinds = [kind for kind in expected if checksums.get(kind) != expected[kind] and kind not in self._unchecked]
        if not kinds and checksums != expected:
            with self._lock:
                self._kept = dict(islice(self._kept.items(), max(0, len(self._kept) - _MOST_CHECKSUMS), None))
                self._kept[key] = dict(checksums)
                if not self._is_queued:
                    self._is_queued = True
                    self._writer.submit(self._write_checksums)
        return kinds

    def _write_checksums(self) -> None:
        with self._lock:
            kept, self._is_queued = dict(self._kept), False
        with suppress(StoreError):  # the next save will meet the same error
            self._job.records.put(CHECKSUMS, kept)

    def differs(self, what: str, reading_may_mend: bool) -> None:
        """Raises, unless the user allows an inexact resume."""
        if reading_may_mend and self.skips_batches:
            self.skips_batches = False
            self._job.records.put(_READS_AGAIN, True)
            raise ReadAgain(f"On resuming, {what}. The next start reads the epoch again from its first batch.")
        if self._how_to_allow:
            raise Diverged(
                f"{self._job.url} cannot be resumed exactly: {what}. Its checkpoints are untouched. The program or its "
                "data has changed, or it keeps state that stepsafe cannot see, of which docs/programs.md has a list. "
                f"To go on inexactly, {self._how_to_allow}."
            )
        self.go_on_inexactly(what)

    def go_on_inexactly(self, reason: str, unchecked: Collection[str] | None = None) -> None:
        """Say so now and in `status`. From here on, the `unchecked` kinds are not compared, or by default none is."""
        if unchecked is None:
            self._expected, self._kept = {}, {}
        self._unchecked = unchecked or ()
        note = f"Resumed at step {self._step} inexactly: {reason}."
        if note not in (notes := self._job.records.get_or_ignore(INEXACT) or []):
            self._job.records.put(INEXACT, [*notes, note])
        self.warn(note)


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    known = (name for name in old if old[name] is not None and new.get(name) is not None)
    return [f"{name} was {old[name]}, and is now {new[name]}" for name in known if repr(old[name]) != repr(new[name])]
