"""Where a job stands, from the store alone: its attempts, its finished batches and its newest checkpoint."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Container
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, NamedTuple

from stepsafe.storage.backends.files import is_temporary
from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import ATTEMPTS, Job
from stepsafe.storage.ledger import AttemptRecord, Ledger
from stepsafe.storage.stream import MAIN, Stream

logger = logging.getLogger(__name__)

_FOLDER = "done"
_NAME = re.compile(r"(.+)\.([0-9]{1,18})\.([0-9a-f]{16})")

GOAL = "goal"
INEXACT, CHECKSUMS = "inexact", "step-checksums"
"""Records of a command job."""
# A stream with this ending holds bulky model state for the stream without it, and counts no steps.
SIDE_STREAM_SUFFIX = "-state"
WITHDRAWN = "withdrawn"
"""The record that names the streams whose batches an edit has taken out of a generation job."""
_VIEWS_OF_THE_WHOLE = ("index.jsonl", "metadata.jsonl")


def record_name(number: int) -> str:
    return f"{ATTEMPTS}/{number:06d}"


def read_attempts(job: Job, after: int = 0, settle: bool = True) -> list[AttemptRecord]:
    """The attempts numbered above `after`. With `settle`, one that fell silent before a later one counts as killed."""
    found = job.records.bundled(ATTEMPTS).read(after=f"{after:06d}.json")
    for problem in found.damaged.values():
        logger.warning(f"Ignoring a damaged record: {problem}.")
    known = {each.name for each in fields(AttemptRecord)}
    versions = [
        AttemptRecord(**{key: value for key, value in stored["value"].items() if key in known})
        for _, stored in found.documents
    ]
    # An attempt that was frozen may write again after its record has gone into a bundle.
    records = list(
        {each.number: each for each in sorted(versions, key=lambda each: (each.number, each.heard))}.values()
    )
    for index, record in enumerate(records if settle else ()):
        silent = record.ended is None and not record.running
        if silent and any(record.overlaps(later) for later in records[index + 1 :]):
            record.ended = "killed"
    return records


class Done(NamedTuple):
    steps: int
    digest: str


def batch_stream(number: int) -> str:
    return f"batch-{number:05d}"


def mark_done(job: Job, stream: str, steps: int, summary: Any) -> None:
    """Call once the batch's final checkpoint is durable and its outputs are written."""
    job.records.put(_name(stream, Done(steps, json_digest(summary))), summary)


def unmark_done(job: Job, stream: str, done: Done) -> None:
    job.records.delete(_name(stream, done))


def done_batches(job: Job) -> dict[str, Done]:
    matches = map(_NAME.fullmatch, job.records.list(_FOLDER))
    return {match[1]: Done(int(match[2]), match[3]) for match in matches if match}


def batch_summary(job: Job, stream: str, done: Done) -> Any:
    summary = job.records.get(_name(stream, done))
    if summary is None:
        raise CorruptCheckpoint(f"The record of {stream} in {job.url} is missing. Run the job again.")
    return summary


def _name(stream: str, done: Done) -> str:
    return f"{_FOLDER}/{stream}.{done.steps}.{done.digest}"


class JobProgress(NamedTuple):
    step: int
    batches_done: int
    newest: tuple[Stream, CheckpointId] | None


def step_streams(job: Job) -> list[str]:
    withdrawn = set((job.require().kind == "generate" and job.records.get_or_ignore(WITHDRAWN)) or ())
    return [name for name in job.streams() if not name.endswith(SIDE_STREAM_SUFFIX) and name not in withdrawn]


def progress_of(job: Job) -> JobProgress:
    done = done_batches(job)
    heads = stream_heads(job, done)
    step = sum(batch.steps for batch in done.values()) + sum(entry.step for _, entry in heads)
    return JobProgress(step, len(done), heads[-1] if heads else None)


def stream_heads(job: Job, done: Container[str]) -> list[tuple[Stream, CheckpointId]]:
    """The newest checkpoint of each stream that has one, except for the batches that are done."""
    streams = (Stream(job, job.require(), name) for name in step_streams(job) if name not in done)
    return [(stream, entry) for stream in streams for entry in stream.listing().entries[-1:]]


def committed_steps(job: Job) -> int:
    """Summed over a generation job's batches; 0 for a job that does not exist yet."""
    if job.bound is not None:
        return progress_of(job).step
    if job.identity() is None:
        return 0
    try:
        return progress_of(job).step
    finally:
        job.bound = None  # looking must not tie the caller to a job that may yet be redefined


