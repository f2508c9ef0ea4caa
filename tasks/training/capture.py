"""What goes into a training checkpoint: the tracked state, the position in the data, and what the loop has logged."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.errors import JobFailed, some, some_lines
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.metric_log import Row
from stepsafe.storage.ranks import Ranks
from stepsafe.storage.store import Captured
from stepsafe.tasks.agent.overlap import Deferral, Overlap
from stepsafe.tasks.agent.packing import pack
from stepsafe.tasks.training.data import Feed
from stepsafe.tasks.training.extras import EXTRAS
from stepsafe.tasks.training.members import OptimizerMember
from stepsafe.tasks.training.metrics import MetricLog, Scores, merge_ranks
from stepsafe.tasks.training.rank_state import RankState
from stepsafe.tasks.training.resume import DATA, PARAMETERS, ResumePoint, RunMetadata
from stepsafe.tasks.training.tracked import Tracked, non_finite, trained_arrays

logger = logging.getLogger(__name__)

_MOST_UNSAVED_VIEW_BYTES = 256 << 20


class Capturer:
    """Every rank makes the same calls."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        ranks: Ranks,
        tracked: Tracked,
        retention: Retention,
        user_metadata: dict[str, Any],
        overlap: Overlap,
    ) -> None:
        self.log = MetricLog()
        self.views: dict[str, bytes] = {}
        """The files published since the last checkpoint."""
        self._checkpointer, self._ranks, self._tracked = checkpointer, ranks, tracked
        self._retention, self._user_metadata, self._overlap = retention, user_metadata, overlap
        self._rank_state = RankState(ranks)
        self._warned: set[str] = set()

    def begin(self, point: ResumePoint | None, described: RunMetadata, feed: Feed | None) -> None:
        """Call once the job is claimed, before the first step."""
        self._feed = feed
        self._scores = Scores(self._retention, *((point.entry.step, point.manifest.metrics) if point else (0, {})))
        self._described = asdict(described)
        earlier = point.manifest.metadata.get("trainable", {}) if point and not point.described.forked else {}
        self._trainable: dict[str, dict[str, None]] = {name: dict.fromkeys(keys) for name, keys in earlier.items()}
        self._parameters: Any = None
        self._optimizers = [optimizer.value for optimizer in self._tracked.leaves(OptimizerMember)]
        self._tried_out: list[tuple[bool, int]] | None = None
        state, weights = self._state()
        self._describe(weights)
        self._checkpointer.prepare(self._trial(state))

    def check(self, step: int) -> None:
        """Call after each step, so that what would spoil the next save is found now.

        If any rank logged NaN or infinity, the weights are looked at. After the first step, and when an optimizer has
        made its moments or gained a group, a save is tried out.
        """
        self._checkpointer.count_wait(self._overlap.settle())
        alarmed, self.log.saw_non_finite = self.log.saw_non_finite, False
        optimizers = [(bool(optimizer.state), len(optimizer.param_groups)) for optimizer in self._optimizers]
        alarm, grown = self._ranks.highest([int(alarmed), int(optimizers != self._tried_out)])
        if alarm:
            arrays = partial(trained_arrays, self._tracked.extras.weights(), self._tracked.state)
            self._refuse_non_finite(step, self._ranks.each(lambda: non_finite(arrays())))
        if grown:
            self._tried_out = optimizers
            state, _ = self._state()
            self._ranks.each(lambda: self._checkpointer.writer.allocate(self._trial(state)))
            self._warn_of(self._ranks.each(lambda: _out_of_reach(state)))

    def wants_save(self, step: int) -> bool:
        """True if the step published a file, logged an evaluation for `keep_best`, or is a multiple of `keep_every`."""
        return self._scores.want_save(step, self.log.names_at(step)) or bool(self.views)

    @property
    def holds_too_much(self) -> bool:
        """While the store is down, published files wait in memory. Past this, the loop waits for the store."""
        return sum(map(len, self.views.values())) > _MOST_UNSAVED_VIEW_BYTES

    def capture(self, step: int, overlapped: bool = False) -> Captured:
        self._checkpointer.count_wait(self._overlap.settle())
        state, weights = self._state()
        frozen, metadata = self._tracked.frozen_in(state), self._user_metadata | self._describe(weights)
        compared = state | {PARAMETERS: tuple(self._described["parameters"].items())}
        arrays = trained_arrays(weights, lambda: {name: state[name] for name in self._tracked.members})
        unchecked = arrays if overlapped and self._overlap.is_rehearsed else {}

        def contribution() -> tuple[list[str], list[Row], dict[str, str], str]:
            broken = [] if unchecked else non_finite(arrays)
            return broken, self.log.take(), _out_of_reach(state), self._rank_state.summarize(compared, frozen)

        broken, logged, out_of_reach, checksums = zip(*self._ranks.each(contribution), strict=True)
        self._refuse_non_finite(step, broken)
        self._warn_of(out_of_reach)
        patches, replicated = self._rank_state.patches(compared, checksums), self._rank_state.replicated(state)
        state |= patches
        if self._feed is not None:
            state[DATA] = self._feed.state()
        rows = merge_ranks(logged)
        views, self.views = self.views, {}
        defer = partial(self._defer, unchecked) if overlapped else None
        scores = self._scores.of(step, rows)
        return Captured(state, scores, metadata, rows, frozen, views, replicated=replicated, defer=defer)

    def _defer(self, unchecked: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> Deferral:
        """Weights that are copied late are checked late. NaN voids the save, and the next one then refuses it."""
        deferral = self._overlap.defer(tensors)
        guarded = {tensor.untyped_storage() for tensor in deferral.flagged.values()} if unchecked else set()
        late = {name: each for name, each in unchecked.items() if torch.is_tensor(each)}
        late = {name: each for name, each in late.items() if each.untyped_storage() in guarded}
        broken = non_finite({name: each for name, each in unchecked.items() if name not in late})
        deferral.objection = lambda: next((f"{name} is not finite" for name in broken or non_finite(late)), None)
        return deferral

    def _trial(self, state: dict[str, Any]) -> Captured:
        return Captured(state, frozen=self._tracked.frozen_in(state), replicated=self._rank_state.replicated(state))

    def _state(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The state with its extras, and every weight by name."""
        state = self._tracked.state()  # first, because this makes FSDP2 put its shards back in place
        extras, weights = self._tracked.extras.capture()
        return state | ({EXTRAS: pack(extras)} if extras else {}), weights

    def _describe(self, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
        """The manifest's metadata. A parameter counts as trainable if it was so at any save."""
        held = [
            id(each) for optimizer in self._optimizers for group in optimizer.param_groups for each in group["params"]
        ]
        if (parameters := (held, [name for name, each in weights.items() if each.requires_grad])) != self._parameters:
            self._parameters = parameters
            self._tracked.name_parameters()
            self._described["parameters"] = {each.name: each.names for each in self._tracked.leaves(OptimizerMember)}
            self._trainable = {
                name: self._trainable.get(name, {}) | dict.fromkeys(keys)
                for name, keys in self._tracked.trainable_keys().items()
            }
        return {"run": dict(self._described), "trainable": {name: list(keys) for name, keys in self._trainable.items()}}

    def _warn_of(self, by_rank: Iterable[dict[str, str]]) -> None:
        new = {name: reason for reasons in by_rank for name, reason in reasons.items() if name not in self._warned}
        self._warned.update(new)
        if new and self._ranks.rank == 0:
            logger.warning(
                "Checkpoints cannot keep these, so a resume is not exact if training depends on them:%s\n"
                "Build such an object before the loop, or keep its state in one that you track.",
                some_lines([f"{name} {reason}" for name, reason in new.items()]),
            )

    def _refuse_non_finite(self, step: int, by_rank: Iterable[list[str]]) -> None:
        if not (names := dict.fromkeys(name for names in by_rank for name in names)):
            return
        self._checkpointer.flush()
        url, saved = self._checkpointer.checkpoints.url, self._checkpointer.saved_step
        advice = "Nothing was saved before that. Lower the learning rate, or mend the loss."
        if saved is not None:
            command = shlex.join(["stepsafe", "fork", f"{url}@{saved}", f"{url}-2"])
            advice = (
                f"The last good checkpoint is step {saved}. A retry would repeat this exactly, "
                f"so go on from there with other settings: {command} --set ..."
            )
        raise JobFailed(f"At step {step}, {url} has NaN or infinite weights: {some(names)}. {advice}")


def _out_of_reach(state: dict[str, Any]) -> dict[str, str]:
    return dict(state.get(EXTRAS, {}).get("out_of_reach", {}))
