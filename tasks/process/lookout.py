"""What a run's supervisors need of its job: the limits, whether a pause is wanted, and a place to record a death."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from stepsafe.storage.attempts import LastSeen, record_ending, stop_requested_at
from stepsafe.storage.errors import PauseReason, StepsafeError
from stepsafe.storage.job import Job
from stepsafe.tasks.options import Budget, Liveness
from stepsafe.tasks.process.channel import Message
from stepsafe.tasks.process.watchdog import Stalls, Watchdog
from stepsafe.tasks.stopping import time_is_up_at

_LOOK_SECONDS = 1.0
# A healthy process finds a request to stop at its next heartbeat, and this allows for a slow one.
_SECONDS_TO_HEAR_A_STOP = 5.0


class Lookout:
    """With no `url` it has the default limits, and looks at no store.

    It opens the job anew each time, since a job that has saved nothing may be redefined.
    """

    def __init__(
        self,
        url: str = "",
        run_id: str = "",
        liveness: Liveness | None = None,
        budget: Budget | None = None,
        budget_id: str = "",
    ) -> None:
        self.liveness, self.stalls = liveness or Liveness(), Stalls()
        self._url, self._run_id, self._budget, self._budget_id = url, run_id, budget or Budget(), budget_id
        self._began, self._looked = time.time(), 0.0
        self._looking: threading.Thread | None = None
        self._asked: dict[PauseReason, float | None] = {}
        self._stored_step: float | None = None

    def orders(self, launched: float) -> Message | None:
        """For a child, with each call."""
        limits = {"grace": self.liveness.grace, "store_patience": self.liveness.store_patience}
        return {"url": self._url, "run": self._run_id, "launched": launched, **limits} if self._url else None

    def recall_stalls(self) -> None:
        if self._url and self._stored_step is None:
            self.stalls.load(Job(self._url))
            self._stored_step = self.stalls.longest_step

    def keep_stalls(self, always: bool = False) -> None:
        if self._url and self.stalls.times and (always or self.stalls.longest_step > 2 * (self._stored_step or 0)):
            self.stalls.store(Job(self._url))
            self._stored_step = self.stalls.longest_step

    def record(self, seen: LastSeen, error: StepsafeError, then_paused: bool = False) -> None:
        if self._url and (job := Job(self._url)).identity():
            record_ending(job, seen, error, then_paused)

    def overdue_pause(self, watchdog: Watchdog) -> PauseReason | None:
        """A reason to pause that this process has left unanswered for the whole grace. It never blocks."""
        if not (self._url and watchdog.holds_up("stop")):
            return None
        now = time.time()
        if now >= self._looked + _LOOK_SECONDS and not (self._looking and self._looking.is_alive()):
            self._looked, self._looking = now, threading.Thread(target=self._look, daemon=True)
            self._looking.start()
        earliest = {"stop": max(self._began, now - watchdog.silence - _SECONDS_TO_HEAR_A_STOP), "budget": 0.0}
        for reason, asked in self._asked.items():
            if asked and earliest[reason] <= asked <= now - self.liveness.grace and watchdog.holds_up(reason):
                return reason
        return None

    def _look(self) -> None:
        """On a thread of its own, since the store may be the very thing that hangs."""
        with suppress(StepsafeError):
            job = Job(self._url)
            self._asked = {
                "stop": stop_requested_at(job) if job.identity() else None,
                "budget": time_is_up_at(job, self._budget, self._budget_id, self._began),
            }
