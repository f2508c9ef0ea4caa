"""A job's report for the Prefect UI, as Markdown with its pictures inside, since the server may not reach the store."""

from __future__ import annotations

import base64
import datetime
import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from PIL import Image, ImageDraw

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.job import Job
from stepsafe.storage.status import JobStatus
from stepsafe.storage.store import CheckpointStore

_MOST_ATTEMPTS = 50
_MOST_PICTURES = 4
_PICTURE_SIDE = 640
_CURVE_SIZE, _CURVE_MARGIN = (640, 240), 60


def report_markdown(job: Job, status: JobStatus, pictures: Sequence[str] = ()) -> str:
    of_total = f" of {status.total_steps}" if status.total_steps else ""
    lost = sum(map(status.steps_lost, status.attempts))
    facts = [f"Job: {verbatim(status.url)}"]
    if status.attempts and (resumed := status.attempts[-1].resumed_from):
        facts.append(f"Resumed from step {resumed}")
    facts.append(f"Preemptions: {status.preemptions}. Steps lost: {lost}.")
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
    if status.kind == "train":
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
    if status.kind != "train" or not status.metrics:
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
