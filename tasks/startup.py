"""Importing torch or Prefect makes millions of objects that last as long as the process."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def starting_up() -> Iterator[None]:
    """Spare the collector from walking them now, later and at exit, which is about a quarter of a short run's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
