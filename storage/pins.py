"""Pins exempt a checkpoint from retention.

A pinner writes its pin and then looks for marks. A collector writes its mark and then looks for pins. So at least
one of them sees the other.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from stepsafe.storage.errors import BadInput, CorruptCheckpoint, StoreError, StoreUnavailable
from stepsafe.storage.format.history import Entry, Position, position_of
from stepsafe.storage.format.sealed import read_sealed, seal
from stepsafe.storage.processes import known_dead, this_process
from stepsafe.storage.stream import Stream

if TYPE_CHECKING:
    from stepsafe.storage.store import CheckpointStore

_PIN, _MARK = "pin", "drop"
_HELD = "held-"


def pin(stream: Stream, entry: Entry, label: str = "") -> str:
    """Pin a checkpoint, and return the pin's path."""
    path = _place(stream, entry, _PIN, label)
    if entry.position in _placed(stream, _MARK) or entry not in stream.listing().entries:
        stream.files.delete(path)
        raise BadInput(f"Step {entry.step} of {stream.label} has just been collected. Choose a later step.")
    return path


def unpin(stream: Stream, entry: Entry) -> int:
    """Remove every holder's pin, and count them."""
    paths = _placed(stream, _PIN).get(entry.position, [])
    stream.files.delete_all(paths)
    return len(paths)


@contextlib.contextmanager
def pinned(store: CheckpointStore, entry: Entry, holder: str = "reader") -> Iterator[None]:
    """Hold a checkpoint while reading it. A store that may only be read is read without a pin."""
    stream, path = store.stream(), None
    try:
        path = pin(stream, entry, f"{_HELD}{holder}-")
    except StoreUnavailable:
        raise
    except StoreError:
        pass
    try:
        yield
    finally:
        if path is not None:
            stream.files.delete(path)


def lasting_pins(stream: Stream) -> list[str]:
    """The names of the pins that stay until someone removes them, unlike a reader's."""
    return [name for name in stream.files.list(stream.pins) if name.endswith(f".{_PIN}") and f".{_HELD}" not in name]


def release_holds(stream: Stream, holder: str) -> None:
    """Remove what earlier readers of this kind left, wherever they ran."""
    names = (name for name in stream.files.list(stream.pins) if f".{_HELD}{holder}-" in name)
    stream.files.delete_all(f"{stream.pins}/{name}" for name in names)


def pinned_positions(stream: Stream) -> set[Position]:
    return set(_placed(stream, _PIN))


def drop_unpinned(stream: Stream, entries: Sequence[Entry]) -> list[Entry]:
    """Delete the manifests that nobody has pinned, and return their entries."""
    held = pinned_positions(stream) if entries else set()
    marks = {entry: _place(stream, entry, _MARK) for entry in entries if entry.position not in held}
    if not marks:
        return []
    held = pinned_positions(stream)
    dropped = [entry for entry in marks if entry.position not in held]
    stream.files.delete_all(map(stream.manifest_path, dropped))
    # After a power cut, a manifest must not come back without its files.
    stream.files.sync(stream.manifests)
    stream.files.delete_all(marks.values())
    return dropped


def stale_marks(stream: Stream) -> list[str]:
    """The marks of killed collectors, on manifests that are gone."""
    marks = _placed(stream, _MARK)
    present = {entry.position for entry in stream.listing().entries} if marks else set()
    return [path for position, paths in marks.items() if position not in present for path in paths]


def abandoned_holds(stream: Stream) -> list[str]:
    """The pins of readers that are known to have died. One from another machine stays until it is unpinned."""
    abandoned = []
    for path in itertools.chain.from_iterable(_placed(stream, _PIN).values()):
        with contextlib.suppress(FileNotFoundError, CorruptCheckpoint):
            if f".{_HELD}" in path.rpartition("/")[2] and known_dead(read_sealed(stream.files, path)):
                abandoned.append(path)
    return abandoned


def _place(stream: Stream, entry: Entry, kind: str, label: str = "") -> str:
    """Each holder has a file of its own, so that none can take back another's."""
    path = f"{stream.pins}/{entry.position.name}.{label}{os.urandom(8).hex()}.{kind}"
    stream.files.publish(path, seal(this_process()))
    return path


def _placed(stream: Stream, kind: str) -> dict[Position, list[str]]:
    found: dict[Position, list[str]] = {}
    for name in stream.files.list(stream.pins):
        if name.endswith(f".{kind}") and (position := position_of(name)):
            found.setdefault(position, []).append(f"{stream.pins}/{name}")
    return found
