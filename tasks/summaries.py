"""Checking the views that sum up a whole job, which no single checkpoint holds."""

from __future__ import annotations

from stepsafe.storage.batches import batch_summary, done_batches
from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.storage.store import CheckpointStore
from stepsafe.storage.verification import Verification


def verify_summaries(job: Job, report: Verification, repair: bool) -> None:
    """They may lag while a job runs or after it was cut short, so only a finished job's are judged."""
    if job_status(job, with_outputs=False).state != "finished":
        return
    try:
        expected = _summaries(job)
    except CorruptCheckpoint as error:
        report.damaged.append(str(error))
        return
    for path, data in expected.items():
        try:
            wrong = job.files.read(path) != data
        except FileNotFoundError:
            wrong = bool(data)
        report.files += 1
        if wrong and repair:
            job.files.publish(path, data)
        if wrong:
            (report.repaired if repair else report.wrong_views).append(path)


def _summaries(job: Job) -> dict[str, bytes]:
    kind = job.require().kind
    if kind == "generate":
        from stepsafe.tasks.generation.outputs import INDEX, index_lines

        rows = (row for stream, done in done_batches(job).items() for row in batch_summary(job, stream, done))
        return {INDEX: index_lines(rows)}
    if kind == "train":
        from stepsafe.tasks.training.trackers import JsonLines, metric_lines

        return {JsonLines.title: metric_lines(CheckpointStore(job).log())}
    return {}
