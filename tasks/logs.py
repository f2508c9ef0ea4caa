"""Where stepsafe's own log goes: the terminal, a Prefect run, or from a child to its supervisor."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    ours = logging.getLogger("stepsafe")
    level, propagate = ours.level, ours.propagate
    ours.addHandler(handler)
    ours.setLevel(level or logging.INFO)
    ours.propagate = False  # Prefect puts a handler on the root logger, which would print each line again
    try:
        yield
    finally:
        ours.removeHandler(handler)
        ours.setLevel(level)
        ours.propagate = propagate
