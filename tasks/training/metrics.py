"""Logged values: on their way into the next checkpoint, and from there to `metrics.jsonl`, TensorBoard and W&B."""

from __future__ import annotations

import importlib
import io
import json
import logging
import math
import numbers
import os
import threading
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch

from stepsafe.storage.attempts import Attempt
from stepsafe.storage.errors import BadInput, StoreError, suggestion
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.job import Job
from stepsafe.storage.metric_log import Row
from stepsafe.storage.store import CheckpointStore

# Reading a value from a GPU waits for all queued work, so values stay there until this many have gathered.
_MOST_UNREAD = 256
_GLIMPSE_SECONDS = 2

logger = logging.getLogger(__name__)

# A tracker rests this many times as long as its last update took, so a long history is not rewritten at every save.
_REST = 20
_CLOSING_SECONDS = 15
_LEAST_LAG_SECONDS, _BYTES_A_SECOND = 5, 50_000
_VIEWS_COMPLETE = "views-complete"


class MetricLog:
    def __init__(self) -> None:
        self._rows: dict[int, Row] = {}
        self._unread: list[tuple[Row, str]] = []
        self._glimpsed = 0.0
        self.saw_non_finite = False

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        if "step" in values:
            raise BadInput('log() records the step by itself. Give this value another name than "step".')
        row = self._rows.setdefault(step, {"step": step})
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = getattr(value, "full_tensor", value.detach)().detach()
                if value.device.type != "cpu":
                    row[name] = value.clone()
                    self._unread.append((row, name))
                    continue
            self._set(row, name, value)
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def glimpse(self, step: int) -> dict[str, float]:
        """The step's numbers, to show. Most calls get none, since reading them makes a GPU finish its queue."""
        if step not in self._rows or time.monotonic() < self._glimpsed + _GLIMPSE_SECONDS:
            return {}
        self._glimpsed = time.monotonic()
        self._read()
        return {
            name: value for name, value in self._rows[step].items() if name != "step" and type(value) in (int, float)
        }

    def names_at(self, step: int) -> Container[str]:
        return self._rows.get(step, ())

    def forget(self) -> None:
        self._rows, self._unread = {}, []

    def take(self) -> list[Row]:
        self._read()
        rows, self._rows = list(self._rows.values()), {}
        return rows

    def _read(self) -> None:
        for row, name in self._unread:
            self._set(row, name, row[name])
        self._unread.clear()

    def _set(self, row: Row, name: str, value: Any) -> None:
        row[name] = value = _plain(name, value)
        self.saw_non_finite |= isinstance(value, float) and not math.isfinite(value)


def _plain(name: str, value: Any) -> Any:
    shape = tuple(getattr(value, "shape", ()))
    if hasattr(value, "item") and math.prod(shape) == 1:
        value = value.item()
    if isinstance(value, bool | int | str | None):
        return value
    if not shape and hasattr(value, "__float__"):
        return float(value)
    what = f"has shape {list(shape)}" if shape else f"is of type {type(value).__name__}"
    raise BadInput(f'log() takes single numbers and text, and "{name}" {what}. Log its mean, or each part by name.')


def merge_ranks(rows_by_rank: Sequence[Sequence[Row]]) -> list[Row]:
    """Numbers are averaged over the ranks that logged them."""
    if len(rows_by_rank) == 1:
        return list(rows_by_rank[0])
    steps: dict[int, dict[str, list[Any]]] = {}
    for rows in rows_by_rank:
        for row in rows:
            for name, value in row.items():
                steps.setdefault(row["step"], {}).setdefault(name, []).append(value)
    return [{name: _mean(values) for name, values in steps[step].items()} for step in sorted(steps)]


def _mean(values: list[Any]) -> Any:
    if len(set(values)) == 1 or not all(isinstance(value, numbers.Real) for value in values):
        return values[0]
    return sum(values) / len(values)


class Scores:
    """The metrics of each checkpoint, and the saves that retention asks for. `step` and `latest` are as restored."""

    def __init__(self, retention: Retention, step: int, latest: Mapping[str, float]) -> None:
        self._retention, self._scored_step, self._latest = retention, step, dict(latest)

    def want_save(self, step: int, logged: Container[str], steps: int = 1) -> bool:
        """True if the last `steps` logged an evaluation for `keep_best`, or ended at a multiple of `keep_every`."""
        best, every, evaluated = self._retention.keep_best, self._retention.keep_every, False
        if best and best.metric in logged:
            # A metric that is logged at every step is no evaluation.
            evaluated, self._scored_step = step > self._scored_step + steps, step
        return evaluated or bool(every and step % every == 0)

    def of(self, step: int, rows: list[Row]) -> dict[str, float]:
        """The latest value of each. A checkpoint competes for `keep_best` only with a score of its own step."""
        for row in rows:
            self._latest |= {key: v for key, v in row.items() if key != "step" and isinstance(v, int | float)}
        best = self._retention.keep_best
        scored = best is None or any(row["step"] == step and best.metric in row for row in rows[-1:])
        return {key: float(v) for key, v in self._latest.items() if scored or (best and key != best.metric)}


