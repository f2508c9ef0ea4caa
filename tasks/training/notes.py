"""What a run writes about itself in each manifest, under `metadata["run"]`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

DATA = "_data"
"""The key in the state that holds the position in the data."""
RANKS = "_ranks"
"""The key in the state that holds what other ranks do not share with rank 0."""
BATCHES = "steps()"
"""The owner of batch_size and the like among the settings."""


@dataclass(frozen=True)
class Notes:
    total_steps: int = 0
    kinds: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, list[str | None]] = field(default_factory=dict)
    """The names of each optimizer's parameters, in the order in which its state numbers them."""
    settings: dict[str, dict[str, str]] = field(default_factory=dict)
    conditions: dict[str, Any] = field(default_factory=dict)
    """What the low bits depend on, beyond the manifest's environment."""
    forked: bool = False
    """The first checkpoint of a fork, over which changed settings are applied."""
    reset: list[str] = field(default_factory=list)

    @staticmethod
    def of(metadata: Mapping[str, Any]) -> Notes:
        stored = metadata.get("run")
        known = {each.name for each in fields(Notes)}
        return Notes(**{key: stored[key] for key in known & set(stored)}) if isinstance(stored, dict) else Notes()
