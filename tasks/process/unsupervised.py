"""Staying alive in the user's own process, where there is no supervisor: a bare `Run`, or a callback."""

from __future__ import annotations

import faulthandler
import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile

from stepsafe.storage.attempts import Attempt, launch
from stepsafe.storage.backends.patience import Patience
from stepsafe.storage.errors import StepsafeError
from stepsafe.storage.job import Job
from stepsafe.storage.status import read_attempts
from stepsafe.tasks.options import Liveness
from stepsafe.tasks.process import stacks
from stepsafe.tasks.process.child_process import family_of, processor_seconds
from stepsafe.tasks.process.watchdog import Stalls, Watchdog
from stepsafe.tasks.progress import Progress, listening
from stepsafe.tasks.stopping import forget_signal, note_signal, signalled

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_SECONDS_TO_RECORD = 3.0
_STDERR = 2


def patience_for(job: Job, liveness: Liveness) -> Patience:
    """A job that names its patience waits from its first request on."""
    return Patience(
        job.url,
        liveness.store_patience,
        gives_up=lambda: signalled(liveness.grace),
        has_answered=liveness.store_patience != Liveness.store_patience,
    )


@contextmanager
def looking_after(job: Job, liveness: Liveness, attempt: Callable[[], Attempt | None]) -> Iterator[None]:
    """`attempt` gives this process's, if it has one."""
    launch.time = time.time()
    with ExitStack() as stack:
        stack.callback(setattr, launch, "time", None)  # if no attempt has taken it
        patience = stack.enter_context(patience_for(job, liveness))
        if liveness.notices:
            from stepsafe.tasks.process.notices import watching  # httpx is slow to import

            stack.callback(forget_signal)
            stack.enter_context(watching(liveness.notices, note_signal))
        if liveness.stall_timeout != "off":
            watcher = _Watcher(job, liveness, attempt)
            patience.on_activity = watcher.watchdog.excuse
            stack.callback(watcher.end)
            stack.enter_context(listening(watcher.heard))
        yield


class _Watcher:
    """With `auto` it only reports a stall, since the process may be sitting in a debugger."""

    def __init__(self, job: Job, liveness: Liveness, attempt: Callable[[], Attempt | None]) -> None:
        self._job, self._attempt, self._stalls = job, attempt, Stalls()
        self._exits, self._silent_deaths = liveness.stall_timeout != "auto", 0
        if self._exits and job.identity():
            bound = job.bound  # looking must not tie the job to an identity that may yet be redefined
            self._stalls.load(job)
            newest_first = read_attempts(job, settle=False)[::-1]
            silent = takewhile(lambda a: not a.ended and a.resumed_from == newest_first[0].resumed_from, newest_first)
            self._silent_deaths, job.bound = min(len(list(silent)), 16), bound
        self.watchdog = Watchdog(liveness, self._stalls, lambda: processor_seconds(family_of(os.getpid())))
        self._ended, self._armed = threading.Event(), self.watchdog.limit
        self._thread = threading.Thread(target=self._watch, name="stepsafe-watchdog", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join()
        if self._exits:
            faulthandler.cancel_dump_traceback_later()

    def heard(self, progress: Progress) -> None:
        self.watchdog.heard(progress)
        if self._exits and self.watchdog.limit != self._armed:
            self._arm()

    def _watch(self) -> None:
        while not self._ended.wait(_TICK_SECONDS):
            self.watchdog.tick()
            if self._exits:
                self._arm()
            if self.watchdog.has_stalled:
                self._report()

    def _arm(self) -> None:
        """This timer fires only if our thread cannot run, as when a hung call holds the GIL.

        It leaves no record of a stall, so each attempt that has died in silence at this step doubles its time.
        """
        self._armed = self.watchdog.limit
        left = self._armed.busy * 2**self._silent_deaths - self.watchdog.silence
        faulthandler.dump_traceback_later(max(0.0, left) + _SECONDS_TO_RECORD, exit=True, file=_STDERR)

    def _report(self) -> None:
        with tempfile.TemporaryFile() as file:
            faulthandler.dump_traceback(file)
            file.seek(0)
            threads = stacks.readable(file.read())
        error = self.watchdog.stall(stacks.places({"the process": threads}))
        ending = "Ending the process" if self._exits else "Give stall_timeout a duration to have such a process ended"
        logger.warning("%s: %s. %s.\n%s", self._job.url, error, ending, threads)
        if not self._exits:
            return
        with suppress(StepsafeError):
            if attempt := self._attempt():
                self._stalls.store(self._job)
                attempt.end(error)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(error.exit_status)
