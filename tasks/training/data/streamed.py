"""Iterable data sets, by themselves or in a DataLoader. Unless each rank has its own, every rank reads all of one."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from itertools import count
from operator import itemgetter
from typing import Any

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.agent.carried import (
    checksum,
    generator_states,
    is_from_datasets,
    set_generator_states,
    walk,
)
from stepsafe.tasks.agent.loaders.samplers import draw_worker_seed, is_stateful, set_epoch
from stepsafe.tasks.agent.loaders.streams import StreamPosition, can_seek
from stepsafe.tasks.agent.loaders.workers import Reply, Request, StreamReader
from stepsafe.tasks.training.data.feed import Batch, Feed


class _StreamFeed(Feed):
    def _peek(self) -> Any:
        return checksum(self._read_ahead()), self._part.index if _is_split_by_node(self._batching.data) else None

    @abstractmethod
    def _read_ahead(self) -> Any:
        """The samples of the next batch, which is still to be handed out."""

    def _begin(self, skipped: int, wanted: int) -> None:
        for _ in range(skipped):
            self._next()

    def _say_cost(self, samples: int) -> None:
        data = self._batching.data
        if can_seek(data) and not samples:
            return
        cause = f"{type(data).__name__} has no saved position"
        fix = " Give it state_dict and load_state_dict to avoid that."
        if is_stateful(data) or data is self._batching.loader:
            cause, fix = f"{type(data).__name__} cannot save all of its position", ""
        self._warn(
            "%s, so resuming reads the epoch's samples again and drops them (%d now). That takes as long as loading "
            "them did, and is exact only if they come in the same order.%s",
            cause,
            samples,
            fix,
        )

    def _no_samples(self, epoch: int) -> BadInput:
        name = type(self._batching.data).__name__
        return BadInput(f"{name} gave no samples in epoch {epoch}. Iterating over it again must start it anew.")


def _is_split_by_node(data: Any) -> bool:
    """Whether the `datasets` library has made this one rank's part. That is known without reading it."""
    return any(
        is_from_datasets(value) and type(value).__name__ == "DistributedConfig" and value.world_size > 1
        for _, value in walk(data)
    )


class IterableFeed(_StreamFeed):
    """A stream with no loader. It is read in the loop's process, and batches are always full."""

    KEY = "offset"

    def _fits(self, position: Mapping[str, Any]) -> bool:
        return super()._fits(position) and "size" not in position

    def _open(self) -> bool:
        data, start = self._batching.data, self._start
        if self._batching.workers:
            self._warn("workers= is not used for an iterable data set. To read it in workers, put it in a DataLoader.")
        self._stream = StreamPosition(data, self._seed)
        self._ahead: list[Any] = []
        if start is None:
            self._say_cost(0)
            self._stream.begin(self._first_epoch)
            return True
        if self._saved_parts() is None and "stream" in start:
            if self._earlier_ranks > 1 and _is_split_by_node(data):
                start = {"epoch": start["epoch"], "offset": start["offset"]}  # the stored state is only rank 0's
            if not can_seek(data):
                self._warn(
                    "An earlier stepsafe lost the samples in this stream's shuffle buffer at each resume. This resume "
                    "loses none. If there was one before in this epoch, some samples now come a second time."
                )
        self._say_cost(0 if can_seek(data) and "stream" in start else start["offset"])
        return self._stream.resume(start)

    def _read_ahead(self) -> list[Any]:
        size = self._batching.batch_size
        assert size is not None
        if not self._ahead:
            self._epoch = self._stream.epoch
        while len(self._ahead) < size:
            if self._stream.ended:
                if self._stream.offset == 0:
                    raise self._no_samples(self._stream.epoch)
                self._stream.begin(self._stream.epoch + 1)
            self._ahead += self._stream.take(size - len(self._ahead))
        return self._ahead

    def _next(self) -> Batch:
        samples, self._ahead = self._read_ahead(), []
        return Batch(self._batching.collate(self._split.of(samples)), self._epoch, self._split.weight(len(samples)))

    def _position(self) -> dict[str, Any]:
        return self._stream.state()


class IterableLoaderFeed(_StreamFeed):
    """A stream in a DataLoader. Each loader worker reads it by itself, and their batches come in turn, as in torch."""

    KEY = "readers"

    def _fits(self, position: Mapping[str, Any]) -> bool:
        return super()._fits(position) and len(position["readers"]["states"]) == max(self._batching.workers, 1)

    def _open(self) -> bool:
        data, start = self._batching.data, self._start
        self._reader = StreamReader(data, self._batching.collate, self._seed)
        self._replies = self._start_workers(self._reader)
        self._ahead: Reply | None = None
        self._settled = self._ranks.size == 1
        states = start["readers"]["states"] if start else []
        self._say_cost(sum(state["offset"] for state in states if not (can_seek(data) and "stream" in state)))
        if start is None:
            self._worker_seed: int | None = None
            self._begin_epoch(self._first_epoch)
            return True
        set_generator_states(self._batching.loader, start["generators"])
        self._epoch, self._worker_seed, self._is_empty = start["epoch"], start["worker_seed"], False
        return self._start_reading(start["readers"])

    def _begin_epoch(self, epoch: int) -> None:
        loader = self._batching.loader
        if self._worker_seed is None or not loader.persistent_workers:
            self._seed("order", epoch)
            self._worker_seed = draw_worker_seed(None if self._batching.data is loader else loader.generator)
        self._epoch, self._is_empty = epoch, True
        self._start_reading(None)

    def _start_reading(self, saved: Mapping[str, Any] | None) -> bool:
        assert self._worker_seed is not None
        if self._batching.workers:  # first here, or the workers would race to set an epoch that is in shared memory
            set_epoch(self._epoch, self._seed, self._batching.data)
        return self._replies.start(self._requests(), self._epoch, self._worker_seed, saved)

    def _begin(self, skipped: int, wanted: int) -> None:
        self._settled = True
        super()._begin(skipped, wanted)

    def _requests(self) -> Iterator[Request]:
        """Until it is settled whether batches are split, workers send their samples back without collating them."""
        size = self._batching.batch_size or 1
        least = size if self._batching.loader.drop_last else 1
        return (("take", size, least, self._keep() if self._settled else None) for _ in count())

    def _keep(self) -> Any:
        """Chooses what goes to `collate`, of the samples that were read for a batch."""
        if self._batching.batch_size is None:
            return itemgetter(0)
        return list if self._turns > 1 else self._split.of

    def _read_ahead(self) -> Any:
        idle = 0
        while self._ahead is None:
            if idle == self._replies.readers:
                if self._is_empty:
                    raise self._no_samples(self._epoch)
                self._begin_epoch(self._epoch + 1)
                idle = 0
            reply = next(self._replies)
            self._ahead, idle = reply if reply.size else None, idle + 1
        self._is_empty = False
        return self._ahead.batch

    def _next(self) -> Batch:
        batches = [self._next_in_order() for _ in range(self._turns)]
        return batches[self._part.index if len(batches) > 1 else 0]

    def _next_in_order(self) -> Batch:
        batch = self._read_ahead()
        reply, self._ahead = self._ahead, None
        assert reply is not None
        if reply.collate_seed is not None:
            batch = self._reader.collated(self._keep()(batch), reply.collate_seed)
        return Batch(batch, self._epoch, self._split.weight(reply.size) if self._turns == 1 else 1.0)

    def _position(self) -> dict[str, Any]:
        generators = generator_states(self._batching.loader, [("generator",)])
        place = {"epoch": self._epoch, "worker_seed": self._worker_seed}
        return place | {"readers": self._replies.state(), "generators": generators}
