"""Denoiser calls: run for real and recorded, or answered from the journal and checked against it."""

from __future__ import annotations

import functools
import logging
import platform
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from stepsafe.storage.errors import Diverged, some
from stepsafe.storage.format.manifest import kernel_switches
from stepsafe.storage.store import Captured
from stepsafe.tasks.replay.attributes import Slot
from stepsafe.tasks.replay.journal import Journal
from stepsafe.tasks.replay.model_state import ModelState, label
from stepsafe.tasks.replay.values import Unstorable, digest, find, pack, tensor_hash, unpack
from stepsafe.tasks.rng import capture_generators, restore_generators

_LIBRARIES = ("torch", "diffusers", "transformers")

StoredCall = dict[str, Any]
_MADE_FROM_CONTROLNET = re.compile(r"controlnet_\w*samples|controlnet_hidden_states|block_additional_residual")

logger = logging.getLogger(__name__)

Latents = Mapping[str, torch.Tensor]


def environment_of(device: torch.device) -> dict[str, str]:
    """All that decides how a denoiser's call rounds."""
    versions = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    threads = {"threads": str(torch.get_num_threads())} if device.type == "cpu" else {}
    switches = {name: str(value) for name, value in kernel_switches().items()}
    return {"device": _device_name(device), **threads, **versions, **switches}


@functools.cache
def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return device.type


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Empty if there are none. A key that only one side has, as in an older journal, is not a difference."""
    return ", ".join(f"{key} was {old} and is {now[key]}" for key, old in then.items() if now.get(key, old) != old)


def within_rounding(stored: torch.Tensor, replayed: torch.Tensor) -> bool:
    if stored.shape != replayed.shape or stored.dtype != replayed.dtype or not stored.is_floating_point():
        return False
    tolerance = max(1e-3, 4 * torch.finfo(stored.dtype).eps)
    return bool((stored.double() - replayed.cpu().double()).norm() <= tolerance * stored.double().norm())


def is_controlnet(model: str) -> bool:
    return model.startswith("controlnet")


@dataclass
class Call:
    model: str
    forward: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    pipeline_generators: Sequence[torch.Generator]
    state: ModelState
    edits: Sequence[Slot]
    """What has been changed in the model since its last call."""

    @cached_property
    def device(self) -> torch.device:
        tensors = find(torch.Tensor, [self.args, self.kwargs])
        return next((tensor.device for tensor in tensors if tensor.ndim), torch.device("cpu"))

    def run(self) -> tuple[Any, list[Slot]]:
        """Returns the output, and the model's attributes that this call was the first to change."""
        with self.state.watching() as changed:
            return self.forward(*self.args, **self.kwargs), changed

    def digests(self) -> dict[str, str]:
        """ControlNet's outputs are not stored, so what is made from them cannot be compared."""
        named = {name: value for name, value in self.kwargs.items() if not _MADE_FROM_CONTROLNET.search(name)}
        return {str(name): digest(value) for name, value in [*enumerate(self.args), *named.items()]}

    def holds_nan(self) -> bool:
        return any(tensor.isnan().any() for tensor in find(torch.Tensor, [self.args, self.kwargs]))

    def record(self) -> tuple[Any, StoredCall]:
        """Run it. The record either holds the output, or says under "again" why the call cannot be replayed."""
        digests, generators = self.digests(), self._generator_states()
        edits = {slot: self.state.digest(slot) for slot in self.edits}
        output, state = self.run()
        stored: StoredCall = {"model": self.model, "arguments": digests, "edits": edits}
        if state:
            stored["state"] = state
        if changed := [name for name, value in self.digests().items() if digests.get(name) != value]:
            return output, {**stored, "again": f"it changes its argument {changed[0]}"}
        try:
            stored["output"] = pack(output, self.device, "shape" if is_controlnet(self.model) else "copy")
        except Unstorable as error:
            return output, {**stored, "again": f"it returns {error}, which cannot be stored"}
        advanced = {name: now for name, now in self._generator_states().items() if not _same(now, generators.get(name))}
        return output, {**stored, "generators": advanced} if advanced else stored

    def replay(self, stored: StoredCall) -> Any:
        self.state.count_as_state(stored.get("state", ()))
        advanced = stored.get("generators", {})
        restore_generators({name: state for name, state in advanced.items() if isinstance(name, str)})
        for index, generator in enumerate(self._generators if advanced else ()):
            if index in advanced:
                generator.set_state(advanced[index])
        return unpack(stored["output"], self.device)

    @cached_property
    def _generators(self) -> list[torch.Generator]:
        return [*self.pipeline_generators, *find(torch.Generator, [self.args, self.kwargs])]

    def _generator_states(self) -> dict[Any, Any]:
        own = {index: generator.get_state() for index, generator in enumerate(self._generators)}
        return {**capture_generators(), **own}


