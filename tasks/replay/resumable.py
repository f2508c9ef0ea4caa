"""Make calls of a diffusers pipeline survive their process."""

from __future__ import annotations

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from stepsafe.storage.attempts import Attempt, set_goal
from stepsafe.storage.cadence import Cadence
from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.errors import BadInput, Interrupted, Paused
from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import Job
from stepsafe.storage.status import mark_done, step_streams
from stepsafe.storage.store import CheckpointStore
from stepsafe.storage.stream import MAIN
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
    many: bool = False,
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
    With `many`, the URL holds any number of calls, which are told apart by their arguments.

    The newest step is saved whenever the last save has landed. With `every_steps`, steps wait for the store instead.
    `max_steps` raises `Paused` after that many new steps, as SIGTERM and Ctrl-C do after the current one. That
    of Ctrl-C is also a KeyboardInterrupt, which `except Exception` does not catch.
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

    return _Resumable(pipeline, job, many, max_steps, every_steps, others, liveness).__call__


@dataclass
class _Resumable:
    pipeline: Any
    job: Job
    many: bool
    max_steps: int | None
    every_steps: int | None
    denoisers: Sequence[str]
    liveness: Liveness
    _steps_made: int = 0
    _calls_made: Counter[str] = field(default_factory=Counter)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = _arguments(self.pipeline, args, kwargs)
        key, stream = json_digest(arguments), MAIN
        if self.many:
            # With no generator, the same arguments give another output each time, so such calls are counted.
            stream = f"call-{key}-{0 if find(torch.Generator, [args, kwargs]) else self._calls_made[key]}"
        stop = Stopper(Limits(self.max_steps and self.max_steps - self._steps_made * self.many))
        try:
            with patience_for(self.job, self.liveness):
                defining = {"many": True} if self.many else {"arguments": arguments}
                self.job.identify("call", {"pipeline": fingerprint(self.pipeline), **defining})
                output = self._run(stream, stop, args, kwargs)
        except Paused as pause:
            self._steps_made = 0
            if stop.was_ctrl_c:
                raise Interrupted(str(pause), pause.completed_steps, "signal") from None
            raise
        self._calls_made[key] += 1
        return output

    def _run(self, stream: str, stop: Stopper, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        job, parts = self.job, Parts.of(self.pipeline, self.denoisers)
        history = CheckpointStore(job, stream=stream).history()
        if history and history[-1].final:
            with suppress(JournalCut):  # damaged, so there is work to do after all
                quiet = Controls(on_step=lambda _: None, on_resume=lambda _: None, on_overflow=partial(_warn, job))
                output = Loop(self.pipeline, parts, Journal(Checkpointer(job, stream)), quiet).run(args, kwargs)
                if self.many:
                    mark_done(job, stream, history[-1].step, [])  # in case its process died just before that
                return output
        cadence = Cadence(self.every_steps) if self.every_steps else Cadence.whenever_free()
        checkpointer = Checkpointer(job, stream, cadence=cadence, stop=stop, attempt=partial(Attempt.begin, job))
        with Journal.claim(checkpointer) as journal:
            if self.many:
                set_goal(job, None, batches=len(step_streams(job)))
            with _controls(job, has_goal=not self.many) as controls:
                loop = Loop(self.pipeline, parts, journal, controls)
                output = loop.run(args, kwargs)
            loop.finish()
            if self.many:
                mark_done(job, stream, loop.step, [])
            elif loop.total != loop.step:
                set_goal(job, loop.step)
        self._steps_made += checkpointer.new_steps
        return output


@contextmanager
def _controls(job: Job, has_goal: bool) -> Iterator[Controls]:
    """The job's length is known only once it steps. It is recorded on a thread, so that no step waits for that."""
    goal, writes = None, list[Future[None]]()

    def on_step(loop: Loop) -> None:
        nonlocal goal
        if has_goal and loop.total is not None and loop.total != goal:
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
