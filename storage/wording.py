"""Pieces of messages."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from itertools import islice

_MOST_SHOWN = 10


def some(names: Collection[object]) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(str(name) for name in islice(names, _MOST_SHOWN))
    return shown if len(names) <= _MOST_SHOWN else f"{shown} and {len(names) - _MOST_SHOWN} more"


def some_lines(lines: Collection[object]) -> str:
    """Like `some`, with each on an indented line of its own."""
    more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
    return "".join(f"\n  {line}" for line in [*islice(lines, _MOST_SHOWN), *more])


def titled_lines(groups: Mapping[str, Collection[object]]) -> str:
    """An indented line for each group that has names. Empty if none has."""
    return some_lines([f"{title}: {some(names)}" for title, names in groups.items() if names])


def dotted(path: tuple[object, ...]) -> str:
    return ".".join(str(part) for part in path)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, to append to a message; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
