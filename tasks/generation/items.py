"""From a job's rows to its items: one for each row, repeat and cell of the grid."""

from __future__ import annotations

import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from stepsafe.storage.errors import BadInput, some
from stepsafe.storage.format.sealed import json_digest
from stepsafe.tasks.inputs.text import as_western
from stepsafe.tasks.specs.base import GOES_ON_AS_BEGUN
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.specs.grid import WEIGHTS, Cell, cells_of, suffix_of
from stepsafe.tasks.specs.ids import number_as_id
from stepsafe.tasks.specs.rows import MOST_ITEMS, NOTE, cell_value, read_prompts

logger = logging.getLogger(__name__)

Item = dict[str, Any]
"""index, prompt and seed; then id, negative_prompt, steps, arguments, row and grid where it has them."""
Layout = dict[str, dict[str, Any]]
"""Each item's notes by its id, in the order of the rows. Both may change freely, so they are no part of the plan."""

MOST_CHARACTERS = 500_000_000
_LONGEST_NAME = 250
_ID_ARGUMENT = "id argument"


def id_of(item: Mapping[str, Any]) -> str:
    return item.get("id") or number_as_id(item["index"])


def weights_of(item: Item) -> Cell:
    return {name: value for name, value in item.get("grid", {}).items() if name in WEIGHTS and value}


def items_of(
    spec: GenerateJob, planned: Mapping[str, Item] | None = None, note_columns: Collection[str] = ()
) -> tuple[list[Item], Layout]:
    """What the spec asks for. An item that is `planned` as release 0.1 misread it stays as planned."""
    planned = planned or {}
    rows, cells = _rows(spec, planned, note_columns), {suffix_of(cell): cell for cell in cells_of(spec.grid)}
    if (count := len(rows) * spec.repeat * len(cells)) > MOST_ITEMS:
        raise BadInput(f"The rows, repeat and grid make {count:,} items, and a job may have {MOST_ITEMS:,}. Split it.")
    items: list[Item] = []
    layout, garbled = {}, []
    for number, row in enumerate(rows):
        notes = {name[1:]: row.pop(name) for name in [name for name in row if name.startswith(NOTE)]}
        for item in _items(spec, number, row, cells, len(items)):
            old = planned.get(id_of(item), item)
            if "id" not in item and old != item and old == _item(spec, number, _garbled(spec, row)):
                item = old
                garbled.append(number)
            items.append(item)
            layout[id_of(item)] = notes
    if garbled:
        logger.warning(
            f"The prompts now read differently. These items were planned with Cyrillic text garbled as Windows-1252: "
            f"{some(garbled)}. {GOES_ON_AS_BEGUN}"
        )
    _check_size(item for item in items if id_of(item) not in planned)
    says_more = any(layout.values()) or any("id" in item for item in items)
    return items, layout if says_more else {}


def _rows(spec: GenerateJob, planned: Mapping[str, Item], note_columns: Collection[str]) -> Sequence[dict[str, Any]]:
    def is_planned(number: int, prompt: str) -> bool:
        old = planned.get(number_as_id(number))
        return old is not None and old["prompt"] in (prompt, as_western(prompt))

    if isinstance(spec.prompts, str):
        rows = read_prompts(spec.prompts, note_columns, is_planned)
    else:
        rows = [
            {"prompt": row} if isinstance(row, str) else dict(row) for row in spec.prompts or [{}] * (spec.count or 0)
        ]
    # Release 0.1 passed a column of that name to the pipeline.
    if any("id" in item.get("arguments", ()) for item in planned.values()):
        for row in (row for row in rows if "id" in row):
            row[_ID_ARGUMENT] = cell_value("", row.pop("id"), ",")
    return rows


def _items(
    spec: GenerateJob, number: int, row: dict[str, Any], cells: Mapping[str, Cell], index: int
) -> Iterator[Item]:
    if both := sorted(row.keys() & spec.grid.keys()):
        raise BadInput(f"Row {number + 1} and the grid both give {both[0]}. Remove it from one of them.")
    name = row.get("id") or number_as_id(number)
    for repeat in range(spec.repeat):
        stem = f"{name}_{repeat + 1}" if spec.repeat > 1 else name
        for suffix, cell in cells.items():
            passed = {key: value for key, value in cell.items() if key not in WEIGHTS and value is not None}
            item = _item(spec, number, row | passed)
            if repeat:
                item["seed"] = _seed_from(item["seed"], repeat)
            if "id" in row or stem != name or cell:
                item = {"index": index, "id": stem + suffix} | item | {"index": index}
            if len((stem + suffix).encode()) > _LONGEST_NAME:
                raise BadInput(f'"{stem}{suffix}" is too long for a file name. Shorten its id, or compare fewer keys.')
            yield (item | {"row": stem, "grid": cell}) if cell else item
            index += 1


def _item(spec: GenerateJob, number: int, row: Mapping[str, Any]) -> Item:
    rest = dict(row)
    seed = _seed_from(spec.seed, rest.pop("id")) if "id" in rest else spec.seed + number
    item = {"index": number, "prompt": rest.pop("prompt", spec.arguments.get("prompt")), "seed": rest.pop("seed", seed)}
    if (negative := rest.pop("negative_prompt", spec.arguments.get("negative_prompt"))) is not None:
        item["negative_prompt"] = negative
    if "steps" in rest:
        item["steps"] = rest.pop("steps")
    if _ID_ARGUMENT in rest:
        rest["id"] = rest.pop(_ID_ARGUMENT)
    return {**item, "arguments": rest} if rest else item


def _seed_from(seed: int, key: str | int) -> int:
    """It has 48 bits, so that JavaScript and spreadsheets read it whole."""
    return int(json_digest([seed, key])[:12], 16)


def _garbled(spec: GenerateJob, row: dict[str, Any]) -> dict[str, Any]:
    """The folder of a prompt file starts each relative path in it, but was not read from it, so it is left alone."""
    folder = spec.prompts.rpartition("/")[0] + "/" if isinstance(spec.prompts, str) else ""
    text = as_western(json.dumps(row, ensure_ascii=False)).replace(f'"{as_western(folder)}', f'"{folder}')
    try:
        return dict(json.loads(text))
    except ValueError:  # a character that Windows-1251 does not have
        return row


def _check_size(items: Iterable[Item]) -> None:
    """Each item stores its own copy of the job's prompts, so a long one with a high count would fill the memory."""
    if sum(len(item["prompt"] or "") + len(item.get("negative_prompt", "")) for item in items) > MOST_CHARACTERS:
        raise BadInput(
            f"The prompts of all items together may have {MOST_CHARACTERS:,} characters. "
            "Shorten them, or split the job."
        )
