"""What rank 0 tells the outside: the attempt's record, the copies of the metrics, and the mirror."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress

from stepsafe.storage import CheckpointStore
from stepsafe.storage.attempts import Attempt, set_goal
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, Paused, StepsafeError, StoreError, Superseded
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.storage.stream import Row
from stepsafe.tasks.training.context import Context
from stepsafe.tasks.training.metrics import Tracker, Trackers

_VIEWS_COMPLETE = "views-complete"


class Bookkeeping:
    def __init__(self, context: Context, trackers: Sequence[type[Tracker]], total_steps: int, stack: ExitStack) -> None:
        store = self._store = context.store
        self._trackers = trackers
        self._mirror = None
        self._trackers_: Trackers | None = None
        if mirror := context.options.checkpoint.mirror:
            from stepsafe.storage.mirror import Mirror

            # Entered first, so that its last copy has the attempt's ending.
            self._mirror = stack.enter_context(Mirror(store.job, mirror))
        set_goal(store.job, total_steps)
        self.attempt: Attempt = stack.enter_context(Attempt.begin(store.job, details=dict(context.details)))
        stack.callback(self._close_copies)

    def go_on_from(self, entry: CheckpointId | None) -> None:
        if entry is not None:
            with suppress(CorruptCheckpoint):  # a lost picture is no reason to stop
                self._store.publish_views(entry)  # the last attempt may have died between its commit and these
        self._trackers_ = Trackers(self._store.job, self._store.log(entry) if entry else [], self._trackers)

    def committed(self, rows: list[Row]) -> None:
        if self._trackers_ is not None:
            self._trackers_.committed(rows)
        if self._mirror is not None:
            self._mirror.poke()

    def finished(self) -> None:
        self._close_copies()
        self._store.job.records.put(_VIEWS_COMPLETE, self._store.history()[-1].name)

    def _close_copies(self) -> None:
        trackers_, self._trackers_ = self._trackers_, None
        if trackers_ is not None:
            trackers_.close()


def complete_views(store: CheckpointStore, final: CheckpointId, trackers: Sequence[type[Tracker]]) -> None:
    """For a job that was killed just after its final commit. A store that may only be read is left as it is."""
    if store.job.records.get_or_ignore(_VIEWS_COMPLETE) != final.name:
        with suppress(StoreError, CorruptCheckpoint):
            store.publish_views(final)
            Trackers(store.job, store.log(final), trackers).close()
            store.job.records.put(_VIEWS_COMPLETE, final.name)


def record_early_failure(job: Job, error: BaseException) -> None:
    """A failure before the first step shows in `status`, and lets a job with nothing saved be defined anew.

    It leaves no mark on a job that is running or finished, nor does a refusal on one that has checkpoints.
    """
    if not isinstance(error, Exception) or isinstance(error, Paused | Superseded | StoreError):
        return
    with suppress(StepsafeError):
        refused = isinstance(error, BadInput) and CheckpointStore(job).history()
        if not refused and job_status(job, with_outputs=False).state not in ("running", "finished"):
            with Attempt.begin(job) as attempt:
                attempt.end(error)
