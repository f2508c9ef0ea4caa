"""The state in which a flow run ends.

| The job                          | The flow run                            | Restarted |
|----------------------------------|-----------------------------------------|-----------|
| finished                         | Completed                               | no        |
| spent its budget, or was stopped | Completed, named BudgetSpent or Stopped | no        |
| failed                           | Failed                                  | no        |
| got a signal or a notice         | Crashed                                 | yes       |
| was taken over by another run    | Cancelled, named Superseded             | no        |
| saved after Cancel or Suspend    | Cancelled, or Suspended                 | no        |
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from prefect import get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import Abort, Pause
from prefect.states import Cancelled, Completed, Crashed, Failed, Suspended

from stepsafe.flows.api_use import API_ERRORS, on_server
from stepsafe.flows.heartbeat import Button
from stepsafe.storage.errors import Paused, StepsafeError, Superseded
from stepsafe.tasks.process.runner import Outcome


def state_after(result: Outcome | BaseException) -> State[Any]:
    """Errors are returned as states, since Prefect logs a raised one as a traceback."""
    if isinstance(result, Outcome):
        where = "" if result.outputs_url in result.message else f" The outputs are in {result.outputs_url}"
        return Completed(message=result.message + where, data=result)
    if not isinstance(result, StepsafeError):
        return Failed(message=f"{type(result).__name__}: {result}", data=result)
    result.__traceback__ = result.__cause__ = None  # a pool worker logs the error again, and the message is enough
    result.__suppress_context__ = True
    message = str(result)
    if isinstance(result, Superseded):
        return Cancelled(name="Superseded", message=message, data=result)
    if isinstance(result, Paused) and result.reason != "signal":
        return Completed(name="BudgetSpent" if result.reason == "budget" else "Stopped", message=message, data=result)
    return (Crashed if isinstance(result, Paused) or result.retryable else Failed)(message=message, data=result)


def state_after_signal(step: int | None) -> State[Any]:
    stop = Paused(f"Stopped by a signal; {_saved(step)}.", step or 0, "signal")
    return Crashed(message=str(stop), data=stop)


def state_after_button(button: Button, run: FlowRun, step: int | None) -> State[Any]:
    is_deployed = run.deployment_id is not None
    if button == "suspended" and is_deployed:
        # With no timeout. The UI's own turns into Failed after five minutes.
        return Suspended(message=f"Suspended; {_saved(step)}. Resume goes on from there.")
    if button == "cancelled":
        again = "Retry goes" if is_deployed else "Run it again to go"
        return Cancelled(message=f"Cancelled; {_saved(step)}. {again} on from there.")
    stop = Paused(f"The run was {button} in Prefect; {_saved(step)}. Run the job again to go on.", step or 0, "stop")
    return Completed(name="Stopped", message=str(stop), data=stop)


def _saved(step: int | None) -> str:
    return "its checkpoints are kept" if step is None else f"saved step {step}" if step else "it had made no step"


def require_still_running(run: FlowRun) -> None:
    """A restart keeps the run's id, so a process that wakes up late would otherwise crash its replacement."""
    if run.deployment_id is None:
        return
    now = on_server(run)
    if now is None or now.state is None:
        raise Abort("The server cannot say whose run this is. Its silence will have it restarted.")
    if now.run_count != run.run_count or not now.state.is_running():
        raise Abort("This run is already being restarted.")


def leave_suspended(run: FlowRun, state: State[Any]) -> Pause:
    """What to raise to end this process, and keep the run. If Resume came while it saved, that stands."""
    if (now := on_server(run)) and now.state and now.state.is_paused():
        with suppress(*API_ERRORS), get_client(sync_client=True) as client:
            client.set_flow_run_state(run.id, state, force=True)
    return Pause(state=state)
