"""The public CheckpointStore, its Writer, and the Checkpoint that it loads."""

from __future__ import annotations

import contextlib
import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, SupportsFloat

from stepsafe.storage.cadence import SaveStats
from stepsafe.storage.committer import Claim, Committer, SaveRequest
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, JobChanged, StoreError
from stepsafe.storage.format.history import CheckpointId, Listing, Position
from stepsafe.storage.format.manifest import FULL_FILE, Manifest, describe_environment
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.format.sealed import as_stored
from stepsafe.storage.job import Identity, Job
from stepsafe.storage.metric_log import Row, read_rows
from stepsafe.storage.stream import MAIN, Stream

# Functions import torch as they need it, so that looking at a store does not wait for it.
if TYPE_CHECKING:
    import torch

    from stepsafe.storage.tensors.snapshot import Snapshot
    from stepsafe.storage.tensors.staging import Copy, Defer, Written


@dataclass(frozen=True, eq=False)
class Checkpoint:
    step: int
    state: Any = field(repr=False)
    metrics: dict[str, float]
    metadata: dict[str, Any]
    environment: dict[str, Any] = field(repr=False)
    final: bool
    entry: CheckpointId = field(repr=False)


def read_checkpoint(
    stream: Stream, entry: CheckpointId, into: Any = None, only: Sequence[Any] | None = None, outline: bool = False
) -> Checkpoint:
    from stepsafe.storage.tensors.loading import restore

    manifest = stream.manifest(entry)
    state = restore(stream, entry, manifest.contents, into, only, outline)
    return Checkpoint(entry.step, state, manifest.metrics, manifest.metadata, manifest.environment, entry.final, entry)


@dataclass(frozen=True)
class Captured:
    """What one save stores. `Writer.save` describes the fields."""

    state: Any
    metrics: Mapping[str, SupportsFloat] | None = None
    metadata: Mapping[str, Any] | None = None
    log: Sequence[Row] = ()
    frozen: Iterable[torch.Tensor] = ()
    views: Mapping[str, bytes] | None = None
    written_by_ranks: Sequence[Written] = ()
    """Shards of the state that are durable already, as under torch.distributed.checkpoint."""
    replicated: Iterable[torch.Tensor] = ()
    """The tensors that are the same on every rank, so that the ranks can share their writing."""
    defer: Defer | None = None
    """Chooses tensors to copy after the save has returned. The save may then end in `Voided`."""


class Voided(Exception):
    """A save that was copied late does not hold its step's state. Nothing was committed, and the writer can go on."""


