"""Runs a job inside a Prefect flow: from the checks at its start to the state in which it ends."""

from __future__ import annotations

import asyncio
import logging
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import httpx
from prefect import Flow, get_client, get_run_logger
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.exceptions import Abort
from prefect.logging.handlers import APILogWorker

from stepsafe.flows import endings
from stepsafe.flows.api_use import API_ERRORS, on_server
from stepsafe.flows.heartbeat import Heartbeat
from stepsafe.flows.page import Page
from stepsafe.flows.run_history import RunHistory
from stepsafe.flows.run_log import RunLog, tell_errors_once
from stepsafe.flows.supplies import DeploymentInputs
from stepsafe.flows.task_runs import PrefectRunner, close_abandoned_tasks
from stepsafe.storage.attempts import record_pause
from stepsafe.storage.backends import open_files
from stepsafe.storage.backends.patience import Patience
from stepsafe.storage.errors import AttemptFailed, BadInput, JobFailed, Paused, StepsafeError, Superseded
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps, read_attempts
from stepsafe.tasks.generation.team import Share
from stepsafe.tasks.inputs.user_code import DEPLOYED_CODE
from stepsafe.tasks.process.runner import Outcome, Runner
from stepsafe.tasks.progress import logging_to
from stepsafe.tasks.specs.base import BudgetSpec, JobSpec

logger = logging.getLogger(__name__)

J = TypeVar("J", bound=JobSpec)
FlowResult = Outcome | State[Any]

# A container that runs out of memory looks like a preemption, so restarts after a kill need a limit too.
MOST_RESTARTS_WITHOUT_PROGRESS = 25

_PROGRESS_LABEL = "stepsafe.steps-since-start"
_LAST_LOOK_SECONDS = 2


def run_as_flow(work: Callable[[J, Runner], Outcome], spec: J, share: Share | None = None) -> FlowResult:
    """The body of a flow."""
    context = FlowRunContext.get()
    assert context is not None
    assert context.flow_run is not None
    run, began = context.flow_run.model_copy(), time.time()
    tell_errors_once(run.id)
    result: Outcome | BaseException
    with Heartbeat(run) as heartbeat:
        history = RunHistory.read(str(run.id)) if run.deployment_id else RunHistory(str(run.id), [])
        with Page(run, spec.url, history, heartbeat) as page:
            try:
                _explain_start(run, history, spec)
                budget_id = (RunHistory.read(share.run_id) if share else history).budget_id
                if run.parent_task_run_id and not run.deployment_id:
                    # A restart of its parent may give a subflow a new run, but keeps the task run that stands for it.
                    budget_id = str(run.parent_task_run_id)
                result = _perform(work, spec, run, heartbeat, budget_id)
            except BaseException as error:
                result = error
            result = _with_its_checkpoint(result, Job(spec.url))
            page.ending = state = _ending(result, run, heartbeat, Job(spec.url), began)
    if heartbeat.button in ("deleted", "closed"):
        raise Abort(state.message)
    if state.is_paused():
        raise endings.leave_suspended(run, state)
    if not (isinstance(result, Outcome | StepsafeError) or heartbeat.button):
        # After SIGTERM, Prefect ends the process without sending the last seconds of the log.
        APILogWorker.drain_all(timeout=_LAST_LOOK_SECONDS)
        raise result  # a signal, or a bug of ours, whose traceback is wanted
    return state


def _with_its_checkpoint(result: Outcome | BaseException, job: Job) -> Outcome | BaseException:
    """The flow returns for a pause too, so its caller needs to be told where the job stands."""
    if isinstance(result, Outcome) or (isinstance(result, Paused) and result.reason != "signal"):
        with suppress(StepsafeError), Patience(job.url, _LAST_LOOK_SECONDS):
            step = committed_steps(job)
            checkpoint = f"{job.url}@{step}" if step and job.require().kind != "generate" else None
            if isinstance(result, Outcome):
                return replace(result, completed_steps=step, checkpoint=checkpoint)
            result.completed_steps, result.checkpoint = step, checkpoint
    return result


