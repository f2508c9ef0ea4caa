"""gallery.html: one page that holds its own data and code, and finds the outputs in the folder beside it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib.resources import files

from stepsafe.tasks.generation.outputs import Row
from stepsafe.tasks.generation.scores import means
from stepsafe.tasks.specs.grid import title_of

_NO_DETAILS = {"index", "id", "file", "prompt", "arguments", "row", "grid", "batch", "bytes", "hash", "scores"}


def gallery_page(rows: Sequence[Row]) -> bytes:
    cells: dict[str, int] = {}
    items = [
        [row["file"], row["prompt"], _details(row), row["scores"]]
        + ([row["row"], cells.setdefault(title_of(row["grid"]), len(cells))] if "grid" in row else [])
        for row in rows
    ]
    data = json.dumps({"items": items, "cells": list(cells), "means": means(rows)}, separators=(",", ":"))
    # Only a "<" could end the script element that holds the data.
    page = files(__package__).joinpath("gallery.html").read_text(encoding="utf-8")
    return page.replace("{data}", data.replace("<", "\\u003c")).encode()


def _details(row: Row) -> str:
    values = {key: value for key, value in row.items() if key not in _NO_DETAILS} | row.get("arguments", {})
    return title_of({key: value for key, value in values.items() if key not in row.get("grid", ())})
