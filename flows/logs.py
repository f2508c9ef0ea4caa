"""Our log, the child's included, as the log of the current flow or task run."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prefect import get_run_logger
from prefect.exceptions import MissingContextError

_SHORTEST_SECRET = 4


class _RunLog(logging.Handler):
    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__()
        self._secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
        self._flow_logger = get_run_logger()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        for secret in self._secrets:
            text = text.replace(secret, "***")
        try:
            run_logger = get_run_logger()
        except MissingContextError:  # a background thread
            run_logger = self._flow_logger
        run_logger.log(record.levelno, "%s", text)


@contextmanager
def logging_to_prefect(secrets: Sequence[str] = ()) -> Iterator[None]:
    ours = logging.getLogger("stepsafe")
    handler, level, propagate = _RunLog(secrets), ours.level, ours.propagate
    ours.addHandler(handler)
    ours.setLevel(level or logging.INFO)
    ours.propagate = False  # a run's logger prints too
    try:
        yield
    finally:
        ours.removeHandler(handler)
        ours.setLevel(level)
        ours.propagate = propagate
