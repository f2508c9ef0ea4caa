"""The order of a job's phases. A resume passes through those that had ended, and goes on in the newest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from stepsafe.storage.errors import BadInput, CorruptCheckpoint, Diverged
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks.agent.wire import Message
from stepsafe.tasks.programs.stored import Loaded, ProgramMetadata

MOST_PHASES = 256


@dataclass
class OpenPhase:
    described: ProgramMetadata
    step: int
    loaded: Loaded | None = None
    """Its checkpoint, until every rank has resumed from it."""
    is_earlier: bool = False
    """A later phase has a checkpoint, so this one is only passed through."""
    has_saved: bool = False
    had_ended: bool = False
    since_save: int = 0
    joined: set[int] = field(default_factory=set)
    resumed: set[int] = field(default_factory=set)
    training: set[int] = field(default_factory=set)
    decisions: dict[int, Message] = field(default_factory=dict)
    """By boundary, until every rank has been told."""

    def __post_init__(self) -> None:
        self.first_step = self.step  # a slow rank may join after another has made a step


class Phases:
    """As one start of the program goes through them. `restored` is the job's newest checkpoint."""

    def __init__(self, checkpoints: CheckpointStore, restored: Loaded | None) -> None:
        self.newest = OpenPhase(restored.described, restored.entry.step, restored, has_saved=True) if restored else None
        self.recorded = [*restored.described.earlier, restored.described.phase] if restored else []
        self.has_reached_newest = restored is None
        self.opened: dict[str, OpenPhase] = {}
        self._checkpoints = checkpoints

    def open(self, now: ProgramMetadata, pin_newest: Callable[[], CheckpointId | None]) -> OpenPhase:
        """`now` describes the phase that the program has come to, with only its own steps as the total."""
        name, newest = now.phase, self.newest
        if newest is None or self.has_reached_newest or name not in self.recorded:
            self.require_no_unfinished(f"began to train in `{name}`")
            phase = self.newest = self._after(newest, now, pin_newest)
        else:
            phase = newest if name == newest.described.phase else self._earlier(name, newest.described)
        self.has_reached_newest = phase is self.newest
        self.opened[name] = phase
        return phase

    def require_no_unfinished(self, what_the_program_did: str) -> None:
        if (newest := self.newest) and not (self.has_reached_newest or newest.described.ended):
            raise Diverged(
                f"The checkpoint of {self._checkpoints.url} at step {newest.step} belongs to "
                f"`{newest.described.phase}`, and the program {what_the_program_did} before it came there. The job is "
                "untouched. Undo what has changed in the program or in the files that it looks for, or give the job a "
                "new name."
            )

    def _after(
        self, last: OpenPhase | None, now: ProgramMetadata, pin_newest: Callable[[], CheckpointId | None]
    ) -> OpenPhase:
        if last is None:
            return OpenPhase(now, 0)
        if len(last.described.earlier) + 1 >= MOST_PHASES:
            raise BadInput(
                f"The program has trained {MOST_PHASES} separate times, and the end of each must be kept. If one loop "
                f"goes around `{now.phase}`, make it a `for` or `while` in the program's own files."
            )
        entry = pin_newest() if last.has_saved else None
        earlier = last.described.earlier | {last.described.phase: entry and list(entry)}
        total = now.total_steps and last.step + now.total_steps
        return OpenPhase(replace(now, earlier=earlier, total_steps=total), last.step)

    def _earlier(self, name: str, newest: ProgramMetadata) -> OpenPhase:
        if (fields := newest.earlier[name]) is None:
            return OpenPhase(replace(newest, phase=name), 0, is_earlier=True)
        if (entry := CheckpointId(*fields)) not in self._checkpoints.history():
            raise CorruptCheckpoint(
                f"A resume of {self._checkpoints.url} needs step {entry.step}, where `{name}` ended, and that is gone. "
                "Bring it back from a copy, and leave it pinned."
            )
        loaded = Loaded(self._checkpoints, entry)
        return OpenPhase(loaded.described, entry.step, loaded, is_earlier=True)
