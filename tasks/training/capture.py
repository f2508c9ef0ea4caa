"""What goes into a training checkpoint: the tracked state, the position in the data, and what the loop has logged."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.errors import JobFailed, some
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.ranks import Ranks
from stepsafe.storage.store import Captured
from stepsafe.storage.stream import Row
from stepsafe.tasks.training.data import Feed
from stepsafe.tasks.training.metrics import MetricLog, merge_ranks
from stepsafe.tasks.training.resume import DATA, RANKS, ResumePoint, RunMetadata
from stepsafe.tasks.training.tracked import Tracked, differing, non_finite_weights, own_state


class Capturer:
    """Every rank makes the same calls."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        ranks: Ranks,
        tracked: Tracked,
        retention: Retention,
        user_metadata: dict[str, Any],
    ) -> None:
        self.log = MetricLog()
        self.views: dict[str, bytes] = {}
        """The files published since the last checkpoint."""
        self._checkpointer, self._ranks, self._tracked = checkpointer, ranks, tracked
        self._retention, self._user_metadata = retention, user_metadata

    def begin(self, point: ResumePoint | None, described: RunMetadata, feed: Feed | None) -> None:
        """Call once the job is claimed, before the first step."""
        self._feed = feed
        self._scored_step = point.entry.step if point else 0
        self._latest_metrics = dict(point.manifest.metrics) if point else {}
        self._metadata = {"run": asdict(described), "trainable": self._tracked.trainable_keys()}
        state = self._tracked.state()
        self._checkpointer.prepare(Captured(state, frozen=self._tracked.frozen_in(state)))

    def check(self, step: int) -> None:
        """Call after each step. If any rank logged NaN or infinity, look at the weights now, not at the next save."""
        alarmed, self.log.saw_non_finite = self.log.saw_non_finite, False
        if self._ranks.highest([int(alarmed)])[0]:
            self._refuse_non_finite(step, self._ranks.each(lambda: non_finite_weights(self._tracked)))

    def wants_save(self, step: int) -> bool:
        """True if the step published a file, logged an evaluation for `keep_best`, or is a multiple of `keep_every`."""
        best, every, evaluated = self._retention.keep_best, self._retention.keep_every, False
        if best and self.log.has(step, best.metric):
            # A metric that is logged at every step is no evaluation.
            evaluated, self._scored_step = step > self._scored_step + 1, step
        return evaluated or bool(self.views) or bool(every and step % every == 0)

    def capture(self, step: int) -> Captured:
        state = self._tracked.state()
        frozen = self._tracked.frozen_in(state)

        def contribution() -> tuple[list[str], list[Row], dict[str, Any]]:
            own = own_state(self._tracked, state) if self._ranks.size > 1 else {}
            return non_finite_weights(self._tracked), self.log.take(), own

        broken, logged, owns = zip(*self._ranks.each(contribution), strict=True)
        self._refuse_non_finite(step, broken)
        if self._feed is not None:
            state[DATA] = self._feed.state()
        if others := differing(owns):
            state[RANKS] = others
        rows = merge_ranks(logged)
        views, self.views = self.views, {}
        return Captured(state, self._metrics(step, rows), self._user_metadata | self._metadata, rows, frozen, views)

    def _metrics(self, step: int, rows: list[Row]) -> dict[str, float]:
        """The latest value of each. A checkpoint competes for `keep_best` only with a score of its own step."""
        for row in rows:
            self._latest_metrics |= {key: v for key, v in row.items() if key != "step" and isinstance(v, int | float)}
        best = self._retention.keep_best
        scored = best is None or any(row["step"] == step and best.metric in row for row in rows[-1:])
        return {key: float(v) for key, v in self._latest_metrics.items() if scored or (best and key != best.metric)}

    def _refuse_non_finite(self, step: int, by_rank: Iterable[list[str]]) -> None:
        if not (names := dict.fromkeys(name for names in by_rank for name in names)):
            return
        self._checkpointer.writer.wait()
        url, saved = self._checkpointer.checkpoints.url, self._checkpointer.saved_step
        advice = "Nothing was saved before that. Lower the learning rate, or mend the loss."
        if saved is not None:
            command = shlex.join(["stepsafe", "fork", f"{url}@{saved}", f"{url}-2"])
            advice = (
                f"The last good checkpoint is step {saved}. A retry would repeat this exactly, "
                f"so go on from there with other settings: {command} --set ..."
            )
        raise JobFailed(f"At step {step}, {url} has NaN or infinite weights: {some(names)}. {advice}")
