"""One item as a person wrote it, in a job file or a prompt file. Problems are ValueErrors; the reader adds the line."""

from __future__ import annotations

import functools
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from stepsafe.tasks.specs.arguments import is_input_file, is_number, is_text, with_inputs_located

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


@functools.lru_cache(maxsize=1024)
def column_name(heading: str) -> str | None:
    """ "Negative Prompt" is negative_prompt. None for a column of the user's own notes, marked with "#"."""
    heading = unicodedata.normalize("NFKC", heading).strip()
    if heading.startswith("#"):
        return None
    if re.fullmatch(r"[A-Z]?[a-z]+([A-Z][a-z]+)+", heading):
        heading = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", heading)
    name = "_".join(re.findall(r"[^\W_]+", heading.lower()))
    return _SPELLINGS.get(name.replace("_", ""), name)


def clean_row(row: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """Keys are prompt, negative_prompt, seed, steps and the pipeline's arguments. Empty values are left out."""
    cleaned: dict[str, Any] = {}
    seen = set()
    for heading, value in row.items():
        if (name := column_name(heading)) is None:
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


def _cleaned(name: str, value: Any) -> Any:
    if isinstance(value, str):
        value = value.strip()
    if value is None or value == "":
        return None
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
    """What a table's cell means. Cells have no types, so a number is known by its looks."""
    text = text.strip()
    if is_text(name) or name in ("seed", "steps"):
        return text
    if text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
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
