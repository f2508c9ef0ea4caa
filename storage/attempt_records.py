"""What an attempt says of itself, and what its silence means."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, fields
from typing import Any

from stepsafe.storage.job import Job
from stepsafe.storage.processes import known_dead
from stepsafe.storage.records import ATTEMPTS

SILENT_AFTER_SECONDS = 30.0


@dataclass
class AttemptRecord:
    """`ended` is finished, paused, stopped (by a signal), failed, superseded or killed; None while it runs."""

    number: int
    resumed_from: int
    started: float
    heard: float
    process: dict[str, Any]
    lane: list[int]
    details: dict[str, Any] = field(default_factory=dict)
    steps_computed: int = 0
    saving_seconds: float = 0.0
    ended: str | None = None
    error: str | None = None

    @property
    def running(self) -> bool:
        recent = time.time() - self.heard < SILENT_AFTER_SECONDS
        return self.ended is None and recent and not known_dead(self.process)

    def shares_work_with(self, other: AttemptRecord) -> bool:
        return self.lane == other.lane or self.lane[1] != other.lane[1]


def record_name(number: int) -> str:
    return f"{ATTEMPTS}/{number:06d}"


def read_attempts(job: Job, after: int = 0, settle: bool = True) -> list[AttemptRecord]:
    """With `settle`, one that left no ending and was followed by another counts as killed."""
    known, records = {each.name for each in fields(AttemptRecord)}, []
    for number in map(int, job.records.list(ATTEMPTS)):
        if number > after and (stored := job.records.hint(record_name(number))):
            records.append(AttemptRecord(**{key: value for key, value in stored.items() if key in known}))
    for index, record in enumerate(records if settle else ()):
        silent = record.ended is None and not record.running
        if silent and any(record.shares_work_with(later) for later in records[index + 1 :]):
            record.ended = "killed"
    return records
