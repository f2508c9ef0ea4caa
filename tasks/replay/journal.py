"""A loop's denoiser calls, stored as a line of checkpoints of which each needs all before it.

A checkpoint holds the calls since the one before, and the latents that they led to. The models' own state can be far
larger, and only the newest is needed, so it goes to a second stream that keeps only its last few checkpoints.
"""

from __future__ import annotations

import logging
import uuid
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.collector import drop_unpinned
from stepsafe.storage.committer import Claim
from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.status import SIDE_STREAM_SUFFIX
from stepsafe.storage.store import Captured, Checkpoint, CheckpointStore, Writer

logger = logging.getLogger(__name__)

_READ_AHEAD = 8
# Each stream has one save in flight, so either may be a step ahead when the process dies.
_STATES_KEPT = 3


class JournalCut(Exception):
    """Damage was found where the loop cannot simply go on live. Call the pipeline again from the top."""


class Journal:
    def __init__(self, checkpointer: Checkpointer, closing: ExitStack | None = None) -> None:
        """Read-only, unless `Journal.claim` made it."""
        self.checkpointer, self._checkpoints = checkpointer, checkpointer.checkpoints
        stream = self._checkpoints.stream()
        self.label = stream.label
        self.finished = False
        self._states = CheckpointStore(stream.job, stream=stream.name + SIDE_STREAM_SUFFIX)
        self._closing = closing
        self._state_writer: Writer | None = None
        self._entries = list(checkpointer.writer.history if self.writable else self._checkpoints.history())
        self._length = len(self._entries)
        self.notes: Mapping[str, Any] = {}
        """The newest checkpoint's metadata."""
        self.model_state: Any = None
        """What the models remembered at `step`."""
        self._settle(self._length)

    @classmethod
    @contextmanager
    def claim(cls, checkpointer: Checkpointer, taken: Claim | None = None) -> Iterator[Journal]:
        """Claim the stream and open its journal. The claim cannot wait for replay, which runs on into new steps."""
        try:
            with ExitStack() as closing:
                checkpointer.claim(taken)
                yield (journal := cls(checkpointer, closing))
        except BaseException as error:
            checkpointer.close(finished=False, error=error)
            raise
        checkpointer.close(journal.finished)

    @property
    def writable(self) -> bool:
        return self.checkpointer.claimed

    @property
    def step(self) -> int:
        """The last stored step, where replay ends."""
        return self._entries[-1].step if self._entries else 0

    @property
    def final_entry(self) -> CheckpointId | None:
        return self._entries[-1] if self._entries and self._entries[-1].final else None

    @property
    def is_empty(self) -> bool:
        return self._length == 0

    @property
    def state_in_flight(self) -> Future[CheckpointId] | None:
        """The save of the models' state, if it has not landed yet."""
        save = self._state_writer.in_flight if self._state_writer else None
        return save if save and not save.done() else None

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

    def discard(self) -> None:
        """Delete every checkpoint that is not pinned. The claims stay, so that earlier attempts stay fenced."""
        self.wait()
        for stream in (self._checkpoints.stream(), self._states.stream()):
            folders = (stream.manifests, stream.data)
            paths = [f"{folder}/{name}" for folder in folders for name in stream.files.list(folder)]
            entries = stream.listing().entries
            self.checkpointer.writer.claim.fence()  # after the listings, which therefore hold no later claim's files
            if drop_unpinned(stream, entries) == entries:
                stream.files.delete_all(paths)

    def capture(self, step: int, state: Any, notes: Mapping[str, Any], model_state: Any = None) -> Captured:
        """The next checkpoint of the line, for the checkpointer to save. The models' state is saved here."""
        metadata = {**notes, "position": self._length}
        if model_state:
            # Step numbers repeat after a cut, so the two checkpoints are matched by a token.
            metadata["model_state"] = uuid.uuid4().hex
            self._writer_of_states().save(step, model_state, metadata={"token": metadata["model_state"]})
        self._length += 1
        return Captured(state, metadata=metadata)

    def wait(self) -> None:
        if self._state_writer is not None:
            self._state_writer.wait()
        if self.writable:
            self.checkpointer.flush()

    def finish(self, step: int, state: Any, notes: Mapping[str, Any]) -> None:
        """Commit the final checkpoint, durably. No live step can follow, so the models' state is deleted."""
        self.checkpointer.save_now(step, lambda: self.capture(step, state, notes), final=True)
        self.wait()
        self.finished = True
        if self._state_writer or (not self.checkpointer.writer.claim.is_of_new_stream and self._states.history()):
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
        if not self.writable:
            raise JournalCut from damage
        self._settle(position)
        logger.warning("%s: %s. Computing again from step %d.", self.label, str(damage).rstrip("."), self.step)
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
                if not self.writable:
                    raise JournalCut from damage
                problem = problem or str(damage).rstrip(".")
                self._entries.pop()
        if problem:
            logger.warning("%s: %s. Going on from step %d, not %d.", self.label, problem, self.step, reached)
        self._length = len(self._entries)
        if self.writable:
            self.checkpointer.writer.continue_from(next(reversed(self._entries), None))

    def _state_entries(self) -> dict[str, CheckpointId]:
        by_token = {}
        for entry in self._states.history():
            with suppress(CorruptCheckpoint):
                by_token[self._states.manifest(entry).metadata.get("token", "")] = entry
        return by_token