class Writer:
    """
        with store.writer(keep_last=3) as writer:
            writer.save(100, {"model": model.state_dict()}, metrics={"loss": 0.31})

    Once a save has failed, every later call raises that failure: what the store holds is then uncertain, and only
    a new claim finds out.
    """

    _file_suffix = ""

    def __init__(self, claim: Claim, retention: Retention, max_staging_bytes: int | None = None) -> None:
        from stepsafe.storage.tensors.staging import Stager

        self.stats = SaveStats()
        self.claim = claim
        self._stream = claim.stream
        # Listed after the claim, so that it has every checkpoint that an earlier writer was told is durable.
        self.history = [] if claim.is_of_new_stream else self._stream.listing().history()
        self._stager = Stager(claim.stream, max_staging_bytes)
        self._committer = Committer(claim, retention)
        self._background = ThreadPoolExecutor(1, "stepsafe-commit")
        self._sequence = 0
        self.in_flight: Future[CheckpointId] | None = None
        self._newest: tuple[CheckpointId, Manifest] | None = None
        self._failure: BaseException | None = None

    def resume(self, step: int | None = None, into: Any = None, only: Sequence[Any] | None = None) -> Checkpoint | None:
        """Load like `CheckpointStore.load`, and go on from what was loaded."""
        checkpoint = self._stream.newest(lambda entry: read_checkpoint(self._stream, entry, into, only), step)
        self.continue_from(checkpoint.entry if checkpoint else None)
        if checkpoint is not None:
            # The last attempt may have died between its commit and its views.
            self._stream.restore_views(checkpoint.entry)
        return checkpoint

    def continue_from(self, entry: CheckpointId | None) -> None:
        """Make the next save follow this checkpoint, or none. Later ones leave the history once it is committed."""
        if self._sequence:
            raise BadInput("A writer can choose where to go on from only before its first save. Open a new writer.")
        if entry is None:
            self.history = []
        elif entry in self.history:
            self.history = self.history[: self.history.index(entry) + 1]
        else:
            self.history = self._stream.listing().history(entry.position)

    def prepare(self, state: Any, frozen: Iterable[torch.Tensor] = ()) -> None:
        """Allocate staging memory for states like this one, so that the first save is as quick as the rest."""
        self.allocate(Captured(state, frozen=frozen))

    def allocate(self, captured: Captured) -> None:
        self._wait_until_durable()
        self._stager.allocate(self._snapshot_of(captured))

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        metadata: Mapping[str, Any] | None = None,
        log: Sequence[Row] = (),
        frozen: Iterable[torch.Tensor] = (),
        final: bool = False,
        views: Mapping[str, bytes] | None = None,
    ) -> Future[CheckpointId]:
        """Return once the state is copied. The future is done once the checkpoint is durable.

        `metrics` describe this checkpoint, for `keep_best`; `log` adds rows to the job's history. `frozen` names
        tensors that never change, which are then copied only now and then. `views` are files for people, by
        their path in the job.
        """
        return self.submit(step, Captured(state, metrics, metadata, log, frozen, views), final, time.perf_counter())

    @property
    def next_position(self) -> Position:
        return Position(self.claim.number, self._sequence + 1)

    def submit(self, step: int, captured: Captured, final: bool, began: float) -> Future[CheckpointId]:
        """Like `save`. `began` is the `perf_counter` at which the caller's loop stood still for this save."""
        self._wait_until_durable()
        request = SaveRequest(
            CheckpointId(*self.next_position, _step_number(step), final),
            _numbers(captured.metrics or {}),
            as_stored(dict(captured.metadata), "A checkpoint's metadata") if captured.metadata else {},
            describe_environment(),
            as_stored(list(captured.log), "Logged metrics") if captured.log else [],
            {path: bytes(data) for path, data in (captured.views or {}).items()},
        )
        snapshot, others = self._snapshot_of(replace(captured, views=request.views)), captured.written_by_ranks
        self._sequence += 1
        try:
            copy = self._stager.start(snapshot, request.entry.position.name + self._file_suffix, final, captured.defer)
            self.in_flight = self._background.submit(self._store, request, copy, others, began)
            self._background.submit(self._tidy, request.entry)
        except BaseException as error:
            interrupted = StoreError(f"A save to {self._stream.label} was interrupted. Open a new writer.")
            self._failure = error if isinstance(error, Exception) else interrupted
            raise
        self.stats.last_blocked_seconds = time.perf_counter() - began
        self.stats.blocked_seconds += self.stats.last_blocked_seconds
        return self.in_flight

    def save_copy(self, source: Stream, manifest: Manifest, log: Sequence[Row] = ()) -> CheckpointId:
        """Commit a verified checkpoint of any stream as this one's next. Returns once it is durable."""
        from stepsafe.storage.copying import copy_files

        self._wait_until_durable()
        entry = CheckpointId(*self.next_position, manifest.step, False)
        request = SaveRequest(entry, manifest.metrics, manifest.metadata, manifest.environment, list(log), {})
        self._sequence += 1
        with self._failing_for_good():
            write = partial(copy_files, source, manifest.contents, self._stream, entry.position.name)
            self._finish(request, write, time.perf_counter())
        self._tidy(entry)
        return entry

    def wait(self) -> None:
        """Block until every save is durable and what it replaced is gone."""
        if self._failure is None:
            self._background.submit(lambda: None).result()
        self._wait_until_durable()

    def forget_earlier(self) -> None:
        """Delete all but this writer's last save, and what is pinned."""
        self.wait()
        if self._newest is not None and not (self.claim.is_of_new_stream and self._sequence == 1):
            self._committer.expire(*self._newest, Retention(keep_last=1))
            self._committer.tidy()

    def close(self) -> None:
        try:
            if not isinstance(self._failure, _Closed):
                self.wait()
        finally:
            self._background.shutdown()
            self._stager.close()
            self._failure = _Closed(f"This writer of {self._stream.label} is closed. Open a new one.")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def _snapshot_of(self, captured: Captured) -> Snapshot:
        from stepsafe.storage.tensors.snapshot import Snapshot

        return Snapshot.of(captured.state, captured.frozen, captured.views, self._stager.layout)

    def _wait_until_durable(self) -> None:
        if self.in_flight is not None:
            self.in_flight.exception()
        if self._failure is not None:
            raise self._failure

    @contextlib.contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._failure = error
            raise

    def _store(self, request: SaveRequest, copy: Copy, others: Sequence[Written], began: float) -> CheckpointId:
        with self._failing_for_good():
            if (reason := self._why_void(copy)) is None:
                return self._finish(request, (lambda: copy.write().merged(others)) if others else copy.write, began)
            copy.abandon()
        self._sequence -= 1  # a gap in the numbers would look like a lost checkpoint
        raise Voided(reason)

    def _why_void(self, copy: Copy) -> str | None:
        return copy.why_void()

    def _finish(self, request: SaveRequest, write: Callable[[], Written], began: float) -> CheckpointId:
        cpu_began = time.thread_time()
        if request.entry.sequence == 1:
            self._committer.branch(self.history)
            self.history = [entry for entry in self.history if entry not in self._stream.damaged]
        written = write()
        self._newest = request.entry, self._committer.commit(request, written.contents)
        self.history.append(request.entry)
        self.stats.saves += 1
        self.stats.bytes_written += written.bytes_written
        self.stats.last_stall_seconds = written.stall_seconds
        self.stats.last_durable_seconds = time.perf_counter() - began
        self.stats.last_background_cpu_seconds = written.cpu_seconds + time.thread_time() - cpu_began
        return request.entry

    def _tidy(self, entry: CheckpointId) -> None:
        """No caller needs to wait for old checkpoints to go, and the next save's copy can overlap it."""
        if self._failure is None and self._newest is not None and self._newest[0] == entry:
            try:
                self._committer.expire(*self._newest)
                self._committer.tidy()
            except BaseException as error:
                self._failure = error


