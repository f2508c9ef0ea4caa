"""Printing. Results go to stdout and everything else to stderr; users' text is never read as markup or escape codes."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNBOUNDED_WIDTH = 10_000


def plain(value: object) -> Text:
    return Text(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value)))


def show(message: object = "", style: str | None = None) -> None:
    """Print a result."""
    stdout.print(plain(message), style=style, soft_wrap=True)


def tell(message: object, style: str | None = None) -> None:
    """Print a remark about the work."""
    stderr.print(plain(message), style=style, soft_wrap=True)


def show_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2, allow_nan=False))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(plain(header), overflow="fold")
    for row in rows:
        table.add_row(*(plain("" if cell is None else cell) for cell in row))
    # In a pipe, each row stays on one line so that grep finds it.
    (stdout if stdout.is_terminal else Console(width=_UNBOUNDED_WIDTH)).print(table)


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
