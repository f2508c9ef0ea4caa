"""The one channel on which a step loop tells the outside how far it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """Steps computed so far, over the whole job. Only the store says which of them are durable."""

    step: int
    total: int | None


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
