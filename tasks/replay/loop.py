"""One call of a pipeline: replay what the journal holds, then compute and record the rest.

The pipeline's own code rebuilds latents, scheduler history, generators and guiders from the denoiser's outputs, so
nothing here knows any pipeline or scheduler.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from types import MethodType
from typing import Any, Protocol

import torch

from stepsafe.storage.errors import StepsafeError, paused
from stepsafe.tasks.media import Overflow
from stepsafe.tasks.replay.calls import Call, Playback, Recording, StoredCall, is_controlnet
from stepsafe.tasks.replay.journal import Journal, JournalCut
from stepsafe.tasks.replay.model_state import ModelState
from stepsafe.tasks.replay.overflow import OverflowCheck
from stepsafe.tasks.replay.pipeline import Parts, expected_steps, offload_all, offload_predecessor
from stepsafe.tasks.replay.values import Unstorable, find

logger = logging.getLogger(__name__)

_MOST_CALLS_IN_A_STEP = 32

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class Listener(Protocol):
    def denoiser_called(self, name: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def scheduler_stepped(self, scheduler: Any, output: Any) -> None: ...
    def decoding(self) -> None: ...
    def decoded(self, name: str, output: Any) -> None: ...


@contextmanager
def intercepted(parts: Parts, listener: Listener) -> Iterator[None]:
    with ExitStack() as stack:
        patcher = _Patcher(listener, stack)
        for name, model in parts.denoisers.items():
            patcher.denoiser(name, model)
        for scheduler in parts.schedulers.values():
            patcher.scheduler(scheduler)
        for name, model in parts.decoders.items():
            patcher.decoder(name, model)
        yield


class _Patcher:
    def __init__(self, listener: Listener, stack: ExitStack) -> None:
        self._listener = listener
        self._stack = stack
        # False inside a call, so that nested ones pass through. False at the end too, since copies keep their patch.
        self._listening = True
        stack.callback(setattr, self, "_listening", False)

    def denoiser(self, name: str, model: torch.nn.Module) -> None:
        # Module.__call__ goes through _compiled_call_impl when it is set. That is outside every hook and any compiled
        # region, and stays in place while offloading hooks rewrite `forward`.
        compiled = model._compiled_call_impl
        self._set(model, "_compiled_call_impl", self._answering(name, compiled or model._call_impl))
        if compiled is None:
            self._set(model, "forward", self._answering(name, model.forward))

    def _answering(self, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._listening:
                return run(*args, **kwargs)
            self._listening = False
            try:
                return self._listener.denoiser_called(name, run, args, kwargs)
            finally:
                self._listening = True

        return call

    def scheduler(self, scheduler: Any) -> None:
        original = scheduler.step
        is_method = getattr(original, "__self__", None) is scheduler
        function = original.__func__ if is_method else original

        # Pipelines read this signature to decide whether to pass `generator`.
        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            output = function(*args, **kwargs)
            if self._listening:
                self._listener.scheduler_stepped(args[0] if is_method else scheduler, output)
            return output

        # deepcopy binds a method to the copy, so a copied scheduler steps itself and is still heard.
        self._set(scheduler, "step", MethodType(step, scheduler) if is_method else step)

    def decoder(self, name: str, model: Any) -> None:
        original = model.decode

        @functools.wraps(original)
        def decode(*args: Any, **kwargs: Any) -> Any:
            if not self._listening:
                return original(*args, **kwargs)
            self._listener.decoding()
            output = original(*args, **kwargs)
            self._listener.decoded(name, output)
            return output

        self._set(model, "decode", decode)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        attributes = vars(owner)
        before = {name: attributes[name]} if name in attributes else {}
        attributes[name] = value

        @self._stack.callback
        def undo() -> None:
            if attributes.get(name) is value:  # else the pipeline has put in something newer
                del attributes[name]
                attributes.update(before)


@dataclass(frozen=True)
class Controls:
    on_step: Callable[[Loop], None]
    """After each new step."""
    on_resume: Callable[[Loop], None]
    """Once, when a journal begins to play back and the length of the loop is known."""
    on_overflow: Callable[[Overflow], None]
    """Once, if the latents or a decoder's output are not finite. It may raise the error."""
    accept_rounding: bool = True