class Tracker:
    """`write` first gets the whole history, and then each new stretch of it."""

    title: str
    modules: tuple[str, ...] = ()

    def __init__(self, job: Job) -> None:
        self.job = job

    def write(self, rows: list[Row]) -> None:
        raise NotImplementedError

    def seconds_until_flush(self) -> float | None:
        """None unless it holds rows back."""
        return None

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class JsonLines(Tracker):
    """An object store cannot append, so the file is written whole. To keep the bytes written in proportion to the job,
    that happens only once it has grown by a quarter, or has waited in proportion to its size."""

    title = "metrics.jsonl"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._text = bytearray()
        self._published: int | None = None

    def write(self, rows: list[Row]) -> None:
        text = metric_lines(rows)
        if self._published is None or len(self._text) + len(text) > 1.25 * self._published:
            self._publish(self._text + text)
        self._text += text

    def seconds_until_flush(self) -> float | None:
        if self._published in (None, len(self._text)):
            return None
        return max(0.0, self._published_at + _LEAST_LAG_SECONDS + len(self._text) / _BYTES_A_SECOND - time.monotonic())

    def flush(self) -> None:
        if self._published != len(self._text):
            self._publish(self._text)

    def _publish(self, text: bytearray) -> None:
        self._published_at = time.monotonic()
        self.job.files.publish(self.title, text)
        self._published = len(text)

    def close(self) -> None:
        self.flush()


def metric_lines(rows: list[Row]) -> bytes:
    return _utf8("".join(json.dumps(_strict(row), ensure_ascii=False) + "\n" for row in rows))


def _utf8(text: str) -> bytes:
    """Half a surrogate pair has no UTF-8 form, so it is written as its JSON escape."""
    return text.encode(errors="backslashreplace")


def _strict(row: Row) -> Row:
    """The row with NaN and the infinities as text, since JSON has no such numbers."""
    return {name: str(v) if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}


class TensorBoard(Tracker):
    """Whole event files, since object stores cannot append. Each attempt replaces those before it."""

    title = "TensorBoard"
    modules = ("tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer")
    _replaced = False

    def write(self, rows: list[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        now = time.time()
        events = [Event(wall_time=now, file_version="brain.Event:2")]
        if not self._replaced:
            # Tells a TensorBoard that is open to forget what it has read.
            events.append(Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START)))
        for row in rows:
            events.append(event := Event(wall_time=now, step=row["step"]))
            for name, value in row.items():
                if name != "step" and isinstance(value, int | float):
                    event.summary.value.add(tag=_utf8(name).decode(), simple_value=value)
        records = RecordWriter(data := io.BytesIO())
        for event in events:
            records.write(event.SerializeToString())
        if not self._replaced:
            for name in self.job.files.list("tensorboard"):
                if name.endswith(".stepsafe"):
                    self.job.files.delete(f"tensorboard/{name}")
        self.job.files.publish(f"tensorboard/events.out.tfevents.{now:.6f}.stepsafe", data.getvalue())
        self._replaced = True


