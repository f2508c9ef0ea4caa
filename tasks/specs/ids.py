"""A row's id, which names its file on any store."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

LONGEST_ID = 200
"""In bytes of UTF-8. Disks allow 255 for a name, and `repeat` and `grid` add to it."""


def clean_id(value: Any) -> str:
    """Raises ValueError. macOS writes an accent as two characters, and both spellings are one id."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)  # pandas makes floats of a column that has an empty cell
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"the id {str(value)[:40]} is neither text nor a whole number. Put it in quotes")
    text = unicodedata.normalize("NFC", str(value))
    if re.search(r"^\.|[/\\\0-\x1f\x7f\ud800-\udfff]", text) or len(text.encode()) > LONGEST_ID:
        raise ValueError(
            f"the id {text[:60]!r} cannot be a file name. Use up to {LONGEST_ID} bytes, with no slash, "
            "no control character and no dot at the start"
        )
    return text


def number_as_id(number: int) -> str:
    return f"{number:05d}"


class Ids:
    """Those of the rows so far. Two that differ only in letter case would be one file on macOS and Windows."""

    def __init__(self, unit: str) -> None:
        self._unit, self._places = unit, dict[str, int]()

    def add(self, row: Mapping[str, Any], place: int) -> None:
        name = row.get("id") or number_as_id(len(self._places))
        if (first := self._places.get(name.casefold())) is not None:
            raise ValueError(f'the id "{name}" is used in {self._unit} {first} too. Give each row its own')
        self._places[name.casefold()] = place
