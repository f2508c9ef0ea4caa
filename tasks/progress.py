"""What a step loop tells the outside: how far it is, and its log."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from stepsafe.storage.errors import in_words
from stepsafe.storage.watch import main_metric

_MARK_SECONDS, _MOST_MARKS = 5, 60
_LONG_SILENCE_SECONDS = 10


@dataclass(frozen=True)
class Progress:
    """Steps computed so far, over the whole job. Only the store says which of them are durable."""

    step: int
    total: int | None
    last: bool = field(default=False, compare=False)
    """The loop has ended, so what follows is not timed as a step."""
    place: str = field(default="", compare=False)
    """Names the step in every attempt, if its number does not."""
    metrics: Mapping[str, float] = field(default_factory=dict, compare=False)
    """What the step logged. Only some reports have it."""


class Pace:
    """Turns reports into one line for people. `note` and `line` may be called from different threads."""

    def __init__(self) -> None:
        self.newest: Progress | None = None
        self._metrics: dict[str, float] = {}
        self._heard = 0.0
        self._marks: tuple[tuple[float, int], ...] = ()

    def note(self, progress: Progress) -> None:
        now = time.monotonic()
        if self.newest is None or progress.step < self.newest.step:  # the time that a restart took is not a step's
            self._marks = ()
        if not self._marks or now >= self._marks[-1][0] + _MARK_SECONDS:
            self._marks = (*self._marks[-_MOST_MARKS:], (now, progress.step))
        if progress != self.newest:
            self._heard = now
        self.newest, self._metrics = progress, {**self._metrics, **progress.metrics}

    @property
    def seconds_per_step(self) -> float | None:
        """Over the last few minutes."""
        if self.newest is None or not (marks := self._marks) or self.newest.step <= marks[0][1]:
            return None
        return (self._heard - marks[0][0]) / (self.newest.step - marks[0][1]) or None

    @property
    def seconds_left(self) -> float | None:
        pace, progress = self.seconds_per_step, self.newest
        return pace * max(0, progress.total - progress.step) if pace and progress and progress.total else None

    def line(self) -> str:
        """Such as "Step 28 of 50 (56%), loss 0.1234, 2.1 steps/s, about 10 s left"."""
        assert self.newest is not None
        parts = [step_in_words(self.newest.step, self.newest.total).capitalize()]
        if name := main_metric(self._metrics):
            parts.append(f"{name} {self._metrics[name]:.4g}")
        if pace := self.seconds_per_step:
            parts.append(
                f"{1 / pace:,.{1 if pace > 0.01 else 0}f} steps/s" if pace <= 1 else f"{in_words(pace)} a step"
            )
        if left := self.seconds_left:
            parts.append(f"about {in_words(left)} left")
        if (silence := time.monotonic() - self._heard) > max(_LONG_SILENCE_SECONDS, 2 * (pace or 0)):
            parts.append(f"no new step for {in_words(silence)}")
        return ", ".join(parts)


def step_in_words(step: int, total: int | None) -> str:
    return f"step {step} of {total} ({min(100, 100 * step // total)}%)" if total else f"step {step}"


Listener = Callable[[Progress], None]
_listeners: list[Listener] = []


def report(progress: Progress) -> None:
    for listener in tuple(_listeners):
        listener(progress)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Receive this process's reports. A listener runs on the loop's thread, so it must not block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    ours = logging.getLogger("stepsafe")
    level, propagate = ours.level, ours.propagate
    ours.addHandler(handler)
    ours.setLevel(level or logging.INFO)
    ours.propagate = False  # Prefect puts a handler on the root logger, which would print each line again
    try:
        yield
    finally:
        ours.removeHandler(handler)
        ours.setLevel(level)
        ours.propagate = propagate
