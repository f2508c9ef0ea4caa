"""The generation flow, and splitting its batches over workers. Each worker is recovered like any deployed run."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast
from uuid import UUID

from prefect import flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import AwaitingRetry, Cancelled, Cancelling

from stepsafe.flows.api_use import API_ERRORS, rhythm
from stepsafe.flows.flow_run import FlowResult, run_as_flow
from stepsafe.flows.run_names import run_name
from stepsafe.flows.task_runs import PrefectRunner
from stepsafe.storage.errors import AttemptFailed, JobFailed, StoreUnavailable, Superseded, paused
from stepsafe.storage.status import committed_steps, job_status
from stepsafe.tasks.generation.job import run_generation, run_share
from stepsafe.tasks.generation.team import Share
from stepsafe.tasks.generation.views import Views
from stepsafe.tasks.process.runner import Outcome, Runner
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.stopping import stopped_by_signal

logger = logging.getLogger(__name__)

_WORKERS_STOP_SECONDS = 60


def spread(deployment: str, workers: int, runner: Runner, views: Views) -> str:
    """Returns once the workers have ended, with what the first to fail said."""
    outputs, job, pending = views.outputs, views.outputs.job, views.outputs.pending
    shares = [Share(index=index, of=workers, run_id=runner.run_id) for index in range(workers)]
    try:
        found = [(share, _run_for(deployment, share)) for share in shares if any(map(share.holds, pending))]
        outputs.refresh()
        for share, run in found:
            if any(share.holds(batch) and batch.stream not in outputs.rows for batch in pending):
                _retry_if_ended(run)
    except ObjectNotFound:
        raise JobFailed(f"The deployment {deployment} is gone. Run `stepsafe deploy` on the job file again.") from None
    except API_ERRORS as error:
        raise AttemptFailed(f"The Prefect server did not start the workers' runs: {error}") from error
    runs = [run.id for _, run in found]
    logger.info("Batches to do: %d. Flow runs that share them: %d.", len(pending), len(runs))
    try:
        endings = _await_endings(runs, runner, partial(_follow, views))
    except BaseException:
        # A parent that is only preempted comes back, and its workers need not stop meanwhile.
        if isinstance(runner, PrefectRunner) and runner.button_was_pressed():
            _stop(runs)
        raise
    outputs.refresh()
    if not outputs.pending:
        return ""
    if any(state.name == "Superseded" for state in endings):
        raise Superseded(f"Another run has taken over {job.url}, so this one has stopped.")
    failures = [state for state in endings if not state.is_completed()]
    if not failures and (pauses := {state.name for state in endings} & {"BudgetSpent", "Stopped"}):
        raise paused(job.url, committed_steps(job), "stop" if "Stopped" in pauses else "budget")
    return f"its worker ended as {failures[0].name}: {failures[0].message}" if failures else ""


def _await_endings(runs: list[UUID], runner: Runner, follow: Callable[[], bool]) -> list[State[Any]]:
    """`follow` says whether every batch is done. Then no worker that has yet to start is waited for."""
    look_due = 0.0
    while (endings := _endings(runs)) is None:
        if runner.stopping.wait(rhythm().look):
            raise stopped_by_signal()
        if (began := time.monotonic()) >= look_due:
            if follow():
                runs = _without_the_idle(runs)
            look_due = began + 20 * (time.monotonic() - began)  # a look at a large job takes a while
    return endings


def _without_the_idle(runs: list[UUID]) -> list[UUID]:
    with suppress(*API_ERRORS), get_client(sync_client=True) as client:
        states = {run.id: run.state for run in _read(client, runs) if run.state}
        for run in (run for run, state in states.items() if state.is_scheduled()):
            client.set_flow_run_state(run, Cancelled(message="The other workers have done every batch."))
        return [run for run, state in states.items() if state.is_running()]
    return runs


def _stop(runs: list[UUID]) -> None:
    """Cancel the workers, and wait until they have saved. The parent's next start takes them up again."""
    with suppress(*API_ERRORS), get_client(sync_client=True) as client:
        for run in _read(client, runs):
            if not _has_ended(run.state):
                client.set_flow_run_state(run.id, Cancelling(message="The run that started it was stopped."))
    deadline = time.monotonic() + _WORKERS_STOP_SECONDS
    while _endings(runs) is None and time.monotonic() < deadline:
        time.sleep(rhythm().look)


def _run_for(deployment: str, share: Share) -> FlowRun:
    """Start this share's flow run. After a restart of the parent, the idempotency key finds the one started before."""
    context = FlowRunContext.get()
    assert context is not None
    assert context.flow_run is not None
    run = run_deployment(
        deployment,
        parameters={"job": context.flow_run.parameters["job"], "share": share.model_dump()},
        idempotency_key=f"{share.run_id}/{share.index}/{share.of}",
        timeout=0,
    )
    return cast(FlowRun, run)


def _retry_if_ended(run: FlowRun) -> None:
    if _has_ended(run.state) and run.state_name != "Superseded":
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(run.id, AwaitingRetry(), force=True)


def _has_ended(state: State[Any] | None) -> bool:
    """A crashed run is about to be restarted."""
    return state is not None and state.is_final() and not state.is_crashed()


def _endings(runs: list[UUID]) -> list[State[Any]] | None:
    """None while any goes on, and while the server is away. A deleted run has no ending, and is not waited for."""
    with suppress(*API_ERRORS), get_client(sync_client=True) as client:
        found = _read(client, runs)
        if all(_has_ended(run.state) for run in found):
            return [run.state for run in found if run.state]
    return None


def _read(client: SyncPrefectClient, runs: list[UUID]) -> list[FlowRun]:
    return client.read_flow_runs(flow_run_filter=FlowRunFilter(id=FlowRunFilterId(any_=runs))) if runs else []


def _follow(views: Views) -> bool:
    with suppress(StoreUnavailable):
        status = job_status(views.outputs.job, with_outputs=False)
        report(Progress(status.step, status.total_steps))
        views.outputs.refresh()
        views.publish_if_due()
    return not views.outputs.pending


@flow(name="generate", flow_run_name=run_name, persist_result=False)
def generate(job: GenerateJob, share: Share | None = None) -> FlowResult:
    """Generate images, video or audio. Running the same job again resumes it, in mid-denoising if need be.

    Args:
        job: What to generate, and where to keep it.
        share: Leave this empty. A job with several workers sets it on the runs that it starts.
    """
    if share is not None:
        return run_as_flow(partial(run_share, share=share), job, share)
    return run_as_flow(_run_or_spread, job)


def _run_or_spread(spec: GenerateJob, runner: Runner) -> Outcome:
    deployment, workers = os.environ.get("STEPSAFE_WORKER_DEPLOYMENT"), spec.resources.workers
    # A run with that variable has no GPU, so it hands the work on even if its parameters now ask for one worker.
    return run_generation(spec, runner, partial(spread, deployment, workers, runner) if deployment else None)
