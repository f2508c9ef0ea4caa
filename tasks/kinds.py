"""How each kind of job is planned, run and verified. Parts are imported on first use, so commands start quickly."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.job import Job
from stepsafe.storage.status import batch_summary, done_batches, job_status, stream_heads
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


KINDS = {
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
    "command": Kind(
        "stepsafe.tasks.programs.job:plan_command",
        "stepsafe.tasks.programs.job:run_command",
        preload=("stepsafe.tasks.programs.child", "stepsafe.tasks.programs.keeper"),
    ),
}


def kind_of(spec: JobSpec) -> Kind:
    return KINDS[spec.kind_name]


def verify_kind(job: Job, report: Verification, repair: bool) -> None:
    """Add the checks that depend on the kind of job to those of `verify_job`."""
    identity = job.require()
    if identity.kind == "generate":
        report.damaged += _missing_from_generation(job)
    if identity.kind in ("generate", "call"):
        report.damaged += _gaps_in_journals(job)
    if (identity.kind == "import" or "forked_from" in identity.resolved) and not job.has_saved(identity):
        report.damaged.append(f"{job.url} has no checkpoint. Run its `stepsafe import` or `stepsafe fork` again.")
    _verify_summaries(job, report, repair)


def _missing_from_generation(job: Job) -> list[str]:
    """The records that are written before the first batch starts, and the checkpoints of the batches that are done."""
    done = done_batches(job)
    if not (done or job.streams()):
        return []
    plan = [f"plan/{number:06d}" for number in range(len(job.records.list("plan")) or 1)]
    folder = job.files.locate(f"{job.require().folder}/records")
    problems = [f"{folder}/{name}.json is missing" for name in (*plan, "dtype", "fingerprint") if _is_absent(job, name)]
    for name in done:
        checkpoints = CheckpointStore(job, stream=name)
        if not any(entry.final for entry in checkpoints.history()):
            problems.append(f"{checkpoints.stream().label} is done, but its final checkpoint is missing")
    return problems


def _is_absent(job: Job, record: str) -> bool:
    try:
        return job.records.get(record) is None
    except CorruptCheckpoint:
        return False  # `verify_job` reports damage


def _gaps_in_journals(job: Job) -> Iterator[str]:
    """Replay needs every checkpoint before the newest, and each one's metadata says how many those are."""
    for stream, head in stream_heads(job, done_batches(job)):
        with suppress(CorruptCheckpoint):
            lacking = (
                stream.manifest(head).metadata.get("position", 0) + 1 - len(stream.listing().history(head.position))
            )
            if lacking > 0 and not head.final:
                yield f"{stream.label} has lost {lacking} of the manifests that lead to step {head.step}"


def _verify_summaries(job: Job, report: Verification, repair: bool) -> None:
    """Check index.jsonl or metrics.jsonl, but only in a finished job: until then they may lag."""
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
    if kind in ("train", "command"):
        from stepsafe.tasks.training.metrics import JsonLines, metric_lines

        return {JsonLines.title: metric_lines(CheckpointStore(job).log())}
    return {}