@dataclass(frozen=True)
class JobStatus:
    url: str
    name: str
    kind: str
    state: str
    step: int
    total_steps: int | None
    attempts: list[AttemptRecord]
    outputs: list[str]
    metrics: dict[str, float]
    manifest: str | None
    inexact: list[str] = field(default_factory=list)
    """For a command job, each time that it went on with a result that may differ, and why."""

    @property
    def preemptions(self) -> int:
        return sum(attempt.ended in ("killed", "stopped") for attempt in self.attempts if not attempt.then_paused)

    def steps_lost(self, attempt: AttemptRecord) -> int:
        """Steps computed but not committed, as of the attempt's last heartbeat. Unknown, so 0, among several lanes."""
        if attempt.running or attempt.lane[1] > 1 or attempt.ended in ("finished", "paused", "stopped"):
            return 0
        kept = next((later.resumed_from for later in self.attempts if later.number > attempt.number), self.step)
        return min(attempt.steps_computed, max(0, attempt.resumed_from + attempt.steps_computed - kept))

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.attempts, self.steps_lost, self.step)

    @property
    def seconds_left(self) -> float | None:
        """The time that the remaining steps will take if nothing disturbs them. None if that is not known."""
        if self.state == "finished":
            return 0.0
        pace = self.ledger.seconds_per_step
        return None if pace is None or self.total_steps is None else pace * max(0, self.total_steps - self.step)

    def to_json(self) -> dict[str, Any]:
        attempts = [
            {
                "number": attempt.number,
                "resumed_from": attempt.resumed_from,
                "ended": attempt.ended,
                "error": attempt.error,
                "started": datetime.fromtimestamp(attempt.started, UTC).isoformat(timespec="seconds"),
                "seconds": round(attempt.heard - attempt.started, 3),
                "host": attempt.process["host"],
                "pid": attempt.process["pid"],
                "steps_computed": attempt.steps_computed,
                "steps_lost": self.steps_lost(attempt),
                "saving_seconds": round(attempt.saving_seconds, 3),
                "details": attempt.details,
            }
            for attempt in self.attempts
        ]
        ledger = self.ledger
        return {
            **vars(self),
            "eta_seconds": None if (left := self.seconds_left) is None else round(left, 1),
            "goodput": None if ledger.goodput is None else round(ledger.goodput, 4),
            "seconds": {name: round(seconds, 3) for name, seconds in ledger.seconds.items()},
            "attempts": attempts,
            "preemptions": self.preemptions,
            "steps_lost": sum(map(self.steps_lost, self.attempts)),
            "saving_seconds": round(sum(attempt.saving_seconds for attempt in self.attempts), 3),
        }


def job_status(job: Job, with_outputs: bool = True) -> JobStatus:
    identity = job.require()
    # Read before the checkpoints, so that an attempt which ends meanwhile is not taken to have stopped short.
    attempts = read_attempts(job)
    goal, (step, batches_done, newest) = job.records.get_or_ignore(GOAL) or {}, progress_of(job)
    if goal.get("batches") is not None:
        finished = batches_done >= goal["batches"]
    else:
        finished = newest is not None and newest[0].name == MAIN and newest[1].final
    # A pipeline may take more or fewer steps than it was asked for.
    total = step if finished and goal.get("batches") is not None else goal.get("total_steps")
    return JobStatus(
        url=job.url,
        name=job.name,
        kind=identity.kind,
        state=_state(attempts, finished),
        step=step,
        total_steps=total,
        attempts=attempts,
        outputs=_outputs(job) if with_outputs else [],
        metrics=_metrics(*newest) if newest else {},
        manifest=newest[0].manifest_path(newest[1]) if newest else None,
        inexact=(identity.kind == "command" and job.records.get_or_ignore(INEXACT)) or [],
    )


def publish_latest(job: Job) -> None:
    status = job_status(job, with_outputs=False)
    latest = {
        "status": status.state,
        "completed_step": status.step,
        "resume_step_index": status.step,
        "total_steps": status.total_steps,
        "manifest": status.manifest,
    }
    job.files.publish("latest.json", json.dumps(latest, indent=2).encode() + b"\n")


def _state(attempts: list[AttemptRecord], finished: bool) -> str:
    current = [
        attempt
        for index, attempt in enumerate(attempts)
        if not any(attempt.overlaps(later) for later in attempts[index + 1 :])
    ]
    if any(attempt.running for attempt in current):
        return "running"
    endings = {attempt.outcome for attempt in current}
    if finished:
        return "finished"
    return "failed" if "failed" in endings else "interrupted" if endings & {None, "killed", "stalled"} else "paused"


def _outputs(job: Job) -> list[str]:
    names = sorted(job.files.walk("outputs"))
    return [f"outputs/{name}" for name in names if not is_temporary(name) and name not in _VIEWS_OF_THE_WHOLE]


def _metrics(stream: Stream, entry: CheckpointId) -> dict[str, float]:
    try:
        return stream.manifest(entry).metrics
    except CorruptCheckpoint:
        return {}  # collected meanwhile, or damaged, which `verify` and a resume report
