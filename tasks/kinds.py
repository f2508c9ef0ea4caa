"""How each kind of job is planned, run and verified. Parts are imported on first use, so commands start quickly."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stepsafe.storage.collector import Collection
from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.job import Job
from stepsafe.storage.status import done_batches, job_status, stream_heads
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
    _preview: str | None = None

    def plan(self, spec: JobSpec, thoroughly: bool = False) -> dict[str, Any]:
        """With `thoroughly`, it also makes the slow checks that a run begins with."""
        plan: Callable[[JobSpec], dict[str, Any]] = pkgutil.resolve_name((thoroughly and self._preview) or self._plan)
        return plan(spec)

    def run(self, spec: JobSpec, runner: Runner) -> Outcome:
        run: Callable[[JobSpec, Runner], Outcome] = pkgutil.resolve_name(self._run)
        return run(spec, runner)


KINDS = {
    "generate": Kind(
        "stepsafe.tasks.generation.preview:plan_generation",
        "stepsafe.tasks.generation.job:run_generation",
        preload=("stepsafe.tasks.generation.child",),
        _preview="stepsafe.tasks.generation.preview:preview_generation",
    ),
    "train": Kind(
        "stepsafe.tasks.training.job:plan_training",
        "stepsafe.tasks.training.job:run_training",
        preload=("stepsafe.tasks.training.child",),
        _preview="stepsafe.tasks.recipes.preview:preview_training",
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
        from stepsafe.tasks.generation.upkeep import verify_outputs

        verify_outputs(job, report, repair)
    if identity.kind in ("generate", "call"):
        report.damaged += _gaps_in_journals(job)
    if (identity.kind == "import" or "forked_from" in identity.resolved) and not job.has_saved(identity):
        report.damaged.append(f"{job.url} has no checkpoint. Run its `stepsafe import` or `stepsafe fork` again.")
    _verify_summaries(job, report, repair)


def collect_kind(job: Job, collection: Collection, dry_run: bool) -> None:
    """Add what depends on the kind of job to the work of `collect_garbage`."""
    if job.require().kind == "generate":
        from stepsafe.tasks.generation.upkeep import free_copies

        free_copies(job, collection, dry_run)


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
        from stepsafe.tasks.generation.upkeep import expected_tables

        return expected_tables(job)
    if kind in ("train", "command"):
        from stepsafe.tasks.training.metrics import JsonLines, metric_lines

        return {JsonLines.title: metric_lines(CheckpointStore(job).log())}
    return {}
