"""A map-style data set in stepsafe's own order, which does not depend on the number of ranks or loader workers."""

from __future__ import annotations

import functools
import json
import logging
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from stepsafe.storage.errors import BadInput, some
from stepsafe.storage.format.sealed import json_digest
from stepsafe.tasks.agent.loaders.workers import IndexReader, Request
from stepsafe.tasks.rng import derive_seed
from stepsafe.tasks.training.data.feed import Batch, MapFeed, outline_of

logger = logging.getLogger(__name__)


class DataPosition(NamedTuple):
    epoch: int = 0
    offset: int = 0
    """How many places of that epoch's order are used up."""


class Draw(NamedTuple):
    key: int | str
    after: DataPosition


@dataclass(frozen=True)
class Catalogue:
    """The samples of a data set: names with fingerprints where it has `listing()`, and indices otherwise."""

    size: int
    listing: Mapping[str, str] | None = None
    groups: Sequence[Any] | None = None
    """Where the data set has `stepsafe_group(key)`, each sample's group. A batch is of one group wherever it can be."""

    @classmethod
    def of(cls, data: Any) -> Catalogue:
        if not hasattr(data, "listing") and not hasattr(data, "__len__"):
            raise BadInput(f"data= needs __len__ as well as __getitem__. Give {type(data).__name__} a length.")
        listing = dict(sorted(data.listing().items())) if hasattr(data, "listing") else None
        catalogue = cls(len(data if listing is None else listing), listing)
        if catalogue.size == 0:
            raise BadInput("The data set is empty.")
        groups = [data.stepsafe_group(key) for key in catalogue.keys] if hasattr(data, "stepsafe_group") else None
        return cls(catalogue.size, listing, groups)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Catalogue:
        return cls(state["size"], _unpacked(state["listing"]), _unpacked(state.get("groups")))

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        groups = {} if self.groups is None else {"groups": _packed(self.groups)}
        return {"size": self.size, "listing": None if self.listing is None else _packed(self.listing), **groups}

    @functools.cached_property
    def keys(self) -> Sequence[int | str]:
        return range(self.size) if self.listing is None else list(self.listing)

    def __contains__(self, key: int | str) -> bool:
        return key in (self.keys if self.listing is None else self.listing)


def _packed(value: Any) -> torch.Tensor:
    """As a tensor, a million names stay out of the manifest."""
    return torch.frombuffer(bytearray(zlib.compress(json.dumps(value).encode(), level=1)), dtype=torch.uint8)


def _unpacked(packed: torch.Tensor | None) -> Any:
    return None if packed is None else json.loads(zlib.decompress(packed.numpy().tobytes()))


class SampleOrder:
    """The samples of every epoch, from a position on.

    An epoch that has begun keeps the samples that it began with, since new ones would reshuffle those already seen.
    """

    def __init__(
        self,
        current: Catalogue,
        seed: int,
        shuffle: bool,
        start: DataPosition,
        begun: Catalogue | None,
        batch_size: int = 1,
    ) -> None:
        self._current = current
        self._seed, self._batch_size = seed, batch_size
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
            places = self._places(epoch, catalogue)
            for offset in range(first, catalogue.size):
                key = catalogue.keys[places[offset]]
                if key in self._current:
                    ended = offset + 1 == catalogue.size
                    yield Draw(key, DataPosition(epoch + 1, 0) if ended else DataPosition(epoch, offset + 1))
            epoch, first = epoch + 1, 0

    def _places(self, epoch: int, catalogue: Catalogue) -> Any:
        # RandomState, because NumPy promises never to change its stream.
        shuffler, size = np.random.RandomState(derive_seed(self._seed, "order", epoch)), self._batch_size
        places = shuffler.permutation(catalogue.size) if self._shuffle else range(catalogue.size)
        if catalogue.groups is None:
            return places
        groups = defaultdict(list)
        for place in places:
            groups[catalogue.groups[place]].append(place)
        whole = [each[at : at + size] for each in groups.values() for at in range(0, len(each) - size + 1, size)]
        rest = [place for each in groups.values() for place in each[len(each) - len(each) % size :]]
        # The first few fill up the last batch of the epoch before, so that the whole batches are not cut in two.
        lacking = -epoch * catalogue.size % size
        ordered = [*(place for number in shuffler.permutation(len(whole)) for place in whole[number]), *rest]
        return [*ordered[-lacking:], *ordered[:-lacking]] if lacking else ordered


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


class IndexedFeed(MapFeed):
    """Batches are always full, and a resume reads no sample that was already used."""

    KEY, MAY_BE_OWN = "size", False

    def choose_start(self, saved: Mapping[str, Any] | None, forked: bool, earlier_ranks: int) -> None:
        catalogue = self._catalogue = Catalogue.of(self._batching.data)
        if self._ranks.size > 1:
            if len(set(self._ranks.each(lambda: json_digest([catalogue.size, catalogue.listing])))) > 1:
                raise BadInput("The ranks see different data. Give each the whole data set: Run deals out the samples.")
            if len(set(self._ranks.each(lambda: outline_of(self._batching.data)))) > 1:
                self._warn(
                    "The ranks' data sets differ, and Run splits each batch among the ranks. If each has a slice of "
                    "the data, every epoch leaves samples out: give each rank the whole data set."
                )
        super().choose_start(saved, forked, earlier_ranks)

    def _open(self) -> bool:
        self._at = DataPosition(self._first_epoch, self._start["offset"] if self._start else 0)
        return True

    def _begin(self, skipped: int, wanted: int) -> None:
        size = self._batching.batch_size
        assert size is not None
        if skipped:
            self._at = DataPosition(*divmod(skipped * size, self._catalogue.size))
        begun = Catalogue.from_state(self._start) if self._start else None
        self._order = SampleOrder(self._catalogue, self._job_seed, self._batching.shuffle, self._at, begun, size)
        self._requested: deque[DataPosition] = deque()
        self._weight = self._part.weight(size)
        self._replies = self._start_workers(IndexReader(self._batching.data, self._batching.collate, self._seed))
        seed = derive_seed(self._job_seed, "workers", self._part.index)
        self._replies.start(self._requests(size, wanted), None, seed, self._saved_worker_state())

    def _requests(self, size: int, batches: int) -> Iterator[Request]:
        draws, method = iter(self._order), "together" if self._batching.fetches_batches else "samples"
        for _ in range(batches):
            batch = list(islice(draws, size))
            self._requested.append(batch[-1].after)
            own = self._part.of(batch)
            # The last sample of an epoch points at the start of the next.
            seeds = [("sample", after.epoch - (after.offset == 0), key) for key, after in own]
            yield method, [key for key, _ in own], seeds

    def _next(self) -> Batch:
        batch = Batch(next(self._replies).batch, self._at.epoch, self._weight)
        self._at = self._requested.popleft()
        return batch

    def _position(self) -> dict[str, Any]:
        return self._at._asdict() | self._order.catalogue(self._at.epoch).state
