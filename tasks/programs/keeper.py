"""The keeper: it owns the store for a program, and answers the agent in each of the program's ranks.

The agent asks `open` as a phase begins, `step` at each boundary, and hands in a `state` when it is told to save. Ranks
agree with no collective, because the first to report a boundary decides it for all.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from stepsafe.storage.attempts import set_goal
from stepsafe.storage.cadence import Cadence
from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.errors import (
    AttemptFailed,
    BadInput,
    CorruptCheckpoint,
    Diverged,
    JobChanged,
    PauseReason,
    StepsafeError,
    paused,
    some,
    some_lines,
)
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.job import Job
from stepsafe.storage.status import INEXACT
from stepsafe.tasks.agent.phase import SEVERAL_MACHINES
from stepsafe.tasks.agent.shared import SharedMemory
from stepsafe.tasks.agent.wire import FILE, Message
from stepsafe.tasks.options import DEFAULT_OVERHEAD, Saving
from stepsafe.tasks.programs.identity import NamedFiles
from stepsafe.tasks.programs.saver import Saver
from stepsafe.tasks.programs.stored import Loaded, Part, ProgramMetadata
from stepsafe.tasks.programs.witnesses import STEPS_AFTER_A_SAVE, Witnesses
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.stopping import Limits, Stopper
from stepsafe.tasks.training.metrics import Scores, TrainingViews, attempt_with

logger = logging.getLogger(__name__)

MOST_PHASES = 256

# The program's shared memory is the copy, so it passes through a few buffers on its way to the store.
_STAGING_BYTES = 128 << 20
_READS_AGAIN = "reads-again"


class ReadAgain(AttemptFailed):
    """The resume must start over, and read the batches that it skipped."""


@dataclass(frozen=True)
class Options:
    saving: Saving
    limits: Limits
    trackers: Sequence[str] = ()
    allow_inexact: bool = False
    how_to_allow: str = "add `--set allow_inexact=true`"
    rank_timeout: float = 600


@dataclass
class _Phase:
    described: ProgramMetadata
    step: int
    loaded: Loaded | None = None
    is_earlier: bool = False
    """A later phase has a checkpoint, so this one is only passed through."""
    has_saved: bool = False
    since_save: int = 0
    members: set[int] = field(default_factory=set)
    resuming: set[int] = field(default_factory=set)
    training: set[int] = field(default_factory=set)
    decisions: dict[int, Message] = field(default_factory=dict)


@dataclass
class _Rank:
    number: int = 0
    phase: _Phase | None = None
    memory: SharedMemory | None = None
    last_save: Future[None] | None = None

    @property
    def open_phase(self) -> _Phase:
        assert self.phase is not None, "`open` comes first"
        return self.phase


class _ProgramStopper(Stopper):
    """Also stops for a signal that went to one of the program's processes."""

    signalled = False

    def reason(self, new_steps: int) -> PauseReason | None:
        return "signal" if self.signalled else super().reason(new_steps)


