"""What a loop gets for each optimizer step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Step:
    index: int
    """Counts from 0, over all attempts."""
    last: bool
    epoch: int = 0
    """Of this step's first sample."""
    batches: list[Any] = field(default_factory=list, repr=False)
    """This rank's share of each of the step's `accumulate` batches."""
    _weight: float = field(default=1.0, repr=False)
    _weight_read: bool = field(default=False, repr=False)

    @property
    def weight(self) -> float:
        """Multiply a batch's mean loss by this, so that each sample counts the same when ranks' shares are unequal."""
        self._weight_read = True
        return self._weight

    def every(self, steps: int) -> bool:
        """Whether this step completes a multiple of `steps`."""
        return (self.index + 1) % steps == 0
