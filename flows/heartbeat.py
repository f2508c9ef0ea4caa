"""A flow process's hold on its run: it shows that it lives, and notices when the run is no longer its own."""

from __future__ import annotations

import contextvars
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, Self

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.settings import temporary_settings
from prefect.states import Running

logger = logging.getLogger(__name__)

SILENCE = "No heartbeat for"
"""How the message begins when a run is marked Crashed for its silence alone."""
WITH_NO_RETRIES: dict[Any, int] = {"client.max_retries": 0}
"""A client that backs off would stay silent for a minute after the server is back."""
REQUEST_SECONDS = 10

_LABEL = "stepsafe.heartbeat"
_EVERY_SECONDS = 4


def beat_of(run: FlowRun) -> str | None:
    """It changes every few seconds while the process that has the run lives. None before its first beat."""
    beat = str(run.labels.get(_LABEL, ""))
    return beat if beat.startswith(f"{run.run_count} ") else None


class Heartbeat:
    """Prefect's own come every 30 s. Ours is a label, so one request shows a pool worker those of all runs.

    `on_stop` is called at each beat once the run is cancelled, or another process has it.
    """

    def __init__(self, run: FlowRun) -> None:
        self.on_stop: Callable[[], None] = lambda: None
        self.is_ours = True
        self._run, self._name, self._beats = run, os.urandom(4).hex(), 0
        self._ended, self._beating = threading.Event(), threading.Lock()

    def __enter__(self) -> Self:
        self.beat()
        threading.Thread(target=contextvars.copy_context().run, args=(self._keep_beating,), daemon=True).start()
        return self

    def __exit__(self, *_error: object) -> None:
        with self._beating:
            self._ended.set()

    def _keep_beating(self) -> None:
        with _client() as client:
            while not self._ended.wait(_EVERY_SECONDS):
                self._try(client)

    def beat(self) -> None:
        with _client() as client:
            self._try(client)

    def _try(self, client: SyncPrefectClient) -> None:
        try:
            with self._beating, temporary_settings(WITH_NO_RETRIES):
                if not self._ended.is_set():
                    self._beat(client)
        except Exception as error:  # the work goes on, whatever is wrong with the API
            logger.debug("No heartbeat was sent: %r", error)

    def _beat(self, client: SyncPrefectClient) -> None:
        now = client.read_flow_run(self._run.id)
        assert now.state is not None
        # Two processes that start at the same instant both read the same count. The lower name gives way.
        rival = (beat_of(now) or "0 0").split()[1]
        self.is_ours &= now.run_count == self._run.run_count and rival <= self._name
        # A pool worker delivers Cancel as a signal. But `stepsafe run` has none, and it may have died.
        if not self.is_ours or now.state.is_cancelling() or now.state.is_cancelled():
            self.on_stop()
        if not self.is_ours or now.deployment_id is None:
            return
        if now.state.is_crashed() and (now.state.message or "").startswith(SILENCE):
            # After a long outage of the server, every run looks silent to it.
            client.set_flow_run_state(now.id, Running(message="It was alive all along, and goes on."), force=True)
            self._run.run_count += 1
        self._beats += 1
        client.update_flow_run_labels(now.id, {_LABEL: f"{self._run.run_count} {self._name} {self._beats}"})


def _client() -> SyncPrefectClient:
    return get_client(httpx_settings={"timeout": REQUEST_SECONDS}, sync_client=True)
