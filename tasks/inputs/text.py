"""Text files as people save them: any common encoding and line ending, as lines, JSON lines or a table."""

from __future__ import annotations

import csv
import io
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import chardet

from stepsafe.storage.errors import some

logger = logging.getLogger(__name__)

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_CODE_PAGES = {"cp1252": "Windows-1252 (Western)", "cp1251": "Windows-1251 (Cyrillic)"}
_HEADER_WITHIN_LINES = 20
_NO_DELIMITER = "\x1f"

Rows = Iterator[tuple[int, dict[str, Any]]]


class LineProblem(Exception):
    def __init__(self, line: int, text: str, unit: str = "line") -> None:
        super().__init__(f"{unit} {line}: {text}.")


class Decoded(NamedTuple):
    text: str
    encoding: str


def decode(data: bytes) -> Decoded:
    """Returns the text with plain line endings, and without byte order marks or DOS's end-of-file mark."""
    encodings = [*_UNICODE, *_CODE_PAGES]
    found = chardet.detect(
        data.rstrip(b"\x1a"), max_bytes=len(data) + 1, include_encodings=encodings, compat_names=False
    )
    if (encoding := found["encoding"]) is None:
        raise LineProblem(1, "this is not text. Save the file as UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LineProblem(line, "the text's encoding is mixed or unknown. Save the file as UTF-8") from None
    # Files joined with `cat` have a byte order mark at each joint.
    text = re.sub(r"(?m)^\ufeff+", "", re.sub(r"(?<!\r)\r+\n|\r", "\n", text)).removesuffix("\x1a")
    if "\0" in text:
        raise LineProblem(text.count("\n", 0, text.index("\0")) + 1, "this is not text. Save the file as UTF-8")
    return Decoded(text, encoding)


def warn_unless_unicode(encodings: Mapping[str, str]) -> None:
    """Takes each file's encoding. A code page is only ever a guess, so the user must hear which one was used."""
    for encoding, name in _CODE_PAGES.items():
        if files := [file for file, found in encodings.items() if found == encoding]:
            logger.warning("Not Unicode, so read as %s: %s. If that is wrong, save as UTF-8.", name, some(files))


def as_western(text: str) -> str:
    """Returns Windows-1251 text garbled as release 0.1 read it, which its half-done jobs still need."""
    return text.encode("cp1251", "backslashreplace").decode("cp1252", "replace")


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(io.StringIO(text), 1) if line.strip())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return values


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)
_BETWEEN_ENTRIES = re.compile(r"\s*(,|\]\s*\Z|)\s*")


def json_lines(text: str, example: str = '{"prompt": "..."}') -> Rows:
    advice = f"one {example} on each line"
    for number, line in filled_lines(text):
        try:
            row = _JSON.decode(line.strip())
        except (ValueError, RecursionError) as error:
            raise _not_json(number, error, advice) from None
        yield number, _json_row(number, row, advice)


def json_list(text: str) -> Rows:
    """Entry by entry, so that each has its line. JSON lines are often saved as .json, and are read as such."""
    if not (opening := re.match(r"\s*\[\s*", text)):
        yield from json_lines(text)
        return
    advice, position, counted, line = 'a list such as ["a fox", {"prompt": "an owl"}]', opening.end(), 0, 1
    while True:
        line, counted = line + text.count("\n", counted, position), position
        if text.startswith("]", position) and not text[position + 1 :].strip():
            return
        try:
            row, end = _JSON.raw_decode(text, position)
            if not (gap := _BETWEEN_ENTRIES.match(text, end)) or not gap[1]:
                raise json.JSONDecodeError("Expecting a comma, or the end of the list", text, end)
        except (ValueError, RecursionError) as error:
            raise _not_json(getattr(error, "lineno", line), error, advice) from None
        yield line, _json_row(line, row, advice)
        if gap[1] != ",":
            return
        position = gap.end()


def _not_json(line: int, error: Exception, advice: str) -> LineProblem:
    why = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
    return LineProblem(line, f"not valid JSON ({why}). Write {advice}")


def _json_row(line: int, row: Any, advice: str) -> dict[str, Any]:
    if not isinstance(row, dict | str) or not row:
        raise LineProblem(line, f"write {advice}")
    return row if isinstance(row, dict) else {"prompt": row}


class Table(NamedTuple):
    header_line: int
    delimiter: str
    headings: list[str]
    records: list[tuple[int, list[str]]]
    """The line and cells of each record, leaving out empty ones and repeats of the header."""


def read_table(text: str, rank: Callable[[list[str], bool], Any], needed: str) -> Table:
    """Finds the header and the delimiter by trying each of the first lines with each delimiter.

    `rank(cells, is_first_line)` is None for what cannot be the header. The highest rank wins, then the earliest line.
    A table with one column has no delimiter, so its commas need no quotes.
    """
    lines = list(islice(filled_lines(text), _HEADER_WITHIN_LINES))
    candidates = []
    for number, line in lines:
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if (score := rank(cells, number == lines[0][0])) is not None:
                candidates.append(((score, -number, len(cells) > 1), number, delimiter))
    if not candidates:
        raise LineProblem(lines[0][0] if lines else 1, f"there is no header with {needed}")
    _, number, delimiter = max(candidates, key=lambda candidate: candidate[0])
    records = _records(islice(io.StringIO(text), number - 1, None), number, delimiter)
    headings = next(records)[1]
    return Table(number, delimiter, headings, [each for each in records if any(each[1]) and each[1] != headings])


def _records(lines: Iterator[str], first_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each record with the line on which it starts."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = first_line
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = first_line + reader.line_num
    except csv.Error:
        raise LineProblem(
            number, 'a quote that opens here does not close at the end of its cell. Inside quotes, write " as ""'
        ) from None
