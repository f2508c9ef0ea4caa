"""The order that every step loop follows: restore, claim, save, stop, close."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from stepsafe.storage.attempts import Attempt
from stepsafe.storage.backends.patience import patience_with
from stepsafe.storage.cadence import Cadence
from stepsafe.storage.committer import Claim
from stepsafe.storage.errors import Paused, PauseReason, paused
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.job import Job
from stepsafe.storage.metric_log import Row
from stepsafe.storage.mirror import Mirror
from stepsafe.storage.ranks import ALONE, Ranks, newest_together, open_writer
from stepsafe.storage.store import Captured, CheckpointStore, Voided, Writer
from stepsafe.storage.stream import MAIN

logger = logging.getLogger(__name__)

Capture = Callable[[], Captured]

# In rising order, so that the highest over the ranks is the most urgent.
_REASONS: list[PauseReason | None] = [None, "budget", "stop", "signal"]
_LOOK_SECONDS = 0.1


class Stop(Protocol):
    """A loop's own reasons to pause: signals and its budget. tasks/stopping.py implements it."""

    def reason(self, new_steps: int) -> PauseReason | None: ...

    def defer_signals(self) -> None: ...

    def restore_signals(self) -> None: ...

    def take_signal(self) -> bool: ...


class Decision(NamedTuple):
    save: bool
    pause: PauseReason | None
    may_overlap: bool = False
    """Whether the next step's checkpoint would do as well, should this one turn out to be void."""


