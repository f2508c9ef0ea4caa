"""`@stepsafe.task`: a training function as a Prefect task, for flows of your own."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any, overload

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run

from stepsafe.flows.run_log import RunLog
from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.sealed import as_stored
from stepsafe.storage.job import Job
from stepsafe.tasks.process.runner import DirectRunner
from stepsafe.tasks.progress import logging_to
from stepsafe.tasks.specs.job_file import validate
from stepsafe.tasks.specs.train import TrainJob
from stepsafe.tasks.training.job import run_training

Recipe = Callable[..., None]
TrainingTask = Task[..., str]

_IN_CHILD = "STEPSAFE_IN_TASK"


@overload
def task(recipe: Recipe, /) -> TrainingTask: ...
@overload
def task(**settings: Any) -> Callable[[Recipe], TrainingTask]: ...
def task(recipe: Recipe | None = None, /, **settings: Any) -> Any:
    """Turn `def train(run, **parameters)` into a task that takes a job's URL in place of the run, and returns it.

        @stepsafe.task(checkpoint={"every_steps": 50}, budget={"max_time": "6h"})
        def train(run, learning_rate=1e-3): ...

        @flow
        def nightly():
            train("s3://bucket/runs/mine", learning_rate=3e-4)

    `settings` are a job file's: seed, checkpoint, budget, retries, resources and so on. The function runs
    in a child process, which is started again if it dies, so its parameters must be JSON. A spent budget raises
    `Paused` in your flow.
    """
    return _as_task(recipe, settings) if recipe else lambda function: _as_task(function, settings)


def _as_task(recipe: Recipe, settings: dict[str, Any]) -> TrainingTask:
    reference = _reference(recipe)
    validate(TrainJob, {**settings, "name": "job", "recipe": reference})

    def train(url: str | os.PathLike[str], **parameters: Any) -> str:
        if os.environ.get(_IN_CHILD):
            raise BadInput(f'Importing {reference} starts your flow. Start it under `if __name__ == "__main__":`.')
        store, _, name = Job(url).url.rpartition("/")
        parameters = as_stored(parameters, f"The parameters of {recipe.__name__}")
        spec = validate(
            TrainJob, settings | {"store": store, "name": name, "recipe": reference, "parameters": parameters}
        )
        runner = DirectRunner()
        runner.run_id = runner.budget_id = flow_run.get_id() or runner.run_id
        runner.environment |= {_IN_CHILD: "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with logging_to(RunLog()), runner:
            return run_training(spec, runner).url

    made: TrainingTask = Task(
        train, name=recipe.__name__, description=recipe.__doc__, cache_policy=NO_CACHE, persist_result=False
    )
    vars(made)["stepsafe_recipe"] = recipe
    return made


def _reference(recipe: Recipe) -> str:
    """How the child process finds the function."""
    scope = getattr(recipe, "__globals__", {})
    if not scope.get("__file__") or not recipe.__qualname__.isidentifier():
        raise BadInput(
            f"{recipe.__name__} runs in a child process, which must be able to import it. "
            "Define it at the top level of a .py file."
        )
    in_package = scope.get("__package__") and scope.get("__spec__")
    return f"{scope['__spec__'].name if in_package else os.path.abspath(scope['__file__'])}:{recipe.__name__}"
