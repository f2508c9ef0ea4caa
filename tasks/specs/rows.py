"""Items as people write them, in a job file or a prompt file. An unclear row is refused with its line."""

from __future__ import annotations

import functools
import json
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from itertools import islice
from typing import Any

from stepsafe.storage.backends.files import say_once
from stepsafe.storage.errors import BadInput, some
from stepsafe.tasks.inputs.fetch import read_file, refuse_credentials
from stepsafe.tasks.inputs.parquet import parquet_rows
from stepsafe.tasks.inputs.text import (
    LineProblem,
    Rows,
    decode,
    filled_lines,
    json_lines,
    json_list,
    read_table,
    warn_unless_unicode,
)
from stepsafe.tasks.specs.base import GOES_ON_AS_BEGUN, absolute_location
from stepsafe.tasks.specs.ids import Ids, clean_id
from stepsafe.tasks.specs.prompt_lines import parse_line

_ONE_OUTPUT_EACH = "each item makes one output. Use repeat, or raise count"
_RESERVED = {
    "generator": "the job makes one for each item, from its seed",
    "seed": "write seed at the top of the job file",
    "num_inference_steps": "write steps at the top of the job file",
    "batch_size": "write batch_size at the top of the job file",
    "num_images_per_prompt": _ONE_OUTPUT_EACH,
    "num_videos_per_prompt": _ONE_OUTPUT_EACH,
    "num_waveforms_per_prompt": _ONE_OUTPUT_EACH,
    **dict.fromkeys(["output", "output_type", "return_dict"], "the job writes the files. See the key `output`"),
}

NOTE = "#"
"""Starts the name of a column that only describes its row."""
MOST_ITEMS = 1_000_000
LONGEST_TEXT = 100_000
MAX_DEPTH = 8
LARGEST_SEED = 2**64 - 1 - MOST_ITEMS

_SPELLINGS = {
    **dict.fromkeys(["prompt", "prompts", "positiveprompt", "text", "caption"], "prompt"),
    **dict.fromkeys(["negativeprompt", "negativeprompts", "negprompt", "negative"], "negative_prompt"),
    **dict.fromkeys(["seed", "seeds"], "seed"),
    **dict.fromkeys(["steps", "numinferencesteps"], "steps"),
    "guidancescale": "guidance_scale",
}

logger = logging.getLogger(__name__)

LARGEST_FILE = 256 << 20
_CODE_FENCE = re.compile(r"\A\s*?```\w*(?=\n)|(?<=\n)```\s*\Z")  # around text copied from a chat


@functools.cache
def is_text(name: str) -> bool:
    """Whether the argument is a prompt of some kind. Pipelines take one of those for each item of a batch."""
    return re.fullmatch(r"(negative_)?prompt(_\d)?", name) is not None


@functools.cache
def is_number(name: str) -> bool:
    return re.search(r"(^|_)((re)?scale(_\d)?|strength|height|width|eta|fps|rate|length)$|^num_", name) is not None


@functools.cache
def is_input_file(name: str) -> bool:
    return re.search(r"(^|_)(image|images|mask|video)$", name) is not None


