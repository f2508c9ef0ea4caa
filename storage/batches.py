"""The index of finished batches. Its names say enough that one listing serves a job of any size."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import Job

_FOLDER = "done"
_NAME = re.compile(r"(.+)\.([0-9]{1,18})\.([0-9a-f]{16})")


class Done(NamedTuple):
    steps: int
    digest: str


def batch_stream(number: int) -> str:
    return f"batch-{number:05d}"


def mark_done(job: Job, stream: str, steps: int, summary: Any) -> None:
    """Call once the batch's final checkpoint is durable and its views are published."""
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
