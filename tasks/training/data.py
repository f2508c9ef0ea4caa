"""Batches for a step loop, from any position, whatever the number of ranks or loader workers."""

from __future__ import annotations

import functools
import json
import logging
import numbers
import signal
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from stepsafe.storage.errors import BadInput, StepsafeError, some
from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.ranks import Ranks
from stepsafe.tasks.rng import derive_seed, seed_host_generators

logger = logging.getLogger(__name__)

_Request = list[tuple[int | str, int]]  # the key and the seed of each sample in a batch
_END = object()


@dataclass
class Step:
    index: int
    """Counts from 0, over all attempts."""
    last: bool
    epoch: int = 0
    """Of this step's first sample."""
    batches: list[Any] = field(default_factory=list, repr=False)
    """This rank's part of each of the step's `accumulate` batches."""
    _weight: float = field(default=1.0, repr=False)
    _weight_read: bool = field(default=False, repr=False)

    @property
    def weight(self) -> float:
        """Multiply a batch's mean loss by this, so that each sample counts the same when ranks get unequal parts."""
        self._weight_read = True
        return self._weight

    def every(self, steps: int) -> bool:
        """Whether this step completes a multiple of `steps`."""
        return (self.index + 1) % steps == 0


@dataclass(frozen=True)
class Batching:
    data: Any
    batch_size: int
    accumulate: int
    workers: int
    collate: Callable[[list[Any]], Any]
    shuffle: bool
    device: torch.device | None = None
    """Where a loader from `accelerator.prepare` would have put its batches."""

    @classmethod
    def of(
        cls,
        data: Any,
        batch_size: int | None,
        accumulate: int,
        workers: int | None,
        collate: Callable[[list[Any]], Any] | None,
        shuffle: bool | None,
    ) -> Batching:
        device = None
        if isinstance(data, DataLoader):
            if batch_size is None:
                batch_size = getattr(data, "total_batch_size", data.batch_size)
            workers = data.num_workers if workers is None else workers
            shuffle = _shuffles(data) if shuffle is None else shuffle
            data, collate, device = data.dataset, collate or data.collate_fn, getattr(data, "device", None)
        if batch_size is None:
            raise BadInput("steps(data=...) also needs batch_size=, the number of samples in a batch over all ranks.")
        return cls(
            data,
            whole_number("batch_size", batch_size, least=1),
            whole_number("accumulate", accumulate, least=1),
            whole_number("workers", workers or 0, least=0),
            collate or default_collate,
            shuffle is None or bool(shuffle),
            device,
        )

    def settings(self) -> dict[str, str]:
        """What defines the result, in the form that `hyperparameters.py` compares."""
        return {name: repr(getattr(self, name)) for name in ("batch_size", "accumulate", "shuffle")}

    def rank_slice(self, rank: int, world_size: int) -> range:
        """The places in each global batch that this rank works on."""
        if self.batch_size < world_size:
            raise BadInput(
                f"batch_size is {self.batch_size} over all ranks, too few for {world_size} of them. "
                "Use fewer processes or a larger batch."
            )
        return range(self.batch_size * rank // world_size, self.batch_size * (rank + 1) // world_size)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise BadInput(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def _shuffles(loader: DataLoader[Any]) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return False
    sampler: Any = loader
    while inner := getattr(sampler, "batch_sampler", None):
        sampler = inner
    sampler = getattr(sampler, "sampler", sampler)
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    if isinstance(sampler, SequentialSampler):
        return False
    if isinstance(sampler, RandomSampler) and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return True
    raise BadInput(
        f"Run chooses the order of samples, so it cannot follow this DataLoader's {type(sampler).__name__}. "
        "Pass a data set that makes that choice in __getitem__, where every generator is seeded for the sample."
    )


class DataPosition(NamedTuple):
    epoch: int = 0
    offset: int = 0
    """Places of that epoch's order that are used up."""


class Draw(NamedTuple):
    key: int | str
    after: DataPosition


@dataclass(frozen=True)
class Catalogue:
    """The samples of a data set: names with fingerprints where it has `listing()`, and indices otherwise."""

    size: int
    listing: Mapping[str, str] | None = None

    @classmethod
    def of(cls, data: Any) -> Catalogue:
        listing = dict(sorted(data.listing().items())) if hasattr(data, "listing") else None
        catalogue = cls(len(data if listing is None else listing), listing)
        if catalogue.size == 0:
            raise BadInput("The data set is empty.")
        return catalogue

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Catalogue:
        packed = state["listing"]
        return cls(state["size"], None if packed is None else json.loads(zlib.decompress(packed.numpy().tobytes())))

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        if self.listing is None:
            return {"size": self.size, "listing": None}
        # As a tensor, a million names stay out of the manifest.
        packed = bytearray(zlib.compress(json.dumps(self.listing).encode(), level=1))
        return {"size": self.size, "listing": torch.frombuffer(packed, dtype=torch.uint8)}

    @functools.cached_property
    def keys(self) -> Sequence[int | str]:
        return range(self.size) if self.listing is None else list(self.listing)

    def __contains__(self, key: int | str) -> bool:
        return key in (self.keys if self.listing is None else self.listing)


class SampleOrder:
    """An epoch that has begun keeps the samples it began with, or new ones would reshuffle what was already seen."""

    def __init__(
        self, current: Catalogue, seed: int, shuffle: bool, start: DataPosition, begun: Catalogue | None
    ) -> None:
        self._current = current
        self._seed = seed
        self._shuffle = shuffle
        self._start = start
        self._begun = begun if begun is not None and start.offset else current
        if begun is not None and begun != current:
            _report_changes(begun, current, joining=start.epoch + bool(start.offset))

    def catalogue(self, epoch: int) -> Catalogue:
        return self._begun if epoch == self._start.epoch else self._current

    def __iter__(self) -> Iterator[Draw]:
        epoch, first = self._start
        while True:
            catalogue = self.catalogue(epoch)
            places = self._places(epoch, catalogue.size)
            for offset in range(first, catalogue.size):
                key = catalogue.keys[places[offset]]
                if key in self._current:
                    ended = offset + 1 == catalogue.size
                    yield Draw(key, DataPosition(epoch + 1, 0) if ended else DataPosition(epoch, offset + 1))
            epoch, first = epoch + 1, 0

    def _places(self, epoch: int, size: int) -> Any:
        # RandomState, because NumPy promises never to change its stream.
        shuffler = np.random.RandomState(derive_seed(self._seed, "order", epoch))
        return shuffler.permutation(size) if self._shuffle else range(size)


def _report_changes(old: Catalogue, new: Catalogue, joining: int) -> None:
    if old.listing is None or new.listing is None:
        fate = f"The new ones join in epoch {joining}" if new.size > old.size else "The missing ones are left out"
        logger.warning("The data set had %d samples and now has %d. %s.", old.size, new.size, fate)
        return
    added = [name for name in new.listing if name not in old.listing]
    deleted = [name for name in old.listing if name not in new.listing]
    edited = [name for name, mark in new.listing.items() if old.listing.get(name, mark) != mark]
    if added:
        logger.info("Added to the data, and joining in epoch %d: %s.", joining, some(added))
    if deleted:
        logger.warning("Deleted from the data since the last checkpoint, and left out from here on: %s.", some(deleted))
    if edited:
        logger.warning("Edited since the last checkpoint, and used as they are now: %s.", some(edited))


class Feed(ABC):
    """`position` is always that after the last batch handed out, however far workers have read ahead."""

    def __init__(self, batching: Batching, seed: int, ranks: Ranks) -> None:
        own = batching.rank_slice(ranks.rank, ranks.size)
        self._batching, self._seed, self._ranks = batching, seed, ranks
        self._rank_slice = slice(own.start, own.stop)
        self._weight = len(own) * ranks.size / batching.batch_size
        self.position = DataPosition()

    def resume(self, saved: Mapping[str, Any] | None, steps_done: int, total_steps: int) -> None:
        done, left = steps_done * self._batching.accumulate, (total_steps - steps_done) * self._batching.accumulate
        self._ranks.each(lambda: self.start(saved, done * self._batching.batch_size, left))

    def fill(self, step: Step) -> None:
        step.epoch, step._weight = self.position.epoch, self._weight
        step.batches = [self.next_batch() for _ in range(self._batching.accumulate)]
        if (device := self._batching.device) is not None:
            step.batches = _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), step.batches)

    def warn_of_unused_weight(self, step: Step) -> None:
        if step._weight != 1 and not step._weight_read and self._ranks.rank == 0:
            logger.warning(
                "The ranks' parts of a batch are unequal. Multiply the loss by step.weight to even that out."
            )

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


