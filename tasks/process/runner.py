"""How a job's tasks are run and retried. `--direct` and Prefect share all of it but the outermost loop."""

from __future__ import annotations

import contextvars
import logging
import os
import signal
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, Self, TypeVar

from stepsafe.storage.backends.patience import Patience, patience_with
from stepsafe.storage.errors import JobFailed, StepsafeError, StoreUnavailable
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps
from stepsafe.storage.stream import Stream
from stepsafe.tasks.options import Budget, Liveness
from stepsafe.tasks.process import slurm
from stepsafe.tasks.process.lookout import Lookout
from stepsafe.tasks.process.srun import Crew
from stepsafe.tasks.process.supervisor import Supervisor
from stepsafe.tasks.progress import Progress, listening
from stepsafe.tasks.stopping import AsSigterm, handling, sigusr1_is_free, stopped_by_signal

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LONGEST_DELAY_SECONDS = 30

_early_child: contextvars.ContextVar[Supervisor | None] = contextvars.ContextVar("early_child", default=None)


@contextmanager
def early_child(preload: Sequence[str]) -> Iterator[None]:
    """Start a child before there is a runner, so that its imports overlap the Prefect server's start."""
    with Supervisor() as supervisor:
        supervisor.start(preload)
        token = _early_child.set(supervisor)
        try:
            yield
        finally:
            _early_child.reset(token)
            supervisor.interrupt()  # if no runner took it, there is no need to let it finish importing


class RetriesSpent(JobFailed):
    """A task has failed too many times in a row with no progress. `__cause__` is its last error."""


@dataclass(frozen=True)
class Outcome:
    """How a finished job ended. `pictures` are job-relative paths to show in its report."""

    url: str
    outputs_url: str
    message: str
    pictures: Sequence[str] = ()
    means: Sequence[Sequence[str]] = ()
    """A table of its scores, heading first."""
    finished: bool = True
    completed_steps: int = 0
    checkpoint: str | None = None
    """A flow fills in these two, as it does for `Paused`."""


class _PassingOn(AsSigterm):
    """Where the user's code has a handler for SIGUSR1, the signal is for that code."""

    def __init__(self, supervisors: Mapping[str, Supervisor]) -> None:
        super().__init__()
        self._supervisors = supervisors

    def __call__(self, *_signal: object) -> None:
        pids = [pid for supervisor in list(self._supervisors.values()) for pid in supervisor.sigusr1_pids]
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
        if not pids:
            super().__call__()


class Runner(ABC):
    """Owns one run's child processes. `environment` reaches only them, so it may hold secrets."""

    def __init__(self, run_id: str, environment: Mapping[str, str] | None = None) -> None:
        self.run_id = run_id
        self.budget_id = run_id
        """Restarts with the same one share one budget."""
        self.environment = dict(environment or {})
        self.stopping = threading.Event()
        self.terminal: int | None = None
        """The file that a user's program may have as its stdout. With none, its output goes to the log."""
        self.trusts_store = False
        """Whether a store that does not answer at the start is down, and not mistyped."""
        self.crew: Crew | None = None
        """The other processes that `srun` has started for this job."""
        self._lookout, self._opened = Lookout(), ExitStack()
        self._supervisors: dict[str, Supervisor] = {}
        self._committed: dict[tuple[str, str | None], int] = {}
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and not isinstance(error, Exception):
            self.stop()
        with self._opened as closing:
            for supervisor in self._supervisors.values():
                closing.callback(supervisor.close, error)

    def look_after(self, url: str, liveness: Liveness, budget: Budget) -> None:
        """Call before the first request to the store. From here on, hangs, outages and warnings are dealt with."""
        url, gives_up = Job(url).url, self.stopping.is_set
        trusted = self.trusts_store or liveness.store_patience != Liveness.store_patience
        self._opened.enter_context(Patience(url, liveness.store_patience, gives_up=gives_up, has_answered=trusted))
        if slurm_job := slurm.current.get():
            self.budget_id = slurm_job.budget_id()
            if not (self.crew and self.crew.rank):
                self._opened.enter_context(slurm_job.watching_time_limit(liveness.grace, self.stop))
        self._lookout = Lookout(url, self.run_id, liveness, budget, self.budget_id)
        if threading.current_thread() is threading.main_thread() and sigusr1_is_free():
            self._opened.enter_context(handling(signal.SIGUSR1, _PassingOn(self._supervisors)))
        if liveness.notices:
            from stepsafe.tasks.process.notices import watching  # httpx is slow to import

            self._opened.enter_context(watching(liveness.notices, self.stop))

    def supervisor(
        self, environment: Mapping[str, str] | None = None, processes: int = 1, launcher: Sequence[str] = ()
    ) -> Supervisor:
        """The supervisor for these options. The same options give the same one, whose child may be running already."""
        key = repr((sorted((environment or {}).items()), processes, list(launcher)))
        with self._lock:
            if self.stopping.is_set():
                raise stopped_by_signal()
            if key not in self._supervisors:
                self._supervisors[key] = self._new_supervisor(environment or {}, processes, launcher)
            self._supervisors[key].lookout = self._lookout
            return self._supervisors[key]

    def _new_supervisor(self, environment: Mapping[str, str], processes: int, launcher: Sequence[str]) -> Supervisor:
        environment = {**self.environment, **environment}
        early = None if environment or launcher else _early_child.get()
        return early or Supervisor(environment, processes, launcher)

    @abstractmethod
    def run_task(self, name: str, work: Callable[[], T], *, job: Job, retries: int, stream: str | None = None) -> T:
        """Do the work as one task. Raises `RetriesSpent` after `retries` more failures in a row with no progress.

        With a `stream`, only steps committed there are progress, since other devices may be working on the same job.
        """

    def side_by_side(self, works: Sequence[Callable[[], T]]) -> list[T]:
        """Run each on a thread. The first error, or a signal, makes all children save and stop."""
        if len(works) == 1:
            return [works[0]()]
        with ThreadPoolExecutor(len(works)) as pool:
            futures = [pool.submit(contextvars.copy_context().run, work) for work in works]
            try:
                while (waited := wait(futures, timeout=1, return_when=FIRST_EXCEPTION)).not_done:
                    for future in waited.done:
                        future.result()
            except BaseException:
                self.stop()
                raise
        return [future.result() for future in futures]

    def end_children(self) -> None:
        """Free their memory. A later call starts a new one."""
        for supervisor in list(self._supervisors.values()):
            supervisor.close()

    def stop(self) -> None:
        with self._lock:
            self.stopping.set()
            for supervisor in self._supervisors.values():
                supervisor.interrupt()

    def advanced(self, job: Job, stream: str | None, *, first_look_only: bool = False) -> bool:
        """Whether the job, or its one stream, has committed steps since the last look. Each look costs a listing."""
        key = job.url, stream
        if first_look_only and (stream or key in self._committed):  # for each batch, that would be one request more
            return False
        try:
            steps = committed_steps(job) if stream is None else newest_step(job, stream)
        except StoreUnavailable as error:
            if not error.retryable:
                raise
            return False
        before, self._committed[key] = self._committed.get(key, 0 if stream else steps), steps
        return steps > before


