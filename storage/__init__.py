"""Checkpoints on any fsspec URL. docs/format.md states the invariants and the protocol that this package keeps."""

from stepsafe.storage.store import Checkpoint, CheckpointStore, Writer

__all__ = ["Checkpoint", "CheckpointStore", "Writer"]
