"""What a generation job runs in its child process: one loaded model, which serves batch after batch."""

from __future__ import annotations

import logging
import time
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from stepsafe.storage.attempts import HEARTBEAT_SECONDS, Attempt, set_goal
from stepsafe.storage.cadence import Cadence
from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.committer import Claim, holder_of
from stepsafe.storage.errors import CorruptCheckpoint, Diverged, JobFailed, Superseded
from stepsafe.storage.job import Job
from stepsafe.storage.status import mark_done, read_attempts
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks.devices import keep_accelerator, resolve_device
from stepsafe.tasks.generation.advice import explaining_memory, overflow_advice
from stepsafe.tasks.generation.arguments import Parameters, calls_for
from stepsafe.tasks.generation.assignment import Assignment
from stepsafe.tasks.generation.batches import Batch
from stepsafe.tasks.generation.encoding import files_of
from stepsafe.tasks.generation.items import id_of, weights_of
from stepsafe.tasks.generation.model import FINGERPRINT, Model
from stepsafe.tasks.generation.outputs import File, Row, live_rows, read_sound, restore_copies, write_outputs
from stepsafe.tasks.generation.plan import PLAN
from stepsafe.tasks.media import Overflow
from stepsafe.tasks.process import child
from stepsafe.tasks.process.blame import explaining_bad_items
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.replay.journal import Journal
from stepsafe.tasks.replay.loop import Controls, Loop
from stepsafe.tasks.rng import derive_seed, seed_generators
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.stopping import Stopper

logger = logging.getLogger(__name__)

_BRIEF_SECONDS = 0.5

_serving: dict[str, BatchGenerator] = {}


def list_devices(document: dict[str, Any]) -> list[str]:
    """The device of each child to start on this machine."""
    spec = GenerateJob.model_validate(document)
    resources, job = spec.resources, Job(spec.url)
    if resources.devices == "all":
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or [resolve_device("auto")]
    else:
        devices = [resolve_device(device) for device in resources.devices or [resources.device]]
    # Checked here as well as at loading, so that a retry looks for the accelerator again.
    if devices == ["cpu"] and job.identity() is not None:
        _keep_accelerator(spec, job, "cpu")
    return devices


def _keep_accelerator(spec: GenerateJob, job: Job, device: str) -> None:
    requested = device if isinstance(spec.resources.devices, list) else spec.resources.device
    # The first release named the device only in its attempts.
    attempts = read_attempts(job) if (requested, device) == ("auto", "cpu") else []
    earlier = [attempt.details["device"] for attempt in attempts if "device" in attempt.details]
    keep_accelerator(job, requested, device, earlier[-1].partition(":")[0] if earlier else None)


def load(document: dict[str, Any], place: dict[str, Any]) -> None:
    _batch_generator(document, place)


def generate_batch(document: dict[str, Any], place: dict[str, Any], assignment: dict[str, Any]) -> dict[str, Any]:
    return _batch_generator(document, place).generate(Assignment.from_json(assignment))


def _batch_generator(document: dict[str, Any], place: dict[str, Any]) -> BatchGenerator:
    spec = GenerateJob.model_validate(document)
    if spec.url not in _serving:
        _serving[spec.url] = BatchGenerator(spec, **place)
        child.lifetime.callback(_serving.pop, spec.url)
    return _serving[spec.url]


