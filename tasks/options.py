"""The options of a `Run` that may change from one attempt to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepsafe.storage.cadence import Cadence
from stepsafe.tasks.specs.base import BudgetSpec
from stepsafe.tasks.specs.job_file import validate
from stepsafe.tasks.specs.train import TrainCheckpoints, TrainResources

DEFAULT_OVERHEAD = 0.02


@dataclass(frozen=True)
class Options:
    """Checked by the models of the job file, so both ways in take the same values and give the same messages."""

    checkpoint: TrainCheckpoints
    budget: BudgetSpec
    resources: TrainResources
    trackers: Sequence[str]
    mapping: Mapping[str, str] | None

    @staticmethod
    def of(
        checkpoint: Mapping[str, Any],
        budget: Mapping[str, Any],
        resources: Mapping[str, Any],
        trackers: Sequence[str],
        mapping: Mapping[str, str] | None,
    ) -> Options:
        return Options(
            validate(TrainCheckpoints, checkpoint),
            validate(BudgetSpec, budget),
            validate(TrainResources, resources),
            trackers,
            mapping,
        )

    def cadence(self) -> Cadence:
        rules = (self.checkpoint.every_steps, self.checkpoint.every_seconds, self.checkpoint.overhead)
        return Cadence(*rules) if any(rules) else Cadence(overhead=DEFAULT_OVERHEAD)

    def for_writer(self) -> dict[str, Any]:
        return self.checkpoint.model_dump(include={"keep_last", "keep_every", "keep_best", "max_staging_bytes"})
