"""Every error that stepsafe raises on purpose, and helpers for their messages."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Any, Literal

PauseReason = Literal["budget", "stop", "signal"]

_WHY = {"budget": "its budget is spent", "stop": "it was asked to stop", "signal": "it got a signal"}
_MOST_SHOWN = 10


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
    was_killed = was_stalled = False


class StoreError(StepsafeError):
    """The store refused a request: no permission, no such bucket, a full disk."""


class StoreUnavailable(StoreError):
    """The store did not answer. This says nothing about what it holds. Past `store_patience`, no retry follows."""

    retryable = True


class StoreFull(StoreError):
    """The store has no room for a write. It can still delete."""


class CorruptCheckpoint(StepsafeError):
    """Stored bytes are missing, malformed, or do not match their hash."""


class NewerFormat(StepsafeError):
    """A later release of stepsafe wrote this."""


class Superseded(StepsafeError):
    """Another attempt has made a higher claim, or the job was removed."""


class Diverged(StepsafeError):
    """A replay met other inputs than were recorded."""


class Paused(StepsafeError):
    """The work stopped after a durable checkpoint. Running it again continues from there."""

    finished = False
    checkpoint: str | None = None
    """JOB@STEP, where a flow returns this and the job has a checkpoint."""

    def __init__(self, message: str, completed_steps: int = 0, reason: PauseReason = "budget") -> None:
        super().__init__(message)
        self.completed_steps = completed_steps
        self.reason = reason
        self.exit_status = 75 if reason == "signal" else 0


class _NoException(type):
    def mro(cls) -> list[type]:
        return [each for each in super().mro() if each is not Exception]


class Interrupted(Paused, KeyboardInterrupt, metaclass=_NoException):
    """Ctrl-C in the user's own script. `except Paused` must go on catching it, and `except Exception` must not."""


def paused(where: str, step: int, reason: PauseReason, total: int | None = None) -> Paused:
    reached = f"step {step}" if total is None else f"step {step} of {total}"
    return Paused(f"{where} paused at {reached}: {_WHY[reason]}. Run it again to go on.", step, reason)


def some(names: Collection[object]) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(str(name) for name in islice(names, _MOST_SHOWN))
    return shown if len(names) <= _MOST_SHOWN else f"{shown} and {len(names) - _MOST_SHOWN} more"


def some_lines(lines: Collection[object]) -> str:
    """Like `some`, with each on an indented line of its own."""
    more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
    return "".join(f"\n  {line}" for line in [*islice(lines, _MOST_SHOWN), *more])


def titled_lines(groups: Mapping[str, Collection[object]]) -> str:
    """An indented line for each group that has names. Empty if none has."""
    return some_lines([f"{title}: {some(names)}" for title, names in groups.items() if names])


def dotted(path: tuple[object, ...]) -> str:
    return ".".join(str(part) for part in path)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, to append to a message; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


def in_words(seconds: float) -> str:
    """A duration in the unit that suits it."""
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{round(seconds / size, 1 if seconds < 10 * size else None):g} {unit}"
