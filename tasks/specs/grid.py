"""A generation job's `grid`: the values to compare, and the cells that their combinations make."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from stepsafe.storage.format.sealed import json_digest
from stepsafe.tasks.specs.base import as_list
from stepsafe.tasks.specs.rows import NOTE, clean_row, column_name

WEIGHTS = ("model", "lora")
"""The keys that change what is loaded. The others are passed to the pipeline."""

Cell = dict[str, Any]


def clean_grid(grid: Any, folder: str, clean_weights: Callable[[str, Any], Any]) -> dict[str, list[Any]]:
    """Raises ValueError."""
    if not isinstance(grid, dict | None):
        raise ValueError("give a list of values for each argument, such as {guidance_scale: [3, 7]}")
    cleaned: dict[str, list[Any]] = {}
    for heading, given in (grid or {}).items():
        name = column_name(str(heading))
        if name in ("id", "prompt", *cleaned) or name.startswith(NOTE):
            raise ValueError(f'"{str(heading)[:60]}" cannot be compared. Name each argument of the pipeline once')
        values = cleaned[name] = [
            clean_weights(name, value) if name in WEIGHTS else clean_row({"prompt": "x", name: value}, folder).get(name)
            for value in as_list(given)
        ]
        if not values or len(set(map(json_digest, values))) < len(values):
            raise ValueError(f"{name} needs a list of values, each of them once")
    return cleaned


def cells_of(grid: Mapping[str, list[Any]]) -> list[Cell]:
    """With no grid, one empty cell."""
    names = sorted(grid)  # a server that stores the job may not keep the order of keys
    return [dict(zip(names, values, strict=True)) for values in itertools.product(*(grid[name] for name in names))]


def suffix_of(cell: Cell) -> str:
    """It depends on the cell's own values alone, so that adding others to the grid renames nothing."""
    return "".join(f"_{name}={_in_a_name(cell[name])}" for name in cell)


def title_of(cell: Cell) -> str:
    return ", ".join(f"{name}: {_in_words(name, value)}" for name, value in sorted(cell.items()))


def _in_words(name: str, value: Any) -> str:
    if name in WEIGHTS and isinstance(value, str):
        return "/".join(value.split("/")[-2:])
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _in_a_name(value: Any) -> str:
    if value is None or isinstance(value, int | float):
        return str(value).lower()
    source = value.get("source", "") if isinstance(value, dict) else value if isinstance(value, str) else ""
    words = re.findall(r"[a-z0-9@]+", str(source).rpartition("/")[2].lower().removesuffix(".safetensors"))
    return "-".join([*filter(None, ["-".join(words)[-24:]]), json_digest(value)[:6]])
