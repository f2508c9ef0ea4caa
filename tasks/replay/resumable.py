"""Make one call of a diffusers pipeline survive its process."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from stepsafe.storage.attempts import Attempt, set_goal
from stepsafe.storage.cadence import Cadence
from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks.media import Overflow
from stepsafe.tasks.options import Liveness
from stepsafe.tasks.process.unsupervised import patience_for
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.replay.journal import Journal, JournalCut
from stepsafe.tasks.replay.loop import Controls, Loop
from stepsafe.tasks.replay.pipeline import Parts, fingerprint
from stepsafe.tasks.replay.values import describe, find, tensor_hash
from stepsafe.tasks.specs.base import LivenessSpec
from stepsafe.tasks.specs.job_file import validate
from stepsafe.tasks.stopping import Limits, Stopper

logger = logging.getLogger(__name__)


def resumable(
    pipeline: Any,
    url: str,
    *,
    max_steps: int | None = None,
    every_steps: int | None = None,
    denoisers: Sequence[str] = (),
    storage_options: Mapping[str, Any] | None = None,
    store_patience: float | str = Liveness.store_patience,
) -> Callable[..., Any]:
    """Wrap a classic or modular pipeline, so that calling it again after a crash goes on from the last step.

        output = stepsafe.resumable(pipe, "runs/fox")("a fox in snow", generator=generator)

    The output is the plain call's, bit for bit. A finished call, repeated, does no denoising; one with other
    arguments or another model raises `JobChanged`. Text encoding, decoding and callbacks run again each time.

    The newest step is saved whenever the last save has landed. With `every_steps`, steps wait for the store instead.
    `max_steps` raises `Paused` after that many new steps, as SIGTERM and Ctrl-C do after the current one.
    `denoisers` names components that run at every step but are not called unet, transformer, controlnet, prior or
    decoder. While the store is down the steps go on, and after `store_patience` it raises `StoreUnavailable`.
    """
    for name, value in {"max_steps": max_steps, "every_steps": every_steps}.items():
        if value is not None and (type(value) is not int or value < 1):
            raise BadInput(f"{name} must be a whole number of at least 1, not {value!r}.")
    others = [denoisers] if isinstance(denoisers, str) else denoisers
    Parts.of(pipeline, others)
    job = Job(url, storage_options=storage_options)
    liveness = validate(LivenessSpec, {"store_patience": store_patience}).options()

    def call(*args: Any, **kwargs: Any) -> Any:
        with patience_for(job, liveness):
            return run(args, kwargs)

    def run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        parts = Parts.of(pipeline, others)
        job.identify("call", {"pipeline": fingerprint(pipeline), "arguments": _arguments(pipeline, args, kwargs)})
        history = CheckpointStore(job).history()
        if history and history[-1].final:
            with suppress(JournalCut):  # damaged, so there is work to do after all
                quiet = Controls(on_step=lambda _: None, on_resume=lambda _: None, on_overflow=partial(_warn, job))
                return Loop(pipeline, parts, Journal(Checkpointer(job)), quiet).run(args, kwargs)
        stop, attempt = Stopper(Limits(max_steps)), partial(Attempt.begin, job)
        cadence = Cadence(every_steps) if every_steps else Cadence.whenever_free()
        with Journal.claim(Checkpointer(job, cadence=cadence, stop=stop, attempt=attempt)) as journal:
            with _controls(job) as controls:
                loop = Loop(pipeline, parts, journal, controls)
                output = loop.run(args, kwargs)
            loop.finish()
            if loop.total != loop.step:
                set_goal(job, loop.step)
        return output

    return call


@contextmanager
def _controls(job: Job) -> Iterator[Controls]:
    """The job's length is known only once it steps. It is recorded on a thread, so that no step waits for that."""
    goal, writes = None, list[Future[None]]()

    def on_step(loop: Loop) -> None:
        nonlocal goal
        if loop.total is not None and loop.total != goal:
            goal = loop.total
            writes.append(recorder.submit(set_goal, job, goal))
        report(Progress(loop.step, loop.total, last=loop.step == loop.total))

    def on_resume(loop: Loop) -> None:
        logger.info("%s: resuming at step %d of %s", job.name, loop.journal.step, loop.total or "?")

    with ThreadPoolExecutor(1, "stepsafe-goal") as recorder:
        yield Controls(on_step, on_resume, partial(_warn, job))
    for write in writes:
        write.result()


def _warn(job: Job, overflow: Overflow) -> None:
    """The caller gets the plain call's output, whatever it holds."""
    logger.warning(
        "%s: %s, so the output is not usable. Load the pipeline in a wider dtype, and call it with another URL.",
        job.url,
        overflow,
    )


def _arguments(pipeline: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the arguments alike, whether given by position or by name. Replay checks what callbacks do."""
    signature = inspect.signature(pipeline.__call__)
    signature.bind(*args, **kwargs)
    defaults = {name: describe(parameter.default) for name, parameter in signature.parameters.items()}
    positional = [name for name, p in signature.parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    names = [*positional, *map(str, range(len(positional), len(args)))]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    described = {name: _argument(value) for name, value in given.items() if not name.startswith("callback")}
    return {name: value for name, value in described.items() if name not in defaults or value != defaults[name]}


def _argument(value: Any) -> Any:
    if generators := find(torch.Generator, value):
        return [f"seed {each.initial_seed()}, state {tensor_hash(each.get_state())}" for each in generators]
    return describe(value)
