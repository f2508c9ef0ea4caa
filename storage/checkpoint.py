"""A loaded checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stepsafe.storage.format.history import Entry
from stepsafe.storage.stream import Stream


@dataclass(frozen=True, eq=False)
class Checkpoint:
    step: int
    state: Any = field(repr=False)
    metrics: dict[str, float]
    metadata: dict[str, Any]
    environment: dict[str, Any] = field(repr=False)
    final: bool
    entry: Entry = field(repr=False)


def read_checkpoint(
    stream: Stream, entry: Entry, into: Any = None, only: Sequence[Any] | None = None, outline: bool = False
) -> Checkpoint:
    # Imported here so that looking at a store does not wait for torch.
    from stepsafe.storage.restoring import restore

    manifest = stream.manifest(entry)
    state = restore(stream, entry, manifest.contents, into, only, outline)
    return Checkpoint(entry.step, state, manifest.metrics, manifest.metadata, manifest.environment, entry.final, entry)
