"""Why a step loop should save and stop: a signal, the `stop` command, or a spent budget."""

from __future__ import annotations

import datetime
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stepsafe.storage.errors import Paused, PauseReason
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps
from stepsafe.tasks.specs.base import BudgetSpec, time_zone

if TYPE_CHECKING:
    from stepsafe.storage.attempts import Attempt


_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)
_WHY = {"budget": "its budget is spent", "stop": "it was asked to stop", "signal": "it got a signal"}
_signalled = False


def paused(where: str, step: int, reason: PauseReason, total: int | None = None) -> Paused:
    reached = f"step {step}" if total is None else f"step {step} of {total}"
    return Paused(f"{where} paused at {reached}: {_WHY[reason]}. Run it again to go on.", step, reason)


def stopped_by_signal() -> Paused:
    return Paused("Stopped by a signal. Run the job again to go on from its last checkpoint.", reason="signal")


def signal_stop() -> None:
    """Ask this process's step loop to save and stop. Safe in a signal handler and on any thread."""
    global _signalled
    _signalled = True


def signalled() -> bool:
    return _signalled


@contextmanager
def graceful_stop() -> Iterator[None]:
    """Turn SIGTERM and SIGINT into `signalled()`, so that a loop stops between steps and not inside one.

    Handlers that someone else installed stay: Prefect kills a flow that replaces its own.
    """
    global _signalled
    replaced = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            if signal.getsignal(number) in _DEFAULT_HANDLERS:
                replaced[number] = signal.signal(number, lambda *_: signal_stop())
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
        if replaced:
            _signalled = False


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
    """What is left of a budget: a number of new steps, and a deadline as a Unix time."""

    max_steps: int | None = None
    deadline: float | None = None

    def reason(self, new_steps: int, attempt: Attempt | None = None) -> PauseReason | None:
        """Why to stop now, if at all."""
        if signalled():
            return "signal"
        if attempt is not None and attempt.stop_requested:
            return "stop"
        out_of_steps = self.max_steps is not None and new_steps >= self.max_steps
        out_of_time = self.deadline is not None and time.time() >= self.deadline
        return "budget" if out_of_steps or out_of_time else None


def limits_for(job: Job, budget: BudgetSpec, run_id: str) -> Limits:
    """What is left of the budget now. The job must exist; call this again for each try."""
    if budget == BudgetSpec():
        return Limits()
    name = f"budgets/{run_id}"
    steps = committed_steps(job)
    if (start := job.records.get(name)) is None:
        job.records.create(name, {"time": time.time(), "step": steps})
        start = job.records.get(name)
    deadlines = []
    if budget.max_time is not None:
        deadlines.append(start["time"] + budget.max_time)
    if budget.stop_at is not None:
        deadlines.append(next_time_of_day(budget.stop_at, after=start["time"]))
    steps_left = None if budget.max_steps is None else max(0, start["step"] + budget.max_steps - steps)
    return Limits(steps_left, min(deadlines, default=None))


def next_time_of_day(stop_at: str, after: float) -> float:
    """The first moment later than `after` at which the clock shows this time: in its zone, else in this machine's."""
    clock, _, zone = stop_at.partition(" ")
    start = datetime.datetime.fromtimestamp(after, time_zone(zone) if zone else None)
    today = datetime.datetime.combine(start.date(), datetime.time.fromisoformat(clock), start.tzinfo)
    return (today if today.timestamp() > after else today + datetime.timedelta(days=1)).timestamp()