class Keeper:
    """Call `begin`, and then use it in a `with`. Its methods that are named like messages answer those."""

    def __init__(self, job: Job, options: Options, files: NamedFiles | None = None) -> None:
        self.ending: Exception | None = None
        """Why the program must end now."""
        self.has_trained = False
        self._job, self._options, self._files = job, options, files
        self._stopper, self._views = _ProgramStopper(options.limits), TrainingViews(job, options.trackers)
        saving = options.saving
        self._checkpointer = Checkpointer(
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
        self._phases: dict[str, _Phase] = {}
        self._newest: _Phase | None = None
        """The phase that is saving, or the one that the job's newest checkpoint belongs to."""
        self._has_reached_newest = self._is_finished = False
        self._warned: set[str] = set()

    def begin(self) -> None:
        """Read the newest checkpoint, refuse what can be refused, and take the job over."""
        checkpointer = self._checkpointer
        checkpointer.restore(self._load)
        changed = (
            self._files.changed_configurations(self._newest.described.files) if self._files and self._newest else []
        )
        if changed and not self._options.allow_inexact:
            raise JobChanged(
                f"{some(changed)} has changed since {self._job.url} began, and the job is untouched. Undo the change, "
                f"or give the job a new name. To go on all the same, {self._options.how_to_allow}."
            )
        checkpointer.claim()
        entry, described = checkpointer.restored, self._newest and self._newest.described
        self._recorded = [*described.earlier, described.phase] if described else []
        self._views.open(entry)
        metrics = checkpointer.checkpoints.manifest(entry).metrics if entry else {}
        self._scores = Scores(self._options.saving.retention, entry.step if entry else 0, metrics)
        self._saver = Saver(checkpointer, self._scores, self._end)
        self._witnesses = Witnesses(self._job, resumes=entry is not None)
        self._skips = entry is None or not self._job.records.get_or_ignore(_READS_AGAIN)
        if changed:
            self._go_on_inexactly(f"{some(changed)} has changed")

    def _load(self, entry: CheckpointId) -> None:
        loaded = Loaded(self._checkpointer.checkpoints, entry)
        self._newest = _Phase(loaded.described, entry.step, loaded, has_saved=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._end(AttemptFailed("the attempt has ended"))
        self._saver.close()
        self._witnesses.close()
        self._checkpointer.close(self._is_finished, error)

    @property
    def is_training(self) -> bool:
        return any(phase.training and not phase.is_earlier for phase in list(self._phases.values()))

    def start_over(self) -> None:
        """For the program's next start within this attempt."""
        with self._lock:
            self.ending, self._has_reached_newest, self._phases, self._ranks = None, False, {}, {}
            assert self._checkpointer.restored is not None
            self._load(self._checkpointer.restored)

    def finish(self, may_train_again: bool = False) -> None:
        """Commit the final checkpoint. A callback cannot know whether its program will train again."""
        self._saver.wait()
        newest, entry = self._newest, self._saver.newest
        if self.ending:
            raise self.ending
        if self._stopper.signalled:
            raise paused(self._job.url, entry.step if entry else 0, "signal")
        if newest is None or entry is None:
            raise BadInput(
                "The command ended with no optimizer step that stepsafe could see, so nothing was protected. It protects "
                "transformers' Trainer, Lightning, and loops in a Python file that step a torch optimizer."
            )
        if may_train_again and not self._has_reached_newest:
            return
        if not self._has_reached_newest and not newest.described.ended:
            raise Diverged(self._not_reached("ended"))
        if entry.step < newest.step:
            logger.warning("An exception left the loop, so the final checkpoint is that of step %d.", entry.step)
        set_goal(self._job, entry.step)
        if not entry.final:
            self._saver.finish()
        self._checkpointer.writer.wait()
        self._views.finish()
        self._is_finished = True

    def answer(self, line: object, message: Message) -> Message:
        rank = self._ranks.setdefault(line, _Rank())
        try:
            reply: Message = {} if self.ending else getattr(self, f"_on_{message['what']}")(rank, message) or {}
        except Exception as error:
            self._end(error)
        if self.ending is None:
            return reply
        known = self.ending if isinstance(self.ending, StepsafeError) else AttemptFailed(repr(self.ending))
        return {"error": known.to_json()}

    def hung_up(self, line: object) -> None:
        if (rank := self._ranks.pop(line, None)) and rank.phase:
            rank.phase.training.discard(rank.number)

    def _end(self, error: Exception) -> None:
        self.ending = self.ending or error

    def _on_recorded(self, _rank: _Rank, _message: Message) -> Message:
        return {"phases": self._recorded}

    def _on_resume_ahead(self, _rank: _Rank, _message: Message) -> Message:
        ahead = self._newest is not None and not self._has_reached_newest
        return {"ahead": ahead, "untouched": ahead and not self._phases}

    def _on_open(self, rank: _Rank, message: Message) -> Message:
        with self._lock:
            name, self.has_trained = message["phase"], True
            if name not in self._phases:
                self._phases[name] = self._open(message)
            rank.number, rank.phase = message["rank"], self._phases[name]
            phase = rank.phase
            if rank.number in phase.members:
                raise BadInput(
                    f"The command has started `{name}` in two processes that are not ranks of one training, and a job "
                    "is one training. Give each a job of its own, or start the ranks with torchrun."
                )
            phase.members.add(rank.number)
            (phase.resuming if phase.loaded else phase.training).add(rank.number)
            reply = {"step": phase.step, "checksums": True, "skips": self._skips}
            return reply | (phase.loaded.for_rank(rank.number) if phase.loaded else {})

    def _open(self, message: Message) -> _Phase:
        name, newest = message["phase"], self._newest
        if newest and not self._has_reached_newest and name in self._recorded:
            phase = newest if name == newest.described.phase else self._earlier_phase(name, newest.described)
            if phase.loaded:
                self._compare(phase, message)
            if phase is newest:
                self._has_reached_newest = True
                set_goal(self._job, phase.described.total_steps)
            return phase
        if newest and not self._has_reached_newest and not newest.described.ended:
            raise Diverged(self._not_reached(f"began to train in `{name}`"))
        if any(message["rank"] in each.training for each in self._phases.values()):
            raise BadInput("The command trains in two places at once, and a job is one training. Make each a job.")
        earlier = dict(newest.described.earlier) if newest else {}
        if newest:
            earlier[newest.described.phase] = (
                list(entry) if newest.has_saved and (entry := self._saver.pin_newest()) else None
            )
        if len(earlier) >= MOST_PHASES:
            raise BadInput(
                f"The program has trained {MOST_PHASES} separate times, and the end of each must be kept. If one loop "
                f"goes around `{name}`, put it in a `for` or `while` of the program's own."
            )
        step = newest.step if newest else 0
        total = message["total"] and step + message["total"]
        described = ProgramMetadata(name, message["ranks"], False, earlier, total, message["settings"])
        self._newest, self._has_reached_newest = _Phase(self._as_of_now(described, message), step), True
        set_goal(self._job, total)
        report(Progress(step, total))
        return self._newest

    def _as_of_now(self, described: ProgramMetadata, message: Message) -> ProgramMetadata:
        now = {key: message[key] for key in ("ranks", "settings", "conditions", "sources")}
        return replace(described, files=self._files.hashes if self._files else {}, **now)

    def _earlier_phase(self, name: str, newest: ProgramMetadata) -> _Phase:
        if (fields := newest.earlier[name]) is None:
            return _Phase(replace(newest, phase=name), 0, is_earlier=True)
        entry, checkpoints = CheckpointId(*fields), self._checkpointer.checkpoints
        if entry not in checkpoints.history():
            raise CorruptCheckpoint(
                f"A resume of {self._job.url} needs step {entry.step}, where `{name}` ended, and that is gone. "
                "Bring it back from a copy, and leave it pinned."
            )
        loaded = Loaded(checkpoints, entry)
        return _Phase(loaded.described, entry.step, loaded, is_earlier=True)

    def _not_reached(self, what_it_did: str) -> str:
        assert self._newest is not None
        return (
            f"The checkpoint of {self._job.url} at step {self._newest.step} belongs to `{self._newest.described.phase}`, "
            f"and the program {what_it_did} before it came there. The job is untouched. Undo what has changed in the "
            "program or in the files that it looks for, or give the job a new name."
        )

    def _compare(self, phase: _Phase, message: Message) -> None:
        """How this start of a phase differs from the one that saved."""
        before = phase.described
        changes = _changes(
            {"ranks": before.ranks, **before.settings}, {"ranks": message["ranks"], **message["settings"]}
        )
        if changes and not self._options.allow_inexact:
            raise JobChanged(
                f"{self._job.url} was started with other settings, and is untouched:{some_lines(changes)}\n"
                f"Undo the change, or give the job a new name. To go on all the same, {self._options.how_to_allow}."
            )
        if changes:
            self._go_on_inexactly(some(changes))
        if (before.conditions["device"], message["conditions"]["device"]) == (
            "cuda",
            "cpu",
        ) and not self._options.allow_inexact:
            raise AttemptFailed(
                f"{self._job.url} ran on a GPU, and torch finds none here. Check the driver, or use another machine. "
                f"To go on on the CPU, {self._options.how_to_allow}"
            )
        if not before.ended and (moved := _changes(before.conditions, message["conditions"])):
            self._go_on_inexactly(f"low bits may differ, since {some(moved)}", ["weights", "random numbers"])
        if edited := [name for name, now in message["sources"].items() if before.sources.get(name, now) != now]:
            self._warn(f"{some(edited)} has changed since the checkpoint. Its new code runs, on the stored variables.")
        phase.described = self._as_of_now(before, message)

    def _on_resumed(self, rank: _Rank, _message: Message) -> None:
        phase = rank.open_phase
        with self._lock:
            phase.resuming.discard(rank.number)
            phase.training.add(rank.number)
            if not phase.resuming and len(phase.members) == phase.described.ranks:
                phase.loaded = None
                if not phase.is_earlier:
                    logger.info("Resumed %s at step %d.", self._job.url, phase.step)
                    report(Progress(phase.step, phase.described.total_steps))

    def _on_step(self, rank: _Rank, message: Message) -> Message:
        phase = rank.open_phase
        if phase.is_earlier:  # it had no checkpoint at its end, so its last steps are done again
            return {"save": False, "pause": None, "checksums": False}
        self._stopper.signalled |= message["signalled"]
        step, checksums = message["step"], message["checksums"]
        if (
            checksums
            and message["steps"]
            and (kinds := self._witnesses.differences(phase.described.phase, step, rank.number, checksums))
        ):
            self._differs(
                f"step {step} has other {' and '.join(kinds)} than it had before the restart", "batches" in kinds
            )
        with self._lock:
            if is_first := message["boundary"] not in phase.decisions:
                phase.decisions[message["boundary"]] = self._decide(phase, message) | {"unread": phase.described.ranks}
            decision = phase.decisions[message["boundary"]]
            decision["unread"] -= 1
            if not decision["unread"]:
                del phase.decisions[message["boundary"]]
        if is_first:
            report(Progress(step, phase.described.total_steps))
        return decision

    def _decide(self, phase: _Phase, message: Message) -> Message:
        phase.step, ended = message["step"], message["ended"]
        wanted = self._scores.want_save(phase.step, message["logged"], message["steps"]) or ended or not phase.has_saved
        due, reason = self._checkpointer.decide(phase.step, message["steps"], wanted, ended, self._saver.is_busy)
        phase.has_saved, phase.since_save = True, 0 if due or ended else phase.since_save + 1
        return {"save": due or ended, "pause": reason, "checksums": phase.since_save < STEPS_AFTER_A_SAVE}

    def _on_state(self, rank: _Rank, message: Message) -> None:
        phase = rank.open_phase
        if rank.memory and rank.memory.is_same_as(message[FILE]):
            os.close(message[FILE])
        else:
            rank.memory = SharedMemory(message[FILE])
        if not phase.is_earlier:
            phase.has_saved = True
            rank.last_save = self._saver.add(
                rank.number, Part(message, rank.memory.tensors(message["slots"])), phase.described
            )

    def _on_durable(self, rank: _Rank, _message: Message) -> None:
        while rank.last_save and wait([rank.last_save], self._options.rank_timeout).not_done and not self.ending:
            if rank.phase and len(rank.phase.members) < rank.phase.described.ranks:
                raise BadInput(SEVERAL_MACHINES)

    def _on_free(self, rank: _Rank, message: Message) -> None:
        """The rank is about to write its shared memory again."""
        self._on_durable(rank, message)
        self._saver.memory_is_reused()

    def _on_close(self, rank: _Rank, message: Message) -> None:
        rank.open_phase.training.discard(rank.number)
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
        self._warn(message["text"])

    def _on_differs(self, _rank: _Rank, message: Message) -> None:
        self._differs(message["text"], message["reading_may_mend"])

    def _differs(self, what: str, reading_may_mend: bool) -> None:
        with self._lock:
            if self.ending:
                return
            if (
                reading_may_mend
                and self._skips
                and self._saver.newest == self._checkpointer.restored
                and not self._saver.is_busy
            ):
                self._skips = False
                self._job.records.put(_READS_AGAIN, True)
                self._end(ReadAgain(f"On resuming, {what}. The next start reads the epoch again from its first batch."))
            elif self._options.allow_inexact:
                self._go_on_inexactly(what)
            else:
                self._end(
                    Diverged(
                        f"{self._job.url} cannot be resumed exactly: {what}. Its checkpoints are untouched. The program has "
                        "changed, or its data has, or it keeps state that stepsafe cannot see, which docs/programs.md "
                        f"lists. To go on inexactly, {self._options.how_to_allow}."
                    )
                )

    def _go_on_inexactly(self, reason: str, unchecked: Sequence[str] | None = None) -> None:
        note = f"Resumed at step {self._checkpointer.saved_step} inexactly: {reason}."
        self._witnesses.ignore(unchecked)
        if note not in (notes := self._job.records.get_or_ignore(INEXACT) or []):
            self._job.records.put(INEXACT, [*notes, note])
        self._warn(note)

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    known = (name for name in old if old[name] is not None and new.get(name) is not None)
    return [f"{name} was {old[name]}, and is now {new[name]}" for name in known if repr(old[name]) != repr(new[name])]
