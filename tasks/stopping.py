"""Why a step loop should save and stop: a signal, the `stop` command, or a spent budget."""

from __future__ import annotations

import datetime
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stepsafe.storage.errors import Paused, PauseReason
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps
from stepsafe.tasks.options import Budget, time_zone

_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)
_signalled = False


def stopped_by_signal() -> Paused:
    return Paused("Stopped by a signal. Run the job again to go on from its last checkpoint.", reason="signal")


def _note_signal(_number: int, _frame: object) -> None:
    global _signalled
    _signalled = True


def signalled() -> bool:
    return _signalled


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """SIGTERM, which is how a machine announces its end, acts as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@dataclass(frozen=True)
class Limits:
    """What is left of a budget."""

    max_steps: int | None = None
    deadline: float | None = None
    """When `max_time` is used up, by `time.monotonic`: setting the machine's clock must not change a duration."""
    stop_at: float | None = None
    """A Unix time. A time of day does follow the machine's clock."""

    def reached(self, new_steps: int) -> bool:
        pairs = [(new_steps, self.max_steps), (time.monotonic(), self.deadline), (time.time(), self.stop_at)]
        return any(limit is not None and now >= limit for now, limit in pairs)


class Stopper:
    """Says when a loop must pause: after SIGTERM or SIGINT, or once its budget is spent."""

    def __init__(self, limits: Limits | None = None) -> None:
        self._limits = limits or Limits()
        self._replaced: dict[int, Any] = {}
        self._owns_signals = False

    def reason(self, new_steps: int) -> PauseReason | None:
        if _signalled:
            return "signal"
        return "budget" if self._limits.reached(new_steps) else None

    def defer_signals(self) -> None:
        """From now on a signal is only noted, so that the loop stops between two steps and not inside one.

        Handlers that someone else installed stay: Prefect kills a flow that replaces its own.
        """
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) in _DEFAULT_HANDLERS:
                    self._replaced[number], self._owns_signals = signal.signal(number, _note_signal), True

    def restore_signals(self) -> None:
        """Let signals act at once again. One that has come stays noted."""
        while self._replaced:
            signal.signal(*self._replaced.popitem())

    def take_signal(self) -> bool:
        """Restore the handlers, and return whether a signal came. A loop inside another leaves it for the outer one."""
        global _signalled
        self.restore_signals()
        came, _signalled = _signalled, _signalled and not self._owns_signals
        return came


def limits_for(job: Job, budget: Budget, run_id: str) -> Limits:
    """What is left of the budget now. Its start is kept in the store, so a restart does not renew it."""
    if budget == Budget():
        return Limits()
    name = f"budgets/{run_id}"
    steps = committed_steps(job)
    if (start := job.records.get(name)) is None:
        job.records.create(name, {"time": time.time(), "step": steps})
        start = job.records.get(name)
    # The wall clock is the only one that an earlier process, perhaps on another machine, shares with this one.
    began = time.monotonic() - max(0, time.time() - start["time"])
    return Limits(
        max_steps=None if budget.max_steps is None else max(0, start["step"] + budget.max_steps - steps),
        deadline=None if budget.max_time is None else began + budget.max_time,
        stop_at=None if budget.stop_at is None else next_time_of_day(budget.stop_at, after=start["time"]),
    )


def next_time_of_day(stop_at: str, after: float) -> float:
    """The first moment later than `after` at which the clock shows this time: in its zone, else in this machine's."""
    clock, _, zone = stop_at.partition(" ")
    start = datetime.datetime.fromtimestamp(after, time_zone(zone) if zone else None)
    today = datetime.datetime.combine(start.date(), datetime.time.fromisoformat(clock), start.tzinfo)
    return (today if today.timestamp() > after else today + datetime.timedelta(days=1)).timestamp()
