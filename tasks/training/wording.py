"""Pieces of messages."""

from collections.abc import Collection
from itertools import islice

_SHOWN = 8


def some(names: Collection[object]) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(str(name) for name in islice(names, _SHOWN))
    return shown if len(names) <= _SHOWN else f"{shown} and {len(names) - _SHOWN} more"


def dotted(path: tuple[object, ...]) -> str:
    return ".".join(str(part) for part in path)
