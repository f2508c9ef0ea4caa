"""What the train flow runs in its child process. Each function takes the job's spec as JSON."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from typing import Any

from stepsafe.storage.attempts import record_early_failure
from stepsafe.storage.errors import BadInput, JobFailed, suggestion
from stepsafe.storage.job import Job
from stepsafe.storage.status import read_attempts
from stepsafe.tasks.devices import resolve_device
from stepsafe.tasks.inputs.user_code import load_function, source_hash
from stepsafe.tasks.specs.job_file import validate
from stepsafe.tasks.specs.train import BUILT_IN, TrainJob
from stepsafe.tasks.stopping import limits_for
from stepsafe.tasks.training.resume import require_import
from stepsafe.tasks.training.run import Run

logger = logging.getLogger(__name__)


class JobRun(Run):
    """A Run that a job file defines. Its budget belongs to the flow run, and so outlasts this process."""

    def __init__(self, spec: TrainJob, budget_id: str, source: str | None) -> None:
        super().__init__(spec.url, seed=spec.seed)
        self._saving, self._budget, self._resources = spec.checkpoint.options(), spec.budget.options(), spec.resources
        self._tracker_names, self._mapping = spec.trackers, spec.mapping or None
        self._definition = spec.definition()
        self._budget_id, self._liveness = budget_id, None
        self._details = {"recipe_hash": source}

    def why_unfinished(self) -> BaseException | None:
        """The error to raise if the recipe returned after catching a pause or an error, or without ever looping."""
        if self._loop is None:
            return JobFailed("The recipe returned without looping over run.steps(...), so nothing was trained.")
        return self._interruption


def prepare(document: dict[str, Any], budget_id: str) -> None:
    """Create the job, check its data and fill the caches, in one process, however many will train."""
    spec = validate(TrainJob, document)
    recipe, job = BUILT_IN[spec.recipe], Job(spec.url)
    resolve_device(spec.resources.device)
    require_import(job, spec.mapping)
    job.identify("train", spec.definition(), lambda: load_function(recipe.resolve)(spec.parameters))
    limits_for(job, spec.budget.options(), budget_id)  # starts the clock of the time budget
    try:
        load_function(recipe.prepare)(job.url, spec.parameters)
    except Exception as error:
        record_early_failure(job, error)
        raise


def train(document: dict[str, Any], budget_id: str) -> None:
    spec = validate(TrainJob, document)
    built_in = BUILT_IN.get(spec.recipe)
    function = load_function(built_in.train if built_in else spec.recipe)
    function = getattr(function, "stepsafe_recipe", function)  # under @stepsafe.task
    _check_call(function, spec)
    source = source_hash(function)
    with JobRun(spec, budget_id, source) as run:
        if run.rank == 0:
            _report_mended_source(run.job, spec.recipe, source)
        function(run, **spec.parameters)
        if problem := run.why_unfinished():
            raise problem


def sample(document: dict[str, Any]) -> list[str]:
    spec = validate(TrainJob, document)
    draw = load_function(BUILT_IN[spec.recipe].sample)
    return list(draw(spec.url, spec.parameters, resolve_device(spec.resources.device)))


def _check_call(function: Callable[..., Any], spec: TrainJob) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(None, **spec.parameters)
    except TypeError as error:
        known = list(signature.parameters)[1:]
        hint = "".join(suggestion(name, known) for name in spec.parameters if name not in known)
        raise BadInput(
            f"{spec.recipe} cannot be called with a run and these parameters: {error}.{hint} It takes {signature}."
        ) from None


def _report_mended_source(job: Job, recipe: str, source: str | None) -> None:
    hashed = [attempt for attempt in read_attempts(job, settle=False) if attempt.details.get("recipe_hash")]
    if hashed and hashed[-1].details["recipe_hash"] != source:
        logger.warning(
            "The source of %s has changed since attempt %d. Going on with the new one.", recipe, hashed[-1].number
        )
