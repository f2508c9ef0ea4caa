"""The keeper: it owns the store for a program, and answers the agent in each of the program's ranks.

The agent asks `open` as a phase begins, `step` at each boundary, and hands in a `state` when it is told to save. Ranks
agree with no collective, because the first to report a boundary decides it for all.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from stepsafe.storage.attempts import Attempt, set_goal
from stepsafe.storage.cadence import Cadence
from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.errors import AttemptFailed, BadInput, Diverged, PauseReason, StepsafeError, paused, some
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.job import Job
from stepsafe.tasks.agent.phase import SEVERAL_MACHINES
from stepsafe.tasks.agent.shared import SharedMemory
from stepsafe.tasks.agent.wire import FILE, Message
from stepsafe.tasks.options import DEFAULT_OVERHEAD, Saving
from stepsafe.tasks.process.child import leave_sigusr1_to
from stepsafe.tasks.programs.exactness import CHECKED_STEPS, Exactness
from stepsafe.tasks.programs.identity import NamedFiles
from stepsafe.tasks.programs.phases import OpenPhase, Phases
from stepsafe.tasks.programs.saver import Saver
from stepsafe.tasks.programs.stored import Loaded, Part, ProgramMetadata
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.stopping import Limits, Stopper
from stepsafe.tasks.training.metrics import Scores, TrainingViews, attempt_with

logger = logging.getLogger(__name__)

# The program's shared memory is the copy, so it passes through a few buffers on its way to the store.
_STAGING_BYTES = 128 << 20
_SECONDS_FOR_ALL_RANKS = 600


@dataclass(frozen=True)
class Options:
    saving: Saving
    limits: Limits
    trackers: Sequence[str]
    how_to_allow: str | None
    """How a user allows an inexact resume. None if they have."""


@dataclass
class _Rank:
    number: int = 0
    phase: OpenPhase | None = None
    memory: SharedMemory | None = None
    last_save: Future[None] | None = None

    @property
    def open_phase(self) -> OpenPhase:
        assert self.phase is not None, "`open` comes first"
        return self.phase


class _ProgramStopper(Stopper):
    """Also stops for a signal that went to one of the program's processes."""

    signalled = False

    def reason(self, new_steps: int) -> PauseReason | None:
        return "signal" if self.signalled else super().reason(new_steps)


