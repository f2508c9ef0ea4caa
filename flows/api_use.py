"""How often a run and a pool worker talk to Prefect's API, and what they do when it does not answer."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import httpx
from prefect import get_client
from prefect.client.base import ServerType, determine_server_type
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import PrefectException

API_ERRORS = (httpx.HTTPError, PrefectException)

_LONGEST_BACK_OFF_SECONDS = 60


@dataclass(frozen=True)
class Rhythm:
    """The seconds between two requests of each kind."""

    heartbeat: float = 4
    progress: float = 5
    log_line: float = 20
    report: float = 30
    poll: float = 1
    """A pool worker asks for new runs."""
    look: float = 3
    """A pool worker looks for lost runs, or a run for the end of its workers."""


# Prefect Cloud limits the requests of a whole account, on its free plan to 250 a minute.
ON_CLOUD = Rhythm(heartbeat=20, progress=30, log_line=30, report=60, poll=15, look=20)


def rhythm() -> Rhythm:
    return ON_CLOUD if determine_server_type() is ServerType.CLOUD else Rhythm()


def seconds_after(error: Exception, last_wait: float, usual: float) -> float:
    """How long to wait after a failed request. Only "too many requests" calls for longer than usual."""
    if not (isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.TOO_MANY_REQUESTS):
        return usual
    asked = error.response.headers.get("Retry-After", "")
    return min(max(2 * last_wait, int(asked) if asked.isdecimal() else 0), _LONGEST_BACK_OFF_SECONDS)


def on_server(run: FlowRun) -> FlowRun | None:
    """The run as it is now. None if the server cannot say."""
    with suppress(*API_ERRORS), get_client(sync_client=True) as client:
        return client.read_flow_run(run.id)
    return None
