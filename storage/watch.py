"""Looking at a job again and again. Each look reads only the metrics that are new."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.job import Job
from stepsafe.storage.metric_log import Row, read_log
from stepsafe.storage.status import JobStatus, batch_summary, done_batches, job_status
from stepsafe.storage.stream import Stream

_MOST_POINTS = 400
_MOST_SAMPLES = 4
_PICTURES = (".png", ".jpg", ".jpeg", ".webp")


def main_metric(names: Collection[str]) -> str | None:
    """The one to show where there is room for one."""
    return "loss" if "loss" in names else next((name for name in names if "loss" in name), next(iter(names), None))


class Curve:
    """A metric's mean over each stretch of steps. The stretches grow, so that their number stays bounded."""

    def __init__(self, metric: str) -> None:
        self.metric = metric
        self._stretches: list[tuple[int, float, int]] = []  # the last step, the sum and the count
        self._length = 1

    @property
    def points(self) -> list[tuple[int, float]]:
        return [(step, total / count) for step, total, count in self._stretches]

    def extend(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if isinstance(value := row.get(self.metric), int | float) and math.isfinite(value):
                self._add(row["step"], value)

    def _add(self, step: int, value: float) -> None:
        stretches = self._stretches
        _, total, count = stretches.pop() if stretches and stretches[-1][2] < self._length else (0, 0.0, 0)
        stretches.append((step, total + value, count + 1))
        if len(stretches) == _MOST_POINTS and count + 1 == self._length:
            pairs = zip(stretches[::2], stretches[1::2], strict=True)
            self._stretches = [(second[0], first[1] + second[1], 2 * self._length) for first, second in pairs]
            self._length *= 2


@dataclass(frozen=True)
class Look:
    status: JobStatus
    curve: Curve | None
    samples: list[str]
    """The job-relative paths of its newest pictures."""


class Watch:
    def __init__(self, url: str) -> None:
        self._url = url
        self._job_id = ""
        self._segment: str | None = None
        self._curve: Curve | None = None
        self._done: set[str] = set()
        self._outputs: list[str] = []

    def look(self) -> Look:
        job = Job(self._url)  # anew, since a job that has saved nothing may be redefined
        status = job_status(job, with_outputs=False)
        if status.kind == "generate":
            return Look(status, None, self._newest_outputs(job))
        self._follow(job, main_metric(status.metrics))
        names = [name for name in job.files.list("samples") if name.lower().endswith(_PICTURES)]
        return Look(status, self._curve, [f"samples/{name}" for name in sorted(names, key=_by_number)[-1:]])

    def _newest_outputs(self, job: Job) -> list[str]:
        """Workers finish batches in any order, so the newest are those that the last look did not have."""
        done = done_batches(job)
        for stream in sorted(done.keys() - self._done, key=_by_number)[-_MOST_SAMPLES:]:
            with suppress(CorruptCheckpoint):
                names = [row["file"] for row in batch_summary(job, stream, done[stream])]
                self._outputs += [f"outputs/{name}" for name in names if name.endswith(_PICTURES)]
        self._done, self._outputs = set(done), self._outputs[-_MOST_SAMPLES:]
        return list(self._outputs)

    def _follow(self, job: Job, metric: str | None) -> None:
        stream = Stream(job, job.require())
        if metric is None or not (history := stream.listing().history()):
            self._curve = None
            return
        goes_on = self._curve is not None and (self._curve.metric, self._job_id) == (metric, stream.identity.id)
        log = read_log(stream, history[-1], after=self._segment if goes_on else None)
        if self._curve is None or log.follows is None:
            self._curve = Curve(metric)
        self._curve.extend(log.rows)
        self._job_id, self._segment = stream.identity.id, log.newest


def _by_number(name: str) -> tuple[int, str]:
    """So that 1000.png comes after 900.png."""
    return len(name), name
