"""Runs a job inside a Prefect flow, and reports it there: its logs, its artifacts and the state in which it ends.

| The job                          | The flow run                            | Restarted |
|----------------------------------|-----------------------------------------|-----------|
| finished                         | Completed                               | no        |
| spent its budget, or was stopped | Completed, named BudgetSpent or Stopped | no        |
| failed                           | Failed                                  | no        |
| got a signal or a notice         | Crashed                                 | yes       |
| was taken over by another run    | Cancelled, named Superseded             | no        |
"""

from __future__ import annotations

import asyncio
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx
from prefect import Task, get_client, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.exceptions import Abort, MissingContextError, PrefectException
from prefect.runtime import flow_run as current_run
from prefect.states import Cancelled, Completed, Crashed, Failed

from stepsafe.flows.heartbeat import Heartbeat
from stepsafe.flows.supplies import DeploymentInputs
from stepsafe.flows.ui import live_view
from stepsafe.storage.backends import open_files
from stepsafe.storage.backends.patience import Patience
from stepsafe.storage.errors import AttemptFailed, BadInput, JobFailed, Paused, StepsafeError, Superseded
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps, read_attempts
from stepsafe.tasks.generation.lanes import Share
from stepsafe.tasks.process.runner import Outcome, Retries, Runner
from stepsafe.tasks.progress import logging_to
from stepsafe.tasks.specs.base import JobSpec

_SHORTEST_SECRET = 4

T = TypeVar("T")

logger = logging.getLogger(__name__)

J = TypeVar("J", bound=JobSpec)
FlowResult = Outcome | State[Any]

# A container that runs out of memory looks like a preemption, so restarts after a kill need a limit too.
MOST_RESTARTS_WITHOUT_PROGRESS = 25

_PROGRESS_LABEL = "stepsafe.steps-since-start"
API_ERRORS = (httpx.HTTPError, PrefectException)


class RunLog(logging.Handler):
    def __init__(self, secrets: Sequence[str] = ()) -> None:
        super().__init__()
        self._secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
        self._flow_logger = get_run_logger()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        for secret in self._secrets:
            text = text.replace(secret, "***")
        try:
            run_logger = get_run_logger()
        except MissingContextError:  # a background thread
            run_logger = self._flow_logger
        run_logger.log(record.levelno, "%s", text)


class PrefectRunner(Runner):
    def run_task(self, name: str, work: Callable[[], T], *, job: Job, retries: int, stream: str | None = None) -> T:
        tries = Retries(self, name, work, job, retries, stream)
        # The result is kept from Prefect, which would search all of it for futures. The store records what is done.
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
                if error.retryable and not tries.failures_in_a_row:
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


def run_name() -> str:
    job = current_run.get_parameters()["job"]
    return f"{current_run.get_flow_name()} {job['name'] if isinstance(job, dict) else job.name}"


def run_as_flow(work: Callable[[J, Runner], Outcome], spec: J) -> FlowResult:
    """The body of a flow. Errors are returned as states, since Prefect logs a raised one as a traceback."""
    context = FlowRunContext.get()
    assert context is not None
    assert context.flow_run is not None
    run = context.flow_run.model_copy()
    try:
        with Heartbeat(run) as heartbeat:
            outcome = _perform(work, spec, run, heartbeat)
    except StepsafeError as error:
        state = _state_for(error)
        return _give_way(run, must_be_running=state.is_crashed() or state.is_cancelled()) or state
    except BaseException:
        # Prefect would force Crashed, over a Cancel or over the process that replaced this one.
        if cancelled := _give_way(run, must_be_running=True):
            return cancelled
        raise
    return _give_way(run, must_be_running=False) or outcome


def outcome_of(state: State[Any]) -> Outcome:
    """The outcome of a flow run that `run_as_flow` ended. If it ended with an error, that is raised again."""
    if state.is_cancelled() and state.name != "Superseded":
        raise JobFailed("The run was cancelled in Prefect. Its work is saved: run it again to go on.")
    result = state.result(raise_on_failure=False)
    if isinstance(result, BaseException):
        raise result
    assert isinstance(result, Outcome)
    return result


def _perform(work: Callable[[J, Runner], Outcome], spec: J, run: FlowRun, heartbeat: Heartbeat) -> Outcome:
    inputs = DeploymentInputs.of_this_run()
    try:
        with get_client(sync_client=True) as client:
            credentials, secrets = inputs.unlock_store(client), inputs.child_environment(client)
    except httpx.HTTPError as error:
        is_refusal = isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error
        raise (JobFailed if is_refusal else AttemptFailed)(f"The run's blocks could not be read: {error}") from None
    hidden = [*secrets.values(), *(value for name, value in credentials.items() if "KEY" in name or "TOKEN" in name)]
    with logging_to(RunLog(hidden)), tempfile.TemporaryDirectory(prefix="stepsafe-code-") as folder:
        is_deployed = run.deployment_id is not None
        with Patience(open_files(spec.store).url, spec.store_patience, has_answered=is_deployed):
            if is_deployed:
                _release_held_events(run)
                _require_lasting_store(run)
                _bound_restarts(run, Job(spec.url))
            spec = inputs.with_code(spec, Path(folder))
        while True:
            runner = PrefectRunner(str(run.id), credentials | secrets)
            runner.trusts_store, heartbeat.on_stop = is_deployed, runner.stop
            try:
                _require_ours(heartbeat)
                with live_view(run, spec.url, lambda: heartbeat.is_ours) as view, runner:
                    outcome = work(spec, runner)
                    view.pictures = outcome.pictures
                get_run_logger().info("%s", outcome.message)
                return outcome
            except (Paused, Superseded) as error:
                heartbeat.beat()
                _require_ours(heartbeat)
                if isinstance(error, Paused) or not _claimed_by_own_twin(Job(spec.url), run):
                    raise
                logger.warning("An earlier process of this run claimed the job late. Taking it back.")
            except asyncio.CancelledError:
                # Prefect's way to end a scheduled run whose lease it cannot renew. The store fences the job anyway.
                now = _on_server(run)
                if now is not None and (now.run_count != run.run_count or not now.state or not now.state.is_running()):
                    raise
                logger.warning("The Prefect server did not renew this run's concurrency slot. Going on without it.")


