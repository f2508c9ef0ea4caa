"""Our log, the child's included, as the log of the current flow or task run."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from prefect import get_run_logger
from prefect.exceptions import MissingContextError

_SHORTEST_SECRET = 4


class RunLog(logging.Handler):
    def __init__(self, secrets: Sequence[str] = ()) -> None:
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
