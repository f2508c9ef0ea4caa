"""Captions from metadata.jsonl or metadata.csv, or from a .txt beside each image."""

from __future__ import annotations

import csv
import io
import logging
import posixpath
import re
import unicodedata
from itertools import islice
from typing import Any

from stepsafe.storage.errors import BadInput
from stepsafe.storage.wording import some
from stepsafe.tasks.inputs.text import LineProblem, Rows, csv_records, decode, filled_lines, json_lines
from stepsafe.tasks.recipes.folder import DataFolder

logger = logging.getLogger(__name__)

_TABLES = ("metadata.jsonl", "metadata.csv")
_EXAMPLE = '{"file_name": "a.jpg", "text": "..."}'
_FILE_COLUMNS = ("filename", "file", "image", "path", "imagepath")
_TEXT_COLUMNS = ("text", "caption", "prompt")
_HEADER_WITHIN_LINES = 20


def read_captions(folder: DataFolder, images: list[str], default: str | None) -> dict[str, str]:
    """A table's row comes first, then a .txt, then the default."""
    tables = [name for name in folder.names if posixpath.basename(name).lower() in _TABLES]
    texts = {_key(name): name for name in folder.names if name.lower().endswith(".txt")}
    beside = {image: _text_beside(image, texts) for image in images}
    folder.take([*tables, *filter(None, beside.values())])
    listed = _from_tables(folder, tables, images)
    captions = {}
    for image in images:
        caption = listed.get(image) or (_read_text(folder, text) if (text := beside[image]) else None) or default
        if caption is not None:
            captions[image] = caption
    if uncaptioned := [image for image in images if image not in captions]:
        raise BadInput(
            f"These images in {folder.url} have no caption: {some(uncaptioned)}. Give `prompt` for all of them, "
            "a row for each in metadata.jsonl or metadata.csv, or a .txt beside each."
        )
    return captions


def _key(name: str) -> str:
    """Names as another system spells them: macOS splits accents, and Windows ignores case and uses backslashes."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.strip().replace("\\", "/"))).casefold()


def _text_beside(image: str, texts: dict[str, str]) -> str | None:
    return texts.get(_key(f"{posixpath.splitext(image)[0]}.txt")) or texts.get(_key(f"{image}.txt"))


def _read_text(folder: DataFolder, name: str) -> str:
    try:
        return _tidy(decode(folder.read(name)))
    except LineProblem as problem:
        raise BadInput(f"{folder.locate(name)}, {problem}") from None


def _tidy(caption: str) -> str:
    return unicodedata.normalize("NFC", " ".join(caption.split()))


def _from_tables(folder: DataFolder, tables: list[str], images: list[str]) -> dict[str, str]:
    exact, loosely = set(images), {_key(image): image for image in images}
    captions: dict[str, str] = {}
    for table in tables:
        strays = []
        try:
            text = decode(folder.read(table))
            for line, row in _csv_rows(text) if table.lower().endswith(".csv") else json_lines(text, _EXAMPLE):
                file, caption = _cell(line, row, _FILE_COLUMNS), _tidy(_cell(line, row, _TEXT_COLUMNS))
                path = posixpath.join(posixpath.dirname(table), file)
                if (image := path if path in exact else loosely.get(_key(path))) is None:
                    strays.append(f"{file} (line {line})")
                elif caption and captions.setdefault(image, caption) != caption:
                    raise LineProblem(line, f"{file} already has another caption. Keep one")
        except LineProblem as problem:
            raise BadInput(f"{folder.locate(table)}, {problem}") from None
        if strays:
            logger.warning("%s has captions for images that are not there: %s.", folder.locate(table), some(strays))
    return captions


def _column(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _cell(line: int, row: dict[str, Any], columns: tuple[str, ...]) -> str:
    found = {heading: value for heading, value in row.items() if _column(heading) in columns}
    if columns is _FILE_COLUMNS:
        found = dict(sorted(found.items(), key=lambda item: columns.index(_column(item[0])))[:1])
    if len(found) > 1:
        raise LineProblem(line, f"{' and '.join(found)} could each be the caption. Rename all but one")
    if not found:
        raise LineProblem(line, 'each row needs a "file_name" and a "text"')
    [(heading, value)] = found.items()
    if not isinstance(value, str | None):
        raise LineProblem(line, f'"{heading}" must be one piece of text')
    return value or ""


def _csv_rows(text: str) -> Rows:
    header_line, delimiter = _find_header(text)
    records = csv_records(islice(io.StringIO(text), header_line - 1, None), header_line, delimiter)
    headings = next(records)[1]
    if repeated := [each for each in headings if _column(each) in _TEXT_COLUMNS and headings.count(each) > 1]:
        raise LineProblem(header_line, f'two columns are called "{repeated[0]}". Rename one')
    width = max(index for index, heading in enumerate(headings) if heading) + 1
    for line, cells in records:
        if any(cells[width:]):
            raise LineProblem(line, f'this row has too many cells. Put a caption with "{delimiter}" in double quotes')
        if any(cells) and cells != headings:
            yield line, dict(zip(headings, [*cells, *[""] * len(headings)], strict=False))


def _find_header(text: str) -> tuple[int, str]:
    for line, content in islice(filled_lines(text), _HEADER_WITHIN_LINES):
        for delimiter in ",;\t|":
            cells = next(csv.reader([content[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if all(any(_column(cell) in names for cell in cells) for names in (_FILE_COLUMNS, _TEXT_COLUMNS)):
                return line, delimiter
    raise LineProblem(1, 'there is no header with the columns "file_name" and "text". Add one')
