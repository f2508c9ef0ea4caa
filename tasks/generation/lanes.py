"""Run a job's pending batches as one task each, on one child for each device."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from stepsafe.storage.errors import BadInput, JobChanged, JobFailed, Paused, StoreError, paused, some_lines
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps, done_batches, step_streams
from stepsafe.tasks.generation.batch_queue import BatchQueue
from stepsafe.tasks.generation.outputs import Outputs
from stepsafe.tasks.generation.plan import FAILURES, Assignment, Batch
from stepsafe.tasks.process.runner import RetriesSpent, Runner, newest_step
from stepsafe.tasks.process.supervisor import Supervisor
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.stopping import Limits, limits_for

logger = logging.getLogger(__name__)

_CHILD = "stepsafe.tasks.generation.child"
_INDEX_EVERY_SECONDS = 30
# A device is given up once this many batches in a row have spent all their retries on it.
_MOST_CRASHED_BATCHES = 3


class Share(BaseModel):
    """One worker's part of a job. Its parent flow run fills this in."""

    index: int = Field(ge=0, description="Which worker this is, from 0.")
    of: int = Field(gt=0, description="How many workers there are.")
    run_id: str = Field(description="The run whose budget applies.")

    def holds(self, batch: Batch) -> bool:
        return batch.number % self.of == self.index

    def committed_steps(self, job: Job) -> int:
        done = done_batches(job)
        own = (name for name in step_streams(job) if int(name.rpartition("-")[2]) % self.of == self.index)
        return sum(done[name].steps if name in done else newest_step(job, name) for name in own)


def child_spec(spec: GenerateJob) -> dict[str, Any]:
    """The spec without its items, which reach the child batch by batch."""
    return {**spec.model_dump(mode="json", exclude={"prompts"}), "count": 1}


@dataclass
class _Lane:
    child: Supervisor
    name: str
    """The device as the user knows it."""
    device: str
    """The device as the child sees it."""
    index: int
    of: int
    limits: Limits | None = None
    crashed_batches: int = 0


class _DeviceLost(Exception):
    """A lane can take no more batches. The message says why."""