def _same(state: Any, other: Any) -> bool:
    if isinstance(state, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.equal(state, other)
    if isinstance(state, dict):
        return isinstance(other, dict) and all(_same(part, other.get(name)) for name, part in state.items())
    return bool(np.array_equal(state, other) if isinstance(state, np.ndarray) else state == other)


class Recording:
    def __init__(self, journal: Journal, models: Mapping[str, ModelState]) -> None:
        self._journal = journal
        self._models = models
        self._start = capture_generators()
        self._device = torch.device("cpu")
        self._environment = journal.notes.get("environment") or environment_of(self._device)
        # By model, why replay has to compute some of its calls again, and why it has to compute all of them.
        self._again: dict[str, str] = dict(journal.notes.get("again", {}))
        self._recompute: dict[str, str] = dict(journal.notes.get("recompute", {}))
        self._in_step: list[StoredCall] = []
        self._unsaved: list[StoredCall] = []
        self._model_state: dict[str, Any] = {}
        self._model_state_is_stale = self._unreported = self._is_last = False

    def run(self, call: Call) -> tuple[Any, StoredCall]:
        self._device, self._environment = call.device, environment_of(call.device)
        self._model_state_is_stale = bool(self._model_state)
        output, stored = call.record()
        self._in_step.append(stored)
        if "again" in stored and call.model not in self._again:
            self._again[call.model] = stored["again"]
            logger.warning("On a resume, calls of %s will be computed again where %s.", call.model, stored["again"])
        return output, stored

    def end_step(self, is_last: bool) -> None:
        self._unsaved += self._in_step
        self._in_step = []
        self._model_state, self._model_state_is_stale = self._capture_model_state(), False
        self._unreported, self._is_last = True, is_last

    def report_step(self, step: int, latents: Latents, inexact: bool) -> None:
        """Hand the step that has ended to the checkpointer, once all its schedulers have given their latents."""
        if self._unreported:
            self._unreported = False
            capture = functools.partial(self._capture, step, latents, inexact)
            wanted = self._is_last and not self._journal.is_empty
            self._journal.checkpointer.step_done(step, capture, wanted=wanted, beside=self._journal.state_in_flight)

    def save(self, step: int, latents: Latents, inexact: bool) -> None:
        """Save the whole steps that are not stored yet."""
        self.report_step(step, latents, inexact)
        if self._unsaved and not self._model_state_is_stale:
            self._journal.checkpointer.save_now(step, functools.partial(self._capture, step, latents, inexact))

    def finish(self, step: int, latents: Latents, inexact: bool, notes: Mapping[str, Any], replayable: bool) -> None:
        self._unsaved += self._in_step
        state = self._take_state(latents) if replayable else {**latents, "calls": []}
        self._journal.finish(step, state, {**self._notes(inexact), **notes})

    def _capture(self, step: int, latents: Latents, inexact: bool) -> Captured:
        return self._journal.capture(step, self._take_state(latents), self._notes(inexact), self._model_state)

    def _take_state(self, latents: Latents) -> dict[str, Any]:
        calls, self._unsaved = self._unsaved, []
        return {**latents, "calls": calls, **({"generators": self._start} if self._journal.is_empty else {})}

    def _notes(self, inexact: bool) -> dict[str, Any]:
        computed_again = {"again": self._again, "recompute": self._recompute}
        return {"environment": self._environment, "inexact": inexact, **computed_again}

    def _capture_model_state(self) -> dict[str, Any]:
        captured = {}
        for name, model in self._models.items():
            if not model or name in self._recompute:
                continue
            try:
                if name in self._again:
                    raise Unstorable("values for calls that are not replayed")
                captured[name] = model.capture(self._device)
            except Unstorable as error:
                self._recompute[name] = f"it keeps {error}"
                logger.warning(
                    "%s keeps %s between calls, which cannot be stored. A resume will be exact, "
                    "but will compute all of its calls again.",
                    name,
                    error,
                )
        return captured


class Playback:
    def __init__(self, journal: Journal, accept_rounding: bool) -> None:
        self._journal = journal
        self._accept_rounding = accept_rounding
        self._checkpoints = journal.read_all()
        self._stored_calls: deque[StoredCall] = deque()
        self._current = self._read_next()
        self._moved = ""  # how the current checkpoint's environment differs from this one
        self.inexact = bool(journal.notes.get("inexact"))
        self.gave_stand_ins = False
        if self._current is not None:
            restore_generators(self._current.state["generators"])

    def next_call(self, call: Call, step: int) -> StoredCall | None:
        """What the journal holds for this call, made after `step` whole steps. None once the journal has ended."""
        while self._current is not None and not self._stored_calls:
            if step != self._current.step:
                raise self.diverged(step, f"the recorded loop had made {self._current.step} steps by now")
            self._current = self._read_next()
        if self._current is None:
            return None
        self._note_environment(self._current.metadata["environment"], call.device, step)
        stored = self._stored_calls.popleft()
        if stored["model"] != call.model:
            raise self.diverged(step, f"{call.model} was called where the journal has {stored['model']}")
        recorded, digests = stored["arguments"], call.digests()
        # After a move, rounding alone changes digests, so the latents are compared in their place.
        if recorded.keys() != digests.keys() or (recorded != digests and not self._moved):
            names = [name for name in {**recorded, **digests} if recorded.get(name) != digests.get(name)]
            raise self.diverged(step, f"{call.model} got another value for argument {', '.join(names)}")
        if "edits" in stored:  # the first release did not record them
            self._check_edits(call, stored["edits"], step)
        return stored

    def _check_edits(self, call: Call, recorded: Mapping[Slot, str], step: int) -> None:
        """A recorded edit need not be made again, as long as the model has its value."""
        differing = [slot for slot in call.edits if slot not in recorded]
        differing += [slot for slot, value in recorded.items() if call.state.digest(slot) != value]
        if differing:
            names = some(sorted(map(label, differing)))
            raise self.diverged(step, f"{call.model} had other settings than were recorded ({names})")

    def must_compute(self, stored: StoredCall) -> bool:
        notes, model = self._journal.notes, stored["model"]
        needs_real_inputs = bool(notes.get("again") or notes.get("recompute"))
        return "again" in stored or model in notes.get("recompute", ()) or (is_controlnet(model) and needs_real_inputs)

    def check_latents(self, step: int, name: str, latents: torch.Tensor | None) -> None:
        if self._current is None or self._current.step != step or latents is None:
            return
        stored = self._current.state.get(name)
        if stored is None or tensor_hash(stored) == tensor_hash(latents):
            return
        if not (self._moved and within_rounding(stored, latents)):
            raise self.diverged(step - 1, "the scheduler gave other latents")

    def check_used_up(self, step: int) -> None:
        while self._current is not None and not self._stored_calls:
            self._current = self._read_next()
        if self._stored_calls:
            raise self.diverged(step, f"the loop ended, but {self._journal.step} steps were recorded")

    def diverged(self, step: int, what: str) -> Diverged:
        cause = (
            f"The environment has changed: {self._moved}."
            if self._moved
            else "Something that feeds the loop has changed, such as a callback or an unseeded generator."
        )
        return Diverged(f"{self._journal.label} cannot be resumed exactly: in step {step + 1}, {what}. {cause}")

    def close(self) -> None:
        self._checkpoints.close()

    def _read_next(self) -> Any:
        checkpoint = next(self._checkpoints, None)
        if checkpoint is not None:
            self._stored_calls.extend(checkpoint.state["calls"])
        return checkpoint

    def _note_environment(self, recorded: dict[str, str], device: torch.device, step: int) -> None:
        self._moved = differences(recorded, environment_of(device))
        if self._moved and not self._accept_rounding:
            raise self.diverged(step, "the rounding would change")
        if self._moved and not self.inexact:
            self.inexact = True
            logger.warning(
                "%s was begun in another environment: %s. Going on if the latents agree within rounding. "
                "The result is inexact: its low bits may differ from an undisturbed run's.",
                self._journal.label,
                self._moved,
            )
