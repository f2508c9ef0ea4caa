"""Gathers each save from the ranks, and commits it while the program trains on."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace

from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.collector import pin
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.store import Captured
from stepsafe.tasks.programs.stored import Assembler, Part, ProgramMetadata
from stepsafe.tasks.training.metrics import Scores, merge_ranks


class Saver:
    """`on_error` gets the failure of a save."""

    def __init__(self, checkpointer: Checkpointer, scores: Scores, on_error: Callable[[Exception], None]) -> None:
        self.newest = checkpointer.restored
        self.writing: Future[None] | None = None
        """The last save that all ranks have handed in."""
        self._checkpointer, self._scores, self._on_error = checkpointer, scores, on_error
        self._assembler = Assembler()
        self._gathering: dict[tuple[str, int], tuple[dict[int, Part], Future[None]]] = {}
        self._thread = ThreadPoolExecutor(1, "stepsafe-save")
        self._lock = threading.Lock()
        self._last: Future[None] | None = None
        self._in_memory: Captured | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def add(self, rank: int, part: Part, described: ProgramMetadata) -> Future[None]:
        """The future is done once the checkpoint is durable or has failed. Until then the part's memory is in use."""
        with self._lock:
            key = described.phase, part.message["boundary"]
            parts, self._last = self._gathering.setdefault(key, ({}, Future()))
            parts[rank] = part
            if len(parts) == described.ranks:
                del self._gathering[key]
                self.writing = self._last
                self._thread.submit(self._save, [parts[each] for each in sorted(parts)], described, self._last)
            return self._last

    def memory_is_reused(self) -> None:
        self._in_memory = None

    def _save(self, parts: list[Part], described: ProgramMetadata, done: Future[None]) -> None:
        try:
            message = parts[0].message
            rows = merge_ranks([part.message["rows"] for part in parts])
            if reason := next(filter(None, (part.message["void"] for part in parts)), None):
                self._checkpointer.void(reason, rows)
                return
            state, frozen = self._assembler.assemble(parts)
            metadata = {
                "program": asdict(replace(described, ended=message["ended"])),
                "trainable": message["trainable"],
            }
            captured = Captured(state, self._scores.of(message["step"], rows), metadata, rows, frozen)
            blocked = max(part.message["blocked"] for part in parts)
            self.newest = self._checkpointer.save_now(message["step"], lambda: captured, blocked=blocked).result()
            self._in_memory = captured
        except Exception as error:
            self._on_error(error)
        finally:
            done.set_result(None)

    def wait(self) -> None:
        self._thread.submit(time.monotonic).result()

    def pin_newest(self) -> CheckpointId | None:
        """A resume passes through each earlier phase, and restores its last checkpoint there."""
        self.wait()
        if self.newest is not None:
            pin(self._checkpointer.checkpoints.stream(), self.newest)
        return self.newest

    def finish(self) -> CheckpointId:
        """Commit the newest checkpoint again, as the final one."""
        self.wait()
        assert self.newest is not None
        if (captured := self._in_memory) is None:
            stored = self._checkpointer.checkpoints.read(self.newest)
            captured = Captured(stored.state, stored.metrics, stored.metadata)
        final = replace(captured, log=())
        return self._checkpointer.save_now(self.newest.step, lambda: final, final=True, blocked=0.0).result()

    def close(self) -> None:
        self._thread.shutdown()
        for _, done in self._gathering.values():
            done.set_result(None)
        self._gathering.clear()
