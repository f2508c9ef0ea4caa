"""Many ranks save and load one checkpoint as one. A single process takes the same path, as the only rank."""

from __future__ import annotations

import contextlib
import datetime
import functools
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stepsafe.storage.committer import Claim, SaveRequest
from stepsafe.storage.errors import AttemptFailed, StepsafeError
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.retention import Retention
from stepsafe.storage.job import Identity
from stepsafe.storage.store import Captured, CheckpointStore, Writer, check_staging_limit
from stepsafe.storage.tensors.shards import portions_of, with_local_shards
from stepsafe.storage.tensors.snapshot import Portion, Snapshot
from stepsafe.storage.tensors.staging import Copy, Written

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

    def __init__(self, timeout: float, alone: bool = False) -> None:
        self.timeout = timeout
        self.distributed = not alone and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self.distributed else (0, 1)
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


ALONE = Ranks(0, alone=True)
"""For a process that saves by itself, even if it belongs to a process group."""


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


def open_writer(
    checkpoints: CheckpointStore, ranks: Ranks, retention: Retention, max_staging_bytes: int | None
) -> Writer:
    """Claim the stream for all ranks, which must then make the same saves. What is not sharded is as on rank 0."""
    check_staging_limit(max_staging_bytes)
    if not ranks.distributed:
        return Writer(checkpoints.claim(), retention, max_staging_bytes)

    def claim() -> tuple[Identity, int, list[CheckpointId]]:
        taken = checkpoints.claim()
        return taken.stream.identity, taken.number, taken.stream.listing().history()

    checkpoints.job.bound, number, history = ranks.first(claim)
    writer = _RanksWriter(Claim(checkpoints.stream(), number), retention, max_staging_bytes, Ranks(ranks.timeout))
    writer.history = history
    return writer


class _RanksWriter(Writer):
    """Each rank writes its own shards and portions, and rank 0 commits one manifest once all of them are durable.

    A save blocks until rank 0 has dealt out the portions, and for this rank's copy. The background thread does the rest
    of the talking.
    """

    def __init__(self, claim: Claim, retention: Retention, max_staging_bytes: int | None, ranks: Ranks) -> None:
        super().__init__(claim, retention, max_staging_bytes)
        self._ranks = ranks
        self._file_suffix = f"-r{ranks.rank}"
        self._requests = ThreadPoolExecutor(1, "stepsafe-store")

    def _snapshot_of(self, captured: Captured) -> Snapshot:
        """Rank 0's holds the whole tree. Any other rank's holds only its shards and its portions, by path."""
        ranks, layout, first = self._ranks, self._stager.layout, list[Snapshot]()

        def lay_out() -> list[list[Portion]]:
            first.append(Snapshot.of(whole, frozen, captured.views, layout, captured.replicated, ranks.size))
            return first[0].layout.portions

        whole, shards = with_local_shards(captured.state)
        with torch.no_grad():
            frozen = [getattr(tensor, "to_local", tensor.detach)() for tensor in captured.frozen]
        portions = ranks.first(lay_out)
        if ranks.rank == 0:
            return first[0]
        own = portions_of(whole, portions[ranks.rank - 1]) if portions[ranks.rank - 1] else {}
        return Snapshot.of(shards | own, frozen, None, layout)

    def _why_void(self, copy: Copy) -> str | None:
        return next(filter(None, self._ranks.each(copy.why_void)), None)

    def _finish(self, request: SaveRequest, write: Callable[[], Written], began: float) -> CheckpointId:
        finish, parts = super()._finish, list[Written]()

        def commit() -> CheckpointId:
            return request.entry if self._ranks.rank else finish(request, lambda: parts[0].merged(parts[1:]), began)

        self._ranks.combine(self._once_all_have_done(write).result, parts.extend)
        entry = self._ranks.first(self._once_all_have_done(commit).result)
        if self._ranks.rank:
            self.stats.saves += 1
            self.stats.last_durable_seconds = time.perf_counter() - began
        return entry

    def _once_all_have_done(self, work: Callable[[], T]) -> Future[T]:
        """The ranks keep talking meanwhile, so that one which waits for the store is not taken for lost."""
        done = self._requests.submit(work)
        while self._ranks.highest([len(wait([done], self._ranks.timeout / 4).not_done)])[0]:
            pass
        return done

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._requests.shutdown(wait=False)
            self._ranks.close()
