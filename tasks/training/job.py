"""The tasks of a training job, in order: prepare, train, sample, export. Each is retried by itself."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from stepsafe.storage import CheckpointStore
from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.job import Job
from stepsafe.storage.mirror import mirror_quietly, restore_if_lost
from stepsafe.storage.status import committed_steps
from stepsafe.tasks.inputs.user_code import existing_file, split_reference
from stepsafe.tasks.process.child_process import through_torchrun
from stepsafe.tasks.process.runner import Outcome, Runner
from stepsafe.tasks.process.supervisor import Supervisor
from stepsafe.tasks.specs.train import BUILT_IN, TrainJob, no_data_at

_CHILD = "stepsafe.tasks.training.child"
_DELIVERED = "delivered"
_MOST_PICTURES = 4


def plan_training(spec: TrainJob) -> dict[str, Any]:
    job = Job(spec.url)
    _source_of(spec)
    exists = job.check("train", spec.definition()) is not None
    step = committed_steps(job) if exists else 0
    # A job that has finished no longer needs its data.
    data = spec.parameters["data"] if spec.recipe in BUILT_IN and not step else None
    if data and "://" not in data and not os.path.exists(data):
        raise no_data_at(data)
    return {
        "kind": "train",
        "url": spec.url,
        "step": step,
        "total_steps": spec.parameters.get("total_steps"),
        "tasks": ["prepare", "train", "sample", "export"] if spec.recipe in BUILT_IN else ["train"],
        **spec.model_dump(mode="json", include={"recipe", "seed", "parameters", "checkpoint", "budget", "resources"}),
    }


def run_training(spec: TrainJob, runner: Runner) -> Outcome:
    runner.look_after(spec.url, spec.liveness(), spec.budget.options())
    job, mirror = Job(spec.url), spec.checkpoint.mirror
    if crew := runner.crew:
        if spec.resources.processes not in (1, crew.size):
            raise BadInput(
                f"resources.processes is {spec.resources.processes}, but srun has started {crew.size} tasks, and each "
                "is one rank. Remove the key, and ask srun for one task for each GPU."
            )
        if crew.rank:
            crew.follow(functools.partial(_follow, spec, runner), spec.resources.rank_timeout)
            return Outcome(spec.url, job.url, "")
    if mirror:
        restore_if_lost(job, mirror)
    request = {"total_steps": spec.parameters.get("total_steps"), "source": _source_of(spec)}
    delivery = _earlier_delivery(job, request) if job.check("train", spec.definition()) else None
    already = delivery is not None
    if delivery is not None:
        pictures, export = delivery["pictures"], delivery["export"]
    else:
        job.probe()
        pictures, export = _work(spec, runner)
        job = Job(spec.url)
        job.records.put(_DELIVERED, {"request": request, "from": _newest(job), "pictures": pictures, "export": export})
    if mirror:
        mirror_quietly(job, mirror)
    message = f"{spec.url} {'had already ' if already else ''}finished at step {committed_steps(job)}."
    if export:
        return Outcome(spec.url, f"{job.url}/{export}", f"{message} Its model is in {job.url}/{export}.", pictures)
    return Outcome(spec.url, job.url, message, pictures)


def _work(spec: TrainJob, runner: Runner) -> tuple[list[str], str | None]:
    recipe, document = BUILT_IN.get(spec.recipe), spec.model_dump(mode="json")
    alone, crew = runner.supervisor(), runner.crew

    def task(name: str, work: Callable[..., Any], *function: str, **arguments: Any) -> Any:
        work = functools.partial(work, *function, **arguments)
        return runner.run_task(f"{name} {spec.name}", work, job=Job(spec.url), retries=spec.retries)

    def train() -> None:
        if crew:
            crew.call_up()
        _trainers(spec, runner).call(f"{_CHILD}:train", document=document, budget_id=runner.budget_id)

    has_ranks = crew or spec.resources.processes > 1
    if recipe:
        task("prepare", alone.call, f"{_CHILD}:prepare", document=document, budget_id=runner.budget_id)
    if has_ranks:
        alone.close()  # it may hold memory on a GPU that a rank needs
    task("train", train)
    if crew:
        crew.dismiss()
    if has_ranks:
        _trainers(spec, runner).close()
    if not recipe:
        return _published_pictures(Job(spec.url)), None
    pictures = task("sample", alone.call, f"{_CHILD}:sample", document=document)
    return pictures, task("export", alone.call, recipe.export, url=spec.url)


def _trainers(spec: TrainJob, runner: Runner) -> Supervisor:
    if runner.crew:
        return runner.supervisor(runner.crew.environment())
    return runner.supervisor(**through_torchrun(spec.resources.processes))


def _follow(spec: TrainJob, runner: Runner) -> None:
    _trainers(spec, runner).call(f"{_CHILD}:train", document=spec.model_dump(mode="json"), budget_id=runner.budget_id)


def _earlier_delivery(job: Job, request: dict[str, Any]) -> Any:
    """What a finished job delivered, so that running it again needs no child process.

    Returns None if `total_steps`, the recipe or the newest checkpoint has changed, or the export is gone.
    """
    delivery = job.records.get_or_ignore(_DELIVERED)
    if delivery is None or (delivery["request"], delivery["from"]) != (request, _newest(job)):
        return None
    return delivery if delivery["export"] is None or job.files.walk(delivery["export"]) else None


def _newest(job: Job) -> str | None:
    return next((entry.name for entry in reversed(CheckpointStore(job).history())), None)


def _source_of(spec: TrainJob) -> str | None:
    if spec.recipe in BUILT_IN or not (source := split_reference(spec.recipe)[0]).endswith(".py"):
        return None
    return digest(existing_file(source).read_bytes())


def _published_pictures(job: Job) -> list[str]:
    names = sorted(name for name in job.files.list("samples") if name.endswith((".png", ".jpg")))
    return [f"samples/{name}" for name in names[-_MOST_PICTURES:]]
