"""Inside a Slurm job: stop before its time limit, and requeue it until the work is done.

Slurm requeues a job that it preempts or whose node fails, but not one that runs out of time.
"""

from __future__ import annotations

import logging
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from stepsafe.storage.errors import JobFailed, Paused, StoreError, StoreUnavailable
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps

logger = logging.getLogger(__name__)

_RECORDS = "slurm"
# All of a cluster's jobs share one controller, so it is asked seldom.
_LOOK_SECONDS = 300
_SECONDS_TO_REQUEUE = 10
_SCONTROL_SECONDS = 20
_SCONTROL_TRIES = 3

current: ContextVar[SlurmJob | None] = ContextVar("slurm_job", default=None)
"""Set only by `run` and `exec`. A Slurm job that merely hosts a pool worker or a drill is not theirs to requeue."""


class _NoAnswer(Exception):
    pass


class SlurmJob:
    """The Slurm job that this process is part of. `url` names the stepsafe job that it works on."""

    def __init__(self, url: str, retries: int) -> None:
        variables = os.environ
        # The plain id of an array's last element names the whole array.
        is_element = "SLURM_ARRAY_TASK_ID" in variables
        self.id = ("{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}" if is_element else "{SLURM_JOB_ID}").format(**variables)
        self._url, self._retries = url, retries
        self._restarts = int(variables.get("SLURM_RESTART_COUNT", "0"))
        self._name = re.sub(r"\W", "-", f"{variables.get('SLURM_CLUSTER_NAME', 'slurm')}-{self.id}")

    @staticmethod
    def is_around() -> bool:
        return "SLURM_JOB_ID" in os.environ

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    @contextmanager
    def requeueing(self) -> Iterator[None]:
        """Around the whole run. A signal or an outage of the store may pass. Any other failure has had its retries."""
        try:
            with self.as_current():
                yield
        except (Paused, StoreUnavailable) as error:
            if isinstance(error, StoreUnavailable) or error.reason == "signal":
                self._requeue(error)
            elif error.reason == "budget":
                self._note(budgets_spent=self._notes().get("budgets_spent", 0) + 1)
            raise

    def budget_id(self) -> str:
        """A budget outlasts a requeue. Once it is spent, the script's next command gets a new one."""
        return f"{self._name}-{self._notes().get('budgets_spent', 0)}"

    @contextmanager
    def watching_time_limit(self, grace: float, stop: Callable[[], None]) -> Iterator[None]:
        """A thread calls `stop` while there is still time to save."""
        ended = threading.Event()

        def watch() -> None:
            margin = None
            while (left := self._seconds_left(warn=margin is None)) is not None:
                margin = margin or min(grace + _SECONDS_TO_REQUEUE, left / 2)
                if left <= margin and not ended.is_set():
                    logger.warning("Slurm job %s ends in %.0f s. Saving and stopping.", self.id, left)
                    stop()
                # Look again even when it is time, since the limit may have been raised.
                if left <= margin or ended.wait(min(left - margin, _LOOK_SECONDS)):
                    return

        threading.Thread(target=watch, name="stepsafe-slurm", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _seconds_left(self, warn: bool) -> float | None:
        try:
            facts = self._facts()
        except _NoAnswer as error:
            logger.warning(
                "The time limit of Slurm job %s is not known: %s. `sbatch --signal=USR1@90` warns of it.",
                self.id,
                error,
            )
            return None
        if warn and (facts.get("BatchFlag", "0") != "0" and facts.get("Requeue") == "0"):
            logger.warning("Slurm job %s cannot be requeued. Give sbatch --requeue, or submit it again.", self.id)
        return int(end) - time.time() if (end := facts.get("EndTime", "")).isdecimal() else None

    def _requeue(self, error: Exception) -> None:
        if os.isatty(0):
            return  # a person pressed Ctrl-C, in a job that may be their notebook
        try:
            facts = self._facts()
            if facts.get("BatchFlag") == "0" or facts.get("Requeue") == "0":
                return
            if int(facts.get("Restarts", self._restarts)) > self._restarts:
                logger.info("Slurm has requeued job %s.", self.id)
            elif _was_cancelled(facts):
                logger.info("Slurm job %s was cancelled, so it is not requeued.", self.id)
            else:
                self._require_progress(error)
                # Said first, because Slurm ends a requeued job at once.
                logger.info("Requeueing Slurm job %s, which goes on from the last checkpoint.", self.id)
                _scontrol("requeue", self.id)
        except _NoAnswer as problem:
            logger.warning("Slurm job %s was not requeued: %s. Submit it again to go on.", self.id, problem)

    def _require_progress(self, error: Exception) -> None:
        """A time limit that is too short to save a step would otherwise be spent again and again."""
        steps, since = 0, -1
        with suppress(StoreError):  # with the store down, every restart counts
            notes, steps = self._notes(), committed_steps(Job(self._url))
            since = notes.get("since", -1) if steps == notes.get("steps", 0) else self._restarts
            self._note(steps=steps, since=since)
        if (fruitless := self._restarts - since) > self._retries:
            raise JobFailed(
                f"Slurm job {self.id} has ended {fruitless} times in a row with no new step "
                f"(retries: {self._retries}), so it is not requeued. If its time ran out, give it more with --time. "
                f"The last time: {error}"
            )

    def _facts(self) -> dict[str, str]:
        shown = _scontrol("show", "job", self.id)
        # The job's name comes first and is free text. The first match wins after it, ahead of its comment and paths.
        pairs = re.findall(r"(\w+)=(\S*)", shown.partition("\n")[2] or shown)
        return dict(reversed(pairs))

    def _notes(self) -> dict[str, int]:
        job = Job(self._url)
        return (job.identity() and job.records.get_or_ignore(f"{_RECORDS}/{self._name}")) or {}

    def _note(self, **values: int) -> None:
        if (job := Job(self._url)).identity():
            job.records.put(f"{_RECORDS}/{self._name}", self._notes() | values)


def _was_cancelled(facts: dict[str, str]) -> bool:
    """While a job's processes end, its state is COMPLETING whatever the cause."""
    is_ending = facts.get("JobState") in ("CANCELLED", "COMPLETING")
    return is_ending and facts.get("Reason") != "TimeLimit" and not facts.get("PreemptTime", "").isdecimal()


def _scontrol(*arguments: str) -> str:
    problem = ""
    for _ in range(_SCONTROL_TRIES):
        try:
            done = subprocess.run(
                ["scontrol", *arguments],
                env=os.environ | {"SLURM_TIME_FORMAT": "%s"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_SCONTROL_SECONDS,
            )
        except FileNotFoundError:
            raise _NoAnswer("scontrol is not on PATH") from None
        except subprocess.TimeoutExpired:
            problem = "scontrol does not answer"
            continue
        if done.returncode == 0:
            return done.stdout
        problem = f'scontrol says "{(done.stderr or done.stdout).strip()}"'
    raise _NoAnswer(problem)
