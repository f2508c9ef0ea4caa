"""The log of the processes that worked on a job. It informs people; claims alone decide who may write."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from types import TracebackType
from typing import Any, Self

from stepsafe.storage.errors import AttemptFailed, BadInput, Paused, StepsafeError, StoreError, Superseded
from stepsafe.storage.format.bundles import FILES_IN_A_BUNDLE
from stepsafe.storage.format.sealed import as_stored
from stepsafe.storage.job import ATTEMPTS, Job
from stepsafe.storage.ledger import AttemptRecord
from stepsafe.storage.processes import is_on_this_machine, this_process
from stepsafe.storage.status import (
    GOAL,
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
PAUSED_BY = "paused_by"
_LATEST_EVERY_SECONDS = 30.0
_STOP = "stop"
_LONGEST_ERROR = 2000


@dataclass
class Launch:
    """When this process was given its work, and by which run. The next attempt to begin here records it."""

    time: float | None = None
    run: str | None = None


launch = Launch()


def set_goal(job: Job, total_steps: int | None, batches: int | None = None) -> None:
    """Say how much work the job has. With `batches`, it is finished once that many are done."""
    job.records.update(GOAL, {"total_steps": total_steps, "batches": batches})


def request_stop(job: Job) -> bool:
    """Ask the attempts that run now to save and pause. False if none is heard from; later ones are not affected.

    A process that hangs may have no heartbeat, or no attempt yet. Its supervisor goes by the request's time.
    """
    attempts = read_attempts(job)
    job.records.put(_STOP, {"up_to": max((each.number for each in attempts), default=0), "time": time.time()})
    return any(attempt.running for attempt in attempts)


def stop_requested_at(job: Job) -> float | None:
    requested: float | None = (job.records.get_or_ignore(_STOP) or {}).get("time")
    return requested


@dataclass(frozen=True)
class LastSeen:
    """What a supervisor knows of processes that have ended. It may be two seconds newer than their last heartbeat."""

    pids: Container[int]
    launched: float
    ended: float
    stepping_from: float | None
    stepped: float | None
    step: int | None


def record_ending(job: Job, seen: LastSeen, error: StepsafeError, then_paused: bool) -> None:
    """End the attempt of a process that could not do so itself. A hang before any attempt gets one of its own."""
    ending = _ending(error)
    own = (each for each in read_attempts(job, settle=False)[::-1] if is_on_this_machine(each.process))
    record = next((each for each in own if each.process["pid"] in seen.pids and each.started >= seen.launched), None)
    if record is None and ending == "stalled" and not then_paused:
        launch.time = seen.launched
        record_early_failure(job, error)
    if record is None or record.ended:
        return
    record.then_paused = then_paused
    record.ended, record.heard = "killed" if ending == "failed" else ending, seen.ended
    record.error = str(error)[:_LONGEST_ERROR] if ending == "stalled" else None
    if seen.step is not None:
        record.stepping_from, record.stepped = record.stepping_from or seen.stepping_from, seen.stepped
        if record.lane[1] == 1:
            record.steps_computed = max(record.steps_computed, seen.step - record.resumed_from)
    job.records.put(record_name(record.number), asdict(record))


def record_pause(job: Job, run: str, since: float, cause: str) -> None:
    """Say that a person ended this run's attempts. They themselves saw only a signal, and took it for a preemption."""
    for record in read_attempts(job, settle=False):
        is_ours = record.run == run and record.heard >= since and is_on_this_machine(record.process)
        if is_ours and record.ended in ("stopped", "killed") and not record.then_paused:
            record.ended = "paused" if record.ended == "stopped" else record.ended
            record.then_paused, record.details = True, {**record.details, PAUSED_BY: cause}
            job.records.put(record_name(record.number), asdict(record))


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
    def begin(
        cls,
        job: Job,
        lane: tuple[int, int] = (0, 1),
        details: dict[str, Any] | None = None,
        team: str | None = None,
        worker: int = 0,
    ) -> Self:
        record = AttemptRecord(
            number=0,
            resumed_from=committed_steps(job),
            started=time.time(),
            heard=time.time(),
            process=this_process(),
            lane=list(lane),
            details=as_stored(details or {}, "An attempt's details"),
            run=launch.run,
            launched=launch.time or time.time(),
            team=team,
            worker=worker,
        )
        launch.time = None
        while True:
            record.number = max(map(int, job.records.list(ATTEMPTS)), default=0) + 1
            if job.records.create(record_name(record.number), asdict(record)):
                break
        others = read_attempts(job, settle=False)
        # The newest stays a file of its own, since the next number is counted from it.
        over = {f"{other.number:06d}.json" for other in others if other.number < record.number and not other.running}
        if len(over) >= FILES_IN_A_BUNDLE:
            job.records.bundled(ATTEMPTS).merge(over.__contains__)
        for other in others:
            if other.number < record.number and other.running and other.overlaps(record):
                where = f"attempt {other.number}, process {other.process['pid']} on {other.process['host']}"
                logger.warning(f"{job.url} is still running ({where}). Taking it over.")
        return cls(job, record)

    def begin_steps(self) -> None:
        """Only the first call counts."""
        self._record.stepping_from = self._record.stepping_from or time.time()

    def count(self, steps: int = 0, saving_seconds: float = 0.0, flushing_seconds: float = 0.0) -> None:
        """Add to this attempt's totals. They reach the store with the next heartbeat."""
        self._record.steps_computed += steps
        self._record.saving_seconds += saving_seconds
        self._record.flushing_seconds += flushing_seconds
        if steps:
            self._record.stepped = time.time()

    def ensure_newest(self) -> None:
        """Raise Superseded if a later attempt does this one's batches. A new claim here would stop that attempt."""
        for other in read_attempts(self._job, after=self._others_checked, settle=False):
            if other.overlaps(self._record):
                raise Superseded(f"Attempt {other.number} has taken over {self._job.url}, so this one has stopped.")
            self._others_checked = other.number

    def works_beside(self, number: int | None) -> bool:
        """Whether that attempt is another worker of this one's team, and is running."""
        later = read_attempts(self._job, after=number - 1, settle=False) if number else []
        return any(each.number == number and each.running and each.is_teammate_of(self._record) for each in later)

    def end(self, error: BaseException | None = None) -> None:
        if self._ended.is_set():
            return
        self._ended.set()
        self._heart.join()
        self._record.ended = _ending(error)
        if self._record.ended in ("failed", "stalled"):
            known = isinstance(error, StepsafeError)
            self._record.error = (str(error) if known else f"{type(error).__name__}: {error}")[:_LONGEST_ERROR]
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
    if isinstance(error, AttemptFailed) and (error.was_killed or error.was_stalled):
        return "stalled" if error.was_stalled else "killed"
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
