"""The order that every step loop follows: restore, claim, save, stop, close."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

from stepsafe.storage.attempts import Attempt
from stepsafe.storage.cadence import Cadence
from stepsafe.storage.errors import Paused, PauseReason, paused
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.job import Job
from stepsafe.storage.mirror import Mirror
from stepsafe.storage.ranks import ALONE, Ranks, newest_together, open_writer
from stepsafe.storage.store import Captured, CheckpointStore, Writer
from stepsafe.storage.stream import MAIN, Row

Capture = Callable[[], Captured]

# In rising order, so that the highest over the ranks is the most urgent.
_REASONS: list[PauseReason | None] = [None, "budget", "stop", "signal"]


class Stop(Protocol):
    """A loop's own reasons to pause: signals and its budget. tasks/stopping.py implements it."""

    def reason(self, new_steps: int) -> PauseReason | None: ...

    def defer_signals(self) -> None: ...

    def restore_signals(self) -> None: ...

    def take_signal(self) -> bool: ...


class Checkpointer:
    """Saves one stream for a step loop. It knows no model, data or random generator.

        checkpointer.restore(load)
        checkpointer.claim()
        for step in range(start, total):
            work(step)
            if checkpointer.step_done(step + 1, capture):
                break
        checkpointer.close(finished=False)

    Every rank makes the same calls. `attempt` opens the record that steps are counted in, and `on_commit` gets the
    log rows of each durable save. Those two, and the mirror, are used on rank 0 only.
    """

    def __init__(
        self,
        job: Job,
        stream: str = MAIN,
        *,
        ranks: Ranks = ALONE,
        cadence: Cadence | None = None,
        retention: Retention | None = None,
        stop: Stop | None = None,
        attempt: Callable[[], AbstractContextManager[Attempt]] | None = None,
        on_commit: Callable[[list[Row]], None] | None = None,
        mirror: str | None = None,
        max_staging_bytes: int | None = None,
    ) -> None:
        self.checkpoints = CheckpointStore(job, stream=stream)
        self.restored: CheckpointId | None = None
        self.saved_step: int | None = None
        """The step of the newest checkpoint that was restored or handed to the writer."""
        self.new_steps = 0
        self._ranks, self._stop, self._on_commit = ranks, stop, on_commit
        self._cadence, self._retention = cadence or Cadence(), retention or Retention()
        self._open_attempt, self._mirror_url, self._max_staging_bytes = attempt, mirror, max_staging_bytes
        self._load: Callable[[CheckpointId], None] | None = None
        self._newest_listed: CheckpointId | None = None
        self._attempt: Attempt | None = None
        self._mirror: Mirror | None = None
        self._writer: Writer | None = None
        self._opened = ExitStack()

    @property
    def claimed(self) -> bool:
        return self._writer is not None

    @property
    def writer(self) -> Writer:
        assert self._writer is not None, "claim() comes first"
        return self._writer

    def restore(self, load: Callable[[CheckpointId], None]) -> CheckpointId | None:
        """Call `load` on the newest checkpoint that every rank can read, and return its id. Claims nothing."""
        self._load = load
        self._newest_listed = self._ranks.first(lambda: next(reversed(self.checkpoints.history()), None))
        self.restored = newest_together(self.checkpoints, self._ranks, load)
        self.saved_step = self.restored.step if self.restored else None
        return self.restored

    def claim(self) -> bool:
        """Take the stream over. This stops a healthy attempt elsewhere, so refuse what can be refused first.

        Returns True if it had to restore again, because that attempt saved until the claim.
        """
        if self._stop:
            self._stop.defer_signals()
        self._ranks.first(self._begin_attempt)
        writer = open_writer(self.checkpoints, self._ranks, self._retention, self._max_staging_bytes)
        self._writer = self._opened.enter_context(writer)
        if self._load is None:
            return False
        if outdated := next(reversed(writer.history), None) != self._newest_listed:
            self.restore(self._load)
        writer.continue_from(self.restored)
        return outdated

    def _begin_attempt(self) -> None:
        # The mirror opens first and so closes last, when the attempt's ending can be copied too.
        if self._mirror_url:
            self._mirror = self._opened.enter_context(Mirror(self.checkpoints.job, self._mirror_url))
        if self._open_attempt:
            self._attempt = self._opened.enter_context(self._open_attempt())

    def prepare(self, captured: Captured) -> None:
        """Allocate memory for saves like this one, or refuse it before any work is spent. The cadence starts now."""
        self._ranks.each(lambda: self.writer.prepare(captured.state, captured.frozen))
        self._cadence.saved(self.writer.stats)

    def step_done(self, step: int, capture: Capture, *, wanted: bool = False, last: bool = False) -> PauseReason | None:
        """Count a step. Save it if a save is due, is `wanted`, or the loop must pause, and return why it must.

        The final save follows the `last` step, so there only a signal causes a save and a pause.
        """
        due, reason = self.decide(step, 1, wanted, last)
        if due:
            self.save_now(step, capture)
        return reason

    def decide(
        self, step: int, steps: int, wanted: bool, last: bool, busy: bool = False
    ) -> tuple[bool, PauseReason | None]:
        """The first half of `step_done`, for a loop in another process: count `steps`, and say whether to save."""
        self.new_steps += steps
        if self._attempt:
            self._attempt.count(steps=steps)
        # Rank 0's clock decides, since only its saves include the commit.
        wanted |= self._cadence.due(step, steps, busy) and self._ranks.rank == 0
        urgency, due = self._ranks.highest([self._urgency(), int(wanted)])
        reason = _REASONS[urgency]
        return (False, None) if last and reason != "signal" else (bool(due or reason), reason)

    def should_stop(self) -> PauseReason | None:
        """The most urgent reason that any rank has to pause. The caller ends its loop in its own way."""
        return _REASONS[self._ranks.highest([self._urgency()])[0]]

    def _urgency(self) -> int:
        own = self._stop.reason(self.new_steps) if self._stop else None
        asked: PauseReason | None = "stop" if self._attempt and self._attempt.stop_requested else None
        return max(_REASONS.index(own), _REASONS.index(asked))

    def save_now(
        self, step: int, capture: Capture, *, final: bool = False, blocked: float | None = None
    ) -> Future[CheckpointId]:
        """Return once the state is copied. The future is done once the checkpoint is durable.

        `blocked` is how long the loop stood still, if it is in another process and does not wait for this call.
        """
        if self._stop:
            self._stop.defer_signals()
        began, captured = time.perf_counter(), capture()
        pending, rows = self.writer.submit(step, captured, final, began), list(captured.log)
        pending.add_done_callback(lambda done: None if done.exception() else self._committed(rows))
        self.saved_step = step
        if blocked is not None:
            self.writer.stats.last_blocked_seconds = blocked
        self._cadence.saved(self.writer.stats)
        if self._attempt:
            self._attempt.count(saving_seconds=self.writer.stats.last_blocked_seconds)
        return pending

    def _committed(self, rows: list[Row]) -> None:
        if self._attempt and (stalled := self.writer.stats.last_stall_seconds):
            self._attempt.count(saving_seconds=stalled)
        if self._on_commit and self._ranks.rank == 0:
            self._on_commit(rows)
        if self._mirror:
            self._mirror.poke()

    def close(self, finished: bool, error: BaseException | None = None) -> None:
        """Wait for the last save, end the attempt, and give the signal handlers back.

        Raises Paused if a signal came that `error` does not answer, so that the caller starts no further work.
        """
        label, step = self.checkpoints.stream().label if self.claimed else "", self.saved_step or 0
        ending = error or (None if finished else paused(label, step, "stop"))
        try:
            self._opened.__exit__(type(ending) if ending else None, ending, ending.__traceback__ if ending else None)
        finally:
            signalled = self._stop is not None and self._stop.take_signal()
        if signalled and (error is None or (isinstance(error, Paused) and error.reason != "signal")):
            raise paused(label, step, "signal")
