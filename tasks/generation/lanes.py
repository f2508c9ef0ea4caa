"""Run a job's pending batches as one task each, on one child for each device."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stepsafe.storage.attempts import HEARTBEAT_SECONDS
from stepsafe.storage.errors import BadInput, JobChanged, JobFailed, Paused, StoreError, paused, some_lines
from stepsafe.storage.job import RECEIPTS, Job
from stepsafe.storage.status import committed_steps
from stepsafe.tasks.generation.assignment import Assignment
from stepsafe.tasks.generation.batch_queue import BatchQueue
from stepsafe.tasks.generation.batches import Batch
from stepsafe.tasks.generation.outputs import Row
from stepsafe.tasks.generation.plan import FAILURES, Plan, goal_batches
from stepsafe.tasks.generation.team import Share
from stepsafe.tasks.process.runner import RetriesSpent, Runner
from stepsafe.tasks.process.supervisor import Supervisor
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.stopping import Limits, limits_for, stopped_by_signal

logger = logging.getLogger(__name__)

_CHILD = "stepsafe.tasks.generation.child"
# A device is given up once this many batches in a row have spent all their retries on it.
_MOST_CRASHED_BATCHES = 3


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
    is_loaded: bool = False
    is_lost: bool = False


class _DeviceLost(Exception):
    """A lane can take no more batches. The message says why."""


class Lanes:
    def __init__(
        self,
        spec: GenerateJob,
        job: Job,
        runner: Runner,
        plan: Plan,
        done: Mapping[str, int],
        on_done: Callable[[str, int, list[Row]], None] = lambda *_: None,
        share: Share | None = None,
    ) -> None:
        """`done` has the steps of each finished batch. With a `share`, other workers do the same job meanwhile."""
        self._spec, self._job, self._runner, self._plan = spec, job, runner, plan
        self._on_done, self._share = on_done, share
        self._child_spec = child_spec(spec)
        self._positions = {number: position for position, number in enumerate(plan.batches, 1)}
        self._pending = [batch for batch in plan.batches.values() if batch.stream not in done]
        self._begun = {*job.streams(), *job.records.list(RECEIPTS)}
        # Batches that failed in an earlier run come last, so that they cannot keep the others from their turn.
        failed_before = set(job.records.list(FAILURES))
        own = filter(share.holds, self._pending) if share else self._pending
        self._queue = BatchQueue(sorted(own, key=lambda batch: batch.stream in failed_before))
        self._steps_before = self._steps_done = sum(done.values())
        self._steps_planned = sum(batch.steps_asked(spec, job) for batch in self._pending)
        self._lock = threading.Lock()
        self._pauses: list[Paused] = []
        self._lost: list[str] = []
        self._has_several = False
        self.failed: list[Batch] = []

    def run(self, devices: Sequence[str]) -> None:
        """Returns when every batch has finished or failed. Raises `JobFailed` if no working device is left."""
        devices = devices[: len(self._pending)]
        self._has_several = len(devices) > 1
        if self._has_several:
            self._runner.supervisor().close()  # it only made the checks
        lanes = [self._lane(device, number, len(devices)) for number, device in enumerate(devices)]
        while not self._pauses and (working := [lane for lane in lanes if not lane.is_lost]) and self._await_work():
            self._queue.join(lane.index for lane in working)
            self._runner.side_by_side([partial(self._work, lane) for lane in working])
        if self._pauses:
            raise paused(self._job.url, committed_steps(self._job), self._pauses[0].reason)
        if self._queue:
            raise JobFailed(
                f"{self._job.url} has batches left, and no device that works:{some_lines(self._lost)}\n"
                "The work so far is saved. Mend the cause or use another machine, and run the job again."
            )

    def _await_work(self) -> bool:
        """A worker that has run out stays until the others' last batches end, since it may have to resume one."""
        while self._share and not self._queue:
            began = time.monotonic()
            free, others_are_busy = self._share.free_batches(self._job, self._pending)
            self._queue = BatchQueue(free)
            if free or not others_are_busy:
                break
            if self._runner.stopping.wait(max(HEARTBEAT_SECONDS / 2, 10 * (time.monotonic() - began))):
                raise stopped_by_signal()
        return bool(self._queue)

    def _lane(self, device: str, number: int, count: int) -> _Lane:
        name, environment = device, {"STEPSAFE_LANE": str(number)} if count > 1 else {}
        if count > 1 and device.startswith("cuda:"):
            # Each child sees one GPU, so a journal replays alike on any of them.
            gpu, visible = int(device.removeprefix("cuda:")), os.environ.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"], device = visible.split(",")[gpu] if visible else str(gpu), "cuda"
        worker, workers = (self._share.index, self._share.of) if self._share else (0, 1)
        return _Lane(self._runner.supervisor(environment), name, device, worker + number * workers, count * workers)

    def _work(self, lane: _Lane) -> None:
        try:
            if not lane.is_loaded:
                self._load(lane)
            while batch := self._queue.take(lane.index):
                self._generate(lane, batch)
        except _DeviceLost as loss:
            logger.warning("%s gets no more batches in this run: %s", lane.name, loss)
            self._lost.append(f"{lane.name}: {loss}")
            lane.is_lost = True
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
            lane.is_loaded = True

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
            self._take_result(batch, result)
            self._queue.settle(batch, finished=True)

    def _judge_failure(self, lane: _Lane, batch: Batch, label: str, error: JobFailed | BadInput) -> None:
        """Give up the lane's device if the batch finishes on another. Otherwise the batch has failed."""
        reason = f"on {lane.name}: {error}" if self._has_several else str(error)
        logger.warning("%s (%s) failed: %s", label, batch.label, reason)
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

    def _take_result(self, batch: Batch, result: dict[str, Any]) -> None:
        if self._share and not result["rows"]:  # another worker has it, and perhaps more of the queue
            self._queue.keep_only(self._share.free_batches(self._job, self._pending)[0])
            return
        with self._lock:
            self._steps_done += result["steps"]
            self._on_done(batch.stream, result["steps"], result["rows"])

    def _try_batch(self, lane: _Lane, batch: Batch, label: str) -> Any:
        # After a failed try, ask the store how much budget is left. Otherwise count here, which saves a listing.
        limits, lane.limits = lane.limits or self._limits_of(lane), None
        assignment = Assignment(
            batch=batch,
            label=label,
            steps_asked=batch.steps_asked(self._spec, self._job),
            is_new=batch.stream not in self._begun,
            plan_records=self._plan.records,
            goal_batches=goal_batches(self._plan, self._spec),
            steps_done=self._steps_done,
            steps_before=self._steps_before,
            steps_planned=self._steps_planned,
            limits=limits,
        )
        self._begun.add(batch.stream)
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
        team, worker = (self._share.run_id, self._share.index) if self._share else (None, 0)
        place = {"device": lane.device, "lane": [lane.index, lane.of], "team": team, "worker": worker}
        return lane.child.call(f"{_CHILD}:{function}", document=self._child_spec, place=place, **arguments)

    def _task(self, lane: _Lane, name: str, work: Callable[[], Any], stream: str | None = None) -> Any:
        name = f"{name} on {lane.name}" if self._has_several else name
        return self._runner.run_task(name, work, job=self._job, retries=self._spec.retries, stream=stream)
