"""Checkpoints on any fsspec URL. docs/format.md states the invariants and the protocol that this package keeps."""

from stepsafe.storage.checkpoint import Checkpoint
from stepsafe.storage.store import CheckpointStore
from stepsafe.storage.writer import Writer

__all__ = ["Checkpoint", "CheckpointStore", "Writer"]