def with_inputs_located(arguments: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """Resolves input files against `folder`, a path or URL. Raises ValueError for an argument that the job sets."""
    for name in arguments.keys() & _RESERVED.keys():
        raise ValueError(f"{name} cannot be passed to the pipeline: {_RESERVED[name]}")
    for name, value in arguments.items():
        if name in ("prompt", "negative_prompt") and not isinstance(value, str | None):
            raise ValueError(f"{name} must be one text here. Give each item its own under prompts")
    is_file = {name for name in arguments if is_input_file(name) and not name.startswith(NOTE)}
    return {name: _located(value, folder) if name in is_file else value for name, value in arguments.items()}


def _located(value: Any, folder: str) -> Any:
    if isinstance(value, list):
        return [_located(each, folder) for each in value]
    if not isinstance(value, str):
        return value
    if "://" in folder and "://" not in value and not value.startswith(("/", "~")):
        return refuse_credentials(f"{folder}/{value.strip().removeprefix('./')}")
    return absolute_location(value, folder)


@functools.lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """Returns negative_prompt for "Negative Prompt", and so on. A note keeps its mark."""
    heading = unicodedata.normalize("NFKC", heading).strip()
    if heading.startswith(NOTE):
        return NOTE + column_name(heading.lstrip("# "))
    if re.fullmatch(r"[A-Z]?[a-z]+([A-Z][a-z]+)+", heading):
        heading = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", heading)
    name = "_".join(re.findall(r"[^\W_]+", heading.lower()))
    return _SPELLINGS.get(name.replace("_", ""), name)


def clean_row(row: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """Keys are id, prompt, negative_prompt, seed, steps, arguments and notes. Empty values are left out."""
    cleaned: dict[str, Any] = {}
    seen = set()
    for heading, value in row.items():
        if (name := column_name(heading)).startswith(NOTE):
            cleaned |= _note(name, value)
            continue
        if not re.fullmatch(r"\w{1,100}", name) or re.search(r"\w( \w+){4}", heading):
            raise ValueError(f'"{heading[:60]}" cannot name an argument. Put a prompt that holds ": " in quotes')
        if name in seen:
            raise ValueError(f"{name} is given twice. Keep one of them")
        seen.add(name)
        if (value := _cleaned(name, value)) is not None:
            cleaned[name] = value
    if seen & {"prompt", "negative_prompt"} and "prompt" not in cleaned:
        raise ValueError("the prompt is empty. Write one, or remove the row")
    own: dict[str, Any] = {
        name: cleaned.pop(name) for name in ("prompt", "negative_prompt", "seed", "steps") if name in cleaned
    }
    return {**own, **with_inputs_located(cleaned, folder)} if cleaned else own


def _note(name: str, value: Any) -> dict[str, Any]:
    value = value.strip() if isinstance(value, str) else value
    is_empty = value is None or value == "" or (isinstance(value, float) and not math.isfinite(value))
    try:
        return {} if is_empty or name == NOTE else {name: _checked(value, 0)}
    except ValueError as error:  # release 0.1 did not look at notes, so they must not stop a job
        say_once(f"Some notes under {name} are left out of the index: {error}.")
        return {}


def _cleaned(name: str, value: Any) -> Any:
    if isinstance(value, str):
        value = value.strip()
    if value is None or value == "":
        return None
    if name == "id":
        return clean_id(value)
    if name in ("seed", "steps"):
        return _whole_number(name, value)
    if is_text(name) and not isinstance(value, str):
        if isinstance(value, bool) or not isinstance(value, int):
            raise ValueError(f"the {name} must be text. Put it in quotes")
        value = str(value)
    if is_number(name) and isinstance(value, str) and isinstance(value := cell_value(name, value, ","), str):
        raise ValueError(f'{name} is "{value[:40]}". Write a number, or leave it out')
    return _checked(value, 0)


def _checked(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"values are nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, list):
        return [_checked(each, depth + 1) for each in value]
    if isinstance(value, dict):
        return {key: _checked(each, depth + 1) for key, each in value.items()}
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{value} is not a number that a pipeline can use")
        return int(value) if value.is_integer() else value  # a spreadsheet writes 512 as 512.0
    if isinstance(value, str) and len(value) > LONGEST_TEXT:
        raise ValueError(f"a text may have {LONGEST_TEXT:,} characters")
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        raise ValueError("the text holds a NUL or half of a Unicode character")
    return value


def _whole_number(name: str, value: Any) -> int:
    lowest = 0 if name == "seed" else 1
    digits = re.fullmatch(r"\+?([0-9]{1,20})([.,]00?)?", unicodedata.normalize("NFKC", str(value)))
    if not digits or not lowest <= int(digits[1]) < 2**64:
        raise ValueError(
            f'the {name} is "{str(value)[:40]}". Write a whole number from {lowest} up, in digits only, or leave it out'
        )
    return int(digits[1])


def cell_value(name: str, text: str, delimiter: str) -> Any:
    """Returns a table's cell as a number, boolean, list or mapping if it looks like one, and otherwise as text."""
    text = text.strip()
    if is_text(name) or name in ("id", "seed", "steps"):
        return text
    if name.startswith(NOTE):  # only what would be written back the same, so that 007 stays text
        return json.loads(text) if re.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{0,8}[1-9])?", text) else text
    if text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            if not (re.match(r"\[\s*[-.\d]", text) or name.endswith("kwargs")):
                return text  # a note such as "[draft]", or a list of tags as Python prints it
            raise ValueError(f'{name} is "{text[:40]}". Write a list or mapping as JSON') from None
    if is_input_file(name):
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    number = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    # Semicolons come from places that write one thousand as 1.000.
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([,\s'{'.' if delimiter == ';' else ''}]\d{{3}})+([.,]\d+)?", number):
        raise ValueError(f'{name} is "{text}", which could be thousands or a fraction. Write it like 1024 or 1.0240')
    if re.fullmatch(r"[-+]?[0-9]{1,20}", number):
        return int(number)
    if re.fullmatch(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?", number[:100]):
        return float(number.replace(",", "."))
    return text


def read_prompts(
    location: str, notes: Collection[str] = (), is_planned: Callable[[int, str], bool] = lambda _index, _prompt: False
) -> list[dict[str, Any]]:
    """Returns the file's rows as `clean_row` leaves them. The columns in `notes` are marked as such.

    Release 0.1 took each line of a .txt for a prompt. A line that `is_planned` whole, at its index, stays one.
    """

    @functools.cache
    def marked(heading: str) -> str:
        return NOTE + heading if column_name(heading) in notes else heading

    folder, unit = location.rpartition("/")[0] or "/", "row" if location.lower().endswith(".parquet") else "line"
    rows: list[dict[str, Any]] = []
    ids = Ids(unit)
    try:
        for line, row in _parsed(location, marked, is_planned):
            try:
                if len(rows) == MOST_ITEMS:
                    raise ValueError(f"a job may have {MOST_ITEMS:,} items. Split the file")
                rows.append(clean_row({marked(key): value for key, value in row.items()}, folder))
                ids.add(rows[-1], line)
                if ("prompt" in rows[-1]) != ("prompt" in rows[0]):
                    which = "a prompt, unlike" if "prompt" in rows[-1] else "no prompt, unlike"
                    raise ValueError(f"this row has {which} the first. Give one in every row")
            except ValueError as error:
                raise LineProblem(line, str(error), unit) from None
    except LineProblem as problem:
        raise BadInput(f"{location}, {problem}") from None
    if not rows:
        raise BadInput(f"{location} holds no prompts. Write one on each line.")
    return rows


def _parsed(location: str, marked: Callable[[str], str], is_planned: Callable[[int, str], bool]) -> Rows:
    def is_needed(heading: str) -> bool:
        name = column_name(heading)
        return not name.startswith(NOTE) and (name == "id" or is_text(name) or is_input_file(name))

    data, suffix = read_file(location, LARGEST_FILE), location.rpartition(".")[2].lower()
    if suffix == "parquet":
        return parquet_rows(data, location, is_needed)
    text, encoding = decode(data)
    warn_unless_unicode({location: encoding})
    text = _CODE_FENCE.sub("", text)
    if suffix == "txt":
        return _lines(text, location, is_planned)
    return _table(text, marked) if suffix in ("csv", "tsv") else (json_list if suffix == "json" else json_lines)(text)


def _lines(text: str, location: str, is_planned: Callable[[int, str], bool]) -> Rows:
    index, kept_whole = 0, []
    for number, line in filled_lines(text):
        whole = {"prompt": line.strip()}
        try:
            row = parse_line(line)
        except ValueError as error:
            if not is_planned(index, whole["prompt"]):
                raise LineProblem(number, str(error)) from None
            row = None
        if row != whole and is_planned(index, whole["prompt"]):
            row = whole
            kept_whole.append(number)
        if row is not None:
            yield number, row
            index += 1
    if kept_whole:
        logger.warning(
            f"{location} now reads differently. These lines are comments or hold options, but this job began with "
            f"each as one whole prompt: {some(kept_whole)}. {GOES_ON_AS_BEGUN}"
        )


def _table(text: str, marked: Callable[[str], str]) -> Rows:
    needed = 'a "prompt" column. Add one, or name the file .txt if each line is a prompt'
    header_line, delimiter, headings, filled = read_table(text, _rank_as_header, needed)
    for number, line in islice(filled_lines(text), header_line):
        if number < header_line and re.search(r"\w", line) and not line.lower().startswith("sep="):
            logger.info("Line %d of the prompt file is above the header, so it is taken for a title.", number)
    names = [column_name(marked(heading)) for heading in headings]
    for name in {name for name in names if name[:1] not in ("", NOTE) and names.count(name) > 1}:
        raise LineProblem(header_line, f"two columns give the {name}. Remove one, or start its heading with #")
    for number, cells in filled[-1:]:
        if len(names) > 1 and re.fullmatch(r"(grand )?(total|sum):?", cells[0], re.IGNORECASE):
            raise LineProblem(
                number, "this looks like a spreadsheet's total. Remove it, or if it is a prompt, move it up"
            )
    # Some programs end every row but the header with a delimiter.
    is_padded = len(filled) > 1 and len({len(cells) for _, cells in filled}) == 1
    for number, cells in filled:
        yield number, _row(number, names, cells, delimiter, is_padded)


def _row(line: int, names: list[str], cells: list[str], delimiter: str, is_padded: bool) -> dict[str, Any]:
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


def _rank_as_header(cells: list[str], is_first_line: bool) -> tuple[bool, int, bool] | None:
    names = ["" if name.startswith(NOTE) else name for name in map(column_name, cells)]
    has_item = "seed" in names or any(name == "class_labels" or _is_file_column(name) for name in names)
    if "prompt" not in names and not (has_item and is_first_line):
        return None
    # The widest line wins, so that a title such as "Prompts" is not taken for the header.
    is_exact = any(cell.strip().lower() == "prompt" for cell in cells)
    return "prompt" in names, sum(map(bool, names)) if is_exact or "seed" in names or is_first_line else 0, is_exact


def _is_file_column(name: str) -> bool:
    return is_input_file(name) and name.count("_") <= 1
