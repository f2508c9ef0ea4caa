"""Recording the random numbers that reading data draws, so that the same reads can be made again."""

from __future__ import annotations

import collections
import numbers
import zlib
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

from ..generators import States, changed, host_generators, set_states, states_of
from ..tensors import is_dense, sampled

T = TypeVar("T")

MOST_ENTRIES = 1024

_KEPT_FIRST, _KEPT_LAST = 16, 4
_MOST_PARTS = 64


class Tape:
    """The generators' states before each of a series of calls, such as the reads of one epoch.

    Training draws from the same generators between the calls. So an entry is made whenever a call draws from a
    generator that has moved since the call before. `own` returns the generators to watch besides the global ones.
    """

    def __init__(self, own: Callable[[], Mapping[str, Any]] = dict, most_entries: int | None = MOST_ENTRIES) -> None:
        self._own, self._most_entries = own, most_entries
        self._entries: dict[int, States] = {}
        self._latest: collections.deque[tuple[int, States]] = collections.deque(maxlen=_KEPT_LAST)
        self._left: States = {}
        """Where the calls so far have left the generators that they drew from."""
        self._calls = self._recorded = self._last_draw = 0

    def run(self, number: int, call: Callable[[], T]) -> T:
        """Make the call with this number. If it was recorded, it draws what it drew then."""
        if number < self._recorded:
            return self._replay(number, call)
        before = states_of(self._generators())
        try:
            return call()
        finally:
            after = states_of(self._generators())
            self._note(number, {name: before[name] for name in changed(before, after)}, after)

    def _generators(self) -> dict[str, Any]:
        return {**self._own(), **host_generators()}

    def _note(self, number: int, drawn_from: States, after: States) -> None:
        self._calls = number + 1
        if drawn_from:
            if entry := {name: state for name, state in drawn_from.items() if self._left.get(name) != state}:
                self._entries[number] = entry
            if self._most_entries and len(self._entries) > self._most_entries:
                del self._entries[next(islice(self._entries, _KEPT_FIRST, None))]
            # The last calls can be made again without those before them.
            self._latest.append((number, drawn_from))
            self._left |= {name: after[name] for name in drawn_from}
            self._last_draw = number + 1

    def _replay(self, number: int, call: Callable[[], T]) -> T:
        if number >= self._last_draw:
            self._left = {}
            return call()
        self._left |= self._entries.get(number, {})
        generators = {name: each for name, each in self._generators().items() if name in self._left}
        found, given = states_of(generators), self._left
        set_states(generators, given)
        try:
            return call()
        finally:
            after = states_of(generators)
            # Another tape, around this call, may have set those that it did not draw from.
            set_states(generators, {name: found[name] for name in found if after[name] == given[name]})
            self._left = after if number + 1 < self._last_draw else {}

    def record(self) -> dict[str, Any]:
        entries = sorted((self._entries | dict(self._latest)).items())
        return {"calls": self._calls, "last_draw": self._last_draw, "entries": entries}

    def load(self, record: Mapping[str, Any]) -> None:
        self._calls = self._recorded = record["calls"]
        self._entries, self._last_draw, self._left = dict(record["entries"]), record["last_draw"], {}
        self._latest.clear()


def fingerprint(batch: Any, start: int = 0, depth: int = 4) -> int:
    """A CRC of some of a batch's values. It leaves out what is on a GPU, and floats, which may be times."""
    kind = type(batch)
    if kind is list and set(map(type, batch)) == {int}:  # a batch's indices, at every step
        return zlib.crc32(repr(batch[:_MOST_PARTS]).encode(), start)
    if issubclass(kind, torch.Tensor):
        readable = batch.device.type == "cpu" and not batch.requires_grad and is_dense(batch)
        return sampled(batch, zlib.crc32(repr(tuple(batch.shape)).encode(), start)) if readable else start
    if issubclass(kind, np.ndarray):
        return start if batch.dtype.hasobject else zlib.crc32(batch.flat[:: (batch.size // 256) | 1].tobytes(), start)
    if issubclass(kind, numbers.Integral | str | bytes):
        return zlib.crc32(ascii(batch[:1024] if isinstance(batch, str | bytes) else int(batch)).encode(), start)
    if depth and issubclass(kind, Mapping | list | tuple):
        for part in islice(batch.values() if isinstance(batch, Mapping) else batch, _MOST_PARTS):
            start = fingerprint(part, start, depth - 1)
    return start
