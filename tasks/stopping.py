"""Why a step loop should save and stop: a signal, the `stop` command, or a spent budget."""

from __future__ import annotations

import datetime
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepsafe.storage.errors import Paused, PauseReason
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps
from stepsafe.tasks.options import Budget, time_zone

_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)
_BUDGETS = "budgets"
_signalled_at: float | None = None


def stopped_by_signal() -> Paused:
    return Paused("Stopped by a signal. Run the job again to go on from its last checkpoint.", reason="signal")


def note_signal(*_signal: object) -> None:
    """Have the loop save and pause after its step. Safe on any thread."""
    global _signalled_at
    _signalled_at = _signalled_at or time.monotonic()


def signalled(seconds_ago: float = 0.0) -> bool:
    return (at := _signalled_at) is not None and time.monotonic() - at >= seconds_ago


def forget_signal() -> None:
    global _signalled_at
    _signalled_at = None


class AsSigterm:
    """Our handler of SIGUSR1, with which Slurm warns. A forked loader worker ignores it, and so lives to the save."""

    def __init__(self) -> None:
        self._owner = os.getpid()

    def __call__(self, *_signal: object) -> None:
        if os.getpid() == self._owner:
            signal.raise_signal(signal.SIGTERM)


def sigusr1_is_free() -> bool:
    """Whether the program has no handler for it. One that C installed, as faulthandler does, shows only in /proc."""
    handler = signal.getsignal(signal.SIGUSR1)
    if handler == signal.SIG_DFL:
        with suppress(OSError, IndexError):
            caught = int(re.findall(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())[0], 16)
            return not caught >> (signal.SIGUSR1 - 1) & 1
    return handler == signal.SIG_DFL or isinstance(handler, AsSigterm)


@contextmanager
def handling(number: int, handler: Any) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """SIGTERM and SIGUSR1, which is how a machine announces its end, act as the first Ctrl-C does.

    A repeat is ignored. Slurm sends SIGTERM twice, and a second Ctrl-C would not wait for the save.
    """

    def interrupt(*_signal: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    with handling(signal.SIGTERM, interrupt), handling(signal.SIGUSR1, AsSigterm()):
        yield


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
    """Says when a loop must pause: after a stop signal, or once its budget is spent."""

    def __init__(self, limits: Limits | None = None) -> None:
        self._limits = limits or Limits()
        self._replaced: dict[int, Any] = {}
        self._owns_signals = self.was_ctrl_c = False

    def reason(self, new_steps: int) -> PauseReason | None:
        if signalled():
            return "signal"
        return "budget" if self._limits.reached(new_steps) else None

    def defer_signals(self) -> None:
        """From now on a signal is only noted, so that the loop stops between two steps and not inside one.

        Handlers that someone else installed stay: Prefect kills a flow that replaces its own.
        """
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) in _DEFAULT_HANDLERS:
                    self._replaced[number], self._owns_signals = signal.signal(number, self._note), True
            if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL and sigusr1_is_free():
                self._replaced[signal.SIGUSR1] = signal.signal(signal.SIGUSR1, AsSigterm())

    def _note(self, number: int, _frame: object) -> None:
        self.was_ctrl_c |= number == signal.SIGINT
        note_signal()

    def restore_signals(self) -> None:
        """Let signals act at once again. One that has come stays noted."""
        while self._replaced:
            number, before = self._replaced.popitem()
            if number != signal.SIGUSR1 or sigusr1_is_free():  # the loop may have installed its own since
                signal.signal(number, before)

    def take_signal(self) -> bool:
        """Restore the handlers, and return whether a signal came. A loop inside another leaves it for the outer one."""
        self.restore_signals()
        came = signalled()
        if self._owns_signals:
            forget_signal()
        return came


def limits_for(job: Job, budget: Budget, budget_id: str) -> Limits:
    """What is left of the budget now. Its start is kept in the store, so a restart does not renew it."""
    if budget == Budget():
        return Limits()
    name = f"{_BUDGETS}/{budget_id}"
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


def time_is_up_at(job: Job, budget: Budget, budget_id: str, run_began: float) -> float | None:
    """The Unix time at which the budget ends. It writes nothing, and so does not start the budget's clock."""
    if budget.max_time is None and budget.stop_at is None:
        return None
    began: float = ((job.identity() and job.records.get(f"{_BUDGETS}/{budget_id}")) or {"time": run_began})["time"]
    ends = [began + budget.max_time] if budget.max_time else []
    return min(ends + ([next_time_of_day(budget.stop_at, after=began)] if budget.stop_at else []))


def next_time_of_day(stop_at: str, after: float) -> float:
    """The first moment later than `after` at which the clock shows this time: in its zone, else in this machine's."""
    clock, _, zone = stop_at.partition(" ")
    start = datetime.datetime.fromtimestamp(after, time_zone(zone) if zone else None)
    today = datetime.datetime.combine(start.date(), datetime.time.fromisoformat(clock), start.tzinfo)
    return (today if today.timestamp() > after else today + datetime.timedelta(days=1)).timestamp()
