"""The tasks of a generation job: check it, plan it, run the batches that are not done, and publish the index."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from stepsafe.storage.attempts import set_goal
from stepsafe.storage.errors import BadInput, JobChanged, JobFailed, Paused, StoreError, some
from stepsafe.storage.job import Job
from stepsafe.storage.status import done_batches
from stepsafe.tasks.generation.lanes import Lanes, Share, child_spec
from stepsafe.tasks.generation.outputs import CONTACT_SHEET, Outputs
from stepsafe.tasks.generation.plan import FAILURES, NOTE_COLUMNS, Batch, Item, Plan, items_of
from stepsafe.tasks.process.runner import Outcome, Runner
from stepsafe.tasks.specs.generate import GenerateJob

logger = logging.getLogger(__name__)

Spread = Callable[[Job, Sequence[Batch], Outputs], str]
"""Hands the pending batches to workers and waits for them. Returns the cause if one failed."""

_TILING = "vae_tiling"
_MOST_FAILURES_SHOWN = 20


def plan_generation(spec: GenerateJob) -> dict[str, Any]:
    """Returns what would run. Loads no model and writes nothing."""
    job = Job(spec.url)
    exists = job.check("generate", spec.definition()) is not None
    plan, done = (Plan.stored(job), set(done_batches(job))) if exists else (Plan(), set())
    batches = plan.amended_batches(plan.amendment(job, items_of(spec, plan), spec.batch_size))
    planned = [
        {**item, "batch": batch.number, "done": batch.stream in done} for batch in batches for item in batch.items
    ]
    summary = {"kind": spec.kind, "url": job.url, "model": spec.model or spec.pipeline, "steps": spec.steps}
    return {**summary, "batches": len(batches), "items": sorted(planned, key=lambda item: item["index"])}


def run_generation(spec: GenerateJob, runner: Runner, spread: Spread | None = None) -> Outcome:
    runner.look_after(spec.url, spec.liveness(), spec.budget.options())
    job = Job(spec.url)
    if runner.crew:
        raise BadInput(
            f"srun has started {runner.crew.size} tasks, and a generation job needs one. "
            "Use --ntasks=1, and `resources.devices: all` for the node's GPUs."
        )
    batches, outputs, devices = runner.run_task(
        "plan", lambda: _prepare(spec, job, runner, is_spread=spread is not None), job=job, retries=spec.retries
    )
    pending = [batch for batch in batches if batch.stream not in outputs.rows]
    if pending and len(pending) < len(batches):
        logger.info("%d of %d batches are done already.", len(batches) - len(pending), len(batches))
    cause = ""
    try:
        if pending and spread is not None:
            cause = spread(job, pending, outputs)
        elif pending:
            if spec.resources.workers > 1:
                logger.info("resources.workers takes effect in a deployment. This run does every batch itself.")
            Lanes(spec, job, runner, batches, outputs, Share(index=0, of=1, run_id=runner.run_id)).run(devices)
    except (Paused, JobFailed):
        with suppress(StoreError):
            outputs.publish_index()
        raise
    has_sheet = runner.run_task("publish", lambda: _publish(outputs), job=job, retries=spec.retries)
    if unfinished := [batch for batch in pending if batch.stream not in outputs.rows]:
        raise JobFailed(_failures(job, unfinished, batches, cause))
    set_goal(job, sum(outputs.steps.values()), len(batches))
    count = sum(len(batch.items) for batch in batches)
    made = f"{count} output{'s' * (count != 1)} in {job.files.locate('outputs')}"
    message = f"{job.name} finished: {made}." if pending else f"{job.name} had finished already: {made}."
    return Outcome(job.url, job.files.locate("outputs"), message, [CONTACT_SHEET] if has_sheet else [])


def run_share(spec: GenerateJob, runner: Runner, share: Share) -> Outcome:
    """One worker's part of a job that its parent has planned. The parent reports the batches that fail."""
    runner.look_after(spec.url, spec.liveness(), spec.budget.options())
    job = Job(spec.url)

    def look() -> tuple[list[Batch], Outputs, list[str]]:
        job.check("generate", spec.definition())
        outputs = Outputs(job)
        outputs.refresh()
        return list(Plan.stored(job).batches.values()), outputs, _devices(spec, runner)

    batches, outputs, devices = runner.run_task("read the plan", look, job=job, retries=spec.retries)
    lanes = Lanes(spec, job, runner, batches, outputs, share)
    lanes.run(devices)
    if lanes.failed:
        raise JobFailed(_failures(job, lanes.failed, batches))
    return Outcome(
        job.url, job.files.locate("outputs"), f"Worker {share.index + 1} of {share.of} finished its batches."
    )


