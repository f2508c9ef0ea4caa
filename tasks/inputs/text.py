"""Text files as people save them: any common encoding and line ending, as lines, JSON lines or a table."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

_BYTE_ORDER_MARKS = [
    *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
]

Rows = Iterator[tuple[int, dict[str, Any]]]


class LineProblem(Exception):
    def __init__(self, line: int, text: str) -> None:
        super().__init__(f"line {line}: {text}.")


def decode(data: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    if encoding is None and data[:200].count(0) * 3 > len(data[:200]):
        encoding = "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        # Windows-1252 would turn the UTF-8 in a mixed file into nonsense, and say nothing.
        mixed = encoding is not None or not data.decode("utf-8", "ignore").isascii()
        if mixed or "\N{REPLACEMENT CHARACTER}" in (text := data.decode("cp1252", "replace")):
            line = data.count(b"\n", 0, error.start) + 1
            raise LineProblem(line, "the text's encoding is mixed or unknown. Save the file as UTF-8") from None
    # Files joined with `cat` have a byte order mark at each joint.
    text = re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text)).removesuffix("\x1a")
    if "\0" in text:
        raise LineProblem(text.count("\n", 0, text.index("\0")) + 1, "this is not text. Save the file as UTF-8")
    return text


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(io.StringIO(text), 1) if line.strip())


def json_lines(text: str, example: str = '{"prompt": "..."}') -> Rows:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            raise ValueError("a key is given twice")
        return values

    decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
    for number, line in filled_lines(text):
        try:
            row = decoder.decode(line.strip())
        except (ValueError, RecursionError) as error:
            why = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
            raise LineProblem(number, f"not valid JSON ({why}). Write one {example} on each line") from None
        if not isinstance(row, dict | str) or not row:
            raise LineProblem(number, f"write one {example} on each line")
        yield number, row if isinstance(row, dict) else {"prompt": row}


def csv_records(lines: Iterator[str], first_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line on which it starts."""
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
