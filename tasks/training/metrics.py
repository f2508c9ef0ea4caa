"""Logged values on their way into the next checkpoint: one row for each step."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stepsafe.storage.errors import BadInput
from stepsafe.storage.metrics_log import Row

# Reading a value from a GPU waits for all queued work, so values stay there until this many have gathered.
_MOST_UNREAD = 256


class MetricLog:
    def __init__(self) -> None:
        self._rows: dict[int, Row] = {}
        self._unread: list[tuple[Row, str]] = []
        self.saw_non_finite = False

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        if "step" in values:
            raise BadInput('log() records the step by itself. Give this value another name than "step".')
        row = self._rows.setdefault(step, {"step": step})
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = getattr(value, "full_tensor", value.detach)().detach()
                if value.device.type != "cpu":
                    row[name] = value.clone()
                    self._unread.append((row, name))
                    continue
            self._set(row, name, value)
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def has(self, step: int, name: str) -> bool:
        return name in self._rows.get(step, ())

    def forget(self) -> None:
        self._rows, self._unread = {}, []

    def take(self) -> list[Row]:
        self._read()
        rows, self._rows = list(self._rows.values()), {}
        return rows

    def _read(self) -> None:
        for row, name in self._unread:
            self._set(row, name, row[name])
        self._unread.clear()

    def _set(self, row: Row, name: str, value: Any) -> None:
        row[name] = value = _plain(name, value)
        self.saw_non_finite |= isinstance(value, float) and not math.isfinite(value)


def _plain(name: str, value: Any) -> Any:
    shape = tuple(getattr(value, "shape", ()))
    if hasattr(value, "item") and math.prod(shape) == 1:
        value = value.item()
    if isinstance(value, bool | int | str | None):
        return value
    if not shape and hasattr(value, "__float__"):
        return float(value)
    what = f"has shape {list(shape)}" if shape else f"is of type {type(value).__name__}"
    raise BadInput(f'log() takes single numbers and text, and "{name}" {what}. Log its mean, or each part by name.')


def merge_ranks(rows_by_rank: Sequence[Sequence[Row]]) -> list[Row]:
    """Numbers are averaged over the ranks that logged them."""
    if len(rows_by_rank) == 1:
        return list(rows_by_rank[0])
    steps: dict[int, dict[str, list[Any]]] = {}
    for rows in rows_by_rank:
        for row in rows:
            for name, value in row.items():
                steps.setdefault(row["step"], {}).setdefault(name, []).append(value)
    return [{name: _mean(values) for name, values in steps[step].items()} for step in sorted(steps)]


def _mean(values: list[Any]) -> Any:
    if len(set(values)) == 1 or not all(isinstance(value, numbers.Real) for value in values):
        return values[0]
    return sum(values) / len(values)
