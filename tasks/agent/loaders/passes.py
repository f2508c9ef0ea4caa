"""One pass of a program's DataLoader, from `iter()` on. It is recorded as it runs, and can be brought back.

Going back draws the sampler's indices again and reads only the last two batches: wrappers such as Accelerate's read
one ahead, and the checksums of the two test the resume. A stream has no indices, so it is read again from its start.
"""

from __future__ import annotations

import collections
import copy
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from ..generators import States
from ..state.origin import Origin, put_back
from .tapes import MOST_ENTRIES, Tape, fingerprint
from .watched import Delivery, OwnGenerators, WorkerStart

READ_AGAIN = 2

Workers = dict[str, States]
"""By loader worker, the generators that it has moved."""

# As torch wrote them, before `hooks.py` puts ours in their place.
_INIT: dict[type, Any] = {
    kind: kind.__init__ for kind in (_SingleProcessDataLoaderIter, _MultiProcessingDataLoaderIter)
}
_RESET: Any = getattr(_MultiProcessingDataLoaderIter, "_reset", None)
_NEXT: Any = _BaseDataLoaderIter.__next__

iterators: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
"""Every live iterator of a loader, oldest first."""


def describe(loader: Any) -> str:
    """What tells a program's loaders apart, and must be the same after a resume."""
    data = loader.dataset
    size = "" if isinstance(data, IterableDataset) or not hasattr(data, "__len__") else f" of {len(data)} samples"
    return f"{type(data).__name__}{size}, by {type(loader.sampler).__name__}, in {loader.num_workers} workers"


