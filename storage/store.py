"""The public face of a stream of checkpoints."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from stepsafe.storage.checkpoint import Checkpoint, read_checkpoint
from stepsafe.storage.claim import Claim
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, JobChanged
from stepsafe.storage.format.history import Entry
from stepsafe.storage.format.manifest import LARGEST_FILE, Manifest
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.job import Identity, Job
from stepsafe.storage.metrics_log import Row, read_log
from stepsafe.storage.stream import MAIN, Stream
from stepsafe.storage.writer import Writer


class CheckpointStore:
    """
        store = CheckpointStore("s3://bucket/runs/mine")
        with store.writer(keep_last=3) as writer:
            writer.save(100, {"model": model.state_dict(), "epoch": 2})
        checkpoint = store.load()

    Reading never disturbs a writer. `storage_options` go to the fsspec filesystem.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | Job,
        *,
        stream: str = MAIN,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.job = url if isinstance(url, Job) else Job(url, storage_options)
        self.url = self.job.url
        self._name = stream
        self._stream: Stream | None = None

    def steps(self) -> list[int]:
        """The steps that can be loaded by number, in ascending order."""
        return sorted({entry.step for entry in self.history()})

    def history(self) -> list[Entry]:
        """The kept checkpoints in the order that they were saved."""
        stream = self._current()
        return stream.listing().history() if stream else []

    def load(self, step: int | None = None, into: Any = None, only: Sequence[Any] | None = None) -> Checkpoint | None:
        """The newest checkpoint that verifies, or the given step. None only if nothing was ever committed.

        Tensors of `into` are filled in place, and appear in the result. `only` names the top-level keys to read.
        """
        stream = self._current() if step is None else self._current() or self.stream()
        return stream.newest(lambda entry: read_checkpoint(stream, entry, into, only), step) if stream else None

    def read(self, entry: Entry, into: Any = None, only: Sequence[Any] | None = None) -> Checkpoint:
        """Exactly this checkpoint of `history()`."""
        return read_checkpoint(self.stream(), entry, into, only)

    def outline(self, entry: Entry) -> Checkpoint:
        """Like `read`, with meta tensors in place of the real ones."""
        return read_checkpoint(self.stream(), entry, outline=True)

    def manifest(self, entry: Entry) -> Manifest:
        return self.stream().manifest(entry)

    def log(self, entry: Entry | None = None) -> list[Row]:
        """The metric rows committed up to a checkpoint, by default the newest."""
        entry = entry or next(reversed(self.history()), None)
        return read_log(self.stream(), entry) if entry else []

    def publish_views(self, entry: Entry) -> None:
        self.stream().publish_views(self.manifest(entry).contents)

    def writer(
        self,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Mapping[str, Any] | None = None,
        max_staging_bytes: int | None = None,
    ) -> Writer:
        """Claim the job, which stops any earlier writer. With no `keep_` argument, every checkpoint is kept."""
        # Imported here so that looking at a store does not wait for torch.
        from stepsafe.storage.tensors.staging import Stager

        retention = Retention.of(keep_last, keep_every, keep_best)
        if max_staging_bytes is not None and max_staging_bytes < LARGEST_FILE:
            raise BadInput(f"max_staging_bytes is {max_staging_bytes}. Allow at least {LARGEST_FILE}, for one file.")
        claim = self.claim()
        return Writer(claim, retention, Stager(claim.stream.files, claim.stream.data, max_staging_bytes))

    def claim(self) -> Claim:
        stream = self._current() or self._open(self._create_job())
        self._refuse_newer_format(stream)
        self.job.ensure_is(stream.identity)
        return Claim.take(stream)

    def stream(self) -> Stream:
        return self._stream or self._current() or self._open(self.job.require())

    def _current(self) -> Stream | None:
        identity = self.job.bound or self.job.identity()
        return self._open(identity) if identity else None

    def _open(self, identity: Identity) -> Stream:
        if self._stream is None or self._stream.identity.id != identity.id:
            self._stream = Stream(self.job, identity, self._name)
        return self._stream

    def _create_job(self) -> Identity:
        try:
            return self.job.identify("checkpoints", None)
        except JobChanged:
            return self.job.require()  # a job of another kind was created this instant
        finally:
            self.job.bound = None

    @staticmethod
    def _refuse_newer_format(stream: Stream) -> None:
        for newest in stream.listing().entries[-1:]:
            with contextlib.suppress(CorruptCheckpoint):
                stream.manifest(newest)
