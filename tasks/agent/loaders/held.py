"""Iterators that a program holds in a variable, and draws from with `next`."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from ..state.graph import Node
from ..state.reach import fields_to_keep
from ..state.variables import assign, globals_behind, read
from .cursors import Cursor, drawing
from .passes import Pass, WayBack, pass_of

# By id, with the iterator itself, since most cannot be referred to weakly.
_cursors: dict[int, tuple[Any, Cursor]] = {}
_REFERENCES_OF_OURS = 2


def draw(iterator: Any, training: bool) -> Any:
    """`next(iterator)`. A loader's own iterator knows its place, and a program's own class has it in its fields."""
    if id(iterator) not in _cursors:
        if drawing or pass_of(iterator) or fields_to_keep(type(iterator)) or not hasattr(type(iterator), "__next__"):
            return next(iterator)
        forget_dropped()
        _cursors[id(iterator)] = iterator, Cursor(_variables_in(iterator))
    cursor = _cursors[id(iterator)][1]
    cursor.trains |= training
    return cursor.draw(partial(next, iterator))


def forget_dropped() -> None:
    """An iterator that the program has dropped must be freed, or its loader workers would live on."""
    for key in [key for key, entry in _cursors.items() if sys.getrefcount(entry[0]) <= _REFERENCES_OF_OURS]:
        del _cursors[key]


def _variables_in(iterator: Any) -> dict[str, Any]:
    frame = iterator.gi_frame if type(iterator) is types.GeneratorType else None
    return read(frame) | globals_behind([iterator]) if frame else {}


class Places:
    """Says where each iterator stands that a snapshot meets. `in_use` gains the passes that this covers."""

    def __init__(self, in_use: Collection[Pass]) -> None:
        self.in_use = set(in_use)

    def __call__(self, iterator: Any, refer_to: Callable[[Any], Any]) -> Node | None:
        if (source := pass_of(iterator)) and source not in self.in_use:
            self.in_use.add(source)
            return {"pass": source.record(), "source": refer_to(source.original())}
        if id(iterator) in _cursors and (cursor := _cursors[id(iterator)][1]).trains:
            self.in_use.update(cursor.passes)
            is_of_iterable = getattr(iterator, "__name__", None) == "__iter__"
            return {
                "cursor": cursor.record(),
                "source": refer_to(_variables_in(iterator).get("self") if is_of_iterable else None),
            }
        return None


def bring_back(node: Mapping[str, Any], live: Any, source: Any, way: WayBack) -> tuple[Any, list[Pass]]:
    """A node's iterator at its place, and the passes that it uses. `source` is what it was made from, if known."""
    iterator = live if source is None or ("pass" in node and live is not None) else iter(source)
    if iterator is None:
        way.differs(
            f"{node['path']} is an iterator that the program has not made again by the start of its loop", False
        )
        return None, []
    if "pass" in node:
        own = pass_of(iterator)
        assert own is not None
        own.go_back(iterator, node["pass"], way)
        return iterator, [own]
    if id(iterator) not in _cursors:
        cursor, assigned = Cursor.as_it_began(node["cursor"], _variables_in(iterator))
        if assigned and (frame := getattr(iterator, "gi_frame", None)):
            assign(frame, assigned)
        _cursors[id(iterator)] = iterator, cursor
    cursor = _cursors[id(iterator)][1]
    with cursor.going_back(node["cursor"], way):
        while cursor.count < node["cursor"]["count"]:
            cursor.draw(partial(next, iterator))
    return iterator, cursor.passes
