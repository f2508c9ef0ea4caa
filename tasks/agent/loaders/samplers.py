"""A position in any sampler. Going back to it draws the epoch's indices again, and reads no sample."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..carried import (
    Attributes,
    checksum,
    generator_paths,
    generator_states,
    set_generator_states,
    walk,
)

Seed = Callable[..., None]
"""Seeds the global generators from its arguments, which name what is about to be drawn."""

LARGEST_ATTRIBUTE = 1 << 24


def inner_samplers(outer: Any) -> list[Any]:
    """A loader or sampler, then each sampler that it wraps."""
    chain = [outer]
    while True:
        inner = getattr(chain[-1], "batch_sampler", None)
        inner = getattr(chain[-1], "sampler", None) if inner is None else inner
        if inner is None or any(inner is each for each in chain):
            return chain
        chain.append(inner)


def set_epoch(epoch: int, seed: Seed, data: Any, sampler: Any = None) -> None:
    """Tell the outermost sampler that takes an epoch, and the data set."""
    seed("epoch", epoch)
    if isinstance(data, DataLoader) and not hasattr(data, "set_epoch"):
        data, sampler = data.dataset, data
    samplers = [each for each in inner_samplers(sampler) if hasattr(each, "set_epoch")]
    for each in (*samplers[:1], data):
        if hasattr(each, "set_epoch"):
            each.set_epoch(epoch)


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def draw_worker_seed(generator: torch.Generator | None) -> int:
    """As a DataLoader does at `iter()`. Its sampler may draw from the same generator."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


class SamplerPosition:
    """What a loader's sampler yields, epoch by epoch. `used` counts the batches of this epoch that were handed out."""

    def __init__(self, sampler: Any, loader: Any, workers: int, seed: Seed) -> None:
        self._sampler, self._loader, self._workers, self._seed = sampler, loader, workers, seed
        self._root = {"sampler": sampler, "generator": loader.generator}
        self._attributes = Attributes(self._root, LARGEST_ATTRIBUTE, skip=loader.dataset)
        self._began: dict[str, Any] = {}
        self._ahead: deque[Any] = deque()
        self.epoch = self.used = self.worker_seed = 0

    def begin(self, epoch: int) -> None:
        # A live iterator cannot be recorded, so a resume then starts from the last epoch that began without one.
        if not self._began or not self._holds_iterator():
            own = {
                place: each.state_dict()
                for place, each in enumerate(inner_samplers(self._sampler))
                if is_stateful(each)
            }
            self._began = {"epoch": epoch, "state_dicts": copy.deepcopy(own), **self._capture()}
        self.epoch, self.used, self._drawn, self.checksum, self._ended = epoch, 0, 0, 0, False
        self._ahead.clear()
        set_epoch(epoch, self._seed, self._loader.dataset, self._sampler)
        # These are torch's own calls in torch's order, since each may advance a generator.
        if not (self._loader.persistent_workers and epoch):
            self._iterate()
            self.worker_seed = draw_worker_seed(self._loader.generator)
        if self._workers or (self._loader.persistent_workers and epoch):
            self._iterate()

    def _iterate(self) -> None:
        self._seed("order", self.epoch)
        self._indices = iter(self._sampler)

    def _holds_iterator(self) -> bool:
        kinds = (type(value) for _, value in walk(self._root, self._loader.dataset))
        return any(hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools") for kind in kinds)

    def _capture(self) -> dict[str, Any]:
        generators = generator_states(self._root, generator_paths(self._root, self._loader.dataset))
        return {"generators": generators, "attributes": self._attributes.capture()}

    def _restore(self, captured: Mapping[str, Any]) -> None:
        self._attributes.restore(captured["attributes"])
        set_generator_states(self._root, captured["generators"])

    def _draw(self) -> None:
        self._seed("order", self.epoch, self._drawn)
        self._drawn += 1
        try:
            indices = next(self._indices)
        except StopIteration:
            self._ended = True
            return
        self._ahead.append(copy.copy(indices) if type(indices) is list else indices)  # some fill one list again
        self.checksum = checksum(indices, self.checksum)

    def upcoming(self) -> Iterator[tuple[int, Any]]:
        """The number and the indices of each batch that is left of the epoch. Looking at them does not use them."""
        number = self.used
        while True:
            if number - self.used < len(self._ahead):
                yield number, self._ahead[number - self.used]
                number += 1
            elif self._ended:
                return
            else:
                self._draw()

    def advance(self) -> Any:
        """Count the first upcoming batch as handed out, and return its indices."""
        self.used += 1
        return self._ahead.popleft()

    def state(self) -> dict[str, Any]:
        now = self._capture()
        began = self._began | {"attributes": self._attributes.completed(self._began["attributes"])}
        place = {"epoch": self.epoch, "used": self.used, "drawn": self._drawn, "checksum": self.checksum}
        return place | {"worker_seed": self.worker_seed, "began": began, "now": now}

    def resume(self, state: Mapping[str, Any]) -> bool:
        """Returns whether the sampler gave the same indices as before."""
        began = state["began"]
        self._restore(began)
        self._replay(state)
        if self.checksum != state["checksum"] and began["state_dicts"]:
            # Only now, because many samplers take load_state_dict as an order to skip ahead.
            self._attributes.drop_added(state["now"]["attributes"])
            self._restore(began)
            for place, each in enumerate(inner_samplers(self._sampler)):
                if place in began["state_dicts"] and is_stateful(each):
                    each.load_state_dict(copy.deepcopy(began["state_dicts"][place]))
            self._replay(state)
        self._restore(state["now"])  # the loop may have changed weights, or drawn from the same generator
        self.worker_seed = state["worker_seed"]
        return bool(self.checksum == state["checksum"])

    def _replay(self, state: Mapping[str, Any]) -> None:
        self._began = dict(state["began"])
        for epoch in range(self._began["epoch"], state["epoch"]):
            self.begin(epoch)
            for _ in self.upcoming():
                self.advance()
        self.begin(state["epoch"])
        while self._drawn < state["drawn"] and not self._ended:
            self._draw()
            if self._ahead and self.used < state["used"]:
                self.advance()
