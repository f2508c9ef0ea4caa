"""When to save."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

SHORTEST_INTERVAL = 1.0
LONGEST_INTERVAL = 600.0
# Steps also slow down through caches and memory bandwidth, which no clock here sees.
_HEADROOM = 1.9


@dataclass
class SaveStats:
    """Updated in place. All but the blocked times arrive when a save has become durable."""

    saves: int = 0
    bytes_written: int = 0
    blocked_seconds: float = 0.0
    last_blocked_seconds: float = 0.0
    last_durable_seconds: float = 0.0
    last_background_cpu_seconds: float = 0.0
    last_stall_seconds: float = 0.0
    """How long a GPU waited for the copy, after the save had returned."""


class Cadence:
    """A save is due when any given rule says so.

    `overhead` is the fraction of the run's time that saving may take, such as 0.02. The interval then follows
    what the last save cost, between SHORTEST_INTERVAL and LONGEST_INTERVAL seconds.
    """

    def __init__(
        self,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        overhead: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._every_steps = every_steps
        self._every_seconds = every_seconds
        self._overhead = overhead
        self._clock = clock
        self._stats = SaveStats()
        self._saved_at = self._stepped_at = clock()

    @staticmethod
    def whenever_free() -> Cadence:
        """Each step that ends after the last save has landed, so the loop never waits for the store."""
        return Cadence(every_seconds=0)

    def due(self, step: int, steps: int = 1, busy: bool = False) -> bool:
        """Call with the number of steps completed, of which `steps` are new. While `busy` saving, time is no reason."""
        now = self._clock()
        step_seconds, self._stepped_at = now - self._stepped_at, now
        unsaved = now - self._saved_at
        if self._every_steps is not None and step % self._every_steps < steps:
            return True
        if busy:
            return False
        if self._every_seconds is not None and unsaved >= self._every_seconds:
            return True
        if self._overhead is None:
            return False
        return unsaved >= self._affordable_interval(self._overhead) or unsaved + step_seconds > LONGEST_INTERVAL

    def saved(self, stats: SaveStats) -> None:
        """Call after each save, with the writer's live statistics."""
        self._stats = stats
        self._saved_at = self._stepped_at = self._clock()

    def _affordable_interval(self, overhead: float) -> float:
        # Hashing and writing take cores from the loop, so they count as well as the time it stood still.
        stats = self._stats
        cost = stats.last_blocked_seconds + stats.last_stall_seconds + stats.last_background_cpu_seconds
        return max(SHORTEST_INTERVAL, stats.last_durable_seconds, _HEADROOM * cost / overhead)
