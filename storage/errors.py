"""Every error that stepsafe raises on purpose. Each knows its exit status and whether a retry can help."""

from __future__ import annotations

from typing import Any, Literal

PauseReason = Literal["budget", "stop", "signal"]


class StepsafeError(Exception):
    """The message says what happened, where, and what to do."""

    retryable = False
    exit_status = 1

    def to_json(self) -> dict[str, Any]:
        """A form that crosses a process boundary without pickle."""
        known = next(cls for cls in type(self).__mro__ if cls.__module__ == __name__)
        fields = {key: value for key, value in vars(self).items() if isinstance(value, str | int | float | None)}
        return {"type": known.__name__, "message": str(self), "fields": fields}

    @staticmethod
    def from_json(document: dict[str, Any]) -> StepsafeError:
        error: StepsafeError = globals()[document["type"]](document["message"])
        vars(error).update(document["fields"])
        return error


class BadInput(StepsafeError):
    """A file, argument or value cannot be used as given."""

    exit_status = 2


class JobChanged(BadInput):
    """What defines the result differs from what the stored job was started with."""


class JobFailed(StepsafeError):
    """The work failed in a way that would only repeat."""


class AttemptFailed(StepsafeError):
    """The process doing the work died or raised. A fresh one may succeed."""

    retryable = True


class StoreError(StepsafeError):
    """The store refused a request: no permission, no such bucket, a full disk."""


class StoreUnavailable(StoreError):
    """The store did not answer. This says nothing about what it holds."""

    retryable = True


class CorruptCheckpoint(StepsafeError):
    """Stored bytes are missing, malformed, or do not match their hash."""


class NewerFormat(StepsafeError):
    """A later release of stepsafe wrote this."""


class Superseded(StepsafeError):
    """A newer attempt owns the job, or the job was removed."""


class Diverged(StepsafeError):
    """A replay met other inputs than were recorded."""


class Paused(StepsafeError):
    """The work stopped after a durable checkpoint. Running it again continues from there."""

    def __init__(self, message: str, completed_steps: int = 0, reason: PauseReason = "budget") -> None:
        super().__init__(message)
        self.completed_steps = completed_steps
        self.reason = reason
        self.exit_status = 75 if reason == "signal" else 0
