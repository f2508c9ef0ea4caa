"""Printing. Results go to stdout and everything else to stderr; users' text is never read as markup or escape codes."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNBOUNDED_WIDTH = 10_000


def plain(value: object, style: str = "") -> Text:
    return Text(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value)), style)


def metrics_line(metrics: Mapping[str, float]) -> str:
    return "metrics: " + ", ".join(f"{name} {value:.5g}" for name, value in metrics.items())


def show(message: object = "", style: str | None = None) -> None:
    """Print a result."""
    stdout.print(plain(message), style=style, soft_wrap=True)


def tell(message: object, style: str | None = None) -> None:
    """Print a remark about the work."""
    stderr.print(plain(message), style=style, soft_wrap=True)


def show_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2, allow_nan=False))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(box=None, pad_edge=False)
    for header in headers:
        made.add_column(plain(header), overflow="fold")
    for row in rows:
        made.add_row(*(plain("" if cell is None else cell) for cell in row))
    return made


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # In a pipe, each row stays on one line so that grep finds it.
    (stdout if stdout.is_terminal else Console(width=_UNBOUNDED_WIDTH)).print(table(headers, rows))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and strict parsers refuse Python's spelling of them."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            tell(f"warning: {record.getMessage()}", style="yellow")
        else:
            tell(record.getMessage())
