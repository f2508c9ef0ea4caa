"""A loop's denoiser calls, stored as a line of checkpoints of which each needs all before it.

A checkpoint holds the calls since the one before, and the latents that they led to. What the models themselves remember
can be far larger and only its newest copy matters, so that goes to a second stream, which keeps few.
"""

from __future__ import annotations

import logging
import uuid
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.job import Job
from stepsafe.storage.status import SIDE_STREAM_SUFFIX
from stepsafe.storage.store import CheckpointStore
from stepsafe.storage.stream import MAIN

if TYPE_CHECKING:
    from stepsafe.storage.format.history import CheckpointId
    from stepsafe.storage.store import Checkpoint, Writer

logger = logging.getLogger(__name__)

_READ_AHEAD = 8
# Each stream has one save in flight, so either may be a step ahead when the process dies.
_STATES_KEPT = 3


class JournalCut(Exception):
    """Damage was found where the loop cannot simply go on live. Call the pipeline again from the top."""


class Journal:
    def __init__(self, job: Job, stream: str, closing: ExitStack | None = None) -> None:
        """Read-only, unless `Journal.claim` made it."""
        self._checkpoints = CheckpointStore(job, stream=stream)
        self._states = CheckpointStore(job, stream=stream + SIDE_STREAM_SUFFIX)
        self._closing = closing
        self._state_writer: Writer | None = None
        self.where = job.url if stream == MAIN else f"{job.url} ({stream})"
        self.writer = closing.enter_context(self._checkpoints.writer()) if closing else None
        self._entries: list[CheckpointId] = list(self.writer.history if self.writer else self._checkpoints.history())
        self._length = len(self._entries)
        self.notes: Mapping[str, Any] = {}
        """The newest checkpoint's metadata."""
        self.model_state: Any = None
        """What the models remembered at `step`."""
        self._settle(self._length)

    @classmethod
    @contextmanager
    def claim(cls, job: Job, stream: str) -> Iterator[Journal]:
        with ExitStack() as closing:
            yield cls(job, stream, closing)

    @property
    def step(self) -> int:
        """How far replay will get."""
        return self._entries[-1].step if self._entries else 0

    @property
    def final_entry(self) -> CheckpointId | None:
        return self._entries[-1] if self._entries and self._entries[-1].final else None

    @property
    def saving_seconds(self) -> float:
        """How long its saves have blocked the loop."""
        return sum(writer.stats.blocked_seconds for writer in (self.writer, self._state_writer) if writer)

    @property
    def is_empty(self) -> bool:
        return self._length == 0

    def read_all(self) -> Generator[Checkpoint, None, None]:
        """Oldest first, up to the first damaged one."""
        entries = list(self._entries)
        pool = ThreadPoolExecutor(_READ_AHEAD, "stepsafe-replay")
        reads: deque[Future[Checkpoint]] = deque()
        try:
            for position in range(len(entries)):
                ahead = entries[position + len(reads) : position + _READ_AHEAD]
                reads.extend(pool.submit(self._checkpoints.read, entry) for entry in ahead)
                try:
                    checkpoint = reads.popleft().result()
                    if checkpoint.metadata.get("position") != position:
                        raise CorruptCheckpoint(f"the checkpoint before step {checkpoint.step} is missing")
                except CorruptCheckpoint as damage:
                    self._cut_at_damage(position, damage)
                    return
                yield checkpoint
        finally:
            pool.shutdown(cancel_futures=True)

    def start_over(self) -> None:
        self._settle(0)

    def save(self, step: int, state: Any, notes: Mapping[str, Any], model_state: Any = None, **options: Any) -> None:
        assert self.writer is not None
        metadata = {**notes, "position": self._length}
        if model_state:
            # Step numbers repeat after a cut, so the two checkpoints are matched by a token.
            metadata["model_state"] = uuid.uuid4().hex
            self._writer_of_states().save(step, model_state, metadata={"token": metadata["model_state"]})
        self.writer.save(step, state, metadata=metadata, **options)
        self._length += 1

    def wait(self) -> None:
        for writer in (self._state_writer, self.writer):
            if writer is not None:
                writer.wait()

    def close(self, step: int, state: Any, notes: Mapping[str, Any], views: Mapping[str, bytes]) -> None:
        """Commit the final checkpoint, durably. No live step can follow, so the models' state is let go."""
        self.save(step, state, notes, final=True, views=views)
        self.wait()
        if self._states.history():
            writer = self._writer_of_states()
            writer.save(step, {})
            writer.forget_earlier()

    def _writer_of_states(self) -> Writer:
        if self._state_writer is None:
            assert self._closing is not None
            self._state_writer = self._closing.enter_context(self._states.writer(keep_last=_STATES_KEPT))
            self._state_writer.continue_from(next(reversed(self._state_writer.history), None))
        return self._state_writer

    def _cut_at_damage(self, position: int, damage: CorruptCheckpoint) -> None:
        if self.writer is None:
            raise JournalCut from damage
        self._settle(position)
        logger.warning("%s: %s. Computing again from step %d.", self.where, str(damage).rstrip("."), self.step)
        if len(self._entries) < position or self.model_state is not None:
            raise JournalCut from damage

    def _settle(self, length: int) -> None:
        """End the journal at the newest of its first `length` checkpoints from which a loop can go on."""
        self.notes, self.model_state = {}, None
        reached = self._entries[length - 1].step if length else 0
        del self._entries[length:]
        states: dict[str, CheckpointId] | None = None
        problem = None
        while self._entries:
            try:
                notes = self._checkpoints.manifest(self._entries[-1]).metadata
                if token := notes.get("model_state"):
                    states = self._state_entries() if states is None else states
                    if token not in states:
                        raise CorruptCheckpoint(f"the model's cached state at step {self.step} is not stored")
                    self.model_state = self._states.read(states[token]).state
                self.notes = notes
                break
            except CorruptCheckpoint as damage:
                if self.writer is None:
                    raise JournalCut from damage
                problem = problem or str(damage).rstrip(".")
                self._entries.pop()
        if problem:
            logger.warning("%s: %s. Going on from step %d, not %d.", self.where, problem, self.step, reached)
        self._length = len(self._entries)
        if self.writer is not None:
            self.writer.continue_from(next(reversed(self._entries), None))

    def _state_entries(self) -> dict[str, CheckpointId]:
        by_token = {}
        for entry in self._states.history():
            with suppress(CorruptCheckpoint):
                by_token[self._states.manifest(entry).metadata.get("token", "")] = entry
        return by_token
