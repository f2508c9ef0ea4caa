"""A run from its claim on: when to save, what goes into a checkpoint, and when to stop. All ranks decide as one."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from stepsafe.storage.errors import JobFailed, PauseReason, some
from stepsafe.storage.ranks import open_writer
from stepsafe.storage.stream import Row
from stepsafe.tasks.stopping import paused
from stepsafe.tasks.training.bookkeeping import Bookkeeping
from stepsafe.tasks.training.context import Context
from stepsafe.tasks.training.data import Feed
from stepsafe.tasks.training.metrics import merge_ranks
from stepsafe.tasks.training.resume import DATA, RANKS, ResumePoint, RunMetadata
from stepsafe.tasks.training.tracked import differing, non_finite_weights, own_state

# In rising order, so that the highest over the ranks is the most urgent.
_REASONS: list[PauseReason | None] = [None, "budget", "stop", "signal"]


class Session:
    """Making one claims the job. `books` is None on every rank but the first."""

    def __init__(self, context: Context, notes: RunMetadata, books: Bookkeeping | None, stack: ExitStack) -> None:
        self._url, self._ranks, self._tracked = context.store.url, context.ranks, context.tracked
        self._outbox, self._options, self._limits = context.outbox, context.options, context.limits
        self._notes = notes
        self._books = books
        self.writer = stack.enter_context(open_writer(context.store, self._ranks, **self._options.for_writer()))

    def go_on_from(self, origin: ResumePoint | None, feed: Feed | None) -> None:
        entry = origin.entry if origin else None
        self.feed = feed
        self.writer.continue_from(entry)
        self._first = self._saved = self._scored = entry.step if entry else 0
        self._has_checkpoint = entry is not None
        self._latest: dict[str, float] = dict(origin.manifest.metrics) if origin else {}
        self._metadata = {"run": asdict(self._notes), "trainable": self._tracked.trainable_keys()}
        self._ranks.first(lambda: self._books.go_on_from(entry) if self._books else None)
        state = self._tracked.state()
        # Also refuses a state that cannot be saved now, and not after the first interval's work.
        self._ranks.each(lambda: self.writer.prepare(state, self._tracked.frozen_in(state)))
        self._cadence = self._options.cadence()

    def pause_if_asked(self, step: int) -> None:
        (reason,) = self._ranks.highest([self._reason(step)])
        self._pause(step, _REASONS[reason])

    def after_step(self, step: int) -> None:
        # Rank 0's clock decides, since only its saves include the commit.
        wanted = (self._cadence.due(step) and self._ranks.rank == 0) | self._wanted(step)
        alarmed, self._outbox.metrics.saw_non_finite = self._outbox.metrics.saw_non_finite, False
        code, due, suspect = self._ranks.highest([self._reason(step), int(wanted), int(alarmed)])
        self._count(step)
        reason = _REASONS[code]
        # After the last step, the final save follows. Only a signal cannot wait for the code that lies between.
        if step == self._notes.total_steps and reason != "signal":
            reason, due = None, False
        if due or reason:
            self._save(step)
        elif suspect:
            self._refuse_non_finite(step, self._ranks.each(lambda: non_finite_weights(self._tracked)))
        self._pause(step, reason)

    def finish(self, step: int) -> None:
        self._save(step, final=True)
        self.writer.wait()
        self._ranks.first(lambda: self._books.finished() if self._books else None)

    def _reason(self, step: int) -> int:
        return _REASONS.index(self._limits.reason(step - self._first, self._books.attempt if self._books else None))

    def _wanted(self, step: int) -> bool:
        """Retention can only keep a step that was saved, and people want to see a picture when it is drawn."""
        rules = self._options.checkpoint
        evaluated = False
        if rules.keep_best and self._outbox.metrics.has(step, rules.keep_best.metric):
            evaluated, self._scored = step > self._scored + 1, step  # a metric of every step is no evaluation
        return evaluated or bool(self._outbox.views) or bool(rules.keep_every and step % rules.keep_every == 0)

    def _count(self, step: int) -> None:
        if self._books:
            saving = self.writer.stats.blocked_seconds
            self._books.attempt.update(steps_computed=step - self._first, saving_seconds=saving)

    def _pause(self, step: int, reason: PauseReason | None) -> None:
        if reason is not None:
            self.writer.wait()
            raise paused(self._url, step, reason, self._notes.total_steps)

    def _save(self, step: int, final: bool = False) -> None:
        began = time.perf_counter()
        state = self._tracked.state()
        frozen = self._tracked.frozen_in(state)

        def contribution() -> tuple[list[str], list[Row], dict[str, Any]]:
            own = own_state(self._tracked, state) if self._ranks.size > 1 else {}
            return non_finite_weights(self._tracked), self._outbox.metrics.take(), own

        broken, logged, owns = zip(*self._ranks.each(contribution), strict=True)
        self._refuse_non_finite(step, broken)
        if self.feed is not None:
            state[DATA] = self.feed.state()
        if others := differing(owns):
            state[RANKS] = others
        rows = merge_ranks(logged)
        views, self._outbox.views = self._outbox.views, {}
        pending = self.writer.save(
            step,
            state,
            metrics=self._metrics(step, rows),
            metadata=self._outbox.metadata | self._metadata,
            log=rows,
            frozen=frozen,
            views=views,
            final=final,
        )
        pending.add_done_callback(lambda done: self._committed(done, rows))
        self._saved, self._has_checkpoint = step, True
        # The loop also stood still for the checks and for the other ranks.
        stats = self.writer.stats
        stats.blocked_seconds += (blocked := time.perf_counter() - began) - stats.last_blocked_seconds
        stats.last_blocked_seconds = blocked
        self._cadence.saved(stats)
        self._count(step)

    def _committed(self, done: Future[Any], rows: list[Row]) -> None:
        if self._books and done.exception() is None:
            self._books.committed(rows)

    def _metrics(self, step: int, rows: list[Row]) -> Mapping[str, float]:
        """The latest value of each. A checkpoint competes for keep_best only with a score of its own step."""
        for row in rows:
            self._latest |= {name: v for name, v in row.items() if name != "step" and isinstance(v, int | float)}
        best = self._options.checkpoint.keep_best
        scored = best is None or any(row["step"] == step and best.metric in row for row in rows[-1:])
        return {name: float(v) for name, v in self._latest.items() if scored or (best and name != best.metric)}

    def _refuse_non_finite(self, step: int, by_rank: Iterable[list[str]]) -> None:
        if not (names := dict.fromkeys(name for names in by_rank for name in names)):
            return
        self.writer.wait()
        advice = "Nothing was saved before that. Lower the learning rate, or mend the loss."
        if self._has_checkpoint:
            command = shlex.join(["stepsafe", "fork", f"{self._url}@{self._saved}", f"{self._url}-2"])
            advice = (
                f"The last good checkpoint is step {self._saved}. A retry would repeat this exactly, "
                f"so go on from there with other settings: {command} --set ..."
            )
        raise JobFailed(f"At step {step}, {self._url} has NaN or infinite weights: {some(names)}. {advice}")
