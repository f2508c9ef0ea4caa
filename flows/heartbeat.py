"""A flow process's hold on its run. It shows that it lives, and notices buttons pressed in the UI and rivals."""

from __future__ import annotations

import contextvars
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, Literal, Self

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import ObjectNotFound
from prefect.settings import temporary_settings
from prefect.states import Running

from stepsafe.flows.api_use import rhythm, seconds_after

logger = logging.getLogger(__name__)

SILENCE = "No heartbeat for"
"""How the message begins when a run is marked Crashed for its silence alone."""
ALIVE_ALL_ALONG = "It was alive all along, and goes on."
WITH_NO_RETRIES: dict[Any, int] = {"client.max_retries": 0}
"""A client that backs off would stay silent for a minute after the server is back."""
REQUEST_SECONDS = 10

_LABEL = "stepsafe.heartbeat"

Button = Literal["cancelled", "suspended", "deleted", "closed"]
"""What a person did to a run. It is closed if they marked it Failed or Completed."""


def beat_of(run: FlowRun) -> str | None:
    """It changes every few seconds while the process that has the run lives. None before its first beat."""
    beat = str(run.labels.get(_LABEL, ""))
    return beat if beat.startswith(f"{run.run_count} ") else None


def _button_behind(state: State[Any]) -> Button | None:
    if state.is_cancelling() or state.is_cancelled():
        return "cancelled"
    if state.is_paused() or state.name == "Resuming":
        return "suspended"
    return "closed" if state.is_failed() or state.is_completed() else None


class Heartbeat:
    """Prefect's own come every 30 s. Ours is a label, so one request shows a pool worker those of all runs.

    `on_stop` is called at each beat once a button has been pressed, or another process has the run.
    """

    def __init__(self, run: FlowRun) -> None:
        assert run.state is not None
        self.on_stop: Callable[[], None] = lambda: None
        self.is_ours = True
        self.button: Button | None = None
        self._run, self._beats = run, 0
        self._name = f"{run.state.timestamp.timestamp():017.6f}-{os.urandom(4).hex()}"
        self._ended, self._beating = threading.Event(), threading.Lock()

    def __enter__(self) -> Self:
        self.beat()
        threading.Thread(target=contextvars.copy_context().run, args=(self._keep_beating,), daemon=True).start()
        return self

    def __exit__(self, *_error: object) -> None:
        with self._beating:
            self._ended.set()

    def _keep_beating(self) -> None:
        wait = usual = rhythm().heartbeat
        with _client() as client:
            while not self._ended.wait(wait):
                wait = seconds_after(error, wait, usual) if (error := self._try(client)) else usual

    def beat(self) -> None:
        with _client() as client:
            self._try(client)

    def _try(self, client: SyncPrefectClient) -> Exception | None:
        try:
            with self._beating, temporary_settings(WITH_NO_RETRIES):
                if not self._ended.is_set():
                    self._beat(client)
        except Exception as error:  # the work goes on, whatever is wrong with the API
            logger.debug("No heartbeat was sent: %r", error)
            return error
        return None

    def _beat(self, client: SyncPrefectClient) -> None:
        try:
            now = client.read_flow_run(self._run.id)
        except ObjectNotFound:
            client.hello().raise_for_status()  # a proxy whose server is away may answer 404 to everything
            self.button = "deleted"
            self.on_stop()
            return
        assert now.state is not None
        # Two processes have the same count if they start at once, or after Resume. The one that began first gives way.
        rival = (beat_of(now) or "0 0").split()[1]
        self.is_ours &= now.run_count == self._run.run_count and rival <= self._name
        # A pool worker delivers Cancel as a signal. But `stepsafe run` has none, and it may have died.
        self.button = _button_behind(now.state) or self.button
        if not self.is_ours or self.button:
            self.on_stop()
        if not self.is_ours or now.deployment_id is None:
            return
        if now.state.is_crashed() and (now.state.message or "").startswith(SILENCE):
            # After a long outage of the server, every run looks silent to it.
            client.set_flow_run_state(now.id, Running(message=ALIVE_ALL_ALONG), force=True)
            self._run.run_count += 1
        self._beats += 1
        client.update_flow_run_labels(now.id, {_LABEL: f"{self._run.run_count} {self._name} {self._beats}"})


def _client() -> SyncPrefectClient:
    return get_client(httpx_settings={"timeout": REQUEST_SECONDS}, sync_client=True)
