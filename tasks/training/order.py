"""Which sample comes next. The order is a function of the seed, the epoch and the list of samples alone."""

from __future__ import annotations

import functools
import json
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from stepsafe.storage.errors import BadInput
from stepsafe.storage.wording import some
from stepsafe.tasks.rng import derive_seed

logger = logging.getLogger(__name__)


class Position(NamedTuple):
    epoch: int = 0
    offset: int = 0
    """Places of that epoch's order that are used up."""


class Draw(NamedTuple):
    key: int | str
    after: Position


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

    def __init__(self, current: Catalogue, seed: int, shuffle: bool, start: Position, begun: Catalogue | None) -> None:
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
                    yield Draw(key, Position(epoch + 1, 0) if ended else Position(epoch, offset + 1))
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
