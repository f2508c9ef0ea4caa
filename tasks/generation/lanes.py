"""Run a job's pending batches as one task each, on one child for each device."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from stepsafe.storage.errors import BadInput, JobChanged, JobFailed, Paused, paused
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps
from stepsafe.tasks.generation.outputs import Outputs
from stepsafe.tasks.generation.plan import FAILURES, Assignment, Batch
from stepsafe.tasks.process.runner import Runner
from stepsafe.tasks.process.supervisor import Supervisor
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.stopping import Limits, limits_for

logger = logging.getLogger(__name__)

_CHILD = "stepsafe.tasks.generation.child"
_INDEX_EVERY_SECONDS = 30


class Share(BaseModel):
    """One worker's part of a job. Its parent flow run fills this in."""

    index: int = Field(ge=0, description="Which worker this is, from 0.")
    of: int = Field(gt=0, description="How many workers there are.")
    run_id: str = Field(description="The run whose budget applies.")

    def holds(self, batch: Batch) -> bool:
        return batch.number % self.of == self.index


def child_spec(spec: GenerateJob) -> dict[str, Any]:
    """Items reach the child batch by batch."""
    return {**spec.model_dump(mode="json", exclude={"prompts"}), "count": 1}


@dataclass
class _Lane:
    child: Supervisor
    device: str
    index: int
    of: int
    limits: Limits | None = None


class Lanes:
    def __init__(
        self, spec: GenerateJob, job: Job, runner: Runner, batches: Sequence[Batch], outputs: Outputs, share: Share
    ) -> None:
        self._spec, self._job, self._runner, self._outputs, self._share = spec, job, runner, outputs, share
        self._child_spec = child_spec(spec)
        self._positions = {batch.number: position for position, batch in enumerate(batches, 1)}
        pending = [batch for batch in batches if batch.stream not in outputs.rows]
        self._queue = deque(filter(share.holds, pending))
        self._steps_before = self._steps_done = sum(outputs.steps.values())
        self._steps_planned = sum(batch.steps_asked(spec, job) for batch in pending)
        self._index_due = time.monotonic() + _INDEX_EVERY_SECONDS
        self._lock = threading.Lock()
        self._pauses: list[Paused] = []
        self.failed: list[Batch] = []

    def run(self, devices: Sequence[str]) -> None:
        """Returns when every batch has finished or failed."""
        devices = devices[: len(self._queue)]
        if len(devices) > 1:
            self._runner.supervisor().close()  # it only made the checks
        lanes = [self._lane(device, number, len(devices)) for number, device in enumerate(devices)]
        if lanes:
            self._runner.side_by_side([partial(self._work, lane) for lane in lanes])
        if self._pauses:
            raise paused(self._job.url, committed_steps(self._job), self._pauses[0].reason)

    def _lane(self, device: str, number: int, count: int) -> _Lane:
        environment = {"STEPSAFE_LANE": str(number)} if count > 1 else {}
        if count > 1 and device.startswith("cuda:"):
            # Each child sees one GPU, so a journal replays alike on any of them.
            gpu, visible = int(device.removeprefix("cuda:")), os.environ.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"], device = visible.split(",")[gpu] if visible else str(gpu), "cuda"
        share = self._share
        return _Lane(self._runner.supervisor(environment), device, share.index + number * share.of, count * share.of)

    def _work(self, lane: _Lane) -> None:
        try:
            self._task("load the model", partial(self._load, lane))
            while batch := self._take():
                self._generate(lane, batch)
        except Paused as pause:
            if pause.reason == "signal":
                raise
            self._pauses.append(pause)  # the other lanes spend their own part of the budget

    def _load(self, lane: _Lane) -> None:
        lane.limits = self._limits_of(lane)  # the budget's clock starts here
        self._call(lane, "load")

    def _take(self) -> Batch | None:
        with self._lock:
            return self._queue.popleft() if self._queue else None

    def _generate(self, lane: _Lane, batch: Batch) -> None:
        label = f"batch {self._positions[batch.number]} of {len(self._positions)}"
        try:
            result = self._task(label, partial(self._try_batch, lane, batch, label))
        except JobChanged:
            raise
        except (JobFailed, BadInput) as error:
            logger.warning("%s (%s) failed: %s", label, batch.item_numbers, error)
            self._job.records.put(f"{FAILURES}/{batch.stream}", str(error))
            self.failed.append(batch)
            return
        with self._lock:
            self._outputs.add(batch.stream, result["steps"], result["rows"])
            self._steps_done += result["steps"]
            if self._share.of == 1 and time.monotonic() > self._index_due:
                began = time.monotonic()
                self._outputs.publish_index()
                # A long index is written less often, so that it never takes more than 1% of the run.
                self._index_due = began + max(_INDEX_EVERY_SECONDS, 100 * (time.monotonic() - began))

    def _try_batch(self, lane: _Lane, batch: Batch, label: str) -> Any:
        # Only the store knows what a failed try spent. After a good one, counting saves a listing of the whole job.
        limits, lane.limits = lane.limits or self._limits_of(lane), None
        assignment = Assignment(
            batch=batch,
            label=label,
            steps_asked=batch.steps_asked(self._spec, self._job),
            batches=len(self._positions),
            steps_done=self._steps_done,
            steps_before=self._steps_before,
            steps_planned=self._steps_planned,
            max_steps=limits.max_steps,
            deadline=limits.deadline,
        )
        result = self._call(lane, "generate_batch", assignment=assignment.to_json())
        left = None if limits.max_steps is None else limits.max_steps - result["new_steps"]
        lane.limits = replace(limits, max_steps=left)
        return result

    def _limits_of(self, lane: _Lane) -> Limits:
        limits = limits_for(self._job, self._spec.budget.options(), self._share.run_id)
        if limits.max_steps is None:
            return limits
        each, extra = divmod(limits.max_steps, lane.of)
        return replace(limits, max_steps=each + (lane.index < extra))

    def _call(self, lane: _Lane, function: str, **arguments: Any) -> Any:
        where = {"device": lane.device, "lane": [lane.index, lane.of]}
        return lane.child.call(f"{_CHILD}:{function}", document=self._child_spec, **where, **arguments)

    def _task(self, name: str, work: partial[Any]) -> Any:
        return self._runner.run_task(name, work, job=self._job, retries=self._spec.retries)
