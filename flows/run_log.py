"""What goes into a flow run's log in Prefect."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from uuid import UUID

from prefect import get_run_logger
from prefect.exceptions import MissingContextError

_SHORTEST_SECRET = 4
_REPETITIONS = ("Engine execution ", "Task run failed with ", "Finished in state Completed()")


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


class _Repetitions(logging.Filter):
    """Drops Prefect's own accounts of an error that a run has told already, and its empty line for each task."""

    def __init__(self) -> None:
        super().__init__()
        self.runs: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_repetition = str(record.msg).startswith(_REPETITIONS)
        return not (is_repetition and str(getattr(record, "flow_run_id", "")) in self.runs)


_repetitions = _Repetitions()


def tell_errors_once(run_id: UUID) -> None:
    """It lasts, since Prefect logs most of them after the flow has returned."""
    _repetitions.runs.add(str(run_id))
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_repetitions)
