"""A flow run's page in the Prefect UI: a line of progress in its log, a progress bar, a report and its name.

A thread of its own keeps them current, so a slow or absent API never delays a step.
"""

from __future__ import annotations

import contextvars
import logging
import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import FlowRun, State

from stepsafe.flows import report
from stepsafe.flows.api_use import rhythm
from stepsafe.flows.heartbeat import Heartbeat
from stepsafe.flows.run_history import RunHistory
from stepsafe.flows.run_names import with_steps
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.job import Job
from stepsafe.storage.ledger import AttemptRecord
from stepsafe.storage.watch import Look, Watch
from stepsafe.tasks.process.runner import Outcome
from stepsafe.tasks.progress import Pace, Progress, listening, step_in_words

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1
_LAST_UPDATE_SECONDS = 10
_MOST_PICTURES = 4
_TITLES = {"BudgetSpent": "Paused: its budget is spent", "Crashed": "Interrupted", "Completed": "Finished"}

Update = Callable[[SyncPrefectClient], None]


def artifact_key(job_name: str, artifact: str) -> str:
    """Prefect allows only ASCII letters, digits and dashes, so a digest stands for the rest."""
    words = re.findall("[a-z0-9]+", job_name.lower())
    return "-".join([*words, *([] if job_name.isascii() and words else [digest(job_name.encode())[:8]]), artifact])


class Page:
    """One for each process of a flow run. They all write the same two artifacts. Set `ending` before it is closed."""

    def __init__(self, run: FlowRun, url: str, history: RunHistory, heartbeat: Heartbeat) -> None:
        self.ending: State[Any] | None = None
        self._run, self._url, self._history, self._heartbeat = run, url, history, heartbeat
        self._pace, self._watch = Pace(), Watch(url)
        self._look: Look | None = None
        self._bar_shows: Progress | None = None
        self._thumbnails: dict[str, str] = {}
        self._artifacts: dict[str, UUID] = {}
        self._closed, self._opened = threading.Event(), ExitStack()
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._keep_current,), daemon=True)

    def __enter__(self) -> Self:
        self._opened.enter_context(listening(self._pace.note))
        self._thread.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._opened.close()
        self._closed.set()
        self._thread.join(_LAST_UPDATE_SECONDS)

    def _keep_current(self) -> None:
        every = rhythm()
        seconds: dict[Update, float] = {
            self._log_line: every.log_line,
            self._update_bar: every.progress,
            self._update_report: every.report,
        }
        due = dict.fromkeys(seconds, 0.0)
        with get_client(sync_client=True) as client:
            while not self._closed.wait(_TICK_SECONDS):
                for update in seconds if self._pace.newest else ():
                    if time.monotonic() >= due[update]:
                        self._try(update, client)
                        due[update] = time.monotonic() + seconds[update]
            if self.ending is not None:
                if self.ending.is_failed():  # the store may be the cause, and then no new look comes in time
                    self._try(self._publish_report, client)
                self._try(self._update_report, client)
                self._try(self._update_bar, client)

    def _try(self, update: Update, client: SyncPrefectClient) -> None:
        try:
            if self._heartbeat.is_ours and self._heartbeat.button != "deleted":
                update(client)
        except Exception as error:  # the page is a convenience, whatever is wrong with the API or the store
            logger.debug("The run's page was not updated: %r", error)

    def _log_line(self, _client: SyncPrefectClient) -> None:
        """Prefect's UI shows new lines of the log by itself, but new artifacts only after a reload."""
        if (progress := self._pace.newest) and not progress.last and progress.step != progress.total:
            get_run_logger().info("%s", self._pace.line())

    def _update_bar(self, client: SyncPrefectClient) -> None:
        progress = self._pace.newest
        if self.ending and self._look and (progress or self.ending.is_completed()):
            progress = Progress(self._look.status.step, self._look.status.total_steps)
        if progress is not None and progress.total and progress != self._bar_shows:
            percent = min(100, 100 * progress.step // progress.total)
            self._publish(
                client, "progress", "progress", percent, step_in_words(progress.step, progress.total).capitalize()
            )
            self._bar_shows = progress

    def _update_report(self, client: SyncPrefectClient) -> None:
        self._look = self._watch.look() if Job(self._url).identity() else None
        self._publish_report(client)
        if self._look and (own := self._own_attempts(self._look)):
            first = min(attempt.resumed_from for attempt in own)
            if (name := with_steps(self._run.name, first, self._look.status.step)) != self._run.name:
                client.set_flow_run_name(self._run.id, name)
                self._run.name = name

    def _own_attempts(self, look: Look) -> list[AttemptRecord]:
        """For a run that spreads its work, those of its workers."""
        attempts, began = look.status.attempts, self._run.start_time
        own = [attempt for attempt in attempts if attempt.run == str(self._run.id)]
        return own or [
            each for each in attempts if (each.team or each.lane[1] > 1) and began and each.started >= began.timestamp()
        ]

    def _publish_report(self, client: SyncPrefectClient) -> None:
        ending, look = self.ending, self._look
        if ending is None:
            sections = [*report.heading("Running", self._pace.line())]
        else:
            sections = [*report.heading(_TITLES.get(ending.name or "", ending.name or ""), ending.message)]
        if ending and isinstance(ending.data, Outcome):
            sections += report.means(ending.data.means)
        if look is not None:
            own = self._own_attempts(look)
            if ending and not ending.is_completed() and not own:
                sections.append(report.untouched(look.status))
            else:
                sections += report.progress(Job(self._url), look, own, self._pictures(look))
        sections += report.restarts(self._history.restarts)
        self._publish(client, "report", "markdown", "\n\n".join(sections), "What this run did")

    def _pictures(self, look: Look) -> dict[str, str]:
        outcome = self.ending and self.ending.data
        paths = (isinstance(outcome, Outcome) and outcome.pictures) or look.samples
        known, job = self._thumbnails, Job(self._url)
        self._thumbnails = {path: known.get(path) or report.thumbnail(job, path) for path in paths[:_MOST_PICTURES]}
        return self._thumbnails

    def _publish(self, client: SyncPrefectClient, name: str, kind: str, data: str | float, description: str) -> None:
        key = artifact_key(Job(self._url).name, name)
        if name not in self._artifacts:
            ours = ArtifactFilter.model_validate({"flow_run_id": {"any_": [self._run.id]}, "key": {"any_": [key]}})
            if not (earlier := client.read_artifacts(artifact_filter=ours)):
                new = ArtifactCreate(key=key, type=kind, data=data, description=description, flow_run_id=self._run.id)
                self._artifacts[name] = client.create_artifact(new).id
                return
            self._artifacts[name] = earlier[0].id
        client.update_artifact(self._artifacts[name], ArtifactUpdate(data=data, description=description))
