"""Keeps a flow run's page current from a thread of its own, so that a slow or absent API never delays a step."""

from __future__ import annotations

import contextvars
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import FlowRun

from stepsafe.flows.report import report_markdown
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.tasks.progress import Progress, listening

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 3
_REPORT_SECONDS = 60
_LAST_UPDATE_SECONDS = 10


class LiveView:
    """One progress bar and one report for each flow run, however often it restarts."""

    def __init__(self, run: FlowRun, url: str, on_cancel: Callable[[], None]) -> None:
        self.pictures: Sequence[str] = ()
        self.ended = threading.Event()
        self._run, self._url, self._on_cancel = run, url, on_cancel
        self._latest: Progress | None = None
        self._shown: Progress | None = None
        self._report_due = 0.0
        self._artifacts: dict[str, UUID] = {}

    def note(self, progress: Progress) -> None:
        self._latest = progress

    def keep_current(self) -> None:
        with get_client(sync_client=True) as client:
            last = False
            while not last:
                last = self.ended.wait(_PROGRESS_SECONDS)
                try:
                    self._update(client, last)
                except Exception as error:  # the page is a convenience, whatever is wrong with the API or the store
                    logger.debug("The run's page was not updated: %r", error)

    def _update(self, client: SyncPrefectClient, last: bool) -> None:
        run = client.read_flow_run(self._run.id)
        # A worker delivers Cancel as a signal, but `stepsafe run` has no worker, and one may have died.
        if run.state is not None and (run.state.is_cancelling() or run.state.is_cancelled()):
            self._on_cancel()
        if run.run_count != self._run.run_count:
            return
        progress = self._latest
        if last or (progress is not None and time.monotonic() >= self._report_due):
            self._report_due = time.monotonic() + _REPORT_SECONDS
            if (job := Job(self._url)).identity() is not None:
                status = job_status(job, with_outputs=False)
                self._publish(
                    client, "report", "markdown", report_markdown(job, status, self.pictures), "What happened"
                )
                progress = Progress(status.step, status.total_steps) if last else progress
        if progress is not None and progress.total and progress != self._shown:
            percent = min(100.0, 100 * progress.step / progress.total)
            self._publish(client, "progress", "progress", percent, f"Step {progress.step} of {progress.total}")
            self._shown = progress

    def _publish(self, client: SyncPrefectClient, name: str, kind: str, data: str | float, description: str) -> None:
        key = "-".join([*re.findall("[a-z0-9]+", self._url.rpartition("/")[2].lower()), name])
        if name not in self._artifacts:
            ours = ArtifactFilter.model_validate({"flow_run_id": {"any_": [self._run.id]}, "key": {"any_": [key]}})
            if not (earlier := client.read_artifacts(artifact_filter=ours)):
                new = ArtifactCreate(key=key, type=kind, data=data, description=description, flow_run_id=self._run.id)
                self._artifacts[name] = client.create_artifact(new).id
                return
            self._artifacts[name] = earlier[0].id
        client.update_artifact(self._artifacts[name], ArtifactUpdate(data=data, description=description))


@contextmanager
def live_view(run: FlowRun, url: str, on_cancel: Callable[[], None]) -> Iterator[LiveView]:
    view = LiveView(run, url, on_cancel)
    thread = threading.Thread(target=contextvars.copy_context().run, args=(view.keep_current,), daemon=True)
    thread.start()
    try:
        with listening(view.note):
            yield view
    finally:
        view.ended.set()
        thread.join(_LAST_UPDATE_SECONDS)
