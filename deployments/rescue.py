"""A periodic look for runs that the automations miss: no event comes from a run stuck in Pending, and a server that
restarts may lose some."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any

from prefect import flow, get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.states import AwaitingRetry, Cancelled, Crashed

from stepsafe.deployments.recovery import runs_in, silent_for

EVERY = timedelta(minutes=5)

_WATCHED = [StateType.PENDING, StateType.RUNNING, StateType.CRASHED, StateType.CANCELLING]


@flow(name="rescue", flow_run_name="rescue {pool}", persist_result=False)
def rescue(pool: str, overdue_seconds: int, pending_seconds: int) -> int:
    """Restart the pool's stepsafe runs that the recovery automations missed.

    Args:
        pool: The work pool whose runs to look at.
        overdue_seconds: How long a run may be Crashed, or silent, before the automations count as having missed it.
        pending_seconds: How long a run may be Pending before its pool worker counts as lost.
    """
    rescued = 0
    with get_client(sync_client=True) as client:
        for listed in _watched_runs(client, pool):
            run = client.read_flow_run(listed.id)  # it may have moved on since the listing
            if state := _remedy(client, run, timedelta(seconds=overdue_seconds), timedelta(seconds=pending_seconds)):
                get_run_logger().info("%s: %s", run.name, state.message)
                client.set_flow_run_state(run.id, state)
                rescued += 1
    return rescued


def _watched_runs(client: SyncPrefectClient, pool: str) -> list[FlowRun]:
    runs: list[FlowRun] = []
    while page := client.read_flow_runs(**runs_in(pool, _WATCHED, len(runs))):
        runs += page
    return runs


def _remedy(client: SyncPrefectClient, run: FlowRun, overdue: timedelta, pending: timedelta) -> State[Any] | None:
    if run.state is None:
        return None
    age = datetime.now(UTC) - run.state.timestamp
    if run.state.is_pending():
        if age <= pending or _has_kubernetes_job(client, run, run.state):
            return None
        # Not Crashed: waiting for a machine is no failure, and must not count as one.
        return AwaitingRetry(message="No machine started the run. Offering it again.")
    if age <= overdue:
        return None
    if run.state.is_crashed():
        return AwaitingRetry(message="The crashed run was not restarted. Restarting it from the last checkpoint.")
    if run.state.type not in _WATCHED or _heard_from(client, run, overdue):
        return None
    if run.state.is_cancelling():
        return Cancelled(message="Cancelled. Its machine was already gone.")
    return Crashed(message=silent_for(overdue.total_seconds()))


def _has_kubernetes_job(client: SyncPrefectClient, run: FlowRun, state: State[Any]) -> bool:
    """A second offer would add a second Job. The pool worker reports it if the first one ends."""
    created = {
        "occurred": {"since": state.timestamp.isoformat(), "until": (datetime.now(UTC) + EVERY).isoformat()},
        "event": {"name": ["prefect.worker.executed-flow-run"]},
        "resource": {"id_prefix": ["prefect.worker.kubernetes."]},
        "related": {"id": [f"prefect.flow-run.{run.id}"]},
    }
    # The state gets this name once there is a pod. A quota may keep a Job from having one.
    return state.name == "InfrastructurePending" or _any_event(client, created)


def _heard_from(client: SyncPrefectClient, run: FlowRun, within: timedelta) -> bool:
    now = datetime.now(UTC)
    heartbeats = {
        "occurred": {"since": (now - within).isoformat(), "until": (now + within).isoformat()},
        "event": {"name": ["prefect.flow-run.heartbeat"]},
        "resource": {"id": [f"prefect.flow-run.{run.id}"]},
    }
    return _any_event(client, heartbeats)


def _any_event(client: SyncPrefectClient, wanted: dict[str, Any]) -> bool:
    return bool(client.request("POST", "/events/filter", json={"filter": wanted, "limit": 1}).json()["events"])