class BatchGenerator:
    def __init__(self, spec: GenerateJob, device: str, lane: list[int], team: str | None, worker: int) -> None:
        self.spec, self.job = spec, Job(spec.url)
        self._goal: int | None = None
        self._last_was_brief = False
        self._has_team, self._look_due = team is not None, 0.0

        def begin() -> Attempt:
            attempt = Attempt.begin(self.job, (lane[0], lane[1]), {"device": device}, team, worker)
            return child.lifetime.enter_context(attempt)

        _keep_accelerator(spec, self.job, device)
        # The first load belongs to an attempt, so that if it fails, the job counts as failed and can be redefined.
        # A later load may be refused for its weights, so its attempt begins afterwards and takes over nothing early.
        attempt = begin() if self.job.records.get(FINGERPRINT) is None else None
        self._model = Model(spec, self.job, device)
        self.attempt = attempt or begin()

    def generate(self, assignment: Assignment) -> dict[str, Any]:
        """Returns the batch's rows, its number of steps, and how many were new. No rows if another worker has it."""
        if not assignment.is_new or time.monotonic() > self._look_due:
            self.attempt.ensure_newest()
            self._look_due = time.monotonic() + HEARTBEAT_SECONDS
        checkpointer = Checkpointer(
            self.job,
            assignment.batch.stream,
            cadence=self.spec.checkpoint.options().cadence(self._default_cadence()),
            stop=Stopper(assignment.limits),
            attempt=lambda: nullcontext(self.attempt),  # it outlasts the batch
        )
        try:
            with Journal.claim(checkpointer, self._claim(checkpointer.checkpoints, assignment)) as journal:
                rows = self._finish_again(assignment.batch, journal) or self._denoise(assignment, journal)
                if not self.spec.keep_steps:
                    checkpointer.writer.forget_earlier()
                steps = checkpointer.writer.history[-1].step
                mark_done(self.job, assignment.batch.stream, steps, rows)
        except Superseded:
            if not self._has_team:
                raise
            self._ensure_current(assignment)
            rows, steps = [], 0
        return {"rows": rows, "steps": steps, "new_steps": checkpointer.new_steps}

    def _default_cadence(self) -> Cadence:
        if self.spec.keep_steps:
            return Cadence(every_steps=1)
        # To save the steps of so brief a batch would cost more than to do it again.
        return Cadence(every_seconds=_BRIEF_SECONDS) if self._last_was_brief else Cadence.whenever_free()

    def _claim(self, checkpoints: CheckpointStore, assignment: Assignment) -> Claim:
        def is_a_teammates(number: int) -> bool:
            return self._has_team and self.attempt.works_beside(holder_of(checkpoints.stream(), number))

        first = Claim.first(checkpoints.stream(), self.attempt.number) if assignment.is_new else None
        return first or checkpoints.claim(self.attempt.number, is_a_teammates)

    def _ensure_current(self, assignment: Assignment, claim: Claim | None = None) -> None:
        self.job.ensure_is(self.job.require())
        self.attempt.ensure_newest()
        if len(self.job.records.list(PLAN)) != assignment.plan_records:
            raise Superseded(f"Another run has changed the rows of {self.job.url}, so this one has stopped.")
        if claim:
            claim.fence()

    def _finish_again(self, batch: Batch, journal: Journal) -> list[Row] | None:
        """Finish a batch whose attempt died after its last commit. None if this is no such batch, or a file is lost."""
        if (final := journal.final_entry) is None:
            return None
        try:
            checkpoint = journal.checkpointer.checkpoints.read(final)
            rows = live_rows(batch, checkpoint.metadata["outputs"])
            lost = [row for row in rows if read_sound(self.job, row) is None]
            if not lost or restore_copies(self.job, batch.stream, lost):
                # Commit it again, because a writer can delete the earlier steps only after a commit of its own.
                journal.finish(final.step, {**checkpoint.state, "calls": []}, checkpoint.metadata)
                return rows
        except CorruptCheckpoint as damage:
            logger.warning("%s. Computing this batch again.", str(damage).rstrip("."))
        journal.start_over()
        return None

    def _denoise(self, assignment: Assignment, journal: Journal) -> list[Row]:
        batch, model = assignment.batch, self._model
        model.use(weights_of(batch.items[0]))
        loop = model.last_loop = Loop(model.pipeline, model.parts, journal, self._controls(assignment), model.last_loop)
        try:
            files = self._call(loop, batch)
        except Diverged as divergence:
            logger.warning("%s Computing this batch again from the start.", divergence)
            journal.start_over()
            files = self._call(loop, batch)
        made = [(item, file) for item, file in zip(batch.items, files, strict=True) if id_of(item) not in batch.retired]
        ensure_current = partial(self._ensure_current, assignment, journal.checkpointer.writer.claim)
        write_outputs(self.job, [file for _, file in made], ensure_current)
        rows = [File.of(*file, loop.inexact).row(item, batch) for item, file in made]
        loop.finish({"outputs": rows}, replayable=False)
        return rows

    def _call(self, loop: Loop, batch: Batch) -> list[tuple[str, bytes]]:
        pipeline = self._model.pipeline
        Parameters.of(pipeline).check_names(batch.items[0].get("arguments", {}))
        calls = calls_for(self.spec, batch, pipeline)
        # Some pipelines draw from the global generators. What ran here before must not show in the result.
        seed_generators(derive_seed("batch", *(item["seed"] for item in batch.items)))
        try:
            with explaining_bad_items(), explaining_memory(self.spec, loop):
                outputs = loop.run_each([((), arguments) for _, arguments in calls])
                return [
                    file
                    for output, (items, arguments) in zip(outputs, calls, strict=True)
                    for file in files_of(pipeline, output, arguments, items, self.spec)
                ]
        except Overflow as overflow:
            # A replay would only overflow again. And a job with nothing saved may change its dtype.
            loop.journal.discard()
            raise JobFailed(overflow_advice(self.spec, pipeline, overflow)) from None
        finally:
            loop.forget_model_state()

    def _controls(self, assignment: Assignment) -> Controls:
        """Ties one batch's loop to the job's progress and goal."""

        began = time.monotonic()

        def reached(loop: Loop, step: int) -> None:
            self._last_was_brief = time.monotonic() - began < _BRIEF_SECONDS
            if (goal := assignment.goal_if(loop.total)) != self._goal:
                self._goal = goal
                set_goal(self.job, goal, assignment.goal_batches)
            place = f"{'the decoding' if step == loop.total else f'step {step + 1}'} of {assignment.batch.stream}"
            report(Progress(assignment.steps_done + step, goal, step == loop.total, place))

        def on_resume(loop: Loop) -> None:
            logger.info("%s: resuming at step %d of %s", assignment.label, loop.journal.step, loop.total or "?")
            reached(loop, loop.journal.step)

        accept_rounding = self.spec.on_new_device == "continue"
        return Controls(lambda loop: reached(loop, loop.step), on_resume, _raise, accept_rounding)


def _raise(error: Exception) -> None:
    raise error
