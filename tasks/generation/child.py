"""What a generation job runs in its child process: the checks, then one loaded model serving batch after batch."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import diffusers
import torch

from stepsafe.storage.attempts import Attempt, set_goal
from stepsafe.storage.cadence import Cadence
from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, Diverged, JobChanged, JobFailed
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps, mark_done, read_attempts
from stepsafe.tasks.devices import keep_accelerator, resolve_device
from stepsafe.tasks.generation.arguments import Parameters, call_arguments, with_files_opened
from stepsafe.tasks.generation.loading import (
    automatic_dtype,
    builder_arguments,
    check_scheduler_arguments,
    is_modular,
    load_pipeline,
    locate,
    pipeline_class,
    quantization_config,
    unloaded,
)
from stepsafe.tasks.generation.outputs import files_of, index_row
from stepsafe.tasks.generation.plan import Assignment, Batch
from stepsafe.tasks.inputs.fetch import local_copy
from stepsafe.tasks.inputs.models import is_hub_id
from stepsafe.tasks.media import Overflow
from stepsafe.tasks.process import child
from stepsafe.tasks.process.blame import place_of
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.replay.journal import Journal
from stepsafe.tasks.replay.loop import Controls, Loop
from stepsafe.tasks.replay.pipeline import Parts, components_of, fingerprint
from stepsafe.tasks.replay.values import describe
from stepsafe.tasks.rng import derive_seed, seed_generators
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.stopping import Stopper

_BAD_VALUES = (ValueError, TypeError, LookupError, AssertionError, ArithmeticError)
_BAD_CODE = (AttributeError, NameError, ImportError, NotImplementedError)
_LEANER_OFFLOAD = {None: "model", "model": "group", "group": "sequential"}

logger = logging.getLogger(__name__)

_DTYPE, _FINGERPRINT = "dtype", "fingerprint"


def check_job(document: dict[str, Any], pins: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """Returns what job.json keeps as resolved. `arguments` names all that the job and its rows pass."""
    spec = GenerateJob.model_validate(document)
    with_files_opened(spec.arguments)
    for lora in spec.lora:
        if not is_hub_id(lora.source):
            local_copy(lora.source)
    if spec.builder:
        builder_arguments(spec, "cpu", {})
        return {}
    source = locate(spec, pins)
    pipeline = unloaded(pipeline_class(spec, source), source)
    parameters = Parameters.of(pipeline)
    parameters.check(arguments)
    components = [name for name, value in source.index.items() if isinstance(value, list) and value[0]]
    for name in spec.dtype if isinstance(spec.dtype, dict) else ():
        if name not in ("default", *components):
            raise BadInput(f'dtype names "{name}", but the model has only {", ".join(components)}.')
    if spec.lora and not hasattr(pipeline, "load_lora_weights"):
        raise BadInput(f"{parameters.owner} takes no LoRA weights. Remove lora.")
    if scheduler := spec.scheduler or source.index.get("scheduler", [None, None])[1]:
        check_scheduler_arguments(spec, getattr(diffusers, scheduler, None))
    quantization_config(spec, source)
    return {**source.pins, "steps": parameters.default_steps}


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


@contextmanager
def explaining_bad_items() -> Iterator[None]:
    try:
        yield
    except (*_BAD_VALUES, *_BAD_CODE) as error:
        raise JobFailed(f"{type(error).__name__}: {str(error)[:500]}{place_of(error)}") from error


@contextmanager
def explaining_memory(spec: GenerateJob, loop: Loop | None = None) -> Iterator[None]:
    """Turn running out of memory into advice. Without a `loop`, the advice is about loading the model."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        says_so = any(sign in str(error) for sign in ("out of memory", "can't allocate memory"))
        if not (says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise JobFailed(_memory_advice(spec, loop)) from None


def _memory_advice(spec: GenerateJob, loop: Loop | None) -> str:
    is_decoding = loop is not None and loop.step == loop.total
    cures = ["set vae_tiling: true"] if is_decoding and not spec.vae_tiling else []
    if leaner := _LEANER_OFFLOAD.get(spec.resources.offload):
        cures.append(f"set resources.offload: {leaner}")
    keeping_the_work = ", or ".join([*cures, "use a larger device"])
    if loop is None:
        return f"Out of memory while loading the model: {keeping_the_work}. A smaller dtype or quantization also helps."
    smaller = f"a batch_size below {spec.batch_size}, " if spec.batch_size > 1 else ""
    return (
        f"Out of memory while {'decoding' if is_decoding else 'denoising'}. "
        f"To go on from step {loop.step}, {keeping_the_work}. "
        f"To start again, use {smaller}a smaller height and width, or quantization, under a new name."
    )


def _overflow_advice(spec: GenerateJob, pipeline: Any, overflow: Overflow) -> str:
    """The wider dtype is for the whole pipeline, since many pipelines do not convert between their models' dtypes."""
    models = [part for part in components_of(pipeline).values() if isinstance(part, torch.nn.Module)]
    dtypes = {parameter.dtype for model in models for parameter in model.parameters()}
    wider = "bfloat16 or float32" if torch.float16 in dtypes else "float32" if torch.bfloat16 in dtypes else None
    if wider is None:
        cure = "No dtype is wider than the models' own, so check their weights, the LoRA scales and the arguments"
    else:
        cure = f"Have {spec.builder} load the models in {wider}" if spec.builder else f"Set dtype to {wider}"
    return (
        f"{overflow}, so no file was written. {cure}, and run the job again. If other batches are saved, such a "
        "change needs a new name. To keep them, try another seed in this batch's rows."
    )


def _raise(error: Exception) -> None:
    raise error


_serving: dict[str, BatchGenerator] = {}


def load(document: dict[str, Any], device: str, lane: list[int]) -> None:
    _batch_generator(document, device, lane)


def generate_batch(
    document: dict[str, Any], device: str, lane: list[int], assignment: dict[str, Any]
) -> dict[str, Any]:
    return _batch_generator(document, device, lane).generate(Assignment.from_json(assignment))


def _batch_generator(document: dict[str, Any], device: str, lane: list[int]) -> BatchGenerator:
    spec = GenerateJob.model_validate(document)
    if spec.url not in _serving:
        _serving[spec.url] = BatchGenerator(spec, device, (lane[0], lane[1]))
        child.lifetime.callback(_serving.pop, spec.url)
    return _serving[spec.url]


class BatchGenerator:
    def __init__(self, spec: GenerateJob, device: str, lane: tuple[int, int]) -> None:
        self.spec = spec
        self.job = Job(spec.url)
        self.goal: int | None = None

        def begin() -> Attempt:
            return child.lifetime.enter_context(Attempt.begin(self.job, lane, {"device": device}))

        _keep_accelerator(spec, self.job, device)
        # The first load belongs to an attempt, so that if it fails, the job counts as failed and can be redefined.
        # A later load may be refused for its weights, so its attempt begins afterwards and takes over nothing early.
        attempt = begin() if self.job.records.get(_FINGERPRINT) is None else None
        self._pipeline = self._load(device)
        self.attempt = attempt or begin()
        self._parts = Parts.of(self._pipeline, spec.denoisers)
        self._parameters = Parameters.of(self._pipeline)

    def generate(self, assignment: Assignment) -> dict[str, Any]:
        """Returns the batch's index rows, its number of steps, and how many of those were new."""
        self.attempt.ensure_newest()
        default = Cadence(every_steps=1) if self.spec.keep_steps else Cadence.whenever_free()
        checkpointer = Checkpointer(
            self.job,
            assignment.batch.stream,
            cadence=self.spec.checkpoint.options().cadence(default),
            stop=Stopper(assignment.limits),
            attempt=lambda: nullcontext(self.attempt),  # it outlasts the batch
        )
        with Journal.claim(checkpointer) as journal:
            if not self._finish_again(journal):
                self._denoise(assignment, journal)
            final = checkpointer.writer.history[-1]
            rows = checkpointer.checkpoints.manifest(final).metadata["outputs"]
            if not self.spec.keep_steps:
                checkpointer.writer.forget_earlier()
            mark_done(self.job, assignment.batch.stream, final.step, rows)
        return {"rows": rows, "steps": final.step, "new_steps": checkpointer.new_steps}

    def _failed_with_nothing_saved(self) -> bool:
        """Such a job has nothing to lose, and mending its weights or input files may be what it needs."""
        attempts = read_attempts(self.job)
        has_failed = bool(attempts) and attempts[-1].ended == "failed"
        return has_failed and not any(attempt.running for attempt in attempts) and committed_steps(self.job) == 0

    def _load(self, device: str) -> Any:
        _quieten_libraries()
        if device.startswith("cuda:"):
            torch.cuda.set_device(device)
        source = None if self.spec.builder else locate(self.spec, self.job.require().resolved)
        dtype = self._first(_DTYPE, automatic_dtype(device, source))
        # A function may draw random weights, which must be the same in every child.
        seed_generators(derive_seed("load", self.spec.seed))
        with explaining_memory(self.spec):
            pipeline = load_pipeline(self.spec, source, device, dtype)
        if self.spec.builder:
            Parameters.of(pipeline).check_names(self.spec.arguments)
        # A modular pipeline may take components from other repositories, which the commit does not cover.
        is_pinned = source is not None and source.commit is not None and not is_modular(type(pipeline))
        inputs = {
            f"arguments.{name}": describe(value) for name, value in with_files_opened(self.spec.arguments).items()
        }
        found = {**fingerprint(pipeline, hash_weights=not is_pinned), **inputs}
        if self._first(_FINGERPRINT, found) != found and self._failed_with_nothing_saved():
            self.job.records.put(_FINGERPRINT, found)
        first = self._first(_FINGERPRINT, found)
        if changed := [name for name in {**first, **found} if first.get(name) != found.get(name)]:
            raise JobChanged(
                f"{self.job.url} was started with other weights, settings or input files for {', '.join(changed)}, "
                "and is untouched. Put the old ones back, or give the job a new name."
            )
        return pipeline

    def _first(self, name: str, value: Any) -> Any:
        """Record the value unless another child has, and return the one that is recorded."""
        if (stored := self.job.records.get(name)) is None:
            self.job.records.create(name, value)
            stored = self.job.records.get(name)
        return stored

    def _finish_again(self, journal: Journal) -> bool:
        """Finish a batch whose attempt died after committing the outputs. False if this is no such batch."""
        final, checkpoints = journal.final_entry, journal.checkpointer.checkpoints
        if final is None:
            return False
        try:
            checkpoints.publish_views(final)
            checkpoint = checkpoints.read(final)
        except CorruptCheckpoint:
            return False
        # Commit it again, because a writer can delete the earlier steps only after a commit of its own.
        views = {path: self.job.files.read(path) for path in checkpoints.manifest(final).views}
        journal.finish(final.step, {**checkpoint.state, "calls": []}, checkpoint.metadata, views)
        return True

    def _denoise(self, assignment: Assignment, journal: Journal) -> None:
        batch = assignment.batch
        self._parameters.check_names(batch.items[0].get("arguments", {}))
        loop = Loop(self._pipeline, self._parts, journal, self._controls(assignment))
        try:
            files = self._call(loop, batch)
        except Diverged as divergence:
            logger.warning("%s Computing this batch again from the start.", divergence)
            journal.start_over()
            files = self._call(loop, batch)
        rows = [index_row(item, batch, *file, loop.inexact) for item, file in zip(batch.items, files, strict=True)]
        loop.finish({"outputs": rows}, {f"outputs/{name}": data for name, data in files})

    def _call(self, loop: Loop, batch: Batch) -> list[tuple[str, bytes]]:
        arguments = call_arguments(self.spec, batch, self._parameters)
        # Some pipelines draw from the global generators. What ran here before must not show in the result.
        seed_generators(derive_seed("batch", *(item["seed"] for item in batch.items)))
        try:
            with explaining_bad_items(), explaining_memory(self.spec, loop):
                return files_of(self._pipeline, loop.run((), arguments), arguments, batch, self.spec.fps)
        except Overflow as overflow:
            # A replay would only overflow again. And a job with nothing saved may change its dtype.
            loop.journal.discard()
            raise JobFailed(_overflow_advice(self.spec, self._pipeline, overflow)) from None
        finally:
            loop.forget_model_state()

    def _controls(self, assignment: Assignment) -> Controls:
        """Ties one batch's loop to the job's progress and goal."""

        def reached(loop: Loop, step: int) -> None:
            if (goal := assignment.goal_if(loop.total)) != self.goal:
                self.goal = goal
                set_goal(self.job, goal, assignment.batches)
            place = f"{'the decoding' if step == loop.total else f'step {step + 1}'} of {assignment.batch.stream}"
            report(Progress(assignment.steps_done + step, goal, step == loop.total, place))

        def on_resume(loop: Loop) -> None:
            logger.info("%s: resuming at step %d of %s", assignment.label, loop.journal.step, loop.total or "?")
            reached(loop, loop.journal.step)

        accept_rounding = self.spec.on_new_device == "continue"
        return Controls(lambda loop: reached(loop, loop.step), on_resume, _raise, accept_rounding)


def _quieten_libraries() -> None:
    """The job has one progress bar of its own."""
    import transformers

    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
