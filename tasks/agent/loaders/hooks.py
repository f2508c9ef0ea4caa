"""Has every DataLoader of a program record its passes, and keeps the loaders that no loop is drawing from."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter,
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from ..patching import around, missing
from . import cursors
from .passes import Pass, WayBack, describe, iterators, merged, pass_of, shut_down
from .watched import Delivery

Record = dict[str, Any]

UNSEEN = object()
"""Stands for a loader that only a closed object holds."""

_IN_WORKERS = ("_reset", "_next_index", "_get_data", "_shutdown_workers")

# What was recorded of persistent workers that this process has not started yet.
_sleeping: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()
_sleeping_unseen: list[Record] = []  # of loaders that no walk reaches, which are known by their description


class Reads:
    """What the loaders have done since the last step."""

    checksum = 0
    """Of the last batch that was read."""
    doubts: dict[str, str] = {}  # noqa: RUF012  (there is one per process)


def missing_hooks() -> list[str]:
    return missing(_MultiProcessingDataLoaderIter, _IN_WORKERS)


def install() -> None:
    for kind in (_SingleProcessDataLoaderIter, _MultiProcessingDataLoaderIter):
        around(kind, "__init__")(_open)
    around(_MultiProcessingDataLoaderIter, "_reset")(_reopen)
    around(_MultiProcessingDataLoaderIter, "_get_data")(_arrival)
    around(_BaseDataLoaderIter, "_next_index")(_next_indices)
    around(_BaseDataLoaderIter, "__next__")(_next_batch)


def _open(theirs: Any, iterator: Any, loader: Any) -> None:
    if get_worker_info() or type(iterator) not in (_SingleProcessDataLoaderIter, _MultiProcessingDataLoaderIter):
        theirs(iterator, loader)
    elif loader.persistent_workers and (record := _sleeping.pop(loader, None) or _take(_sleeping_unseen, loader)):
        Pass(loader).open_idle(iterator, record["birth"], record["workers"])
        iterator._reset(loader)
    else:
        Pass(loader).open(iterator)


def _take(records: list[Record], loader: Any) -> Record | None:
    index = next((index for index, record in enumerate(records) if record["loader"] == describe(loader)), None)
    return None if index is None else records.pop(index)


def _reopen(theirs: Any, iterator: Any, loader: Any, first_iter: bool = False) -> None:
    if first_iter or (earlier := pass_of(iterator)) is None:
        theirs(iterator, loader, first_iter)
    else:
        iterator._stepsafe_drained.clear()
        Pass(loader, earlier).reopen(iterator)


def _arrival(theirs: Any, iterator: Any, ahead: bool = False) -> Any:
    if (source := pass_of(iterator)) is None:
        return theirs(iterator)
    if iterator._stepsafe_drained and not ahead:
        return iterator._stepsafe_drained.popleft()
    arrival = theirs(iterator)
    if isinstance(arrival[1], Delivery):
        source.arrived = merged(source.arrived, arrival[1])
    return arrival


def _next_indices(theirs: Any, iterator: Any) -> Any:
    source = pass_of(iterator)
    return theirs(iterator) if source is None else source.next_indices(iterator, partial(theirs, iterator))


def _next_batch(theirs: Any, iterator: Any) -> Any:
    if (source := pass_of(iterator)) is None:
        return theirs(iterator)
    if threading.current_thread() is not threading.main_thread():
        Reads.doubts[f"The loader over {describe(source.loader)}"] = "is read by a thread, whose place cannot be stored"
        return source.next_batch(iterator)
    batch = cursors.drawing[0].next_batch(source, iterator) if cursors.drawing else source.next_batch(iterator)
    Reads.checksum = source.checksum
    if source.drifting:
        Reads.doubts[f"The data set's {source.drifting}"] = (
            "changes inside persistent loader workers. If batches depend on it, only the first epoch can be resumed: "
            "turn persistent_workers off"
        )
    return batch


def resting(in_use: Collection[Pass]) -> tuple[Record, list[Any]]:
    """A record of the passes that have not been drawn from, and of idle persistent workers, such as evaluation's.

    Those workers' generators go on from one pass to the next. Also returns each one's loader.
    """
    waiting, idle = [], [*_sleeping.items(), *((None, record) for record in _sleeping_unseen)]
    for iterator in list(iterators):
        source = pass_of(iterator)
        if source is None or source in in_use or getattr(iterator, "_shutdown", False):
            continue
        if source.is_waiting:
            waiting.append(source.record())
        elif source.loader.persistent_workers:
            _drain(iterator, source)
            record = {"loader": describe(source.loader), "birth": source.birth or source.origin}
            idle.append((source.original(), record | {"workers": source.arrived}))
    return {"waiting": waiting, "idle": [record for _, record in idle]}, [loader for loader, _ in idle]


def _drain(iterator: Any, source: Pass) -> None:
    """Batches that were read ahead and then dropped have moved the workers' generators too."""
    while not source.is_stream and len(iterator._stepsafe_drained) < iterator._tasks_outstanding:
        iterator._stepsafe_drained.append(iterator._get_data(ahead=True))


def wake(record: Mapping[str, Any], loaders: Sequence[Any], in_use: Collection[Pass], way: WayBack) -> None:
    """Undo `resting`. `loaders` has the live loader of each idle record, or UNSEEN.

    It has None for one that the loop had made. Any loader that the loop makes next is a new one, with new workers.
    """
    forget_sleeping()
    for loader, idle in zip(loaders, record["idle"], strict=True):
        if loader is UNSEEN:
            _sleeping_unseen.append(idle)
        elif isinstance(loader, DataLoader):
            _sleeping[loader] = idle
    waiting = list(record["waiting"])
    for iterator in list(iterators):
        source = pass_of(iterator)
        if source is None or source in in_use or getattr(iterator, "_shutdown", False):
            continue
        if source.is_waiting and (found := _take(waiting, source.loader)):
            source.go_back(iterator, found, way)
        elif source.loader.persistent_workers and (found := _asleep(source)):
            shut_down(iterator)
            source.open_idle(iterator, found["birth"], found["workers"])


def _asleep(source: Pass) -> Record | None:
    with suppress(KeyError, TypeError):  # TypeError: the loader is gone
        return _sleeping.pop(source.original())
    return _take(_sleeping_unseen, source.loader)


def forget_sleeping() -> None:
    _sleeping.clear()
    _sleeping_unseen.clear()
