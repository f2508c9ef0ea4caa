"""A flow run's page in the Prefect UI: a progress bar and a report.

A thread of its own keeps them current, so a slow or absent API never delays a step. The report holds its pictures
inside it, since the server may not reach the store.
"""

from __future__ import annotations

import base64
import contextvars
import datetime
import io
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from uuid import UUID

from PIL import Image, ImageDraw
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import FlowRun

from stepsafe.storage.errors import CorruptCheckpoint, in_words
from stepsafe.storage.job import Job
from stepsafe.storage.status import JobStatus, job_status
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks.progress import Progress, listening

_TRAINING = ("train", "command")
_MOST_ATTEMPTS = 50
_MOST_PICTURES = 4
_PICTURE_SIDE = 640
_CURVE_SIZE, _CURVE_MARGIN = (640, 240), 60

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 3
_REPORT_SECONDS = 60
_LAST_UPDATE_SECONDS = 10


def report_markdown(job: Job, status: JobStatus, pictures: Sequence[str] = ()) -> str:
    of_total = f" of {status.total_steps}" if status.total_steps else ""
    lost = sum(map(status.steps_lost, status.attempts))
    facts = [f"Job: {verbatim(status.url)}"]
    if status.attempts and (resumed := status.attempts[-1].resumed_from):
        facts.append(f"Resumed from step {resumed}")
    facts.append(f"Preemptions: {status.preemptions}. Steps lost: {lost}.")
    if (goodput := status.ledger.goodput) is not None:
        left = f" Time left: about {in_words(status.seconds_left)}." if status.seconds_left else ""
        facts.append(f"Goodput: {goodput:.0%}.{left}")
    facts += map(verbatim, status.inexact)
    if status.manifest:
        facts.append(f"Newest checkpoint: {verbatim(job.files.locate(status.manifest))}")
    sections = [
        f"### {status.state.capitalize()}, at step {status.step}{of_total}",
        "\n".join(f"- {fact}" for fact in facts),
        *_attempts(status),
        *_pictures(job, pictures or _pictures_so_far(job, status)),
        *_curve(job, status),
    ]
    return "\n\n".join(sections)


def verbatim(text: str) -> str:
    """A code span: the one place where Markdown reads no link, tag or emphasis into users' text."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.splitlines())} {fence}"


def _attempts(status: JobStatus) -> Iterator[str]:
    shown = status.attempts[-_MOST_ATTEMPTS:]
    rows = ["| Attempt | Started (UTC) | Resumed from | Steps computed | Steps lost | Ended |", "|---" * 6 + "|"]
    for attempt in shown:
        started = f"{datetime.datetime.fromtimestamp(attempt.started, datetime.UTC):%Y-%m-%d %H:%M:%S}"
        ended = attempt.ended or ("running" if attempt.running else "fell silent")
        cells = attempt.number, started, attempt.resumed_from, attempt.steps_computed, status.steps_lost(attempt), ended
        rows.append(f"| {' | '.join(map(str, cells))} |")
    yield "\n".join(rows)
    for attempt in shown:
        if attempt.error:
            yield f"Attempt {attempt.number} failed: {verbatim(attempt.error)}"


def _pictures_so_far(job: Job, status: JobStatus) -> list[str]:
    if status.kind in _TRAINING:
        return [f"samples/{name}" for name in sorted(job.files.list("samples")) if name.endswith(".png")][-1:]
    return ["outputs/00000.png"]


def _pictures(job: Job, paths: Sequence[str]) -> Iterator[str]:
    for path in paths[:_MOST_PICTURES]:
        with suppress(OSError, Image.DecompressionBombError):
            picture = Image.open(io.BytesIO(job.files.read(path))).convert("RGB")
            if (zoom := _PICTURE_SIDE // 2 // max(picture.size)) > 1:
                picture = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
            picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
            yield f"{verbatim(path)}\n\n{_inline(picture, 'samples', 'jpeg')}"


def _inline(picture: Image.Image, description: str, encoding: str) -> str:
    data = io.BytesIO()
    picture.save(data, encoding, quality=90)
    return f"![{description}](data:image/{encoding};base64,{base64.b64encode(data.getvalue()).decode()})"


def _curve(job: Job, status: JobStatus) -> Iterator[str]:
    if status.kind not in _TRAINING or not status.metrics:
        return
    metric = "loss" if "loss" in status.metrics else next(iter(status.metrics))
    with suppress(CorruptCheckpoint):
        logged = ((row["step"], row.get(metric)) for row in CheckpointStore(job).log())
        points = [(step, value) for step, value in logged if isinstance(value, int | float) and math.isfinite(value)]
        if len(points) > 1:
            yield f"{verbatim(metric)} by step\n\n{_inline(_plot(points), 'loss curve', 'png')}"


def _plot(points: Sequence[tuple[int, float]]) -> Image.Image:
    (width, height), margin = _CURVE_SIZE, _CURVE_MARGIN
    # The mean of each stretch of steps, so that a long run gives a line and not a smear.
    stretch = math.ceil(len(points) / (width // 2))
    stretches = [points[start : start + stretch] for start in range(0, len(points), stretch)]
    means = [(part[-1][0], sum(value for _, value in part) / len(part)) for part in stretches]
    first, last = points[0][0], points[-1][0]
    low, high = min(value for _, value in means), max(value for _, value in means)
    left, top, right, bottom = margin, 10, width - 10, height - 25

    def place(step: int, value: float) -> tuple[float, float]:
        across, up = (step - first) / (last - first or 1), (value - low) / (high - low or 1)
        return left + across * (right - left), bottom - up * (bottom - top)

    image = Image.new("RGB", _CURVE_SIZE, "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((left, top, right, bottom), outline="lightgray")
    draw.line([place(*point) for point in means], fill="royalblue", width=2)
    draw.text((left - 5, top), f"{high:.3g}", fill="black", anchor="ra")
    draw.text((left - 5, bottom), f"{low:.3g}", fill="black", anchor="rd")
    draw.text((left, bottom + 5), str(first), fill="black", anchor="la")
    draw.text((right, bottom + 5), str(last), fill="black", anchor="ra")
    return image


class LiveView:
    """One progress bar and one report for each flow run, however often it restarts."""

    def __init__(self, run: FlowRun, url: str, is_ours: Callable[[], bool]) -> None:
        self.pictures: Sequence[str] = ()
        self.ended = threading.Event()
        self._run, self._url, self._is_ours = run, url, is_ours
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
        if not self._is_ours():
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
def live_view(run: FlowRun, url: str, is_ours: Callable[[], bool]) -> Iterator[LiveView]:
    view = LiveView(run, url, is_ours)
    thread = threading.Thread(target=contextvars.copy_context().run, args=(view.keep_current,), daemon=True)
    thread.start()
    try:
        with listening(view.note):
            yield view
    finally:
        view.ended.set()
        thread.join(_LAST_UPDATE_SECONDS)
