"""Read a prompt file as people save it. Where a file could mean two things, stop and name the line."""

from __future__ import annotations

import csv
import io
import logging
import re
from itertools import islice
from typing import Any

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.generation.reading import read_file
from stepsafe.tasks.inputs.text import LineProblem, Rows, csv_records, decode, filled_lines, json_lines
from stepsafe.tasks.specs.arguments import is_input_file
from stepsafe.tasks.specs.rows import MOST_ITEMS, cell_value, clean_row, column_name

logger = logging.getLogger(__name__)

LARGEST_FILE = 256 << 20
_HEADER_WITHIN_LINES = 20
_CODE_FENCE = re.compile(r"\A\s*?```\w*(?=\n)|(?<=\n)```\s*\Z")  # around text copied from a chat
_NO_DELIMITER = "\x1f"


def read_prompts(location: str) -> list[dict[str, Any]]:
    """The file's rows, as `clean_row` leaves them."""
    data = read_file(location, LARGEST_FILE)
    suffix = location.rpartition(".")[2].lower()
    parse = {"txt": _lines, "csv": _table, "tsv": _table}.get(suffix, json_lines)
    folder = location.rpartition("/")[0] or "/"
    rows: list[dict[str, Any]] = []
    try:
        for line, row in parse(_CODE_FENCE.sub("", decode(data))):
            if len(rows) == MOST_ITEMS:
                raise LineProblem(line, f"a job may have {MOST_ITEMS:,} items. Split the file")
            try:
                rows.append(clean_row(row, folder))
            except ValueError as error:
                raise LineProblem(line, str(error)) from None
            if ("prompt" in rows[-1]) != ("prompt" in rows[0]):
                which = "a prompt, unlike" if "prompt" in rows[-1] else "no prompt, unlike"
                raise LineProblem(line, f"this row has {which} the first. Give one in every row")
    except LineProblem as problem:
        raise BadInput(f"{location}, {problem}") from None
    if not rows:
        raise BadInput(f"{location} holds no prompts. Write one on each line.")
    return rows


def _lines(text: str) -> Rows:
    return ((number, {"prompt": line}) for number, line in filled_lines(text))


def _table(text: str) -> Rows:
    lines = io.StringIO(text)
    header_line, delimiter = _find_header(text)
    for number, line in enumerate(islice(lines, header_line - 1), 1):
        if re.search(r"\w", line) and not line.lower().startswith("sep="):
            logger.info("Line %d of the prompt file is above the header, so it is taken for a title.", number)
    records = csv_records(lines, header_line, delimiter)
    headings = next(records)[1]
    names = [column_name(heading) for heading in headings]
    for name in {name for name in names if name and names.count(name) > 1}:
        raise LineProblem(header_line, f"two columns give the {name}. Remove one, or start its heading with #")
    filled = [(number, cells) for number, cells in records if any(cells) and cells != headings]
    for number, cells in filled[-1:]:
        if len(names) > 1 and re.fullmatch(r"(grand )?(total|sum):?", cells[0], re.IGNORECASE):
            raise LineProblem(
                number, "this looks like a spreadsheet's total. Remove it, or if it is a prompt, move it up"
            )
    # Some programs end every row but the header with a delimiter.
    is_padded = len(filled) > 1 and len({len(cells) for _, cells in filled}) == 1
    for number, cells in filled:
        yield number, _row(number, names, cells, delimiter, is_padded)


def _row(line: int, names: list[str | None], cells: list[str], delimiter: str, is_padded: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": ""} if "prompt" in names else {}
    for position, cell in enumerate(cells):
        name = names[position] if position < len(names) else ""
        is_row_number = position == 0 and cell.isdigit()  # pandas writes them, under no heading
        if name == "" and cell and not is_row_number:
            raise LineProblem(
                line,
                f'"{cell[:40]}" stands in a column with no heading. '
                f"If it belongs to the cell before, put that whole text in double quotes",
            )
        try:
            if name:
                row[name] = cell_value(name, cell, delimiter)
        except ValueError as error:
            raise LineProblem(line, str(error)) from None
    # An unquoted delimiter shifts the cells after it, and may push only empty ones past the last heading.
    if len(cells) > len(names) and any(cells[1:]) and not is_padded:
        raise LineProblem(line, f"the row has {len(cells)} cells for {len(names)} headings. Put its text in quotes")
    return row


def _find_header(text: str) -> tuple[int, str]:
    """Its line and delimiter. With one column there is no delimiter, so commas in a prompt need no quotes."""
    candidates = []
    lines = list(islice(filled_lines(text), _HEADER_WITHIN_LINES))
    for number, line in lines:
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            names = [column_name(cell) or "" for cell in cells]
            is_exact = any(cell.strip().lower() == "prompt" for cell in cells)
            has_item = "seed" in names or any(name == "class_labels" or _is_file_column(name) for name in names)
            if "prompt" in names or (has_item and number == lines[0][0]):
                # The widest wins, so that a title such as "Prompts" is not taken for the header.
                width = sum(map(bool, names)) if is_exact or "seed" in names or number == lines[0][0] else 0
                rank = ("prompt" in names, width, is_exact, -number, len(cells) > 1)
                candidates.append((rank, number, delimiter))
    if not candidates:
        raise LineProblem(
            lines[0][0] if lines else 1,
            'there is no header with a "prompt" column. Add one, or name the file .txt if each line is a prompt',
        )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _is_file_column(name: str) -> bool:
    return is_input_file(name) and name.count("_") <= 1
