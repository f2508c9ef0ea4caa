"""A position in an iterable data set: its own state where that is complete, and otherwise a count of its samples."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from ..carried import (
    Attributes,
    checksum,
    generator_paths,
    generator_states,
    is_from_datasets,
    set_generator_states,
    walk,
)
from .samplers import Seed, is_stateful, set_epoch

CHECKED_SAMPLES = 16
"""A resume compares this many of the epoch's first samples with those that the earlier attempt read."""
LARGEST_ATTRIBUTE = 1 << 17


def has_shuffle_buffer(data: Any) -> bool:
    """A shuffled stream of the `datasets` library leaves its buffer out of its state, and loses it on loading."""
    return any(type(value).__name__ == "BufferShuffledExamplesIterable" for _, value in walk(data))


def can_seek(data: Any) -> bool:
    """Whether a resume can go on from the stream's own state, without reading the epoch again."""
    # A loader's own state leaves out the global generators of its workers.
    return is_stateful(data) and not isinstance(data, DataLoader) and not has_shuffle_buffer(data)


class StreamPosition:
    """One process's reading of a stream. `offset` counts the samples that it has read in this epoch."""

    def __init__(self, data: Any, seed: Seed, worker: int = 0) -> None:
        self._data, self._seed, self._worker = data, seed, (worker,) if worker else ()
        self._seeks = can_seek(data)
        self._attributes = Attributes(data, 0 if self._seeks else LARGEST_ATTRIBUTE)
        self._loaded = False
        self.epoch = self.offset = 0

    def begin(self, epoch: int, own_state: Any = None) -> None:
        self.epoch, self.offset, self.ended, self._checksum = epoch, 0, False, 0
        self._began = self._capture()
        self._at_first_sample: dict[Any, Any] = {}
        set_epoch(epoch, self._seed, self._data)
        if own_state is not None:
            self._data.load_state_dict(own_state)
        elif self._loaded:
            # `datasets` would start from the loaded state again, if a wrapper keeps set_epoch from it.
            for _, value in walk(self._data):
                if is_from_datasets(value) and is_stateful(value) and hasattr(value, "set_epoch"):
                    value.load_state_dict(None)
        self._loaded = own_state is not None
        self._seed("order", epoch, *self._worker)
        self._samples = iter(self._data)

    def take(self, count: int) -> list[Any]:
        """The next samples. There are fewer than `count` only at the end of the epoch."""
        samples: list[Any] = []
        while len(samples) < count and not self.ended:
            self._seed("sample", self.epoch, self.offset, *self._worker)
            try:
                samples.append(next(self._samples))
            except StopIteration:
                self.ended = True
                break
            if self.offset < CHECKED_SAMPLES and not self._seeks:
                self._checksum = checksum(samples[-1], self._checksum)
                self._at_first_sample = self._at_first_sample if self.offset else self._attributes.capture()
            self.offset += 1
        return samples

    def _capture(self) -> dict[str, Any]:
        generators = generator_states(self._data, generator_paths(self._data))
        return {"generators": generators, "attributes": self._attributes.capture()}

    def progress(self) -> dict[str, Any]:
        """The part of `state` that changes with each batch."""
        place = {"epoch": self.epoch, "offset": self.offset, "ended": self.ended}
        return place | (
            {"stream": copy.deepcopy(self._data.state_dict())} if self._seeks else {"checksum": self._checksum}
        )

    def state(self, whole: bool = True) -> dict[str, Any]:
        """With `whole`, it also covers what the loop has done to the data set, which a loader worker never sees."""
        state = self.progress()
        if whole:
            state["now"] = now = self._capture()
            first = self._at_first_sample
            state["moving"] = [p for p, value in now["attributes"].items() if checksum(value) != checksum(first.get(p))]
        if not self._seeks:
            state["began"] = self._began | {"attributes": self._attributes.completed(self._began["attributes"])}
        return state

    def resume(self, state: Mapping[str, Any]) -> bool:
        """Returns False if the stream was read again, and its first samples were not the same as before."""
        now = state.get("now", {"generators": {}, "attributes": {}})
        if self._seeks and "stream" in state:
            self.begin(state["epoch"], state["stream"])
            self.offset, self.ended, same = state["offset"], state.get("ended", False), True
        else:
            # Attributes that move with each sample mostly just count reads. They are put back only if they matter.
            left_out = state.get("moving", [])
            if not (same := self._reopen(state, left_out)) and left_out:
                self._attributes.drop_added(now["attributes"])
                same = self._reopen(state, left_out := [])
            while self.offset < state["offset"] + state.get("ended", False) and not self.ended:
                self.take(1)
            self._attributes.restore({p: value for p, value in now["attributes"].items() if p not in left_out})
        set_generator_states(self._data, now["generators"])
        return same

    def _reopen(self, state: Mapping[str, Any], left_out: list[Any]) -> bool:
        if began := state.get("began"):
            self._attributes.restore({p: value for p, value in began["attributes"].items() if p not in left_out})
            set_generator_states(self._data, began["generators"])
        self.begin(state["epoch"])
        self.take(min(state["offset"], CHECKED_SAMPLES))
        return bool(self._checksum == state.get("checksum", self._checksum))
