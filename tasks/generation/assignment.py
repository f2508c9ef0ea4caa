"""What a child is told with each batch."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from stepsafe.tasks.generation.batches import Batch
from stepsafe.tasks.stopping import Limits


@dataclass(frozen=True)
class Assignment:
    batch: Batch
    label: str
    steps_asked: int
    """Steps that this batch asks for."""
    is_new: bool
    """Whether the store had no trace of it when the run began."""
    plan_records: int
    goal_batches: int
    steps_done: int
    """Steps in the job's finished batches."""
    steps_before: int
    """Steps in the batches that had finished before this run began."""
    steps_planned: int
    """Steps that the remaining batches ask for."""
    limits: Limits

    def goal_if(self, steps_taken: int | None) -> int:
        """Returns the job's total steps if every batch takes as many more or fewer than asked as this one does."""
        return self.steps_before + round(self.steps_planned * (steps_taken or self.steps_asked) / self.steps_asked)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Assignment:
        return cls(**{**fields, "batch": Batch(**fields["batch"]), "limits": Limits(**fields["limits"])})
