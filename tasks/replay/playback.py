"""Answer a pipeline's denoiser calls from the journal, checking that they are the calls that were recorded."""

from __future__ import annotations

import logging
from collections import deque
from typing import Any

import torch

from stepsafe.storage.errors import Diverged
from stepsafe.tasks.replay.calls import Call, Record, is_controlnet
from stepsafe.tasks.replay.digests import tensor_hash
from stepsafe.tasks.replay.environment import differences, environment_of, within_rounding
from stepsafe.tasks.replay.journal import Journal
from stepsafe.tasks.rng import restore_generators

logger = logging.getLogger(__name__)


class Playback:
    def __init__(self, journal: Journal, accept_rounding: bool) -> None:
        self._journal = journal
        self._accept_rounding = accept_rounding
        self._checkpoints = journal.checkpoints()
        self._records: deque[Record] = deque()
        self._current = self._read_next()
        self._moved = ""  # how the current checkpoint's environment differs from this one
        self.inexact = bool(journal.notes.get("inexact"))
        self.gave_stand_ins = False
        if self._current is not None:
            restore_generators(self._current.state["generators"])

    def next_record(self, call: Call, step: int) -> Record | None:
        """What the journal holds for this call, made after `step` whole steps. None once the journal has ended."""
        while self._current is not None and not self._records:
            if step != self._current.step:
                raise self.diverged(step, f"the recorded loop had made {self._current.step} steps by now")
            self._current = self._read_next()
        if self._current is None:
            return None
        self._note_environment(self._current.metadata["environment"], call.device, step)
        record = self._records.popleft()
        if record["model"] != call.model:
            raise self.diverged(step, f"{call.model} was called where the journal has {record['model']}")
        recorded, digests = record["arguments"], call.digests()
        # After a move, rounding alone changes digests, so the latents are compared in their place.
        if recorded.keys() != digests.keys() or (recorded != digests and not self._moved):
            names = [name for name in {**recorded, **digests} if recorded.get(name) != digests.get(name)]
            raise self.diverged(step, f"{call.model} got another value for argument {', '.join(names)}")
        return record

    def must_compute(self, record: Record) -> bool:
        notes, model = self._journal.notes, record["model"]
        needs_real_inputs = bool(notes.get("again") or notes.get("recompute"))
        return "again" in record or model in notes.get("recompute", ()) or (is_controlnet(model) and needs_real_inputs)

    def check_latents(self, step: int, name: str, latents: torch.Tensor | None) -> None:
        if self._current is None or self._current.step != step or latents is None:
            return
        stored = self._current.state.get(name)
        if stored is None or tensor_hash(stored) == tensor_hash(latents):
            return
        if not (self._moved and within_rounding(stored, latents)):
            raise self.diverged(step - 1, "the scheduler gave other latents")

    def check_used_up(self, step: int) -> None:
        while self._current is not None and not self._records:
            self._current = self._read_next()
        if self._records:
            raise self.diverged(step, f"the loop ended, but {self._journal.step} steps were recorded")

    def diverged(self, step: int, what: str) -> Diverged:
        cause = (
            f"The environment has changed: {self._moved}."
            if self._moved
            else "Something feeds the loop that differs between runs, such as a callback or an unseeded generator."
        )
        return Diverged(f"{self._journal.where} cannot be resumed exactly: in step {step + 1}, {what}. {cause}")

    def close(self) -> None:
        self._checkpoints.close()

    def _read_next(self) -> Any:
        checkpoint = next(self._checkpoints, None)
        if checkpoint is not None:
            self._records.extend(checkpoint.state["calls"])
        return checkpoint

    def _note_environment(self, recorded: dict[str, str], device: torch.device, step: int) -> None:
        self._moved = differences(recorded, environment_of(device))
        if self._moved and not self._accept_rounding:
            raise self.diverged(step, "the rounding would change")
        if self._moved and not self.inexact:
            self.inexact = True
            logger.warning(
                "%s was begun elsewhere: %s. Going on if the latents agree within rounding. "
                "The result is inexact: its low bits may differ from an undisturbed run's.",
                self._journal.where,
                self._moved,
            )