class _Exit(BaseException):
    """Carries an error out through the pipeline's code, past handlers that would log or swallow it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Loop:
    def __init__(
        self, pipeline: Any, parts: Parts, journal: Journal, controls: Controls, after: Loop | None = None
    ) -> None:
        """`after` is the pipeline's last loop, if nobody else has had the pipeline since."""
        self._pipeline = pipeline
        self._parts = parts
        self.journal = journal
        self._controls = controls
        self._models: dict[str, ModelState] = after._models if after else {}
        self.step = 0
        self.total: int | None = None

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Returns the pipeline's output. After an error, models and generators are as they were before."""
        return self.run_each([(args, kwargs)])[0]

    def run_each(self, calls: Sequence[Arguments]) -> list[Any]:
        """Like `run`, for several calls of the pipeline that share the journal."""
        while True:
            try:
                return self._run_once(calls)
            except JournalCut:
                if not self.journal.writable:
                    raise

    def finish(self, notes: Mapping[str, Any] | None = None, replayable: bool = True) -> None:
        """Commit the journal's final checkpoint, and wait until it is durable. It always holds the latents."""
        self._recording.finish(self.step, self._latents, self.inexact, notes or {}, replayable)

    def forget_model_state(self) -> None:
        """Put the models' attributes back as they were when the loop began."""
        for model in self._models.values():
            model.roll_back()

    @property
    def inexact(self) -> bool:
        return self._playback.inexact

    def _run_once(self, calls: Sequence[Arguments]) -> list[Any]:
        self._begin(find(torch.Generator, calls))
        generator_states = [generator.get_state() for generator in self._generators]
        try:
            with closing(self._playback), intercepted(self._parts, self):
                outputs = [self._call_pipeline(*each) for each in calls]
                self._playback.check_used_up(self.step)
                self._overflow.finish(self.step, self._latents)
        except BaseException as error:
            with suppress(StepsafeError):  # leaving the writer reports a store's failure
                self._save()
            self.forget_model_state()
            with suppress(RuntimeError):  # a device that has failed fails again here, and the first error says more
                offload_all(self._pipeline)
            for generator, state in zip(self._generators, generator_states, strict=True):
                generator.set_state(state)
            if isinstance(error, _Exit):
                raise error.error from error.error.__cause__
            raise
        self._save_unless_brief()
        if self.step == 0:
            self._warn_of_no_steps()
        return outputs

    def _call_pipeline(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            return self._pipeline(*args, **kwargs)
        except BaseException:
            self._note_edits()  # those since the last denoiser call have to be undone too
            raise

    def _note_edits(self) -> None:
        for model in self._models.values():
            model.edits()

    def _begin(self, generators: list[torch.Generator]) -> None:
        self.step = 0
        self._generators = generators
        watched = {**self._parts.denoisers, **self._parts.adapted}
        self._models = {name: ModelState(model, self._models.get(name)) for name, model in watched.items()}
        self._overflow = OverflowCheck(self._controls.on_overflow)
        self._last_model: str | None = None
        self._playback = Playback(self.journal, self._controls.accept_rounding)
        self._recording = Recording(self.journal, self._models)
        self._latents: dict[str, torch.Tensor] = {}
        self._device = torch.device("cpu")
        self._live = self._warned = False
        self._calls_in_step = self._schedulers_stepped = self._schedulers_per_step = 0

    def denoiser_called(self, name: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._last_model is None:
            self._note_edits()  # the first look. What the pipeline sets up before its loop is left alone
        model = self._models[name]
        call = Call(name, run, args, kwargs, self._generators, model, model.edits())
        try:
            stored = self._prepare(call)
        except (StepsafeError, JournalCut) as error:
            raise _Exit(error) from None
        if stored is None:
            output, stored = self._recording.run(call)
        elif self._playback.must_compute(stored):
            output, _ = call.run()
        else:
            output = self._replay(call, stored)
        self._last_model = name
        self._overflow.denoised(name, self.step + 1, [args, kwargs], stored.get("output"))
        return output

    def _replay(self, call: Call, stored: StoredCall) -> Any:
        if call.model != self._last_model:
            offload_predecessor(self._parts.denoisers[call.model])
        self._playback.gave_stand_ins |= is_controlnet(call.model)
        try:
            return call.replay(stored)
        except Unstorable as error:
            raise _Exit(self._playback.diverged(self.step, f"the journal holds {error}")) from None

    def _prepare(self, call: Call) -> StoredCall | None:
        """Report the step before, pause if it is time, and return what the journal holds for this call."""
        self._device = call.device
        starts_step = self._calls_in_step == 0
        if starts_step:
            self._schedulers_per_step = self._schedulers_stepped
            self._report_step()
            self._overflow.step_begins()
        self._calls_in_step += 1
        if self._calls_in_step > _MOST_CALLS_IN_A_STEP:
            self._warn_of_no_steps()
        stored = None if self._live else self._playback.next_call(call, self.step)
        if stored is None and not self._live:
            self._go_live(call)
        # A loop that has no steps must still heed Ctrl-C.
        reason = self.journal.checkpointer.should_stop() if starts_step or self._warned else None
        if reason and (self._live or reason == "signal"):
            self._save()
            self.journal.wait()
            raise paused(self.journal.label, max(self.step, self.journal.step), reason)
        return stored

    def _go_live(self, call: Call) -> None:
        if not self.journal.writable:
            raise self._playback.diverged(self.step, "the loop goes on where the recorded one ended")
        if self._playback.gave_stand_ins and call.holds_nan():
            raise self._playback.diverged(self.step, "an earlier step's ControlNet output is needed again")
        self._live = True
        self.journal.checkpointer.begin_steps()

    def scheduler_stepped(self, scheduler: Any, output: Any) -> None:
        try:
            if self._calls_in_step:
                self._end_step(scheduler)
            if self.step:
                self._keep_latents(scheduler, output)
        except Unstorable as error:
            raise _Exit(self._playback.diverged(self.step, f"the journal holds {error}")) from None
        except StepsafeError as error:
            raise _Exit(error) from None

    def _end_step(self, scheduler: Any) -> None:
        self.step += 1
        self._calls_in_step = self._schedulers_stepped = 0
        self._latents = {}
        if self.step == 1 or (self.total is not None and self.step > self.total):  # a loop has begun
            expected = expected_steps(self._pipeline, scheduler)
            self.total = None if expected is None else self.step - 1 + expected
        if self._live:
            self._recording.end_step(is_last=self.step == self.total)
            self._controls.on_step(self)
            return
        if self.step == 1:
            self._controls.on_resume(self)
        if self.step == self.journal.step:
            for name, state in (self.journal.model_state or {}).items():
                self._models[name].restore(state, self._device)

    def _keep_latents(self, scheduler: Any, output: Any) -> None:
        self._schedulers_stepped += 1
        name = self._parts.latents_name(scheduler, self._latents)
        latents = next(iter(find(torch.Tensor, output)), None)
        if latents is not None:
            self._latents[name] = latents.detach().clone()
        self._overflow.stepped(latents)
        if not self._live:
            self._playback.check_latents(self.step, name, latents)
        # The step is complete once as many schedulers have stepped as in the step before.
        elif self._schedulers_stepped == self._schedulers_per_step:
            self._report_step()

    def decoding(self) -> None:
        """Decoding is where memory runs out, so everything before it has to be durable."""
        try:
            self._save_unless_brief()
            self.journal.wait()
        except StepsafeError as error:
            raise _Exit(error) from None

    def decoded(self, name: str, output: Any) -> None:
        self._overflow.decoded(name, output)

    def _report_step(self) -> None:
        self._recording.report_step(self.step, self._latents, self.inexact)

    def _save(self) -> None:
        self._recording.save(self.step, self._latents, self.inexact)

    def _save_unless_brief(self) -> None:
        """A loop that has ended within its first save interval is cheaper to do again than to save."""
        self._report_step()
        if not self.journal.is_empty:
            self._save()

    def _warn_of_no_steps(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "NO CHECKPOINTS: %s runs without calling a scheduler's step() after its denoiser (%s). "
                "If it is interrupted, that part of its work starts over.",
                type(self._pipeline).__name__,
                ", ".join(self._parts.denoisers),
            )