class _Overlapped(NamedTuple):
    """A save that may turn out to be void, and what must then be taken back."""

    pending: Future[CheckpointId]
    rows: list[Row]
    step_before: int | None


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
        self.attempt: Attempt | None = None
        self._owes_save = False
        self._waited = 0.0
        self._overlapped: _Overlapped | None = None
        self._void_rows: list[Row] | None = None
        """The log rows of a void save, until another has taken its place."""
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

    def claim(self, taken: Claim | None = None) -> bool:
        """Take the stream over. This stops a healthy attempt elsewhere, so refuse what can be refused first.

        Returns True if it had to restore again, because that attempt saved until the claim. `taken` is a claim that
        a loop on one rank has made itself.
        """
        if self._stop:
            self._stop.defer_signals()
        self._ranks.first(self._begin_attempt)
        options = self._retention, self._max_staging_bytes
        writer = Writer(taken, *options) if taken else open_writer(self.checkpoints, self._ranks, *options)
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
            self.attempt = self._opened.enter_context(self._open_attempt())

    def prepare(self, captured: Captured) -> None:
        """Allocate memory for saves like this one, or refuse it before any work is spent. The cadence starts now."""
        self._ranks.each(lambda: self.writer.allocate(captured))
        self._cadence.saved(self.writer.stats)

    def begin_steps(self) -> None:
        """Call as the first new step begins. Until then the attempt's time counts as starting."""
        if self.attempt:
            self.attempt.begin_steps()

    def step_done(
        self,
        step: int,
        capture: Capture,
        *,
        overlapped: Capture | None = None,
        wanted: bool = False,
        last: bool = False,
        cannot_wait: bool = False,
        beside: Future[Any] | None = None,
    ) -> PauseReason | None:
        """Count a step. Save it if a save is due, is `wanted`, or the loop must pause, and return why it must.

        The final save follows the `last` step, so there only a signal causes a save and a pause. While the store is
        down, a save is put off to a later step, unless it `cannot_wait`. `overlapped` captures one that is only due.
        """
        decision = self.decide(step, 1, wanted, last, cannot_wait=cannot_wait, beside=beside)
        if decision.save:
            self.save_now(step, overlapped if overlapped and decision.may_overlap else capture)
        return decision.pause

    def decide(
        self,
        step: int,
        steps: int,
        wanted: bool,
        last: bool,
        *,
        cannot_wait: bool = False,
        beside: Future[Any] | None = None,
    ) -> Decision:
        """The first half of `step_done`, for a loop in another process: count `steps`, and say whether to save.

        Until the last save is done, time is no reason for another. `beside` is one that this writer does not know of.
        """
        self.new_steps += steps
        if self.attempt:
            self.attempt.count(steps=steps)
        earlier = beside or self.writer.in_flight
        is_busy = earlier is not None and not earlier.done()
        if not is_busy:
            self._take_back_if_void()
        # Rank 0's clock decides, since only its saves include the commit.
        is_due = self._cadence.due(step, steps, is_busy) and self._ranks.rank == 0
        wanted |= self._void_rows is not None
        votes = [self._urgency(), is_due or self._owes_save, wanted, is_busy, cannot_wait]
        urgency, due, is_wanted, is_any_busy, must_save = self._ranks.highest(list(map(int, votes)))
        reason, due = _REASONS[urgency], due or is_wanted
        if last and reason != "signal":
            return Decision(False, None)
        if reason or must_save:
            return Decision(True, reason)
        self._owes_save = bool(due and is_any_busy and earlier and not self._lands(earlier))
        return Decision(bool(due) and not self._owes_save, None, may_overlap=not is_wanted)

    def count_wait(self, seconds: float) -> None:
        """The loop has stood still for the last save once more, as before an optimizer's step."""
        if seconds:
            self.writer.stats.blocked_seconds += seconds
            self.writer.stats.last_blocked_seconds += seconds
            if self.attempt:
                self.attempt.count(saving_seconds=seconds)

    def void(self, reason: str, rows: list[Row]) -> None:
        """The last save is not stored. The next step's is wanted in its place, and takes its log rows along."""
        self._void_rows = [*(self._void_rows or ()), *rows]
        if self._ranks.rank == 0:
            logger.warning(
                "A save was dropped, because %s. The next step is saved in its place, and from now on saves no "
                "longer overlap the steps. `overlap: false` does that from the start.",
                reason,
            )

    def _take_back_if_void(self) -> None:
        """Waits for the last save, if that was overlapped."""
        save, self._overlapped = self._overlapped, None
        if save and isinstance(error := save.pending.exception(), Voided):
            self.saved_step = save.step_before
            self.void(str(error), save.rows)

    def _lands(self, save: Future[Any]) -> bool:
        """Wait until this save is over on every rank. Returns False as soon as any finds the store down."""
        patience, began = patience_with(self.checkpoints.url), time.perf_counter()
        while (found := self._ranks.highest([int(not save.done()), int(patience.is_down)])) == [1, 0]:
            wait([save], _LOOK_SECONDS)
        waited = time.perf_counter() - began
        if self.attempt:
            self.attempt.count(saving_seconds=waited)
        self._waited = 0.0 if found[0] else waited
        return not found[0]

    def should_stop(self) -> PauseReason | None:
        """The most urgent reason that any rank has to pause. The caller ends its loop in its own way."""
        return _REASONS[self._ranks.highest([self._urgency()])[0]]

    def _urgency(self) -> int:
        own = self._stop.reason(self.new_steps) if self._stop else None
        asked: PauseReason | None = "stop" if self.attempt and self.attempt.stop_requested else None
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
        self._take_back_if_void()
        rows, self._void_rows = [*(self._void_rows or ()), *captured.log], None
        pending = self.writer.submit(step, replace(captured, log=rows), final, began)
        pending.add_done_callback(lambda done: None if done.exception() else self._committed(rows))
        self._overlapped = _Overlapped(pending, rows, self.saved_step) if captured.defer else None
        self.saved_step = step
        if blocked is not None:
            self.writer.stats.last_blocked_seconds = blocked
        if self.attempt:
            self.attempt.count(saving_seconds=self.writer.stats.last_blocked_seconds)
        # The cadence must know the whole cost, or it would keep saving faster than the store can write.
        self.writer.stats.last_blocked_seconds += self._waited
        self._owes_save, self._waited = False, 0.0
        self._cadence.saved(self.writer.stats)
        return pending

    def flush(self) -> None:
        """Wait until every save is durable."""
        began = time.perf_counter()
        self.writer.wait()
        self._take_back_if_void()
        if self.attempt:
            self.attempt.count(flushing_seconds=time.perf_counter() - began)

    def _committed(self, rows: list[Row]) -> None:
        if self.attempt and (stalled := self.writer.stats.last_stall_seconds):
            self.attempt.count(saving_seconds=stalled)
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
