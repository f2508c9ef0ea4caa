"""What a generation job would do. Nothing here loads a model or writes to a store."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from stepsafe.storage.address import parse_address, select_checkpoint
from stepsafe.storage.errors import BadInput, some
from stepsafe.storage.job import JOB_FILE, Job
from stepsafe.storage.status import done_batches
from stepsafe.tasks.generation.items import Item, id_of, items_of
from stepsafe.tasks.generation.plan import Plan
from stepsafe.tasks.generation.preparation import argument_names, check_extras, check_tiling, new_columns, with_notes
from stepsafe.tasks.inputs.models import ModelSource, is_hub_id, peek_at_model
from stepsafe.tasks.inputs.user_code import code_hash
from stepsafe.tasks.specs.base import as_list
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.specs.rows import is_input_file


def plan_generation(spec: GenerateJob) -> dict[str, Any]:
    """From the rows and the store alone."""
    job, plan = _stored(spec)
    return _summary(spec, job, plan, items_of(spec, plan.items, plan.note_columns)[0])


def preview_generation(spec: GenerateJob) -> dict[str, Any]:
    """Like `plan_generation`, with every check that needs no weights and no device."""
    job, plan = _stored(spec)
    items = items_of(spec, plan.items, plan.note_columns)[0]
    for function in filter(None, (spec.score, spec.builder)):
        code_hash(function)
    check_extras(spec, argument_names(spec, items))
    for location in (*spec.grid.get("model", ()), *(lora.source for lora in spec.every_lora)):
        _check_weights(location)
    if source := _source(spec, job.require().resolved if job.bound else {}):
        from stepsafe.tasks.generation.checks import check_pipeline, notes_to  # they import diffusers

        if notes := notes_to(spec, source, new_columns(spec, plan, items)):
            items = items_of(spec, plan.items, with_notes(plan, notes))[0]
        check_pipeline(spec, source, argument_names(spec, items))
    summary = _summary(spec, job, plan, items)
    _check_inputs([spec.arguments, *(item.get("arguments", {}) for item in summary["items"] if not item["done"])])
    return summary


def _stored(spec: GenerateJob) -> tuple[Job, Plan]:
    job = Job(spec.url)
    if job.check("generate", spec.definition()) is None:
        return job, Plan()
    check_tiling(spec, job)
    return job, Plan.stored(job)


def _summary(spec: GenerateJob, job: Job, plan: Plan, items: Sequence[Item]) -> dict[str, Any]:
    amendment, done = plan.amendment(job, spec, items), done_batches(job) if plan.records else {}
    batches = plan.after(amendment).batches.values()
    batch_of = {id_of(item): batch for batch in batches for item in batch.live}
    planned = [
        {"index": 0, "id": name, **item, "batch": batch_of[name].number, "done": batch_of[name].stream in done}
        for item in items
        for name in [id_of(item)]
    ]
    summary = {"kind": spec.kind, "url": job.url, "model": spec.model or spec.pipeline, "steps": spec.steps}
    return {**summary, "batches": len(batches), "changes": amendment.changes, "items": planned}


def _source(spec: GenerateJob, pins: Mapping[str, Any]) -> ModelSource | None:
    """None if the pipeline's class cannot be known without running code, or fetching or exporting weights."""
    if spec.builder or spec.model is None or _check_weights(spec.model):
        return None
    return peek_at_model(spec.model, pins.get("revision") or spec.revision, modular="Modular" in (spec.pipeline or ""))


def _check_weights(location: str) -> bool:
    """Refuse a path with nothing there. Returns whether it names a training job."""
    path, step = parse_address(location)
    if "://" in location or (is_hub_id(location) and step is None):
        return False
    if is_job := os.path.exists(f"{path}/{JOB_FILE}"):
        select_checkpoint(location)
    elif not os.path.exists(location):
        raise BadInput(f"{location} does not exist. A relative path starts from the job file.")
    return is_job


def _check_inputs(arguments: Sequence[Mapping[str, Any]]) -> None:
    given = (each for values in arguments for name in filter(is_input_file, values) for each in as_list(values[name]))
    paths = {path for path in given if isinstance(path, str) and "://" not in path}
    if missing := sorted(path for path in paths if not os.path.exists(path)):
        raise BadInput(
            f"These input files do not exist: {some(missing)}. A relative path starts from the file that names it."
        )
