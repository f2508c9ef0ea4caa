"""A job's tasks as Prefect task runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from prefect import Task, get_client
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.states import Completed, Crashed, Failed

from stepsafe.flows.api_use import API_ERRORS
from stepsafe.flows.heartbeat import Heartbeat
from stepsafe.storage.errors import Paused, StepsafeError, Superseded
from stepsafe.storage.job import Job
from stepsafe.tasks.process.runner import Retries, Runner

T = TypeVar("T")


class PrefectRunner(Runner):
    """The heartbeat stops it."""

    def __init__(self, run: FlowRun, heartbeat: Heartbeat, environment: Mapping[str, str]) -> None:
        super().__init__(str(run.id), environment)
        self.trusts_store = run.deployment_id is not None
        self._heartbeat, heartbeat.on_stop = heartbeat, self.stop

    def button_was_pressed(self) -> bool:
        self._heartbeat.beat()
        return self._heartbeat.button is not None

    def run_task(self, name: str, work: Callable[[], T], *, job: Job, retries: int, stream: str | None = None) -> T:
        tries = Retries(self, name, work, job, retries, stream)
        # The result is kept from Prefect, which would search all of it for futures. The store records what is done.
        results: list[T] = []
        errors: list[BaseException] = []

        def try_once() -> State[Any] | None:
            try:
                results.append(tries())
            except (Paused, Superseded) as error:
                errors.append(error)
                return Completed(name="Stopped", message=str(error))
            except StepsafeError as error:
                errors.append(error)
                if error.retryable and not tries.failures_in_a_row:
                    task.retries = len(errors) + retries  # a try that made progress renews the allowance
                return Failed(message=str(error), data=error)  # returned, since a raised one is logged as a traceback
            except Exception as error:
                errors.append(error)
                raise
            except BaseException as error:
                # Prefect would report a crash. But a signal only makes the job save and stop.
                errors.append(error)
                return Completed(name="Stopped")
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


def close_abandoned_tasks(run: FlowRun, why: str) -> None:
    """A process that is killed leaves its task runs Running for ever. Call before this process begins any."""
    ours = FlowRunFilter.model_validate({"id": {"any_": [run.id]}})
    # The task run that stands for a worker's flow run goes on without us.
    unended = {"state": {"type": {"any_": ["PENDING", "RUNNING"]}}, "subflow_runs": {"exists_": False}}
    with suppress(*API_ERRORS), get_client(sync_client=True) as client:
        for task in client.read_task_runs(flow_run_filter=ours, task_run_filter=TaskRunFilter.model_validate(unended)):
            client.set_task_run_state(task.id, Crashed(message=why), force=True)
