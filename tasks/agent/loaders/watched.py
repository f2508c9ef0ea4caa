"""The side of a program's DataLoader that reads: each batch comes back with the generators that reading it moved."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import _DatasetKind
from torch.utils.data._utils.pin_memory import pin_memory

from ..carried import Attributes, Path, find, generator_paths
from ..generators import States, changed, host_generators, set_states, states_of

_LARGEST_WATCHED = 1 << 16


class OwnGenerators:
    """Call it for the generators that a data set and its `collate_fn`, or a sampler, hold."""

    def __init__(self, root: Any, skip: Any = None) -> None:
        self._root, self._skip = root, skip
        self._paths: list[Path] = []
        self._looks = 0

    def __call__(self) -> dict[str, Any]:
        if self._looks < 2:  # some are made at the first read
            self._paths, self._looks = generator_paths(self._root, self._skip), self._looks + 1
        found = ((repr(path), find(self._root, path)) for path in self._paths)
        return {name: generator for name, generator in found if generator is not None}


@dataclass
class Delivery:
    batch: Any
    worker: int
    states: States
    drifting: str | None = None
    """An attribute of a persistent worker's data set that has changed."""

    def pin_memory(self) -> Delivery:
        return replace(self, batch=pin_memory(self.batch))


class WorkerStart:
    """Takes the place of a loader's `worker_init_fn`. `states` has those that each worker goes on from."""

    def __init__(self, theirs: Callable[[int], None] | None, states: Mapping[str, States], persistent: bool) -> None:
        self._theirs, self._states, self._persistent = theirs, states, persistent

    def __call__(self, worker: int) -> None:
        if self._theirs is not None:
            self._theirs(worker)
        self._worker, self._pending = worker, self._states.get(str(worker))
        self._reported: States | None = None
        self._data: Any = None
        self._create: Any = _DatasetKind.create_fetcher
        kinds: Any = _DatasetKind
        kinds.create_fetcher = staticmethod(self._create_fetcher)  # only this worker's process is changed

    def _create_fetcher(self, kind: Any, data: Any, auto_collation: bool, collate: Any, drop_last: bool) -> Any:
        if self._data is None:
            self._data, self._own = data, OwnGenerators({"data": data, "collate": collate})
            self._attributes = Attributes({"data": data}, _LARGEST_WATCHED) if self._persistent else None
        elif data is not self._data:  # a loader inside the data set
            return self._create(kind, data, auto_collation, collate, drop_last)
        set_states(self._generators(), self._pending or {})
        self._reported = self._reported or states_of(self._generators())
        self._fetcher, self._fetches = self._create(kind, data, auto_collation, collate, drop_last), 0
        return self

    def _generators(self) -> dict[str, Any]:
        return self._own() | host_generators()

    def fetch(self, indices: Any) -> Delivery:
        self._pending = None
        batch, now = self._fetcher.fetch(indices), states_of(self._generators())
        moved = {name: now[name] for name in changed(self._reported or {}, now)}
        self._reported, self._fetches = now, self._fetches + 1
        drifted = self._attributes.capture() if self._attributes and self._fetches == 1 else ()
        return Delivery(batch, self._worker, moved, next((".".join(map(str, path[1:])) for path in drifted), None))