def _prepare(spec: GenerateJob, job: Job, runner: Runner, is_spread: bool) -> tuple[list[Batch], Outputs, list[str]]:
    """Everything that can refuse the job comes before the first write."""
    identity = job.check("generate", spec.definition())
    plan = Plan.stored(job) if identity else Plan()
    items = items_of(spec, plan)
    if new_notes := _new_note_columns(spec, runner, plan, items, identity.resolved if identity else {}):
        items = [_without(new_notes, item) for item in items]
    amendment = plan.amendment(job, items, spec.batch_size)
    if identity is not None:
        _check_tiling(spec, job)
        outputs = Outputs(job)
        outputs.refresh()
        if not (amendment or new_notes) and all(batch.stream in outputs.rows for batch in plan.batches.values()):
            return list(plan.batches.values()), outputs, []
    job.probe()
    resolved = runner.supervisor().call(
        "stepsafe.tasks.generation.child:check_job",
        document=child_spec(spec),
        pins=identity.resolved if identity else {},
        arguments=_argument_names(spec, items),
    )
    devices = [] if is_spread else _devices(spec, runner)
    job.identify("generate", spec.definition(), lambda: resolved)
    job.records.put(_TILING, spec.vae_tiling)
    if new_notes:
        job.records.put(NOTE_COLUMNS, [*plan.note_columns, *new_notes])
    while amendment and not plan.amend(job, amendment):
        plan = Plan.stored(job)
        amendment = plan.amendment(job, items, spec.batch_size)
    outputs = outputs if identity else Outputs(job)
    batches = list(plan.batches.values())
    asked = (batch.steps_asked(spec, job) for batch in batches if batch.stream not in outputs.rows)
    set_goal(job, sum(outputs.steps.values()) + sum(asked), len(batches))
    return batches, outputs, devices


def _new_note_columns(spec: GenerateJob, runner: Runner, plan: Plan, items: list[Item], pins: Any) -> list[str]:
    """Returns the prompt file's columns that the plan has not seen yet and the pipeline does not take."""
    planned = {name for batch in plan.batches.values() for name in batch.items[0].get("arguments", ())}
    columns = {name for item in items for name in item.get("arguments", ())} - planned
    if not columns or spec.builder or not isinstance(spec.prompts, str):
        return []
    notes: list[str] = runner.supervisor().call(
        "stepsafe.tasks.generation.arguments:note_columns", document=child_spec(spec), pins=pins, names=sorted(columns)
    )
    if notes:
        logger.warning("The pipeline has no such arguments, so these columns are taken for notes: %s.", some(notes))
    return notes


def _without(notes: list[str], item: Item) -> Item:
    rest = dict(item)
    arguments = {name: value for name, value in rest.pop("arguments", {}).items() if name not in notes}
    return {**rest, "arguments": arguments} if arguments else rest


def _devices(spec: GenerateJob, runner: Runner) -> list[str]:
    devices: list[str] = runner.supervisor().call(
        "stepsafe.tasks.generation.child:list_devices", document=child_spec(spec)
    )
    return devices


def _argument_names(spec: GenerateJob, items: Sequence[Item]) -> list[str]:
    names = {*spec.arguments, *(name for item in items for name in item.get("arguments", ()))}
    names |= {name for name in ("prompt", "negative_prompt") if any(item.get(name) is not None for item in items)}
    if spec.steps or any("steps" in item for item in items):
        names.add("num_inference_steps")
    return sorted(names)


def _check_tiling(spec: GenerateJob, job: Job) -> None:
    """Tiling changes pixels, but not the denoising, so it may change until the first output exists."""
    was = job.records.get(_TILING)
    if was not in (None, spec.vae_tiling) and done_batches(job):
        raise JobChanged(
            f"{job.url} has outputs that were made with vae_tiling: {str(was).lower()}, and is untouched. "
            "Undo the change, or give the job a new name."
        )


def _publish(outputs: Outputs) -> bool:
    outputs.refresh()
    outputs.publish_index()
    return outputs.publish_contact_sheet()


def _failures(job: Job, unfinished: Sequence[Batch], batches: Sequence[Batch], cause: str = "") -> str:
    lines = []
    for batch in unfinished[:_MOST_FAILURES_SHOWN]:
        reason = job.records.get_or_ignore(f"{FAILURES}/{batch.stream}") or cause or "no worker got to it"
        lines.append(f"  {batch.item_numbers}: {reason}")
    if len(unfinished) > len(lines):
        lines.append(f"  and {len(unfinished) - len(lines)} more batches, which `stepsafe plan` shows as not done")
    failed, count = (sum(len(batch.items) for batch in each) for each in (unfinished, batches))
    advice = "Run the job again to do only these. Their rows may be corrected first."
    return "\n".join([f"{failed} of {count} items of {job.url} did not finish:", *lines, advice])