def _explain_start(run: FlowRun, history: RunHistory, spec: JobSpec) -> None:
    if history.was_asked_to_go_on:
        renewed = ", with a new budget" if spec.budget != BudgetSpec() else ""
        get_run_logger().info("Going on from the last checkpoint%s.", renewed)
    elif restart := history.latest_restart:
        get_run_logger().warning("Restarted from the last checkpoint. %s", restart.cause or restart.message)
    if run.run_count > 1:
        close_abandoned_tasks(run, "Its process ended. The run was restarted from the last checkpoint.")


def _ending(result: Outcome | BaseException, run: FlowRun, heartbeat: Heartbeat, job: Job, began: float) -> State[Any]:
    """Aborts if the run is no longer this process's to end."""
    heartbeat.beat()
    _require_ours(heartbeat)
    if isinstance(result, Abort):
        raise result
    is_signal = result.reason == "signal" if isinstance(result, Paused) else not isinstance(result, Outcome | Exception)
    if not (heartbeat.button or is_signal):
        state = endings.state_after(result)
    else:
        step = None
        with suppress(StepsafeError), Patience(job.url, _LAST_LOOK_SECONDS):
            if (step := committed_steps(job)) and heartbeat.button:
                record_pause(job, str(run.id), began, heartbeat.button)
        button = heartbeat.button
        state = endings.state_after_button(button, run, step) if button else endings.state_after_signal(step)
        get_run_logger().info("%s", state.message)
    if not heartbeat.button and (state.is_crashed() or state.is_cancelled()):
        endings.require_still_running(run)
    return state


def outcome_of(flow: Flow[..., Any], spec: JobSpec) -> Outcome:
    """Run one of our flows here. If it ends with an error, that is raised again."""
    try:
        state = flow(spec, return_state=True)
    except Abort as abort:
        raise JobFailed(str(abort)) from None
    if state.is_cancelled() and state.name != "Superseded":
        raise JobFailed(state.message)
    result = state.result(raise_on_failure=False)
    if isinstance(result, BaseException):
        raise result
    assert isinstance(result, Outcome)
    return result


def _perform(
    work: Callable[[J, Runner], Outcome], spec: J, run: FlowRun, heartbeat: Heartbeat, budget_id: str
) -> Outcome:
    inputs = DeploymentInputs.of_this_run()
    try:
        with get_client(sync_client=True) as client:
            credentials, secrets = inputs.unlock_store(client), inputs.child_environment(client)
    except httpx.HTTPError as error:
        is_refusal = isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error
        raise (JobFailed if is_refusal else AttemptFailed)(f"The run's blocks could not be read: {error}") from None
    hidden = [*secrets.values(), *(value for name, value in credentials.items() if "KEY" in name or "TOKEN" in name)]
    with logging_to(RunLog(hidden)), tempfile.TemporaryDirectory(prefix=DEPLOYED_CODE) as folder:
        is_deployed = run.deployment_id is not None
        with Patience(open_files(spec.store).url, spec.store_patience, has_answered=is_deployed):
            if is_deployed:
                _release_held_events(run)
                _require_lasting_store(run)
                _bound_restarts(run, Job(spec.url))
            spec = inputs.with_code(spec, Path(folder))
        while True:
            runner = PrefectRunner(run, heartbeat, credentials | secrets)
            runner.budget_id = budget_id
            try:
                _require_ours(heartbeat)
                with runner:
                    return work(spec, runner)
            except (Paused, Superseded) as error:
                heartbeat.beat()
                _require_ours(heartbeat)
                if isinstance(error, Paused) or not _claimed_by_own_twin(Job(spec.url), run):
                    raise
                logger.warning("An earlier process of this run claimed the job late. Taking it back.")
            except asyncio.CancelledError:
                # Prefect's way to end a scheduled run whose lease it cannot renew. The store fences the job anyway.
                now = on_server(run)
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
    """Fail a run that is restarted again and again with no progress.

    A label on the run holds the number of steps, and the start at which it was first seen.
    """
    if run.run_count == 1:
        return
    steps = committed_steps(job)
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
