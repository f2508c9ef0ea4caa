"""The tasks of a generation job: plan it, run the batches that are not done, score them, and publish the index."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

from stepsafe.storage.attempts import set_goal
from stepsafe.storage.errors import BadInput, JobFailed, Paused, StoreError
from stepsafe.storage.job import Job
from stepsafe.storage.status import done_batches, publish_latest
from stepsafe.tasks.generation.batches import Batch
from stepsafe.tasks.generation.lanes import Lanes
from stepsafe.tasks.generation.outputs import FOLDER, Row
from stepsafe.tasks.generation.plan import FAILURES, Plan, goal_batches
from stepsafe.tasks.generation.preparation import list_devices, prepare
from stepsafe.tasks.generation.scores import means
from stepsafe.tasks.generation.team import Share
from stepsafe.tasks.generation.views import CONTACT_SHEET, Views
from stepsafe.tasks.process.runner import Outcome, Runner
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.stopping import limits_for

logger = logging.getLogger(__name__)

Spread = Callable[[Views], str]
"""Hands the pending batches to workers and waits for them. Returns the cause if one failed."""

_MOST_FAILURES_SHOWN = 20
_SCORED_IN_A_TASK = 1000


def run_generation(spec: GenerateJob, runner: Runner, spread: Spread | None = None) -> Outcome:
    runner.look_after(spec.url, spec.liveness(), spec.budget.options())
    job = Job(spec.url)
    if runner.crew:
        raise BadInput(
            f"srun has started {runner.crew.size} tasks, and a generation job needs one. "
            "Use --ntasks=1, and `resources.devices: all` for the node's GPUs."
        )
    task = partial(runner.run_task, job=job, retries=spec.retries)
    views, devices = task("plan", lambda: prepare(spec, job, runner, is_spread=spread is not None))
    outputs, plan, cause = views.outputs, views.outputs.plan, ""
    if 0 < (pending := len(outputs.pending)) < len(plan.batches):
        logger.info("%d of %d batches are done already.", len(plan.batches) - pending, len(plan.batches))
    try:
        if pending and spread is not None:
            cause = spread(views)
        elif pending:
            if spec.resources.workers > 1:
                logger.info("resources.workers takes effect in a deployment. This run does every batch itself.")
            Lanes(spec, job, runner, plan, outputs.steps, views.add).run(devices)
        scored = _score(spec, runner, views)
    except (Paused, JobFailed, BadInput):
        with suppress(StoreError):
            views.publish()
        raise
    has_sheet = task("publish", lambda: _publish(views))
    if outputs.pending:
        raise JobFailed(_failures(job, outputs.pending, plan, cause))
    set_goal(job, sum(outputs.steps.values()), len(plan.batches))
    if spec.score:
        publish_latest(job)
    rows, where = views.rows(), job.files.locate(FOLDER)
    news = "finished" if pending or scored or outputs.has_cleared else "had finished already"
    message = f"{job.name} {news}: {len(rows)} output{'s' * (len(rows) != 1)} in {where}."
    return Outcome(job.url, where, message, [CONTACT_SHEET] if has_sheet else [], means(rows))


def run_share(spec: GenerateJob, runner: Runner, share: Share) -> Outcome:
    """One worker's part of a job that its parent has planned. The parent reports the batches that fail."""
    runner.look_after(spec.url, spec.liveness(), spec.budget.options())
    job = Job(spec.url)

    def look() -> tuple[Plan, dict[str, int], list[str]]:
        job.check("generate", spec.definition())
        plan, done = Plan.stored(job), {stream: each.steps for stream, each in done_batches(job).items()}
        has_work = any(batch.stream not in done for batch in plan.batches.values())
        return plan, done, list_devices(spec, runner) if has_work else []

    plan, done, devices = runner.run_task("read the plan", look, job=job, retries=spec.retries)
    lanes = Lanes(spec, job, runner, plan, done, share=share)
    lanes.run(devices)
    if lanes.failed:
        raise JobFailed(_failures(job, lanes.failed, plan))
    return Outcome(job.url, job.files.locate(FOLDER), f"Worker {share.index + 1} of {share.of} found no batch left.")


def _score(spec: GenerateJob, runner: Runner, views: Views) -> int:
    """Returns how many outputs had no score."""
    job, scores = views.outputs.job, views.scores
    if not (rows := [row for row in views.rows() if scores.of(row) is None] if spec.score else []):
        return 0
    if not views.outputs.pending:
        set_goal(job, sum(views.outputs.steps.values()), goal_batches(views.outputs.plan, spec))
    views.publish()
    runner.end_children()  # the function may need the GPU's memory for a model of its own
    limits = asdict(replace(limits_for(job, spec.budget.options(), runner.budget_id), max_steps=None))

    def score(part: Sequence[Row]) -> None:
        try:
            left = [row for row in part if scores.of(row) is None]
            arguments = {"url": job.url, "function": spec.score, "code": scores.code, "rows": left, "limits": limits}
            runner.supervisor().call("stepsafe.tasks.generation.scorer:score", **arguments)
        finally:
            scores.refresh()

    for start in range(0, len(rows), _SCORED_IN_A_TASK):
        part = rows[start : start + _SCORED_IN_A_TASK]
        name = f"score outputs {start + 1} to {start + len(part)} of {len(rows)}"
        logger.info("Scoring outputs %d to %d of %d.", start + 1, start + len(part), len(rows))
        runner.run_task(name, partial(score, part), job=job, retries=spec.retries)
        views.publish_if_due()
    return len(rows)


def _publish(views: Views) -> bool:
    views.outputs.refresh()
    views.publish()
    return views.publish_contact_sheet()


def _failures(job: Job, unfinished: Sequence[Batch], plan: Plan, cause: str = "") -> str:
    lines = []
    for batch in unfinished[:_MOST_FAILURES_SHOWN]:
        reason = job.records.get_or_ignore(f"{FAILURES}/{batch.stream}") or cause or "no worker got to it"
        lines.append(f"  {batch.label}: {reason}")
    if len(unfinished) > len(lines):
        lines.append(f"  and {len(unfinished) - len(lines)} more batches, which `stepsafe plan` shows as not done")
    failed, count = (sum(len(batch.live) for batch in each) for each in (unfinished, plan.batches.values()))
    advice = "Run the job again to do only these. Their rows may be corrected first."
    return "\n".join([f"{failed} of {count} items of {job.url} did not finish:", *lines, advice])
