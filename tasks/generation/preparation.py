"""The first task of a generation job: refuse what cannot run, then bring the stored plan level with the rows."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from stepsafe.storage.attempts import set_goal
from stepsafe.storage.errors import JobChanged, some
from stepsafe.storage.job import Job
from stepsafe.storage.status import done_batches
from stepsafe.tasks import media
from stepsafe.tasks.generation.items import Item, items_of
from stepsafe.tasks.generation.lanes import child_spec
from stepsafe.tasks.generation.outputs import Outputs
from stepsafe.tasks.generation.plan import MIXES_PICTURES, NOTE_COLUMNS, Plan, goal_batches
from stepsafe.tasks.generation.scores import Scores
from stepsafe.tasks.generation.views import Views, store_layout
from stepsafe.tasks.inputs.user_code import code_hash
from stepsafe.tasks.process.runner import Runner
from stepsafe.tasks.specs.generate import GenerateJob

logger = logging.getLogger(__name__)

_CHECKS = "stepsafe.tasks.generation.checks"
_TILING = "vae_tiling"


def prepare(spec: GenerateJob, job: Job, runner: Runner, is_spread: bool) -> tuple[Views, list[str]]:
    """Returns the devices too. Everything that can refuse the job comes before the first write."""
    identity = job.check("generate", spec.definition())
    plan, pins = (Plan.stored(job), identity.resolved) if identity else (Plan(), {})
    scores = Scores(job, spec.score and code_hash(spec.score))
    items, layout = items_of(spec, plan.items, plan.note_columns)
    # The user's function may need a GPU to build its pipeline, and a run that spreads its work has none.
    if (columns := new_columns(spec, plan, items)) and not (spec.builder and is_spread):
        columns = runner.supervisor().call(
            f"{_CHECKS}:note_columns", document=child_spec(spec), pins=pins, names=columns
        )
        items, layout = items_of(spec, plan.items, with_notes(plan, columns)) if columns else (items, layout)
    amendment, devices = plan.amendment(job, spec, items), []
    if identity:
        check_tiling(spec, job)
    if has_work := bool(amendment) or not {batch.stream for batch in plan.batches.values()} <= done_batches(job).keys():
        devices = _check_and_identify(spec, job, runner, pins, items, is_spread)
    if columns:
        job.records.update(NOTE_COLUMNS, plan.note_columns)
    if amendment:
        set_goal(job, None)  # until the new one is known, so that the job does not pass for finished
    while amendment and not plan.amend(job, amendment):
        plan = Plan.stored(job)
        amendment = plan.amendment(job, spec, items)
    store_layout(job, layout)
    scores.adopt()
    views = Views(outputs := Outputs(job, plan), layout, scores)
    outputs.refresh()
    outputs.clear_away(views.publish)
    if outputs.pending:
        if not has_work:
            devices = _check_and_identify(spec, job, runner, pins, items, is_spread)
        asked = sum(batch.steps_asked(spec, job) for batch in outputs.pending)
        set_goal(job, sum(outputs.steps.values()) + asked, goal_batches(plan, spec))
    return views, devices


def _check_and_identify(
    spec: GenerateJob, job: Job, runner: Runner, pins: dict[str, Any], items: Sequence[Item], is_spread: bool
) -> list[str]:
    job.probe()
    check_extras(spec, arguments := argument_names(spec, items))
    resolved = runner.supervisor().call(
        f"{_CHECKS}:check_job", document=child_spec(spec), pins=pins, arguments=arguments
    )
    devices = [] if is_spread else list_devices(spec, runner)
    job.identify("generate", spec.definition(), lambda: {**resolved, MIXES_PICTURES: True})
    job.records.put(_TILING, spec.vae_tiling)
    return devices


def new_columns(spec: GenerateJob, plan: Plan, items: Sequence[Item]) -> list[str]:
    """The prompt file's columns that the plan has not seen yet. Only the pipeline can tell whether they are notes."""
    planned = {name for batch in plan.batches.values() for name in batch.items[0].get("arguments", ())}
    columns = {name for item in items for name in item.get("arguments", ())} - planned - spec.grid.keys()
    return sorted(columns) if isinstance(spec.prompts, str) else []


def with_notes(plan: Plan, notes: Sequence[str]) -> list[str]:
    logger.warning("The pipeline has no such arguments, so these columns are taken for notes: %s.", some(notes))
    plan.note_columns += notes
    return plan.note_columns


def check_extras(spec: GenerateJob, arguments: Sequence[str]) -> None:
    """The job's own keys may show that it makes video, even where its pipeline is not known yet."""
    if spec.fps or any(name == "num_frames" or name.endswith("video") for name in arguments):
        media.import_av()


def list_devices(spec: GenerateJob, runner: Runner) -> list[str]:
    devices: list[str] = runner.supervisor().call(
        "stepsafe.tasks.generation.child:list_devices", document=child_spec(spec)
    )
    return devices


def argument_names(spec: GenerateJob, items: Sequence[Item]) -> list[str]:
    names = {*spec.arguments, *(name for item in items for name in item.get("arguments", ()))}
    names |= {name for name in ("prompt", "negative_prompt") if any(item.get(name) is not None for item in items)}
    if spec.steps or any("steps" in item for item in items):
        names.add("num_inference_steps")
    return sorted(names)


def check_tiling(spec: GenerateJob, job: Job) -> None:
    """Tiling changes pixels, but not the denoising, so it may change until the first output exists."""
    was = job.records.get(_TILING)
    if was not in (None, spec.vae_tiling) and done_batches(job):
        raise JobChanged(
            f"{job.url} has outputs that were made with vae_tiling: {str(was).lower()}, and is untouched. "
            "Undo the change, or give the job a new name."
        )