def _require_ours(heartbeat: Heartbeat) -> None:
    if not heartbeat.is_ours:
        raise Abort("Another process has taken over this run.")


def _claimed_by_own_twin(job: Job, run: FlowRun) -> bool:
    """Whether the attempt that superseded ours belongs to this same run, which was started twice."""
    attempts = read_attempts(job) if job.identity() else []
    newest = next((attempt for attempt in reversed(attempts) if attempt.run == str(run.id)), None)
    if newest is None or newest.ended == "superseded":
        return False
    return not any(later.number > newest.number and later.overlaps(newest) for later in attempts)


def restarts_without_progress(run: FlowRun) -> int:
    """As of the run's last start."""
    since = str(run.labels.get(_PROGRESS_LABEL, "")).partition("@")[2]
    return run.run_count - int(since) if since else 0


def _release_held_events(run: FlowRun) -> None:
    """Prefect's scheduler emits no event for the runs that it creates. If one starts within five minutes, as after a
    new `deploy`, its state changes wait 15 minutes for that event before any automation sees them. So supply it."""
    if run.auto_scheduled and run.run_count == 1:
        with suppress(*API_ERRORS), get_client(sync_client=True) as client:
            first = min(client.read_flow_run_states(run.id), key=lambda state: state.timestamp)
            emit_event("stepsafe.tick", {"prefect.resource.id": f"prefect.flow-run.{run.id}"}, id=first.id)


def _require_lasting_store(run: FlowRun) -> None:
    """Refuse a relative store: a pool worker starts each run in a new folder, and deletes it afterwards."""
    store = str(run.parameters.get("job", {}).get("store") or os.environ.get("STEPSAFE_STORE", ""))
    if "://" not in store and not store.startswith(("/", "~")):
        raise BadInput("A deployed job needs a `store` that is a URL or an absolute path, or a restart finds no work.")


def _bound_restarts(run: FlowRun, job: Job) -> None:
    """Fail a run that is restarted again and again with no progress. A worker's progress is that of its own share.

    A label on the run holds the number of steps, and the start at which it was first seen.
    """
    if run.run_count == 1:
        return
    share = run.parameters.get("share")
    steps = Share.model_validate(share).committed_steps(job) if share else committed_steps(job)
    seen = str(run.labels.get(_PROGRESS_LABEL, "")).partition("@")[0]
    spent = seen == str(steps) and restarts_without_progress(run) >= MOST_RESTARTS_WITHOUT_PROGRESS
    if spent or seen != str(steps):
        with suppress(*API_ERRORS), get_client(sync_client=True) as client:
            client.update_flow_run_labels(run.id, {_PROGRESS_LABEL: f"{steps}@{run.run_count}"})
    if spent:
        raise JobFailed(
            f"The run was restarted {MOST_RESTARTS_WITHOUT_PROGRESS} times in a row without saving a step, so it has "
            "stopped. Give it more memory or a machine that lasts longer, or save more often. Then press Retry."
        )


def _state_for(error: StepsafeError) -> State[Any]:
    error.__traceback__ = error.__cause__ = None  # a pool worker logs the error again, and the message is enough
    error.__suppress_context__ = True
    if isinstance(error, Superseded):
        return Cancelled(name="Superseded", message=str(error), data=error)
    if isinstance(error, Paused) and error.reason != "signal":
        return Completed(name="BudgetSpent" if error.reason == "budget" else "Stopped", message=str(error), data=error)
    if isinstance(error, Paused) or error.retryable:
        return Crashed(message=str(error), data=error)
    return Failed(message=str(error), data=error)


def _give_way(run: FlowRun, *, must_be_running: bool) -> State[Any] | None:
    """Return Cancelled if the run was cancelled, and abort if another process has the run now.

    A restart keeps the run's id, so a process that wakes up late would otherwise overwrite its replacement's state.
    """
    now = _on_server(run)
    if now is None or now.state is None:
        if must_be_running and run.deployment_id is not None:
            raise Abort("The server cannot say whose run this is. Its silence will have it restarted.")
        return None
    if now.run_count != run.run_count:
        raise Abort("Another process has taken over this run.")
    if now.state.is_cancelling() or now.state.is_cancelled():
        return Cancelled(message="Cancelled. The work so far is saved, and Retry goes on from it.")
    if must_be_running and not now.state.is_running() and run.deployment_id is not None:
        raise Abort("This run is already being restarted.")
    return None


def _on_server(run: FlowRun) -> FlowRun | None:
    with suppress(*API_ERRORS), get_client(sync_client=True) as client:
        return client.read_flow_run(run.id)
    return None