class Lanes:
    def __init__(
        self, spec: GenerateJob, job: Job, runner: Runner, batches: Sequence[Batch], outputs: Outputs, share: Share
    ) -> None:
        self._spec, self._job, self._runner, self._outputs, self._share = spec, job, runner, outputs, share
        self._child_spec = child_spec(spec)
        self._positions = {batch.number: position for position, batch in enumerate(batches, 1)}
        pending = [batch for batch in batches if batch.stream not in outputs.rows]
        # Batches that failed in an earlier run come last, so that they cannot keep the others from their turn.
        failed_before = set(job.records.list(FAILURES))
        self._queue = BatchQueue(sorted(filter(share.holds, pending), key=lambda batch: batch.stream in failed_before))
        self._steps_before = self._steps_done = sum(outputs.steps.values())
        self._steps_planned = sum(batch.steps_asked(spec, job) for batch in pending)
        self._index_due = time.monotonic() + _INDEX_EVERY_SECONDS
        self._lock = threading.Lock()
        self._pauses: list[Paused] = []
        self._lost: list[str] = []
        self._has_several = False
        self.failed: list[Batch] = []

    def run(self, devices: Sequence[str]) -> None:
        """Returns when every batch has finished or failed. Raises `JobFailed` if no working device is left."""
        devices = devices[: len(self._queue)]
        self._has_several = len(devices) > 1
        if self._has_several:
            self._runner.supervisor().close()  # it only made the checks
        lanes = [self._lane(device, number, len(devices)) for number, device in enumerate(devices)]
        self._queue.join(lane.index for lane in lanes)
        if lanes:
            self._runner.side_by_side([partial(self._work, lane) for lane in lanes])
        if self._pauses:
            raise paused(self._job.url, committed_steps(self._job), self._pauses[0].reason)
        if self._queue:
            raise JobFailed(
                f"{self._job.url} has batches left, and no device that works:{some_lines(self._lost)}\n"
                "The work so far is saved. Mend the cause or use another machine, and run the job again."
            )

    def _lane(self, device: str, number: int, count: int) -> _Lane:
        name, environment = device, {"STEPSAFE_LANE": str(number)} if count > 1 else {}
        if count > 1 and device.startswith("cuda:"):
            # Each child sees one GPU, so a journal replays alike on any of them.
            gpu, visible = int(device.removeprefix("cuda:")), os.environ.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"], device = visible.split(",")[gpu] if visible else str(gpu), "cuda"
        share, child = self._share, self._runner.supervisor(environment)
        return _Lane(child, name, device, share.index + number * share.of, count * share.of)

    def _work(self, lane: _Lane) -> None:
        try:
            self._load(lane)
            while batch := self._queue.take(lane.index):
                self._generate(lane, batch)
        except _DeviceLost as loss:
            logger.warning("%s gets no more batches in this run: %s", lane.name, loss)
            self._lost.append(f"{lane.name}: {loss}")
        except Paused as pause:
            if pause.reason == "signal":
                raise
            self._pauses.append(pause)  # the other lanes spend their own part of the budget
        finally:
            self._queue.leave(lane.index)

    def _load(self, lane: _Lane) -> None:
        def load() -> None:
            lane.limits = self._limits_of(lane)  # the budget's clock starts here
            self._call(lane, "load")

        try:
            self._task(lane, "load the model", load)
        except JobFailed as error:
            if self._has_several and not isinstance(error.__cause__, StoreError):
                raise _DeviceLost(error) from None
            raise

    def _generate(self, lane: _Lane, batch: Batch) -> None:
        label = f"batch {self._positions[batch.number]} of {len(self._positions)}"
        try:
            result = self._task(lane, label, partial(self._try_batch, lane, batch, label), batch.stream)
        except JobChanged:
            raise
        except (JobFailed, BadInput) as error:
            self._judge_failure(lane, batch, label, error)
        else:
            lane.crashed_batches = 0
            self._add_outputs(batch, result)
            self._queue.settle(batch, finished=True)

    def _judge_failure(self, lane: _Lane, batch: Batch, label: str, error: JobFailed | BadInput) -> None:
        """Give up the lane's device if the batch finishes on another. Otherwise the batch has failed."""
        reason = f"on {lane.name}: {error}" if self._has_several else str(error)
        logger.warning("%s (%s) failed: %s", label, batch.item_numbers, reason)
        may_be_the_device = isinstance(error, JobFailed) and not isinstance(error.__cause__, StoreError)
        if may_be_the_device and self._queue.hand_over(lane.index, batch):
            raise _DeviceLost(f"{label} failed on it, and then finished on another device.")
        self._queue.settle(batch, finished=False)
        self._job.records.put(f"{FAILURES}/{batch.stream}", reason)
        with self._lock:
            if batch not in self.failed:
                self.failed.append(batch)
        lane.crashed_batches += may_be_the_device and isinstance(error, RetriesSpent)
        if lane.crashed_batches == _MOST_CRASHED_BATCHES:
            raise _DeviceLost(f"{_MOST_CRASHED_BATCHES} batches in a row failed on it. The last: {error}")

    def _add_outputs(self, batch: Batch, result: dict[str, Any]) -> None:
        with self._lock:
            self._outputs.add(batch.stream, result["steps"], result["rows"])
            self._steps_done += result["steps"]
            if self._share.of == 1 and time.monotonic() > self._index_due:
                began = time.monotonic()
                self._outputs.publish_index()
                # A long index is written less often, so that it never takes more than 1% of the run.
                self._index_due = began + max(_INDEX_EVERY_SECONDS, 100 * (time.monotonic() - began))

    def _try_batch(self, lane: _Lane, batch: Batch, label: str) -> Any:
        # After a failed try, ask the store how much budget is left. Otherwise count here, which saves a listing.
        limits, lane.limits = lane.limits or self._limits_of(lane), None
        assignment = Assignment(
            batch=batch,
            label=label,
            steps_asked=batch.steps_asked(self._spec, self._job),
            batches=len(self._positions),
            steps_done=self._steps_done,
            steps_before=self._steps_before,
            steps_planned=self._steps_planned,
            limits=limits,
        )
        result = self._call(lane, "generate_batch", assignment=assignment.to_json())
        left = None if limits.max_steps is None else limits.max_steps - result["new_steps"]
        lane.limits = replace(limits, max_steps=left)
        return result

    def _limits_of(self, lane: _Lane) -> Limits:
        limits = limits_for(self._job, self._spec.budget.options(), self._runner.budget_id)
        if limits.max_steps is None:
            return limits
        each, extra = divmod(limits.max_steps, lane.of)
        return replace(limits, max_steps=each + (lane.index < extra))

    def _call(self, lane: _Lane, function: str, **arguments: Any) -> Any:
        where = {"device": lane.device, "lane": [lane.index, lane.of]}
        return lane.child.call(f"{_CHILD}:{function}", document=self._child_spec, **where, **arguments)

    def _task(self, lane: _Lane, name: str, work: Callable[[], Any], stream: str | None = None) -> Any:
        name = f"{name} on {lane.name}" if self._has_several else name
        return self._runner.run_task(name, work, job=self._job, retries=self._spec.retries, stream=stream)