class WeightsAndBiases(Tracker):
    """One run, whose id is the job's. It only ever takes steps higher than those it has."""

    title = "W&B"
    modules = ("wandb",)
    _RECORD = "trackers/wandb"
    _run: Any = None

    def write(self, rows: list[Row]) -> None:
        if self._run is None:
            self._open(rows[-1]["step"] if rows else 0)
        for row in rows:
            if row["step"] >= self._next:
                self._run.log({name: row[name] for name in row if name != "step"}, step=row["step"], commit=True)
                self._next: int = row["step"] + 1
        if self._run.offline:
            self.job.records.put(self._RECORD, {"next": self._next})

    def _open(self, newest: int) -> None:
        import wandb

        identity = self.job.require()
        run = wandb.init(
            id=identity.id,
            name=self.job.name,
            project=os.environ.get("WANDB_PROJECT", "stepsafe"),
            config=identity.definition,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        # Online, the server knows what arrived. Offline, only our own note does.
        self._next = (self.job.records.get_or_ignore(self._RECORD) or {"next": 0})["next"] if run.offline else run.step
        self._run = run
        if self._next > newest + 1:
            logger.warning(
                "W&B cannot go back: it keeps its steps up to %d, and gets new ones after that.", self._next - 1
            )

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()


_TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def available_trackers(names: Sequence[str]) -> list[type[Tracker]]:
    """The named trackers that are installed. They are imported now, since an import can draw random numbers."""
    found = []
    for name in dict.fromkeys([names] if isinstance(names, str) else names):
        if name not in _TRACKERS:
            raise BadInput(f'"{name}" is no tracker. Use tensorboard or wandb.{suggestion(name, _TRACKERS)}')
        try:
            for module in _TRACKERS[name].modules:
                importlib.import_module(module)
            found.append(_TRACKERS[name])
        except Exception as error:
            logger.warning("No metrics go to %s (%s). Install stepsafe's `%s` extra.", name, error, name)
    return found


class _Follower(threading.Thread):
    def __init__(self, tracker: Tracker, rows: list[Row]) -> None:
        super().__init__(name=f"stepsafe-{tracker.title}", daemon=True)
        self.tracker = tracker
        self._rows = list(rows)
        self._changed = threading.Event()
        self._closing = threading.Event()
        self._warned = False
        self._changed.set()
        self.start()

    def add(self, rows: list[Row]) -> None:
        self._rows += rows
        self._changed.set()

    def finish(self) -> None:
        self._closing.set()
        self._changed.set()

    def run(self) -> None:
        first, last = True, False
        while not last:
            self._changed.wait(self.tracker.seconds_until_flush())
            self._changed.clear()
            last, began, rows = self._closing.is_set(), time.monotonic(), self._rows[:]
            try:
                if first or rows:
                    self.tracker.write(rows)
                    del self._rows[: len(rows)]
                    first = False
                if last:
                    self.tracker.close()
                elif self.tracker.seconds_until_flush() == 0:
                    self.tracker.flush()
            except Exception as error:
                if not self._warned:
                    logger.warning("%s could not be updated: %s. It is tried again later.", self.tracker.title, error)
                self._warned = True
            if self._closing.wait(_REST * (time.monotonic() - began)):
                self._changed.set()


class Trackers:
    """Each tracker has its own thread, so one that hangs holds up neither training nor the others."""

    def __init__(self, job: Job, history: list[Row], kinds: Sequence[type[Tracker]] = ()) -> None:
        trackers = [JsonLines(job), *(kind(job) for kind in kinds)]
        self._followers = [_Follower(tracker, history) for tracker in trackers]

    def committed(self, rows: list[Row]) -> None:
        for follower in self._followers:
            follower.add(rows)

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        for follower in self._followers:
            follower.finish()
        for follower in self._followers:
            follower.join(max(0, deadline - time.monotonic()))
            if follower.is_alive():
                logger.warning(
                    "%s did not take its last metrics within %d s.", follower.tracker.title, _CLOSING_SECONDS
                )


class TrainingViews:
    """Keeps a training job's files for people, and its trackers, level with its checkpoints. Rank 0 does this."""

    def __init__(self, job: Job, tracker_names: Sequence[str]) -> None:
        self._job, self._checkpoints = job, CheckpointStore(job)
        self._kinds = available_trackers(tracker_names)
        self._trackers: Trackers | None = None

    def open(self, entry: CheckpointId | None) -> None:
        """Make them again as of this checkpoint: the last attempt may have died just after committing it."""
        if entry is not None:
            self._checkpoints.stream().restore_views(entry)
        self._trackers = Trackers(self._job, self._checkpoints.log(entry) if entry else [], self._kinds)

    def committed(self, rows: list[Row]) -> None:
        if self._trackers is not None:
            self._trackers.committed(rows)

    def close(self) -> None:
        trackers, self._trackers = self._trackers, None
        if trackers is not None:
            trackers.close()

    def finish(self) -> None:
        self.close()
        self._job.records.put(_VIEWS_COMPLETE, self._checkpoints.history()[-1].name)

    def finish_if_cut_short(self, final: CheckpointId) -> None:
        """For a job that was killed just after its final commit. A store that may only be read is left as it is."""
        if self._job.records.get_or_ignore(_VIEWS_COMPLETE) != final.name:
            with suppress(StoreError):
                self.open(final)
                self.finish()


@contextmanager
def attempt_with(views: TrainingViews, job: Job, details: dict[str, Any]) -> Iterator[Attempt]:
    """The trackers get their last rows before the attempt's ending is recorded."""
    with Attempt.begin(job, details=details) as attempt, closing(views):
        yield attempt
