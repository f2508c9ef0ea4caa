"""The batches that wait for a lane, and how a broken device is told from a batch that fails on every device."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable

from stepsafe.tasks.generation.batches import Batch


class BatchQueue:
    """Each lane calls it from its own thread, with its own number."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._waiting = deque(batches)
        self._changed = threading.Condition()
        self._serving: set[int] = set()  # the lanes that will ask for another batch
        self._busy: set[int] = set()  # the lanes that have a batch now
        # By number, for each batch that was handed over: whether it finished on the other lane. None until known.
        self._verdicts: dict[int, bool | None] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def join(self, lanes: Iterable[int]) -> None:
        self._serving.update(lanes)

    def keep_only(self, batches: Iterable[Batch]) -> None:
        """Drop those that other workers have taken. One that was handed over stays, since its lane waits."""
        with self._changed:
            numbers = {batch.number for batch in batches} | self._verdicts.keys()
            self._waiting = deque(batch for batch in self._waiting if batch.number in numbers)

    def take(self, lane: int) -> Batch | None:
        """The next batch, or None at the end. The end comes only once no other lane may still hand one over."""
        with self._changed:
            self._busy.discard(lane)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or not self._busy)
            if not self._waiting:
                return None
            self._busy.add(lane)
            return self._waiting.popleft()

    def settle(self, batch: Batch, finished: bool) -> None:
        """Tell the lane that handed this batch over, if one did, how it ended."""
        with self._changed:
            if batch.number in self._verdicts:
                self._verdicts[batch.number] = finished
                self._changed.notify_all()

    def hand_over(self, lane: int, batch: Batch) -> bool:
        """Wait while another lane tries a batch that failed on this one, and return whether it finished there.

        A batch is handed over only once. The answer is False if no other lane is left to try it.
        """
        with self._changed:
            if batch.number in self._verdicts:
                return False
            self._verdicts[batch.number] = None
            self._waiting.appendleft(batch)
            self.leave(lane)
            self._changed.wait_for(lambda: self._verdicts[batch.number] is not None or not self._serving)
            if batch in self._waiting:
                self._waiting.remove(batch)
            self._serving.add(lane)
            return bool(self._verdicts[batch.number])

    def leave(self, lane: int) -> None:
        with self._changed:
            self._serving.discard(lane)
            self._busy.discard(lane)
            self._changed.notify_all()
