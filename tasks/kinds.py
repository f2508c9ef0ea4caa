"""How each kind of job is planned, run and verified. Parts are imported on first use, so commands start quickly."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.job import Job
from stepsafe.storage.status import batch_summary, done_batches, job_status
from stepsafe.storage.store import CheckpointStore
from stepsafe.storage.verification import Verification
from stepsafe.tasks.process.runner import Outcome, Runner
from stepsafe.tasks.specs.base import JobSpec


@dataclass(frozen=True)
class Kind:
    _plan: str
    _run: str
    preload: tuple[str, ...]
    """Slow imports that its child will need."""

    def plan(self, spec: JobSpec) -> dict[str, Any]:
        plan: Callable[[JobSpec], dict[str, Any]] = pkgutil.resolve_name(self._plan)
        return plan(spec)

    def run(self, spec: JobSpec, runner: Runner) -> Outcome:
        run: Callable[[JobSpec, Runner], Outcome] = pkgutil.resolve_name(self._run)
        return run(spec, runner)


_KINDS = {
    "generate": Kind(
        "stepsafe.tasks.generation.job:plan_generation",
        "stepsafe.tasks.generation.job:run_generation",
        preload=("stepsafe.tasks.generation.child",),
    ),
    "train": Kind(
        "stepsafe.tasks.training.job:plan_training",
        "stepsafe.tasks.training.job:run_training",
        preload=("stepsafe.tasks.training.child",),
    ),
}


def kind_of(spec: JobSpec) -> Kind:
    return _KINDS[spec.kind_name]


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
        from stepsafe.tasks.training.metrics import JsonLines, metric_lines

        return {JsonLines.title: metric_lines(CheckpointStore(job).log())}
    return {}
