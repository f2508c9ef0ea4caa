"""What the parts of an open run share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from stepsafe.storage import CheckpointStore
from stepsafe.storage.ranks import Ranks
from stepsafe.tasks.options import Options
from stepsafe.tasks.stopping import Limits
from stepsafe.tasks.training.metrics import MetricLog
from stepsafe.tasks.training.tracked import Tracked


@dataclass
class Outbox:
    """What the loop has said since the last checkpoint, and what it says about every checkpoint."""

    metrics: MetricLog = field(default_factory=MetricLog)
    views: dict[str, bytes] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Context:
    store: CheckpointStore
    ranks: Ranks
    tracked: Tracked
    outbox: Outbox
    options: Options
    limits: Limits
    seed: int
    device: torch.device
    details: Mapping[str, Any]
    """For the attempt's record."""
