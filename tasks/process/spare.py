"""A second child that has done its imports and waits, so that a restart takes a moment."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from stepsafe.tasks.process.child_process import ChildProcess

SWITCH = "STEPSAFE_SPARE"

# A job that is over sooner has no use for one.
_SECONDS_AFTER_THE_FIRST_REPORT = 1.0


class Spare:
    """It imports `module`, which is ours, and then the libraries that the working child has reported."""

    def __init__(self, new_child: Callable[[], ChildProcess]) -> None:
        self.module = ""
        self.is_wanted = os.environ.get(SWITCH, "").strip().lower() not in ("off", "0", "false", "no")
        self._new_child = new_child
        self._child: ChildProcess | None = None
        self._imports: dict[str, list[str]] = {}
        self._takes_libraries = True
        self._due: float | None = None

    def follow(self, libraries: list[str], own: list[str]) -> None:
        self._imports = {"libraries": libraries, "own": own}
        if self._child is None:
            self._due = self._due or time.monotonic() + _SECONDS_AFTER_THE_FIRST_REPORT
        elif self._takes_libraries:
            self._child.send(type="imports", **self._imports)

    def keep_ready(self) -> None:
        """Call often. One that has died is not replaced, since the machine may be short of memory."""
        if self._child and self._child.is_unfit:
            self.limit_to_our_own()
            self.end()
            self._due = time.monotonic()
        if self.is_wanted and self._due is not None and time.monotonic() >= self._due:
            self._child, self._due = self._new_child(), None
            self._child.send(type="preload", name=self.module)
            self.follow(**self._imports)

    def limit_to_our_own(self) -> None:
        self._takes_libraries = False

    def take(self) -> ChildProcess | None:
        child, self._child, self._due = self._child, None, None
        return child if child and not child.exited.is_set() else None

    def end(self) -> None:
        if child := self.take():
            child.kill()
            child.exited.wait()