def newest_step(job: Job, stream: str) -> int:
    entries = Stream(job, job.require(), stream).listing().entries
    return entries[-1].step if entries else 0


class Retries(Generic[T]):
    """Counts one task's tries. Each call makes a try, and raises a `retryable` error only if another is allowed."""

    def __init__(
        self, runner: Runner, name: str, work: Callable[[], T], job: Job, retries: int, stream: str | None
    ) -> None:
        self._runner, self._name, self._work, self._retries = runner, name, work, retries
        self._job, self._stream = job, stream
        self.failures_in_a_row = 0
        self._stepped = False

    def __call__(self) -> T:
        if self._runner.stopping.wait(self._delay()):
            raise stopped_by_signal()
        self._stepped = False
        self._runner.advanced(self._job, self._stream, first_look_only=True)
        outages = patience_with(self._job.url).outages
        try:
            with listening(partial(self._note, threading.current_thread())):
                return self._work()
        except StepsafeError as error:
            if error.retryable:
                self._count(error, outages)
            raise

    def _note(self, own: threading.Thread, _progress: Progress) -> None:
        """Listeners hear every task of this process, and each task reports from its own thread."""
        self._stepped |= threading.current_thread() is own

    def _delay(self) -> int:
        return min(1 << (self.failures_in_a_row - 1), _LONGEST_DELAY_SECONDS) if self.failures_in_a_row else 0

    def _count(self, error: StepsafeError, earlier_outages: int) -> None:
        """A try that met an outage of the store is not counted, since that may have been the cause."""
        progressed = self._runner.advanced(self._job, self._stream) and self._stepped
        progressed |= patience_with(self._job.url).outages > earlier_outages
        self.failures_in_a_row = 0 if progressed else self.failures_in_a_row + 1
        if self.failures_in_a_row > self._retries:
            times = "once" if self.failures_in_a_row == 1 else f"{self.failures_in_a_row} times in a row"
            spent = RetriesSpent(
                f"{self._name} failed {times} with no progress (retries: {self._retries}). Last error: {error}"
            )
            spent.exit_status = error.exit_status
            raise spent from error
        when = "now" if progressed else f"in {self._delay()} s (retry {self.failures_in_a_row} of {self._retries})"
        logger.warning("%s: %s. Trying again %s.", self._name, str(error).rstrip("."), when)


class DirectRunner(Runner):
    """Runs tasks with no Prefect."""

    def __init__(self) -> None:
        super().__init__(uuid.uuid4().hex)

    def run_task(self, name: str, work: Callable[[], T], *, job: Job, retries: int, stream: str | None = None) -> T:
        tries = Retries(self, name, work, job, retries, stream)
        while True:
            try:
                return tries()
            except StepsafeError as error:
                if not error.retryable:
                    raise
