"""Waiting out a store that is down, so that an outage costs time and not the run."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from typing import Self

from stepsafe.storage.errors import in_words

logger = logging.getLogger(__name__)

# A request that fails for less than this has met a hiccup, and no outage.
_DOWN_AFTER_SECONDS = 2.0
# Long enough for a failed run to end, with no second wait. An outage after that is a new one.
_SPENT_FOR_SECONDS = 300.0

_open: list[Patience] = []


class Patience:
    """Inside its block, this process's requests at or below `url` are tried again for up to `seconds`.

    `gives_up` ends the wait early. `on_activity` hears of each data file moved and each failed try, with the seconds
    for which the request may now be silent. Until the store `has_answered`, its URL may be mistyped, and nothing waits.
    """

    def __init__(
        self,
        url: str = "",
        seconds: float = 0.0,
        *,
        gives_up: Callable[[], bool] = lambda: False,
        on_activity: Callable[[float], None] = lambda _seconds: None,
        has_answered: bool = True,
    ) -> None:
        self.url, self.seconds, self.on_activity = url, seconds, on_activity
        self.outages = 0
        self._spent_at = -math.inf
        self._gives_up, self._has_answered = gives_up, has_answered
        self._failing: dict[object, float] = {}
        self._down_since = math.inf

    def __enter__(self) -> Self:
        _open.append(self)
        return self

    def __exit__(self, *_error: object) -> None:
        _open.remove(self)

    @property
    def is_down(self) -> bool:
        return self._down_since < math.inf

    @property
    def is_spent(self) -> bool:
        return time.monotonic() < self._spent_at + _SPENT_FOR_SECONDS

    def failed(self, request: object, began: float, problem: str) -> bool:
        """Note a failed try of a request that `began` then. Returns whether to wait for the store."""
        if self not in _open or not self._has_answered or self._gives_up():
            return False
        self._failing[request] = began
        waited = time.monotonic() - began
        if waited >= self.seconds or self.is_spent:
            self._spent_at = time.monotonic()
        if waited >= _DOWN_AFTER_SECONDS and not (self.is_down or self.is_spent):
            self._down_since, self.outages = began, self.outages + 1
            logger.warning(
                "%s is down (%s). Waiting for up to %s. Steps go on, and the newest is saved when it is back.",
                *(self.url, problem, in_words(self.seconds)),
            )
        return not self.is_spent

    def ended(self, request: object, answered: bool) -> None:
        self._has_answered |= answered
        if self._failing.pop(request, None) is not None and not self._failing and self.is_down:
            since, self._down_since = self._down_since, math.inf
            if answered and since < math.inf:
                logger.info("%s is back after %s.", self.url, in_words(time.monotonic() - since))


_NO_PATIENCE = Patience()


def is_within(url: str, folder_url: str) -> bool:
    return f"{url}/".startswith(f"{folder_url}/")


def patience_with(url: str) -> Patience:
    """The innermost that covers this place."""
    return next((each for each in _open[::-1] if is_within(url, each.url)), _NO_PATIENCE)
