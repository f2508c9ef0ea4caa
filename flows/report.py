"""A flow run's report, in Markdown. It holds its pictures inside it, since the server may not reach the store."""

from __future__ import annotations

import base64
import datetime
import io
import re
from collections.abc import Iterator, Mapping, Sequence

from PIL import Image, ImageDraw

from stepsafe.flows.run_history import Restart
from stepsafe.storage.attempts import PAUSED_BY
from stepsafe.storage.errors import in_words
from stepsafe.storage.job import Job
from stepsafe.storage.ledger import AttemptRecord
from stepsafe.storage.status import JobStatus
from stepsafe.storage.watch import Curve, Look
from stepsafe.tasks.progress import step_in_words

_MOST_ROWS = 20
_PICTURE_SIDE = 640
_CURVE_SIZE, _CURVE_MARGIN = (640, 240), 60
_ENDINGS = {"stopped": "stopped by a signal", "stalled": "hung", "superseded": "taken over"}
_LEDGER = {
    "useful": "Steps that were kept",
    "redone": "Steps done again",
    "saving": "Saving",
    "starting": "Starting",
    "waiting": "Waiting for a restart",
}


def verbatim(text: str) -> str:
    """A code span: the one place where Markdown reads no link, tag or emphasis into users' text."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.splitlines())} {fence}"


def heading(title: str, message: str | None) -> Iterator[str]:
    yield f"### {title}"
    yield from (verbatim(line.strip()) for line in (message or "").splitlines() if line.strip())


def untouched(status: JobStatus) -> str:
    at = step_in_words(status.step, status.total_steps)
    return f"This run made no step. The job {verbatim(status.url)} is as it was: {status.state}, at {at}."


def progress(job: Job, look: Look, own: Sequence[AttemptRecord], pictures: Mapping[str, str]) -> Iterator[str]:
    """`own` are this run's attempts, and `pictures` what `thumbnail` gave for each path."""
    status = look.status
    facts = [f"Job: {verbatim(status.url)}", f"Saved: {step_in_words(status.step, status.total_steps)}"]
    if own and (resumed := own[-1].resumed_from):
        facts.append(f"Resumed from step {resumed}")
    if status.seconds_left and status.state != "running":
        facts.append(f"Work left: about {in_words(status.seconds_left)}")
    facts += map(verbatim, status.inexact)
    if status.kind == "generate":
        facts.append(f"Outputs: {verbatim(job.files.locate('outputs'))}")
        facts.append(f"Gallery: {verbatim(job.files.locate('gallery.html'))}")
    elif status.manifest:
        facts.append(f"Newest checkpoint: {verbatim(job.files.locate(status.manifest))}")
    yield "\n".join(f"- {fact}" for fact in facts)
    yield from _curve(look.curve)
    yield from (f"{verbatim(path)}\n\n{picture}" for path, picture in pictures.items() if picture)
    if status.attempts:
        yield from _attempts(status, own)
        yield from _ledger(status)


def means(table: Sequence[Sequence[str]]) -> Iterator[str]:
    if table:
        yield "#### Mean scores"
        # In a table, a bar ends the cell even inside a code span.
        header, *rows = ([verbatim(text).replace("|", "\\|") for text in row] for row in table)
        yield _table(header, rows)


def restarts(found: Sequence[Restart]) -> Iterator[str]:
    if found:
        yield "#### Restarts of this run"
        lines = (
            f"- {_utc(each.crashed_at)} UTC: {each.cause or verbatim(each.message)}" for each in found[-_MOST_ROWS:]
        )
        yield "\n".join(lines)


def _attempts(status: JobStatus, own: Sequence[AttemptRecord]) -> Iterator[str]:
    yield "#### Attempts of the job"
    yield f"Preemptions: {status.preemptions}. Steps lost: {sum(map(status.steps_lost, status.attempts))}."
    header = ["Attempt", "Run", "Started (UTC)", "From step", "Steps made", "Steps lost", "Ended"]
    rows = [
        [
            attempt.number,
            "this one" if attempt in own else "another",
            _utc(datetime.datetime.fromtimestamp(attempt.started, datetime.UTC)),
            attempt.resumed_from,
            attempt.steps_computed,
            status.steps_lost(attempt),
            _ending(attempt),
        ]
        for attempt in status.attempts[-_MOST_ROWS:]
    ]
    yield _table(header, rows)
    first_with = {attempt.error: attempt for attempt in reversed(own[-_MOST_ROWS:]) if attempt.error}
    for error, attempt in reversed(first_with.items()):
        yield f"Attempt {attempt.number} failed: {verbatim(error)}"


def _ending(attempt: AttemptRecord) -> str:
    if attempt.ended is None:
        return "running" if attempt.running else "fell silent"
    return str(attempt.details.get(PAUSED_BY) or _ENDINGS.get(attempt.ended, attempt.ended))


def _ledger(status: JobStatus) -> Iterator[str]:
    ledger = status.ledger
    if ledger.goodput is not None:
        yield "#### Where the time went"
        yield f"Goodput: {ledger.goodput:.0%} of it went into steps that were kept."
        yield _table(list(_LEDGER.values()), [[in_words(ledger.seconds[name]) for name in _LEDGER]])


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in [header, ["---"] * len(header), *rows])


def _utc(moment: datetime.datetime) -> str:
    return f"{moment.astimezone(datetime.UTC):%Y-%m-%d %H:%M:%S}"


def thumbnail(job: Job, path: str) -> str:
    """Empty if the file is no picture."""
    try:
        picture = Image.open(io.BytesIO(job.files.read(path))).convert("RGB")
    except (OSError, Image.DecompressionBombError):
        return ""
    if (zoom := _PICTURE_SIDE // 2 // max(picture.size)) > 1:
        picture = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    return _inline(picture, "samples", "jpeg")


def _inline(picture: Image.Image, description: str, encoding: str) -> str:
    data = io.BytesIO()
    picture.save(data, encoding, quality=90)
    return f"![{description}](data:image/{encoding};base64,{base64.b64encode(data.getvalue()).decode()})"


def _curve(curve: Curve | None) -> Iterator[str]:
    if curve is not None and len(curve.points) > 1:
        yield f"{verbatim(curve.metric)} by step\n\n{_inline(_plot(curve.points), 'loss curve', 'png')}"


def _plot(points: Sequence[tuple[int, float]]) -> Image.Image:
    (width, height), margin = _CURVE_SIZE, _CURVE_MARGIN
    first, last = points[0][0], points[-1][0]
    low, high = min(value for _, value in points), max(value for _, value in points)
    left, top, right, bottom = margin, 10, width - 10, height - 25

    def place(step: int, value: float) -> tuple[float, float]:
        across, up = (step - first) / (last - first or 1), (value - low) / (high - low or 1)
        return left + across * (right - left), bottom - up * (bottom - top)

    image = Image.new("RGB", _CURVE_SIZE, "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((left, top, right, bottom), outline="lightgray")
    draw.line([place(*point) for point in points], fill="royalblue", width=2)
    draw.text((left - 5, top), f"{high:.3g}", fill="black", anchor="ra")
    draw.text((left - 5, bottom), f"{low:.3g}", fill="black", anchor="rd")
    draw.text((left, bottom + 5), str(first), fill="black", anchor="la")
    draw.text((right, bottom + 5), str(last), fill="black", anchor="ra")
    return image