class Pass:
    """`earlier` is the pass before this one, if both use the same persistent workers."""

    def __init__(self, loader: Any, earlier: Pass | None = None) -> None:
        # A copy, since a loader holds its persistent iterator, and a circle would keep the workers alive.
        self.loader = copy.copy(loader)
        self.loader._iterator = None
        self.original: weakref.ref[Any] = earlier.original if earlier else weakref.ref(loader)
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.yielded = self.sent = 0
        self.ended = self.read_in_bulk = False
        self.drifting: str | None = None
        self.arrived: Workers = earlier.arrived if earlier else {}
        """Also of the batches that were read ahead."""
        self.origin = Origin(self._sources()).record
        self.birth: Any = earlier and (earlier.birth or earlier.origin)
        """The origin of the pass that started the workers, if that is an earlier one."""
        self._workers: Workers = {}
        self._first_workers: Workers = {}
        self._latest: collections.deque[tuple[Workers, int]] = collections.deque(maxlen=READ_AGAIN)
        self._order = self._skipped = self._read = 0
        self._muted = False
        self._stand_in: Callable[[], Any] | None = None
        self._ahead: list[Any] = []
        samplers = {"sampler": loader._index_sampler, "generator": loader.generator}
        self._indices = Tape(OwnGenerators(samplers, skip=loader.dataset))
        data = {"data": loader.dataset, "collate": loader.collate_fn}
        self._reads = Tape(OwnGenerators(data), None if self.is_stream else MOST_ENTRIES)

    def _sources(self) -> dict[str, Any]:
        loader = self.loader
        return {
            "sampler": loader._index_sampler,
            "generator": loader.generator,
            "data": loader.dataset,
            "collate": loader.collate_fn,
        }

    @property
    def is_waiting(self) -> bool:
        """Whether it has begun, and nothing has drawn from it."""
        return not (self.yielded or self.ended)

    def open(self, iterator: Any, workers: Workers | None = None) -> None:
        """Do what torch's constructor does, with workers that report their generators."""
        iterator._stepsafe_pass, iterator._stepsafe_drained = self, collections.deque()
        iterators[iterator] = None
        loader = copy.copy(self.loader)
        loader.worker_init_fn = WorkerStart(loader.worker_init_fn, workers or {}, loader.persistent_workers)
        self.arrived = dict(workers or {})
        _INIT[type(iterator)](iterator, loader)

    def reopen(self, iterator: Any) -> None:
        """Do what torch does to begin a pass on workers that are running already."""
        iterator._stepsafe_pass = self
        _RESET(iterator, self.loader)
        self._workers = self._first_workers = self.arrived

    def open_idle(self, iterator: Any, birth: Any, workers: Workers) -> None:
        """Start persistent workers as they once were, give them nothing to read, and change nothing else."""
        now = Origin(self._sources()).record
        put_back(birth, self._sources())
        self.birth, self._muted = birth, True
        self.open(iterator, workers)
        self._muted, self.ended = False, True
        put_back(now, self._sources())

    def next_indices(self, iterator: Any, theirs: Callable[[], Any]) -> Any:
        if self._muted:
            raise StopIteration
        if self.is_stream:
            return theirs()
        self._skip_indices(iterator)
        return self._draw_indices(theirs)

    def _skip_indices(self, iterator: Any) -> None:
        while self.sent < self._skipped:
            self._draw_indices(iterator._sampler_iter.__next__)
            if self.loader.num_workers:
                next(iterator._worker_queue_idx_cycle)  # each batch must go to the worker that it went to before

    def _draw_indices(self, theirs: Callable[[], Any]) -> Any:
        indices = self._indices.run(self.sent, theirs)
        self.sent, self._order = self.sent + 1, fingerprint(indices, self._order)
        return indices

    def next_batch(self, iterator: Any) -> Any:
        if self.yielded < self._skipped:
            assert self._stand_in is not None
            batch = self._stand_in()
        else:
            self._stand_in = None
            batch = self._ahead.pop() if self._ahead else self._read_batch(iterator)
        self.yielded += 1
        return batch

    def _read_batch(self, iterator: Any) -> Any:
        before = self._workers
        try:
            batch = (
                _NEXT(iterator) if self.loader.num_workers else self._reads.run(self._read, partial(_NEXT, iterator))
            )
        except StopIteration:
            self.ended = True
            raise
        if isinstance(batch, Delivery):
            self._workers, self.drifting = merged(before, batch), self.drifting or batch.drifting
            batch = batch.batch
        self._read += 1
        self._latest.append((before, fingerprint(batch)))
        return batch

    @property
    def checksum(self) -> int:
        """Of the batch that was read last."""
        return self._latest[-1][1] if self._latest else 0

    def record(self) -> dict[str, Any]:
        return {
            "loader": describe(self.loader),
            "origin": self.origin,
            "birth": self.birth,
            "first_workers": self._first_workers,
            "latest": list(self._latest),
            "yielded": self.yielded,
            "ended": self.ended,
            "read_in_bulk": self.read_in_bulk,
            "order": [self.sent, self._order],
            "indices": self._indices.record(),
            "reads": self._reads.record(),
        }

    def restart(self, iterator: Any, record: Mapping[str, Any], yielded: int, way: WayBack) -> None:
        """Make this the recorded pass, with `yielded` batches handed out."""
        if record["loader"] != describe(self.loader):
            way.differs(f"the loader was over {record['loader']}, and is now over {describe(self.loader)}", False)
        skips = way.skips and not (self.is_stream or record["read_in_bulk"])
        self._skipped = self._read = max(0, record["yielded"] - READ_AGAIN) if skips else 0
        self._workers = record["latest"][0][0] if self._skipped else record["first_workers"]
        self.origin, self._first_workers = record["origin"], record["first_workers"]
        self.sent = self._order = 0
        self.read_in_bulk, self.birth = record["read_in_bulk"], None
        self._latest.clear()
        self._indices.load(record["indices"])
        self._reads.load(record["reads"])
        shut_down(iterator)
        if record["birth"]:
            self.open_idle(iterator, record["birth"], self._workers)
        put_back(self.origin, self._sources())
        self.ended = False
        if record["birth"]:
            _RESET(iterator, self.loader)
        else:
            self.open(iterator, self._workers)
        self._skip_indices(iterator)
        self.yielded, self._ahead = min(yielded, self._skipped), []
        if self.yielded < self._skipped:
            self._ahead = [self._read_batch(iterator)]
            self._stand_in = way.stand_in_like(self._ahead[0])
        while self.yielded < yielded:
            self.next_batch(iterator)

    def go_back(self, iterator: Any, record: Mapping[str, Any], way: WayBack) -> None:
        """Bring an iterator that no wrapper draws from to the recorded place."""
        with suppress(StopIteration):
            self.restart(iterator, record, record["yielded"], way)
            if record["ended"]:
                self.next_batch(iterator)
        self.check(record, way)

    def check(self, record: Mapping[str, Any], way: WayBack) -> None:
        where = f"the loader over {record['loader']}"
        if (self.yielded, [self.sent, self._order]) != (record["yielded"], record["order"]):
            way.differs(f"{where} gave another order of samples", False)
        elif [each[1] for each in self._latest] != [each[1] for each in record["latest"]]:
            way.differs(f"batch {self.yielded} of {where} is not the one that was read then", bool(self._skipped))

    def sample(self) -> Any:
        """Any one batch, from an iterator of its own."""
        iterator = object.__new__(
            _MultiProcessingDataLoaderIter if self.loader.num_workers else _SingleProcessDataLoaderIter
        )
        _INIT[type(iterator)](iterator, self.loader)
        try:
            return _NEXT(iterator)
        finally:
            shut_down(iterator)


class WayBack:
    """How one resume treats the batches that were used before its checkpoint.

    If it `skips`, they are not read, and wrappers get copies of a real batch in their place. `differs` gets what has
    not come out as recorded, and whether reading every batch might mend that. It returns only to go on inexactly.
    """

    def __init__(self, skips: bool, differs: Callable[[str, bool], None]) -> None:
        self.skips, self.differs = skips, differs
        self._tensors: list[weakref.ref[torch.Tensor]] = []

    def stand_in_like(self, batch: Any) -> Callable[[], Any]:
        model = copy.deepcopy(batch)
        self._tensors += map(weakref.ref, _tensors_in(model))
        return partial(copy.copy, model)

    def check_that_none_is_held(self) -> None:
        """A wrapper that keeps batches, as `itertools.cycle` does, would train on a stand-in later."""
        if any(reference() is not None for reference in self._tensors):
            gc.collect()
        if any(reference() is not None for reference in self._tensors):
            self.differs("something between the loader and the loop keeps earlier batches", True)


def _tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors_in(part)


def merged(workers: Workers, delivery: Delivery) -> Workers:
    worker = str(delivery.worker)
    return workers | {worker: workers.get(worker, {}) | delivery.states} if delivery.states else workers


def pass_of(iterator: Any) -> Pass | None:
    return vars(iterator).get("_stepsafe_pass") if type(iterator) in _INIT else None


def shut_down(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
