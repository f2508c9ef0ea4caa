"""The automations that bring a run back. Prefect alone restarts no crashed run, and never notices a lost machine."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, WorkPoolFilter
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

from stepsafe.flows.flow_run import MOST_RESTARTS_WITHOUT_PROGRESS
from stepsafe.flows.heartbeat import SILENCE
from stepsafe.storage.errors import BadInput

TAG = "stepsafe"
RESCUE_TAG = "stepsafe-rescue"
HEARTBEAT_SECONDS = 30  # the least that Prefect allows
MOST_START_UP_CRASHES = 5
PAGE = 200
RESTARTING = "Restarting from the last checkpoint."

_ANY_RUN = {"prefect.resource.id": "prefect.flow-run.*"}
_TAGGED = {"prefect.resource.id": f"prefect.tag.{TAG}", "prefect.resource.role": "tag"}
_CRASHED = "prefect.flow-run.Crashed"
_ANYTHING = "prefect.flow-run.*"
# Not "status code: -9." or "status code -15.", which is how a pool worker reports a preemption.
_NOT_KILLED = "!*status code* -[19][5.]*"


@dataclass(frozen=True)
class Windows:
    silence: int
    """Seconds without a heartbeat before a run counts as crashed."""
    restart: int
    """Seconds from a crash to its restart. A restart at once would race with a stock pool worker's second report of
    the crash, and the run would start twice."""

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            silence=_seconds("STEPSAFE_SILENCE_SECONDS", default=90, least=HEARTBEAT_SECONDS + 10),
            restart=_seconds("STEPSAFE_RESTART_SECONDS", default=30, least=15),
        )


def _seconds(variable: str, default: int, least: int) -> int:
    text = os.environ.get(variable, str(default)).strip()
    if not text.isdecimal() or not least <= int(text[:9]) <= 86400:
        raise BadInput(f"{variable} must be a whole number of seconds from {least} to 86400.")
    return int(text)


def silent_for(seconds: float) -> str:
    return f"{SILENCE} {seconds:.0f} s: its machine is gone or frozen."


def runs_in(pool: str, states: Sequence[StateType], offset: int, tags: Sequence[str] = (TAG,)) -> dict[str, Any]:
    """The arguments of `read_flow_runs` for one page of a pool's stepsafe runs."""
    tagged = FlowRunFilter.model_validate({"tags": {"any_": tags}, "state": {"type": {"any_": states}}})
    in_pool = WorkPoolFilter.model_validate({"name": {"any_": [pool]}})
    return {"flow_run_filter": tagged, "work_pool_filter": in_pool, "limit": PAGE, "offset": offset}


def recovery_automations(windows: Windows) -> list[AutomationCore]:
    """One set serves every run that has the tag."""
    return [
        _automation(
            "a silent run has crashed",
            _move_to(StateType.CRASHED, "Crashed", silent_for(windows.silence)),
            posture=Posture.Proactive,
            after={"prefect.flow-run.Running", "prefect.flow-run.heartbeat"},
            expect={_ANYTHING},
            within=timedelta(seconds=windows.silence),
        ),
        _automation(
            "restart a crashed run",
            _move_to(StateType.SCHEDULED, "AwaitingRetry", RESTARTING),
            posture=Posture.Proactive,
            # Only a change of state calls the restart off, and not a heartbeat from a process that was given up.
            match={**_ANY_RUN, "prefect.state-type": "*"},
            after={_CRASHED},
            expect={_ANYTHING},
            within=timedelta(seconds=windows.restart),
        ),
        _give_up("crashes at start-up", "crashed", MOST_START_UP_CRASHES, {"prefect.state-message": _NOT_KILLED}),
        _give_up("is killed at start-up", "was killed", MOST_RESTARTS_WITHOUT_PROGRESS, {}),
    ]


def _give_up(habit: str, event: str, times: int, match: dict[str, str]) -> AutomationCore:
    """Counts crashes with the same run count. It rises only when a run reaches Running, so none of them started."""
    message = (
        f"The run {event} {times} times in a row before its flow could start, so it is no longer restarted. "
        "Its Crashed states and the pool worker's log give the cause, such as a wrong image. Mend it and press Retry."
    )
    return _automation(
        f"give up on a run that {habit}",
        _move_to(StateType.FAILED, "Failed", message),
        posture=Posture.Reactive,
        match={**_ANY_RUN, **match},
        expect={_CRASHED},
        for_each={"prefect.resource.id", "prefect.run-count"},
        threshold=times,
        within=timedelta(days=7),
    )


def _move_to(state: StateType, name: str, message: str) -> ChangeFlowRunState:
    """Never forced, so that the server refuses to crash a run that has ended or is being cancelled."""
    return ChangeFlowRunState(state=state, name=name, message=message, force=False)


def _automation(name: str, action: ChangeFlowRunState | SendNotification, **trigger: Any) -> AutomationCore:
    trigger = {"match": _ANY_RUN, "match_related": _TAGGED, "for_each": {"prefect.resource.id"}, **trigger}
    return AutomationCore(
        name=f"stepsafe: {name}",
        description="Kept up to date by `stepsafe deploy`.",
        trigger=EventTrigger(**trigger),
        actions=[action],
    )


def set_notification(client: SyncPrefectClient, deployment: str, deployment_id: UUID, block_id: UUID | None) -> bool:
    """Tell the block when a run of the deployment has failed for good. None removes that. True if anything changed."""
    name = f"tell when {deployment} fails"
    if block_id is None:
        stale = client.read_automations_by_name(f"stepsafe: {name}")
        for automation in stale:
            client.delete_automation(automation.id)
        return bool(stale)
    action = SendNotification(
        block_document_id=block_id,
        subject="{{ flow_run.name }} has failed",
        body="{{ flow_run.name }} has failed: {{ flow_run.state.message }}\n{{ flow_run|ui_url }}",
    )
    related = {"prefect.resource.id": f"prefect.deployment.{deployment_id}"}
    trigger = {"posture": Posture.Reactive, "expect": {"prefect.flow-run.Failed"}, "match_related": related}
    return install(client, _automation(name, action, **trigger))


def install(client: SyncPrefectClient, automation: AutomationCore) -> bool:
    """True if anything changed. An update resets the timers of runs in mid-recovery, so an equal one is left alone."""
    found = sorted(client.read_automations_by_name(automation.name), key=lambda other: other.id)
    if not found:
        client.create_automation(automation)
        return True
    for twin in found[1:]:  # two first deploys at once
        client.delete_automation(twin.id)
    compared = {"trigger", "actions", "enabled"}
    if found[0].model_dump(include=compared) == automation.model_dump(include=compared):
        return False
    client.update_automation(found[0].id, automation)
    return True
