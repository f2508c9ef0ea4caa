"""What saving has cost a writer."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class SaveStats:
    """Updated in place. All but the blocked times arrive when a save has become durable."""

    saves: int = 0
    bytes_written: int = 0
    blocked_seconds: float = 0.0
    last_blocked_seconds: float = 0.0
    last_durable_seconds: float = 0.0
    last_background_cpu_seconds: float = 0.0
