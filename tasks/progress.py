"""What a step loop tells the outside: how far it is, and its log."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Progress:
    """Steps computed so far, over the whole job. Only the store says which of them are durable."""

    step: int
    total: int | None
    last: bool = field(default=False, compare=False)
    """The loop has ended, so what follows is not timed as a step."""
    place: str = field(default="", compare=False)
    """Names the step in every attempt, if its number does not."""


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
