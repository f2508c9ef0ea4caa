"""Run denoiser calls for real, and commit them to the journal step by step."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import torch

from stepsafe.storage.cadence import Cadence
from stepsafe.tasks.replay.calls import Call, Record
from stepsafe.tasks.replay.environment import environment_of
from stepsafe.tasks.replay.journal import Journal
from stepsafe.tasks.replay.model_state import ModelState
from stepsafe.tasks.replay.values import Unstorable
from stepsafe.tasks.rng import capture_generators

logger = logging.getLogger(__name__)

Latents = Mapping[str, torch.Tensor]


class Recording:
    def __init__(self, journal: Journal, models: Mapping[str, ModelState], cadence: Cadence) -> None:
        self._journal = journal
        self._models = models
        self._cadence = cadence
        self._start = capture_generators()
        self._device = torch.device("cpu")
        # Models with a call that replay has to run again, and models all of whose calls it has to.
        self._again: dict[str, str] = dict(journal.notes.get("again", {}))
        self._recompute: dict[str, str] = dict(journal.notes.get("recompute", {}))
        self._in_step: list[Record] = []
        self._unsaved: list[Record] = []
        self._model_state: dict[str, Any] = {}
        self._model_state_is_stale = False
        self.due = False

    def run(self, call: Call) -> Any:
        self._device = call.device
        self._model_state_is_stale = bool(self._model_state)
        with self._models[call.model].watching():
            output, record = call.record()
        self._in_step.append(record)
        if "again" in record and call.model not in self._again:
            self._again[call.model] = record["again"]
            logger.warning("On a resume, calls of %s will be computed again where %s.", call.model, record["again"])
        return output

    def end_step(self, step: int, is_last: bool) -> None:
        self._unsaved += self._in_step
        self._in_step = []
        self._model_state, self._model_state_is_stale = self._capture_model_state(), False
        self.due = self._cadence.due(step) or is_last

    def save(self, step: int, latents: Latents, inexact: bool) -> None:
        """Commit the whole steps that are not stored yet."""
        self.due = False
        if self._unsaved and not self._model_state_is_stale:
            self._journal.save(step, self._take_state(latents), self._notes(inexact), self._model_state)
            assert self._journal.writer is not None
            self._cadence.saved(self._journal.writer.stats)

    def close(
        self, step: int, latents: Latents, inexact: bool, notes: Mapping[str, Any], views: Mapping[str, bytes]
    ) -> None:
        self._unsaved += self._in_step
        self._journal.close(step, self._take_state(latents), {**self._notes(inexact), **notes}, views)

    def _take_state(self, latents: Latents) -> dict[str, Any]:
        calls, self._unsaved = self._unsaved, []
        return {**latents, "calls": calls, **({"generators": self._start} if self._journal.is_empty else {})}

    def _notes(self, inexact: bool) -> dict[str, Any]:
        environment = environment_of(self._device)
        return {"environment": environment, "inexact": inexact, "again": self._again, "recompute": self._recompute}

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
