"""Many ranks save and load one checkpoint as one. A single process is the same thing with nobody to ask."""

from __future__ import annotations

import contextlib
import datetime
import functools
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stepsafe.storage.committer import Claim, SaveRequest
from stepsafe.storage.errors import AttemptFailed, StepsafeError
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.store import CheckpointStore, Writer
from stepsafe.storage.stream import Stream
from stepsafe.storage.tensors.shards import _with_shards
from stepsafe.storage.tensors.staging import Snapshot, Stager, Written, merge
from stepsafe.storage.tensors.tree import LocalShards

T = TypeVar("T")
R = TypeVar("R")


class RankLost(AttemptFailed):
    """After this the ranks cannot agree on anything."""


@dataclass
class _Outcome:
    value: Any = None
    error: Exception | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        """Not every error survives pickling, so another rank gets it as a message."""
        error = self.error
        if error is not None and not isinstance(error, StepsafeError):
            error = AttemptFailed(" ".join(line.strip() for line in traceback.format_exception_only(error)))
        return _received, (self.value, error.to_json() if error else None)


def _received(value: Any, error: dict[str, Any] | None) -> _Outcome:
    return _Outcome(value, StepsafeError.from_json(error) if error else None)


class Ranks:
    """Making one is a collective call. Each has a gloo group of its own, so it may serve a thread of its own and never
    waits for a GPU."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._group = None
        if self.size > 1:
            with self._talking():
                self._group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=timeout))

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank does the work, and gets all the results. If one fails, all raise, so none waits for ever."""
        return self.combine(work, list)

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work for all."""
        if self.size == 1:
            return work()
        own = self._try(work) if self.rank == 0 else _Outcome()
        outcome = [own]
        with self._talking():
            dist.broadcast_object_list(outcome, src=0, group=self._group)
        result: T = (outcome[0] if self.rank else own).unwrap()
        return result

    def combine(self, work: Callable[[], T], conclude: Callable[[list[T]], R]) -> R:
        """Every rank does the work, and rank 0 draws the conclusion for all. The lowest rank's error counts."""
        if self.size == 1:
            return conclude([work()])
        own = self._try(work)
        outcomes: list[Any] = [None] * self.size
        with self._talking():
            dist.gather_object(own, None if self.rank else outcomes, dst=0, group=self._group)
        return self.first(lambda: conclude([outcome.unwrap() for outcome in (own, *outcomes[1:])]))

    def _try(self, work: Callable[[], Any]) -> _Outcome:
        try:
            return _Outcome(work())
        except RankLost:
            raise
        except Exception as error:
            if not isinstance(error, StepsafeError):
                error.add_note(f"on rank {self.rank}")
            return _Outcome(error=error)

    def highest(self, numbers: Sequence[int]) -> list[int]:
        """Each number's maximum over the ranks. Cheap enough for every step."""
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, device="cpu")
        with self._talking():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankLost(
                f"Rank {self.rank} lost another rank, which died or did not answer within {self.timeout:g} s"
            ) from error


def newest_together(
    checkpoints: CheckpointStore, ranks: Ranks, read: Callable[[CheckpointId], None]
) -> CheckpointId | None:
    """The newest checkpoint that every rank can read.

    Rank 0 searches as a single process would. The others read what it proposes, until it tells them how that ended.
    """

    def propose(entry: CheckpointId) -> CheckpointId:
        ranks.first(lambda: (entry, False))
        ranks.each(lambda: read(entry))
        return entry

    def search() -> tuple[Any, bool]:
        exists = checkpoints.job.bound or checkpoints.job.identity()
        return checkpoints.stream().newest(propose) if exists else None, True

    entry, settled = ranks.first(search)
    while not settled:
        try:
            ranks.each(functools.partial(read, entry))
        except RankLost:
            raise
        except StepsafeError:
            pass  # rank 0 decides whether to try another
        entry, settled = ranks.first(search)
    found: CheckpointId | None = entry
    return found


def open_writer(checkpoints: CheckpointStore, ranks: Ranks, **options: Any) -> Writer:
    """`store.writer`, called by every rank. All must then make the same saves; what is not sharded is rank 0's."""
    if not dist.is_initialized():
        return checkpoints.writer(**options)
    keep = Retention.of(*(options.get(name) for name in ("keep_last", "keep_every", "keep_best")))

    def claim() -> tuple[Any, int, list[CheckpointId]]:
        with checkpoints.writer(**options) as writer:
            return writer.claim.stream.identity, writer.claim.number, writer.history

    checkpoints.job.bound, number, history = ranks.first(claim)
    stager = ShardStager(checkpoints.stream(), ranks.rank, options.get("max_staging_bytes"))
    writer = _RanksWriter(Claim(checkpoints.stream(), number), keep, stager, Ranks(ranks.timeout))
    writer.history = history
    return writer


class ShardStager(Stager):
    """Rank 0 stages the whole tree with its own shards in it. Any other rank stages only its shards, by path."""

    def __init__(self, stream: Stream, rank: int, max_staging_bytes: int | None = None) -> None:
        super().__init__(stream.files, stream.data, max_staging_bytes)
        self._rank = rank

    def describe(
        self, state: Any, frozen: Iterable[torch.Tensor] = (), views: Mapping[str, bytes] | None = None
    ) -> Snapshot:
        shards: dict[str, LocalShards] = {}
        with torch.no_grad():
            whole = _with_shards(state, "", shards, 0)
            frozen = [getattr(tensor, "to_local", tensor.detach)() for tensor in frozen]
        return super().describe(shards, frozen) if self._rank else super().describe(whole, frozen, views)

    def stage(self, snapshot: Snapshot, prefix: str, final: bool = False) -> Callable[[], Written]:
        return super().stage(snapshot, f"{prefix}-r{self._rank}", final)


class _RanksWriter(Writer):
    """Only its background thread talks to the other ranks, so `save` blocks for this rank's copy alone."""

    def __init__(self, claim: Claim, retention: Retention, stager: Stager, ranks: Ranks) -> None:
        super().__init__(claim, retention, stager)
        self._ranks = ranks

    def _finish(self, request: SaveRequest, make_durable: Callable[[], Written], began: float) -> CheckpointId:
        finish = super()._finish
        try:
            entry = self._ranks.combine(
                make_durable, lambda parts: finish(request, lambda: merge(parts[0], parts[1:]), began)
            )
        except BaseException as error:
            self._failure = error
            raise
        if self._ranks.rank:
            self.stats.saves += 1
            self.stats.last_durable_seconds = time.perf_counter() - began
        return entry

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._ranks.close()