def open_feed(batching: Batching, seed: int, ranks: Ranks, device: torch.device) -> Feed:
    """Every rank calls this. It reads no sample yet."""
    data = batching.data
    countable = hasattr(data, "__len__") or hasattr(data, "listing")
    if countable and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        feed: Feed = IndexedFeed(batching, seed, ranks, pin_memory=device.type == "cuda")
    elif hasattr(data, "__iter__"):
        feed = IterableFeed(batching, seed, ranks)
    else:
        raise BadInput(f"data= needs __len__ and __getitem__, or __iter__. A {type(data).__name__} has neither.")
    if ranks.size > 1 and len(set(ranks.each(lambda: json_digest(feed.contents())))) > 1:
        raise BadInput("The ranks see different data. Give each the whole data set: Run deals out the samples.")
    return feed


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

    def __init__(self, batching: Batching, seed: int, ranks: Ranks, pin_memory: bool) -> None:
        super().__init__(batching, seed, ranks)
        self._pin_memory = pin_memory
        self._catalogue = Catalogue.of(batching.data)
        self._requested: deque[DataPosition] = deque()
        self._batches: Iterator[Any] = iter(())

    def start(self, saved: Mapping[str, Any] | None, consumed: int, batches: int) -> None:
        if saved is None or "size" not in saved:
            self.position, begun = DataPosition(*divmod(consumed, self._catalogue.size)), None
        else:
            self.position, begun = DataPosition(saved["epoch"], saved["offset"]), Catalogue.from_state(saved)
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
                for key, after in batch[self._rank_slice]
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


