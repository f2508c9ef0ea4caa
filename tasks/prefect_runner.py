"""Runs a job's tasks as Prefect tasks, so that each try and its logs show in the UI."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Completed, Failed

from stepsafe.storage.errors import Paused, StepsafeError, Superseded
from stepsafe.storage.job import Job
from stepsafe.tasks.process.runner import Runner, Tries

T = TypeVar("T")


class PrefectRunner(Runner):
    def run(self, name: str, work: Callable[[], T], *, job: Job, retries: int) -> T:
        tries = Tries(self, name, work, job, retries)
        # The result stays here: Prefect would walk all through it, and the store is what says that work is done.
        results: list[T] = []
        errors: list[Exception] = []

        def try_once() -> State[Any] | None:
            try:
                results.append(tries())
            except (Paused, Superseded) as error:
                errors.append(error)
                return Completed(name="Stopped", message=str(error))
            except StepsafeError as error:
                errors.append(error)
                if error.retryable and not tries.fruitless:
                    task.retries = len(errors) + retries  # a try that made progress renews the allowance
                return Failed(message=str(error), data=error)  # returned, since a raised one is logged as a traceback
            except Exception as error:
                errors.append(error)
                raise
            return None

        task: Task[[], Any] = Task(
            try_once,
            name=name.split()[0],
            task_run_name=name.replace("{", "{{").replace("}", "}}"),
            retries=retries,
            retry_delay_seconds=0,
            retry_condition_fn=lambda _task, _run, state: getattr(state.data, "retryable", False),
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        task(return_state=True)
        if results:
            return results[0]
        raise errors[-1]