class _Closed(BadInput):
    pass


def check_staging_limit(max_staging_bytes: int | None) -> None:
    if max_staging_bytes is not None and max_staging_bytes < FULL_FILE:
        raise BadInput(f"max_staging_bytes is {max_staging_bytes}. Allow at least {FULL_FILE}, for one file.")


def _step_number(step: int) -> int:
    try:
        if 0 <= (number := operator.index(step)) < 10**18:
            return int(number)
    except TypeError:
        pass
    raise BadInput(f"The step is {step!r}. Use a whole number from 0 up.")


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError):
            raise BadInput(f"The metric {name!r} is not a single number. Put it in `metadata`.") from None
    return numbers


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

    def history(self) -> list[CheckpointId]:
        """The kept checkpoints in the order that they were saved."""
        stream = self._current()
        return stream.listing().history() if stream else []

    def load(self, step: int | None = None, into: Any = None, only: Sequence[Any] | None = None) -> Checkpoint | None:
        """The newest checkpoint that verifies, or the given step. None only if nothing was ever committed.

        Tensors of `into` are filled in place, and appear in the result. `only` names the top-level keys to read.
        """
        stream = self._current() if step is None else self._current() or self.stream()
        return stream.newest(lambda entry: read_checkpoint(stream, entry, into, only), step) if stream else None

    def read(self, entry: CheckpointId, into: Any = None, only: Sequence[Any] | None = None) -> Checkpoint:
        """Exactly this checkpoint of `history()`."""
        return read_checkpoint(self.stream(), entry, into, only)

    def outline(self, entry: CheckpointId) -> Checkpoint:
        """Like `read`, with meta tensors in place of the real ones."""
        return read_checkpoint(self.stream(), entry, outline=True)

    def manifest(self, entry: CheckpointId) -> Manifest:
        return self.stream().manifest(entry)

    def log(self, entry: CheckpointId | None = None) -> list[Row]:
        """The metric rows committed up to a checkpoint, by default the newest."""
        entry = entry or next(reversed(self.history()), None)
        return read_rows(self.stream(), entry) if entry else []

    def publish_views(self, entry: CheckpointId) -> None:
        self.stream().publish_views(self.manifest(entry).contents)

    def writer(
        self,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Mapping[str, Any] | None = None,
        max_staging_bytes: int | None = None,
    ) -> Writer:
        """Claim the stream, which stops any earlier writer. With no `keep_` argument, every checkpoint is kept."""
        retention = Retention.of(keep_last, keep_every, keep_best)
        check_staging_limit(max_staging_bytes)
        return Writer(self.claim(), retention, max_staging_bytes)

    def claim(self, attempt: int | None = None, leave_it: Callable[[int], bool] = lambda _: False) -> Claim:
        """Take the right to write this stream, and create the job if there is none. See `Claim.take`."""
        stream = self._current() or self._open(self._create_job())
        listing = stream.listing()
        self._refuse_newer_format(stream, listing)
        self.job.ensure_is(stream.identity)
        # A number that has been used stays taken, even if its claim was deleted.
        claim = Claim.take(stream, max(listing.claim_numbers, default=0), attempt, leave_it)
        if claim.number > 1 or stream.missing_manifest(listing):
            stream.warn_of_loss(listing)
        return claim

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
    def _refuse_newer_format(stream: Stream, listing: Listing) -> None:
        for newest in listing.entries[-1:]:
            with contextlib.suppress(CorruptCheckpoint):
                stream.manifest(newest)
