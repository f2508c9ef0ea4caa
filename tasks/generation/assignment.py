"""One batch as the flow hands it to a child, with what the child needs to know of the whole job."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from stepsafe.tasks.generation.plan import Batch


@dataclass(frozen=True)
class Assignment:
    batch: Batch
    label: str
    steps_asked: int
    """By this batch."""
    batches: int
    steps_done: int
    """In the job's finished batches."""
    steps_before: int
    """In those that had finished before this run began."""
    steps_planned: int
    """Asked for by all the others."""
    max_steps: int | None
    deadline: float | None

    def goal_if(self, steps_taken: int | None) -> int:
        """The job's total. A loop can take more or fewer steps than asked, and the other batches will do the same."""
        return self.steps_before + round(self.steps_planned * (steps_taken or self.steps_asked) / self.steps_asked)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Assignment:
        return cls(**{**fields, "batch": Batch(**fields["batch"])})
