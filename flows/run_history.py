"""What a flow run's earlier states say: why it was restarted, and whether a person started it again."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple, Self
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import State

from stepsafe.flows.api_use import API_ERRORS
from stepsafe.flows.heartbeat import ALIVE_ALL_ALONG, SILENCE

# Each is a pattern for the message of a Crashed state, from Prefect or from us.
_CAUSES = {
    r"status code:? (-9|137)\b": "Its process was killed, with no time to save.",
    r"status code:? (-15|143)\b|termination signal|by a signal": "Its process was told to stop by a signal.",
    f"^{SILENCE}": "Its machine fell silent, with no time to save.",
}


class Restart(NamedTuple):
    crashed_at: datetime
    cause: str | None
    """In our words, if it is a known one."""
    message: str


@dataclass(frozen=True)
class RunHistory:
    run_id: str
    states: Sequence[State[Any]]

    @classmethod
    def read(cls, run_id: str) -> Self:
        states = []
        with suppress(*API_ERRORS, ValueError), get_client(sync_client=True) as client:
            states = client.read_flow_run_states(UUID(run_id))
        return cls(run_id, sorted(states, key=lambda state: state.timestamp))

    @property
    def budget_id(self) -> str:
        """A restart goes on with the budget that it had. Retry and Resume ask for more work, so they get a new one."""
        asked = sum(_is_by_a_person(before, state) for before, state in pairwise(self.states))
        return f"{self.run_id}.{asked}" if asked else self.run_id

    @property
    def restarts(self) -> list[Restart]:
        return list(_restarts(self.states))

    @property
    def _latest(self) -> Sequence[State[Any]]:
        """From the start before this one. Empty at the first."""
        starts = [index for index, state in enumerate(self.states) if state.is_running()]
        return self.states[starts[-2] :] if len(starts) > 1 else []

    @property
    def was_asked_to_go_on(self) -> bool:
        return any(_is_by_a_person(before, state) for before, state in pairwise(self._latest))

    @property
    def latest_restart(self) -> Restart | None:
        """The one that led to this start, if any did."""
        return next(_restarts(self._latest), None)


def _is_by_a_person(before: State[Any], state: State[Any]) -> bool:
    had_ended = before.is_paused() or (before.is_final() and not before.is_crashed())
    return state.is_scheduled() and (had_ended or "from the UI" in (state.message or ""))


def _restarts(states: Sequence[State[Any]]) -> Iterator[Restart]:
    reported = None  # a stock pool worker reports a crash twice, and the second time may come after the restart
    for state, following in pairwise(states):
        if state.is_running():
            reported = None
        elif state.is_crashed() and not following.is_crashed() and following.message != ALIVE_ALL_ALONG:
            message = state.message or ""
            cause = next((words for pattern, words in _CAUSES.items() if re.search(pattern, message)), None)
            if cause is None or cause != reported:
                yield Restart(state.timestamp, cause, message)
            reported = cause