class Keeper:
    """Making one reads the newest checkpoint and takes the job over. Each `_on_` method answers one message."""

    def __init__(self, job: Job, options: Options, files: NamedFiles | None = None) -> None:
        self.ending: Exception | None = None
        """Why the program must end now."""
        self._job, self._files = job, files
        self._stopper, self._views = _ProgramStopper(options.limits), TrainingViews(job, options.trackers)
        saving, self._overlap = options.saving, options.saving.overlap
        self._checkpointer = checkpointer = Checkpointer(
            job,
            cadence=saving.cadence(default=Cadence(overhead=DEFAULT_OVERHEAD)),
            retention=saving.retention,
            stop=self._stopper,
            attempt=partial(attempt_with, self._views, job, {}),
            on_commit=self._views.committed,
            mirror=saving.mirror,
            max_staging_bytes=saving.max_staging_bytes or _STAGING_BYTES,
        )
        self._lock = threading.RLock()
        self._ranks: dict[object, _Rank] = {}
        self._phases = Phases(checkpointer.checkpoints, None)
        self._is_finished = False
        checkpointer.restore(self._load)
        checkpointer.claim()
        entry = checkpointer.restored
        self._views.open(entry)
        metrics = checkpointer.checkpoints.manifest(entry).metrics if entry else {}
        self._scores = Scores(saving.retention, entry.step if entry else 0, metrics)
        self._saver = Saver(checkpointer, self._scores, self._end)
        self._exactness = Exactness(job, entry.step if entry else None, options.how_to_allow)
        if files and files.changed_configurations:
            self._exactness.go_on_inexactly(f"{some(files.changed_configurations)} has changed")

    def _load(self, entry: CheckpointId) -> None:
        checkpoints = self._checkpointer.checkpoints
        self._phases = Phases(checkpoints, Loaded(checkpoints, entry))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._end(AttemptFailed("the attempt has ended"))
        self._saver.close()
        self._exactness.close()
        self._checkpointer.close(self._is_finished, error)

    @property
    def attempt(self) -> Attempt | None:
        return self._checkpointer.attempt

    @property
    def has_trained(self) -> bool:
        return bool(self._phases.opened)

    @property
    def is_training(self) -> bool:
        return any(phase.training and not phase.is_earlier for phase in list(self._phases.opened.values()))

    def start_over(self) -> None:
        """For the program's next start within this attempt. Nothing has been saved since the restore."""
        assert self._checkpointer.restored is not None
        with self._lock:
            self._load(self._checkpointer.restored)
            self.ending, self._ranks = None, {}

    def finish(self, may_train_again: bool = False) -> None:
        """Commit the final checkpoint. A callback cannot know whether its program will train again."""
        self._saver.wait()
        newest, entry = self._phases.newest, self._saver.newest
        if self.ending:
            raise self.ending
        if self._stopper.signalled:
            raise paused(self._job.url, entry.step if entry else 0, "signal")
        if newest is None or entry is None:
            raise BadInput(
                "The command ended with no optimizer step that stepsafe could see, so nothing was protected. It "
                "protects transformers' Trainer, Lightning, and loops in a Python file that step a torch optimizer."
            )
        if may_train_again and not self._phases.has_reached_newest:
            return
        self._phases.require_no_unfinished("ended")
        if entry.step < newest.step:
            logger.warning("An exception left the loop, so the final checkpoint is that of step %d.", entry.step)
        set_goal(self._job, entry.step)
        if not entry.final:
            self._saver.finish()
        self._checkpointer.flush()
        self._views.finish()
        self._is_finished = True

    def answer(self, line: object, message: Message) -> Message:
        rank = self._ranks.setdefault(line, _Rank())
        try:
            reply: Message = {} if self.ending else getattr(self, f"_on_{message['what']}")(rank, message) or {}
        except Exception as error:
            self._end(error)
        if (ending := self.ending) is None:
            return reply
        return {"error": (ending if isinstance(ending, StepsafeError) else AttemptFailed(repr(ending))).to_json()}

    def hung_up(self, line: object) -> None:
        if (rank := self._ranks.pop(line, None)) and rank.phase:
            rank.phase.training.discard(rank.number)

    def _end(self, error: Exception) -> None:
        self.ending = self.ending or error

    def _on_recorded(self, _rank: _Rank, _message: Message) -> Message:
        return {"phases": self._phases.recorded}

    def _on_resume_ahead(self, _rank: _Rank, _message: Message) -> Message:
        ahead = not self._phases.has_reached_newest
        return {"ahead": ahead, "untouched": ahead and not self.has_trained}

    def _on_open(self, rank: _Rank, message: Message) -> Message:
        self._on_durable(rank, message)  # the end of the phase before, which every rank must have handed in
        now = ProgramMetadata(**message["described"], files=self._files.hashes if self._files else {})
        leave_sigusr1_to(message["sigusr1_pids"])
        with self._lock:
            opened, rank.number = self._phases.opened, message["rank"]
            phase = opened.get(now.phase)
            if any(rank.number in (each.joined if each is phase else each.training) for each in opened.values()):
                raise BadInput(
                    f"The command trains in `{now.phase}` twice, or beside another training, and a job is one "
                    "training. Give each a job of its own. If they are ranks, start them with torchrun."
                )
            rank.phase = phase = phase or self._open(now)
            phase.joined.add(rank.number)
            if phase.loaded is None:
                phase.training.add(rank.number)
            reply = {"step": phase.first_step, "skips": self._exactness.skips_batches, "overlap": self._overlap}
            return reply | (phase.loaded.for_rank(rank.number) if phase.loaded else {})

    def _open(self, now: ProgramMetadata) -> OpenPhase:
        phase = self._phases.open(now, self._saver.pin_newest)
        if phase.loaded:
            self._exactness.compare_start(phase.described, now)
            phase.had_ended = phase.described.ended
            phase.described = replace(now, earlier=phase.described.earlier, total_steps=phase.described.total_steps)
        if not phase.is_earlier:
            set_goal(self._job, phase.described.total_steps)
            if phase.loaded is None:
                self._begin_steps(phase)
        return phase

    def _begin_steps(self, phase: OpenPhase) -> None:
        self._checkpointer.begin_steps()
        report(Progress(phase.step, phase.described.total_steps, last=phase.had_ended))

    def _on_resumed(self, rank: _Rank, _message: Message) -> None:
        phase = rank.open_phase
        with self._lock:
            phase.resumed.add(rank.number)
            phase.training.add(rank.number)
            if len(phase.resumed) == phase.described.ranks:
                phase.loaded = None
                if not phase.is_earlier:
                    logger.info("Resumed %s at step %d.", self._job.url, phase.step)
                    self._begin_steps(phase)

    def _on_step(self, rank: _Rank, message: Message) -> Message:
        phase, step, boundary = rank.open_phase, message["step"], message["boundary"]
        if phase.is_earlier:  # it had no checkpoint at its end, so its last steps are done again
            return {"save": False, "pause": None, "checksums": False}
        self._stopper.signalled |= message["signalled"]
        key = f"{phase.described.phase}, step {step}, rank {rank.number}"
        if message["checksums"] and (kinds := self._exactness.compare_step(key, message["checksums"])):
            what = f"step {step} has other {' and '.join(kinds)} than it had before the restart"
            self._on_differs(rank, {"text": what, "reading_may_mend": "batches" in kinds})
        with self._lock:
            if self.ending:
                return {}
            if is_first := boundary not in phase.decisions:
                phase.decisions[boundary] = self._decide(phase, message) | {"untold": phase.described.ranks}
            decision = phase.decisions[boundary]
            decision["untold"] -= 1
            if not decision["untold"]:
                del phase.decisions[boundary]
        if is_first:
            report(Progress(step, phase.described.total_steps, last=message["ended"], metrics=message["metrics"]))
        return decision

    def _decide(self, phase: OpenPhase, message: Message) -> Message:
        phase.step, steps, ended = message["step"], message["steps"], message["ended"]
        wanted = self._scores.want_save(phase.step, message["logged"], steps) or not phase.has_saved
        self._checkpointer.count_wait(message["waited"])
        due, reason, may_overlap = self._checkpointer.decide(
            phase.step, steps, wanted, ended, beside=self._saver.writing
        )
        phase.has_saved, phase.since_save = True, 0 if due else phase.since_save + 1
        checksums = phase.since_save < CHECKED_STEPS
        return {"save": due or ended, "overlap": may_overlap, "pause": reason, "checksums": checksums}

    def _on_state(self, rank: _Rank, message: Message) -> None:
        phase = rank.open_phase
        if rank.memory and rank.memory.is_same_as(message[FILE]):
            os.close(message[FILE])
        else:
            rank.memory = SharedMemory(message[FILE])
        if not phase.is_earlier:
            part, phase.has_saved = Part(message, rank.memory.tensors(message["slots"])), True
            rank.last_save = self._saver.add(rank.number, part, phase.described)

    def _on_durable(self, rank: _Rank, _message: Message) -> None:
        while rank.last_save and wait([rank.last_save], _SECONDS_FOR_ALL_RANKS).not_done and not self.ending:
            if len(rank.open_phase.joined) < rank.open_phase.described.ranks:
                raise BadInput(SEVERAL_MACHINES)

    def _on_free(self, rank: _Rank, message: Message) -> None:
        """The rank is about to write its shared memory again."""
        self._on_durable(rank, message)
        self._saver.memory_is_reused()

    def _on_close(self, rank: _Rank, message: Message) -> None:
        phase = rank.open_phase
        phase.training.discard(rank.number)
        if not (phase.training or phase.is_earlier):  # an exception may have left the loop
            report(Progress(phase.step, phase.described.total_steps, last=True))
        self._stopper.signalled |= message["signalled"]

    def _on_pause(self, rank: _Rank, message: Message) -> None:
        phase = rank.open_phase
        self._on_durable(rank, message)
        raise paused(self._job.url, phase.step, message["reason"], phase.described.total_steps)

    def _on_refuse(self, _rank: _Rank, message: Message) -> None:
        raise BadInput(message["text"])

    def _on_lost(self, _rank: _Rank, message: Message) -> None:
        raise Diverged(f"{self._job.url} cannot be resumed. {message['text']}")

    def _on_warn(self, _rank: _Rank, message: Message) -> None:
        self._exactness.warn(message["text"])

    def _on_differs(self, _rank: _Rank, message: Message) -> None:
        has_saved = self._saver.is_busy or self._saver.newest != self._checkpointer.restored
        with self._lock:  # so that a second rank finds the ending that the first has set
            try:
                if self.ending is None:
                    self._exactness.differs(message["text"], message["reading_may_mend"] and not has_saved)
            except StepsafeError as error:
                self._end(error)
