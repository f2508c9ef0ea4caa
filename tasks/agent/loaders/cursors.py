"""The place of any iterator that a loop draws from, be it a loader, a wrapper around several, or a generator.

Going back makes the iterator again and draws from it as often as before. Loaders below it skip their reading.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from ..state.origin import Origin, put_back
from .passes import READ_AGAIN, Pass, WayBack, describe
from .tapes import Tape, fingerprint

T = TypeVar("T")

_DRAWS_BEFORE_A_STEP = 256

drawing: list[Cursor] = []
"""The cursor whose iterator is running now, if there is one."""


@dataclass
class _Leg:
    """The part of one pass that a cursor has drawn."""

    source: Pass | None
    began_at: int
    taken: int = 0
    last_draw: int = 0
    taken_in_last_draw: int = 0


class Cursor:
    """`variables` are what the iterator is made from. Make the cursor before the iterator."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        origin = Origin(variables)
        self.count = 0
        self.trains = False
        """Until it is set, only the first draws are recorded. Most loops never train."""
        self._origin, self._generators = origin.record, origin.generators
        self._tape = Tape(self._generators.copy)
        self._last: int | None = None
        self._legs: list[_Leg] = []
        self._open: dict[Pass, int] = {}
        self._replay: _Replay | None = None

    @property
    def reads_loader(self) -> bool:
        return bool(self._legs)

    @property
    def passes(self) -> list[Pass]:
        return list(self._open)

    def draw(self, advance: Callable[[], T]) -> T:
        if drawing:
            return advance()
        if not (self.trains or self._legs or self.count < _DRAWS_BEFORE_A_STEP):
            return self.draw_unrecorded(advance)
        drawing.append(self)
        try:
            item = self._tape.run(self.count, advance)
        finally:
            drawing.pop()
            self._drop_finished_passes()
        self.count += 1
        if self._replay is None or self.count == self._replay.record["count"]:
            self._last = fingerprint(item)
        return item

    def draw_unrecorded(self, advance: Callable[[], T]) -> T:
        """For an iterator that draws no random number, such as a list's."""
        self.count, self._last = self.count + 1, None
        return advance()

    def _drop_finished_passes(self) -> None:
        """Of a pass that is over only the length is kept, since an endless generator goes through many."""
        for source, index in list(self._open.items()):
            leg, data = self._legs[index], source.loader.dataset
            if leg.last_draw + READ_AGAIN <= self.count:
                followed = sum(later > index and other.loader.dataset is data for other, later in self._open.items())
                if source.ended or followed > 1:
                    leg.source = None
                    del self._open[source]

    def next_batch(self, source: Pass, iterator: Any) -> Any:
        """A loader's iterator calls this in place of its `__next__`, while this cursor draws."""
        if source not in self._open:
            self._open[source] = len(self._legs)
            self._legs.append(_Leg(source, source.yielded))
        index = self._open[source]
        leg = self._legs[index]
        leg.taken_in_last_draw = 1 + leg.taken_in_last_draw * (leg.last_draw == self.count)
        leg.last_draw = self.count
        source.read_in_bulk |= leg.taken_in_last_draw > READ_AGAIN
        batch = self._replay.next_batch(index, leg, source, iterator) if self._replay else source.next_batch(iterator)
        leg.taken += 1
        return batch

    def record(self) -> dict[str, Any]:
        legs = [[leg.began_at, leg.taken, leg.source and leg.source.record()] for leg in self._legs]
        return {
            "count": self.count,
            "last": self._last,
            "origin": self._origin,
            "tape": self._tape.record(),
            "legs": legs,
        }

    @staticmethod
    def as_it_began(record: Mapping[str, Any], variables: Mapping[str, Any]) -> tuple[Cursor, dict[str, Any]]:
        """A cursor that has not drawn yet, and the variables to assign before its iterator is made."""
        assigned = put_back(record["origin"], variables)
        return Cursor({**variables, **assigned}), assigned

    @contextmanager
    def going_back(self, record: Mapping[str, Any], way: WayBack, checks_item: bool = True) -> Iterator[None]:
        """Inside, draw until `count` is as recorded."""
        self._tape.load(record["tape"])
        self.trains, self._replay = True, _Replay(record, way)
        with suppress(StopIteration):
            yield
        self._replay = None
        for leg, (began_at, _, recorded) in zip(self._legs, record["legs"], strict=False):
            leg.began_at = began_at
            if recorded and leg.source:
                leg.source.check(recorded, way)
        if (self.count, len(self._legs)) != (record["count"], len(record["legs"])):
            way.differs(f"the data gave {self.count} batches, where it had given {record['count']}", self.reads_loader)
        elif checks_item and record["last"] not in (None, self._last):
            way.differs(f"item {self.count} of the loop is not the one that was drawn then", self.reads_loader)


class _Replay:
    def __init__(self, record: Mapping[str, Any], way: WayBack) -> None:
        self.record, self._way = record, way
        self._restarted: set[int] = set()
        self._samples: dict[str, Callable[[], Any]] = {}

    def next_batch(self, index: int, leg: _Leg, source: Pass, iterator: Any) -> Any:
        if index >= len(self.record["legs"]):
            return source.next_batch(iterator)
        began_at, taken, recorded = self.record["legs"][index]
        if recorded and index not in self._restarted:
            self._restarted.add(index)
            source.restart(iterator, recorded, began_at + leg.taken, self._way)
        # A wrapper may keep its first pass for good, as `itertools.cycle` does.
        if recorded or (index == 0 and not self._way.skips):
            return source.next_batch(iterator)
        if leg.taken >= taken:
            source.ended = True
            raise StopIteration
        if (name := describe(source.loader)) not in self._samples:
            self._samples[name] = self._way.stand_in_like(source.sample())
        return self._samples[name]()
