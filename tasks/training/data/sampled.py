"""A DataLoader with a sampler of its own, which yields what it yields in torch."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.agent.carried import checksum
from stepsafe.tasks.agent.loaders.samplers import SamplerPosition
from stepsafe.tasks.agent.loaders.workers import IndexReader, Request
from stepsafe.tasks.training.data.feed import Batch, MapFeed, outline_of

_COMPARED_BATCHES = 32


class SamplerFeed(MapFeed):
    """A resume draws the epoch's indices again, and reads no sample that was already used."""

    KEY = "drawn"

    def resume(self, steps_done: int, total_steps: int) -> None:
        # Accelerate does this at each epoch, so that all ranks divide the same order.
        if (generator := getattr(self._batching.loader, "synchronized_generator", None)) is not None:
            generator.set_state(self._ranks.first(generator.get_state))
        super().resume(steps_done, total_steps)

    def _open(self) -> bool:
        batching, loader = self._batching, self._batching.loader
        indices = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if batching.batch_size and batching.batch_size != loader.batch_size:
            indices = BatchSampler(loader.sampler, batching.batch_size, loader.drop_last)
        self._indices = SamplerPosition(indices, loader, batching.workers, self._seed)
        if self._start is not None:
            return self._indices.resume(self._start)
        self._indices.begin(self._first_epoch)
        return True

    def _peek(self) -> Any:
        upcoming = [indices for _, indices in islice(self._indices.upcoming(), _COMPARED_BATCHES)]
        return outline_of(self._batching.data), self._indices.checksum, checksum(upcoming)

    def _begin(self, skipped: int, wanted: int) -> None:
        for _ in range(skipped * self._turns):
            while next(self._indices.upcoming(), None) is None:
                self._next_epoch()
            self._indices.advance()
        self._turn = 0
        self._replies = self._start_workers(IndexReader(self._batching.data, self._batching.collate, self._seed))
        self._start_reading(self._saved_worker_state())

    def _next_epoch(self) -> None:
        if self._indices.used == 0:
            raise BadInput(
                f"The DataLoader gave no batches in epoch {self._indices.epoch}. "
                "Its sampler must start anew each time that it is iterated, and give at least one batch."
            )
        self._indices.begin(self._indices.epoch + 1)

    def _start_reading(self, saved: Any = None) -> None:
        seed = self._indices.worker_seed + self._part.index * self._replies.readers
        self._replies.start(self._requests(self._turn), self._indices.epoch, seed, saved)

    def _requests(self, first_turn: int) -> Iterator[Request]:
        turns, method = self._turns, "together" if self._batching.fetches_batches else "samples"
        for turn, (number, indices) in enumerate(self._indices.upcoming(), first_turn):
            # By place and not by index, so that a sample that is drawn twice gets new noise.
            seed = "sample", self._indices.epoch, number, self._part.index if self._own else 0
            if turns > 1 and turn % turns != self._part.index:
                yield ()
            elif self._batching.loader.batch_sampler is None:
                yield "ready_made", indices, seed
            else:
                keys = list(indices)
                places = range(len(keys)) if turns > 1 else self._split.of(range(len(keys)))
                yield method, [keys[place] for place in places], [(*seed, place) for place in places]

    def _next(self) -> Batch:
        batches = [self._next_in_order() for _ in range(self._turns)]
        return batches[self._part.index if len(batches) > 1 else 0]

    def _next_in_order(self) -> Batch:
        while (reply := next(self._replies, None)) is None:
            self._next_epoch()
            self._start_reading()
        indices = self._indices.advance()
        self._turn += 1
        weight = self._split.weight(len(indices)) if self._split.count > self._turns else 1.0
        return Batch(reply.batch, self._indices.epoch, weight)

    def _position(self) -> dict[str, Any]:
        return self._indices.state()
