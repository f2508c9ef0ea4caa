"""Batches for a step loop, from any position, whatever the number of ranks or loader workers."""

from __future__ import annotations

import logging
import signal
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from stepsafe.storage.errors import BadInput, StepsafeError
from stepsafe.tasks.rng import derive_seed, seed_host_generators
from stepsafe.tasks.training.batching import Batching
from stepsafe.tasks.training.order import Catalogue, Position, SampleOrder

logger = logging.getLogger(__name__)

_Request = list[tuple[int | str, int]]  # the key and the seed of each sample in a batch
_END = object()


class Feed(ABC):
    """`position` is always that after the last batch handed out, however far workers have read ahead."""

    def __init__(self, batching: Batching, seed: int, share: range) -> None:
        self._batching = batching
        self._seed = seed
        self._share = slice(share.start, share.stop)
        self.position = Position()

    @abstractmethod
    def start(self, saved: Mapping[str, Any] | None, consumed: int, batches: int) -> None:
        """Go on from a saved state or, where there is none, after `consumed` samples. `batches` will be asked for."""

    def contents(self) -> Any:
        """JSON that is equal where two feeds have the same samples, as far as that can be told without reading them."""
        return None

    @abstractmethod
    def next_batch(self) -> Any: ...

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def close(self) -> None: ...


def open_feed(batching: Batching, seed: int, share: range, pin_memory: bool) -> Feed:
    data = batching.data
    countable = hasattr(data, "__len__") or hasattr(data, "listing")
    if countable and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        return IndexedFeed(batching, seed, share, pin_memory)
    if hasattr(data, "__iter__"):
        return StreamFeed(batching, seed, share)
    raise BadInput(f"data= needs __len__ and __getitem__, or __iter__. A {type(data).__name__} has neither.")


@dataclass
class _BatchReader(torch.utils.data.Dataset[Any]):
    data: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, request: _Request) -> Any:
        samples = []
        try:
            for key, seed in request:
                seed_host_generators(seed)
                samples.append(self.data[key])
        except StepsafeError as error:
            return error  # raised in a worker, its message would become a traceback
        return self.collate(samples)


def _unchanged(batch: Any) -> Any:
    return batch


def _outlast_signals(_worker: int) -> None:
    # A signal to the process group must not break the step that is about to be saved. Workers end with their parent.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class IndexedFeed(Feed):
    """A map-style data set. Resuming reads no sample that was already used."""

    def __init__(self, batching: Batching, seed: int, share: range, pin_memory: bool) -> None:
        super().__init__(batching, seed, share)
        self._pin_memory = pin_memory
        self._catalogue = Catalogue.of(batching.data)
        self._requested: deque[Position] = deque()
        self._batches: Iterator[Any] = iter(())

    def start(self, saved: Mapping[str, Any] | None, consumed: int, batches: int) -> None:
        if saved is None or "size" not in saved:
            self.position, begun = Position(*divmod(consumed, self._catalogue.size)), None
        else:
            self.position, begun = Position(saved["epoch"], saved["offset"]), Catalogue.from_state(saved)
        self._order = SampleOrder(self._catalogue, self._seed, self._batching.shuffle, self.position, begun)
        workers = self._batching.workers
        loader = DataLoader(
            _BatchReader(self._batching.data, self._batching.collate),
            batch_size=None,
            sampler=self._requests(batches),
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=_outlast_signals,
            pin_memory=self._pin_memory and workers > 0,
            generator=torch.Generator(),
        )
        self._batches = iter(loader)

    def contents(self) -> Any:
        return [self._catalogue.size, self._catalogue.listing]

    def _requests(self, batches: int) -> Iterator[_Request]:
        draws = iter(self._order)
        for _ in range(batches):
            batch = list(islice(draws, self._batching.batch_size))
            self._requested.append(batch[-1].after)
            # The last sample of an epoch points at the start of the next.
            yield [
                (key, derive_seed(self._seed, "sample", after.epoch - (after.offset == 0), key))
                for key, after in batch[self._share]
            ]

    def next_batch(self) -> Any:
        batch = next(self._batches)
        if isinstance(batch, StepsafeError):
            raise batch
        self.position = self._requested.popleft()
        return batch

    def state(self) -> dict[str, Any]:
        return self.position._asdict() | self._order.catalogue(self.position.epoch).state

    def close(self) -> None:
        # Left to the interpreter's exit, this would wait for ever on workers that ignore SIGTERM.
        if shut_down := getattr(self._batches, "_shutdown_workers", None):
            shut_down()


class StreamFeed(Feed):
    """An iterable data set. Every rank reads all of it, in the loop's process, and keeps its own share."""

    def start(self, saved: Mapping[str, Any] | None, consumed: int, batches: int) -> None:
        data = self._batching.data
        if self._batching.workers:
            logger.warning("workers= is not used: an iterable data set keeps its order only if one process reads it.")
        self._stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        if saved is not None and self._stateful and "stream" in saved:
            self._open(Position(saved["epoch"], saved["offset"]), saved["stream"])
            return
        skipped = consumed if saved is None else saved["offset"]
        if skipped or not self._stateful:
            logger.warning(
                "%s has no saved position, so resuming reads the epoch's samples again and drops them (%d now), and is "
                "exact only if they come in the same order. Give it state_dict and load_state_dict to avoid that.",
                type(data).__name__,
                skipped,
            )
        self._open(Position(0 if saved is None else saved["epoch"], 0))
        for _ in range(skipped):
            self._next_sample()

    def _open(self, position: Position, stream: Any = None) -> None:
        data = self._batching.data
        if hasattr(data, "set_epoch"):
            data.set_epoch(position.epoch)
        if stream is not None:
            data.load_state_dict(stream)
        seed_host_generators(derive_seed(self._seed, "order", position.epoch))
        self._samples = iter(data)
        self.position = position

    def _next_sample(self) -> Any:
        epoch, offset = self.position
        seed_host_generators(derive_seed(self._seed, "sample", epoch, offset))
        sample = next(self._samples, _END)
        if sample is not _END:
            self.position = Position(epoch, offset + 1)
            return sample
        if offset == 0:
            name = type(self._batching.data).__name__
            raise BadInput(f"{name} gave no samples in epoch {epoch}. Iterating over it again must start it anew.")
        self._open(Position(epoch + 1, 0))
        return self._next_sample()

    def next_batch(self) -> Any:
        samples = [self._next_sample() for _ in range(self._batching.batch_size)]
        return self._batching.collate(samples[self._share])

    def state(self) -> dict[str, Any]:
        return self.position._asdict() | ({"stream": self._batching.data.state_dict()} if self._stateful else {})

    def close(self) -> None:
        self._samples = iter(())
