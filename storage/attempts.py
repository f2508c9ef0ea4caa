"""The log of the processes that worked on a job. It informs people; claims alone decide who may write."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from types import TracebackType
from typing import Any, Self

from stepsafe.storage.errors import AttemptFailed, BadInput, Paused, StepsafeError, StoreError, Superseded
from stepsafe.storage.format.sealed import as_stored
from stepsafe.storage.job import ATTEMPTS, Job
from stepsafe.storage.processes import this_process
from stepsafe.storage.status import (
    GOAL,
    AttemptRecord,
    committed_steps,
    done_batches,
    job_status,
    publish_latest,
    read_attempts,
    record_name,
    stream_heads,
)
from stepsafe.storage.store import CheckpointStore

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0
_LATEST_EVERY_SECONDS = 30.0
_STOP = "stop"


def set_goal(job: Job, total_steps: int | None, batches: int | None = None) -> None:
    """Say how much work the job has. With `batches`, it is finished once that many are done."""
    goal = {"total_steps": total_steps, "batches": batches}
    if job.records.get_or_ignore(GOAL) != goal:
        job.records.put(GOAL, goal)


def request_stop(job: Job) -> bool:
    """Ask the attempts that run now to save and pause. False if there is none; later ones are not affected."""
    running = [record.number for record in read_attempts(job) if record.running]
    if running:
        job.records.put(_STOP, {"up_to": max(running)})
    return bool(running)


class Attempt:
    """This process's work on a job. A lane (i, n) is the i-th of n shares of a job's batches."""

    def __init__(self, job: Job, record: AttemptRecord) -> None:
        self.number = record.number
        self.resumed_from = record.resumed_from
        self.stop_requested = False
        self._job = job
        self._record = record
        self._others_checked = record.number
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="stepsafe-heartbeat", daemon=True)
        self._heart.start()

    @classmethod
    def begin(cls, job: Job, lane: tuple[int, int] = (0, 1), details: dict[str, Any] | None = None) -> Self:
        record = AttemptRecord(
            number=0,
            resumed_from=committed_steps(job),
            started=time.time(),
            heard=time.time(),
            process=this_process(),
            lane=list(lane),
            details=as_stored(details or {}, "An attempt's details"),
        )
        while True:
            record.number = max(map(int, job.records.list(ATTEMPTS)), default=0) + 1
            if job.records.create(record_name(record.number), asdict(record)):
                break
        for other in read_attempts(job, settle=False):
            if other.number < record.number and other.running and other.overlaps(record):
                where = f"attempt {other.number}, process {other.process['pid']} on {other.process['host']}"
                logger.warning(f"{job.url} is still running ({where}). Taking it over.")
        return cls(job, record)

    def count(self, steps: int = 0, saving_seconds: float = 0.0) -> None:
        """Add to this attempt's totals. They reach the store with the next heartbeat."""
        self._record.steps_computed += steps
        self._record.saving_seconds += saving_seconds

    def ensure_newest(self) -> None:
        """Raise Superseded if a later attempt does this one's batches. A new claim here would stop that attempt."""
        for other in read_attempts(self._job, after=self._others_checked, settle=False):
            if other.overlaps(self._record):
                raise Superseded(f"Attempt {other.number} has taken over {self._job.url}, so this one has stopped.")
            self._others_checked = other.number

    def end(self, error: BaseException | None = None) -> None:
        if self._ended.is_set():
            return
        self._ended.set()
        self._heart.join()
        self._record.ended = _ending(error)
        if self._record.ended == "failed":
            known = isinstance(error, StepsafeError)
            self._record.error = (str(error) if known else f"{type(error).__name__}: {error}")[:2000]
        self._write(with_latest=self._record.ended != "superseded")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.end(error)

    def _beat(self) -> None:
        latest_due = 0.0
        while not self._ended.wait(HEARTBEAT_SECONDS):
            if with_latest := time.monotonic() >= latest_due:
                latest_due = time.monotonic() + _LATEST_EVERY_SECONDS
            self._write(with_latest)

    def _write(self, with_latest: bool) -> None:
        """Store the heartbeat, and look for a stop request. Errors are only logged: the next save will meet them."""
        job = self._job
        try:
            job.ensure_is(job.require())
            job.records.put(record_name(self.number), asdict(replace(self._record, heard=time.time())))
            self.stop_requested = (job.records.get_or_ignore(_STOP) or {}).get("up_to", 0) >= self.number
            if with_latest:
                self._write_receipts()
                publish_latest(job)
        except StepsafeError as error:
            logger.debug(f"No heartbeat: {error}")

    def _write_receipts(self) -> None:
        """Here and not in the commit, so that a save costs no request for it."""
        if self._record.steps_computed or self._record.resumed_from:
            for stream, entry in stream_heads(self._job, done_batches(self._job)):
                stream.write_receipt(entry)


def _ending(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    if isinstance(error, Paused):
        return "stopped" if error.reason == "signal" else "paused"
    if isinstance(error, Superseded):
        return "superseded"
    if isinstance(error, AttemptFailed) and error.was_killed:
        return "killed"
    return "failed" if isinstance(error, Exception) else "stopped"


def record_early_failure(job: Job, error: BaseException) -> None:
    """Record a failure before the first step, so that `status` shows it and a job with nothing saved can be redefined.

    Nothing is recorded on a job that is running or finished, nor for bad input to a job that has checkpoints.
    """
    if not isinstance(error, Exception) or isinstance(error, Paused | Superseded | StoreError):
        return
    with suppress(StepsafeError):
        refused = isinstance(error, BadInput) and CheckpointStore(job).history()
        if not refused and job_status(job, with_outputs=False).state not in ("running", "finished"):
            with Attempt.begin(job) as attempt:
                attempt.end(error)