class IterableFeed(Feed):
    """An iterable data set. Every rank reads all of it, in the loop's process, and keeps its own part."""

    def start(self, saved: Mapping[str, Any] | None, consumed: int, batches: int) -> None:
        data = self._batching.data
        if self._batching.workers:
            logger.warning("workers= is not used: an iterable data set keeps its order only if one process reads it.")
        self._stateful = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        if saved is not None and self._stateful and "stream" in saved:
            self._open(DataPosition(saved["epoch"], saved["offset"]), saved["stream"])
            return
        skipped = consumed if saved is None else saved["offset"]
        if skipped or not self._stateful:
            logger.warning(
                "%s has no saved position, so resuming reads the epoch's samples again and drops them (%d now), and is "
                "exact only if they come in the same order. Give it state_dict and load_state_dict to avoid that.",
                type(data).__name__,
                skipped,
            )
        self._open(DataPosition(0 if saved is None else saved["epoch"], 0))
        for _ in range(skipped):
            self._next_sample()

    def _open(self, position: DataPosition, stream: Any = None) -> None:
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
            self.position = DataPosition(epoch, offset + 1)
            return sample
        if offset == 0:
            name = type(self._batching.data).__name__
            raise BadInput(f"{name} gave no samples in epoch {epoch}. Iterating over it again must start it anew.")
        self._open(DataPosition(epoch + 1, 0))
        return self._next_sample()

    def next_batch(self) -> Any:
        samples = [self._next_sample() for _ in range(self._batching.batch_size)]
        return self._batching.collate(samples[self._rank_slice])

    def state(self) -> dict[str, Any]:
        return self.position._asdict() | ({"stream": self._batching.data.state_dict()} if self._stateful else {})

    def close(self) -> None:
        self._samples = iter(())
