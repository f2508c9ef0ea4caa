"""Telling a hung process from a slow one."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from stepsafe.storage.errors import AttemptFailed, PauseReason, in_words
from stepsafe.storage.job import Job
from stepsafe.tasks.options import Liveness
from stepsafe.tasks.progress import Progress


class Limit(NamedTuple):
    """In seconds. Most hangs use no processor time, but one in NCCL spins, and so looks like a long evaluation."""

    idle: float
    busy: float


OUTSIDE_STEPS = Limit(600, 3600)
"""For loading and all else outside a loop, and with `auto` also for a process's first step, which may compile."""
LEAST_AUTO = Limit(120, 900)

_TIMES_THE_LONGEST_STEP = 10
_IDLE_SHARE, _IDLE_ALLOWANCE_SECONDS = 0.1, 0.5
_LONGEST_TICK_SECONDS = 1.0
_MOST_PLACES = 64
_RECORD = "stalls"


@dataclass
class Stalls:
    """What a job's watchdogs have learnt. It is stored once there has been a stall, so that no later run repeats it."""

    times: dict[str, int] = field(default_factory=dict)
    """By place, how often a process has stalled there."""
    longest_step: float = 0.0

    def load(self, job: Job) -> None:
        stored = job.identity() and job.records.get_or_ignore(_RECORD)
        self.times = (stored["times"] if stored else {}) | self.times
        self.longest_step = max(self.longest_step, stored["longest_step"] if stored else 0.0)

    def store(self, job: Job) -> None:
        if self.times and job.identity():
            job.records.put(_RECORD, asdict(self) | {"times": dict(list(self.times.items())[-_MOST_PLACES:])})


class Watchdog:
    """For one process, or one set of ranks. `processor_seconds` is what they have used so far."""

    def __init__(self, liveness: Liveness, stalls: Stalls, processor_seconds: Callable[[], float]) -> None:
        self.first: float | None = None
        self.newest: tuple[Progress, float] | None = None
        """The Unix time of its first report, and its newest with that one's time."""
        self.fixed_limit: float | None = None
        """A drill's, in place of all others."""
        self._liveness, self._stalls, self._processor_seconds = liveness, stalls, processor_seconds
        self._steps = 0
        self.begin("its start")

    def begin(self, work: str) -> None:
        """Call as it takes on some work, which is outside any loop until its first report."""
        self._place, self._in_loop, self._ticked = work, False, time.monotonic()
        self._reset()

    def heard(self, progress: Progress) -> None:
        if self._in_loop and self.newest and progress.step > self.newest[0].step:
            if self._steps:
                self._stalls.longest_step = max(self._stalls.longest_step, self.silence)
            self._steps += 1
        self.first, self.newest = self.first or time.time(), (progress, time.time())
        self._place = progress.place or (f"the work after step {progress.step}" if progress.last else "")
        self._place, self._in_loop = self._place or f"step {progress.step + 1}", not progress.last
        self._reset()

    def excuse(self, seconds: float) -> None:
        """It is alive, and may be silent for this much longer than usual, as while it waits for the store."""
        if self.silence > -seconds:
            self._reset(-seconds)

    def _reset(self, silence: float = 0.0) -> None:
        self.silence, self._idle, self._looked = silence, 0.0, 0.0
        self._used: float | None = None

    def tick(self) -> None:
        """Call several times a second. Time in which the caller itself stood still, as after Ctrl-Z, is not counted."""
        now = time.monotonic()
        passed, self._ticked = min(now - self._ticked, _LONGEST_TICK_SECONDS), now
        self.silence += passed
        self._idle += passed * (self.silence > 0)
        if self.silence >= self._looked + 1:
            used, self._looked = self._processor_seconds(), self.silence
            if self._used is None:
                self._used = used
            elif used - self._used > _IDLE_ALLOWANCE_SECONDS + _IDLE_SHARE * self._idle:
                self._used, self._idle = used, 0.0

    @property
    def limit(self) -> Limit:
        setting = self._liveness.stall_timeout
        if self.fixed_limit is not None or setting == "off":
            return Limit(*[self.fixed_limit or math.inf] * 2)
        if isinstance(setting, str):
            base = LEAST_AUTO if self._in_loop and self._steps else OUTSIDE_STEPS
            least = max(self._liveness.least_stall_timeout, _TIMES_THE_LONGEST_STEP * self._stalls.longest_step)
        else:
            base, least = Limit(0, 0) if self._in_loop else OUTSIDE_STEPS, setting
        return Limit(*(max(each, least) * 2 ** self._stalls.times.get(self._place, 0) for each in base))

    @property
    def has_stalled(self) -> bool:
        idle, busy = self.limit
        return self._idle >= idle or self.silence >= busy

    def holds_up(self, reason: PauseReason) -> bool:
        """Whether a pause should not wait for it. A step that is known to be long may end, and so may real work."""
        if self._in_loop and self._steps:
            return self.silence >= max(self._liveness.grace, 2 * self._stalls.longest_step)
        return (self.silence if reason == "stop" else self._idle) >= self._liveness.grace

    def stall(self, places: str) -> AttemptFailed:
        """The error for this stall. The next process gets twice the time at the same place."""
        self._stalls.times[self._place] = self._stalls.times.pop(self._place, 0) + 1
        error = AttemptFailed(f"it hung for {in_words(self.silence)} in {self._place} (stall_timeout): {places}")
        error.was_stalled = True
        return error
