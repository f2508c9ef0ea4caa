"""What an attempt says of itself, and what its silence means."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import time
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import psutil

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.job import Job
from stepsafe.storage.records import ATTEMPTS

logger = logging.getLogger(__name__)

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
        return self.ended is None and recent and not _known_dead(self.process)

    def shares_work_with(self, other: AttemptRecord) -> bool:
        return self.lane == other.lane or self.lane[1] != other.lane[1]


def record_name(number: int) -> str:
    return f"{ATTEMPTS}/{number:06d}"


def read_attempts(job: Job, after: int = 0, settle: bool = True) -> list[AttemptRecord]:
    """With `settle`, one that left no ending and was followed by another counts as killed."""
    known, records = {each.name for each in fields(AttemptRecord)}, []
    for number in map(int, job.records.list(ATTEMPTS)):
        try:
            if number > after and (stored := job.records.get(record_name(number))):
                records.append(AttemptRecord(**{key: value for key, value in stored.items() if key in known}))
        except CorruptCheckpoint as error:
            logger.warning(f"Attempt {number} is left out: {error}.")
    for index, record in enumerate(records if settle else ()):
        silent = record.ended is None and not record.running
        if silent and any(record.shares_work_with(later) for later in records[index + 1 :]):
            record.ended = "killed"
    return records


def this_process() -> dict[str, Any]:
    process = {"host": socket.gethostname(), "pid": os.getpid(), "born": psutil.Process().create_time()}
    return {**process, "namespace": _pid_namespace()}


def _known_dead(process: dict[str, Any]) -> bool:
    """On the machine that ran it, there is no need to wait for silence."""
    if (process["host"], process["namespace"]) != (socket.gethostname(), _pid_namespace()):
        return False
    try:
        found = psutil.Process(process["pid"])
        # The clock can be set a little between two looks at a start time.
        return found.status() == psutil.STATUS_ZOMBIE or bool(abs(found.create_time() - process["born"]) > 5)
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False


def _pid_namespace() -> str | None:
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None
