"""What all feeds do alike: fill a step, divide the data among the ranks, and store each rank's position."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils import _pytree
from torch.utils.data import Subset, TensorDataset

from stepsafe.storage.errors import BadInput, JobChanged, StepsafeError
from stepsafe.storage.ranks import Ranks
from stepsafe.tasks.agent.carried import checksum, is_from_datasets
from stepsafe.tasks.agent.loaders.workers import Reader, Workers
from stepsafe.tasks.rng import derive_seed, seed_host_generators
from stepsafe.tasks.training.data.batching import Batching
from stepsafe.tasks.training.parallel import DataPart

logger = logging.getLogger(__name__)

_FORK = "or use `stepsafe fork`: the new job keeps the weights, and starts this epoch again."


@dataclass
class Step:
    index: int
    """Counts from 0, over all attempts."""
    last: bool
    epoch: int = 0
    """Of this step's first sample."""
    batches: list[Any] = field(default_factory=list, repr=False)
    """This rank's part of each of the step's `accumulate` batches."""
    _weight: float = field(default=1.0, repr=False)
    _weight_read: bool = field(default=False, repr=False)

    @property
    def weight(self) -> float:
        """Multiply a batch's mean loss by this, so that each sample counts the same when ranks get unequal parts."""
        self._weight_read = True
        return self._weight

    def every(self, steps: int) -> bool:
        """Whether this step completes a multiple of `steps`."""
        return (self.index + 1) % steps == 0


@dataclass(frozen=True)
class Batch:
    value: Any
    epoch: int
    weight: float = 1.0


class Feed(ABC):
    """The state is always that after the last batch handed out, however far loader workers have read ahead.

    Every rank makes the same calls: `choose_start`, `resume`, then `fill` and `state`.
    """

    KEY: ClassVar[str]
    """The key by which this kind of feed knows a stored position as its own."""
    MAY_BE_OWN: ClassVar[bool] = True

    def __init__(self, batching: Batching, seed: int, ranks: Ranks, part: DataPart, device: torch.device) -> None:
        self._batching, self._ranks, self._part, self._device = batching, ranks, part, device
        self._job_seed, self._seed = seed, partial(_seed_from, seed)
        self._own = False  # whether the data is already this rank's part, and so is not split again
        self._workers: Workers | None = None
        self._warned_of_weight = self._idle = False

    def choose_start(self, saved: Mapping[str, Any] | None, forked: bool, earlier_ranks: int) -> None:
        """Take this rank's position from what `state` returned, or refuse. It comes before the job is claimed."""
        self._saved, self._forked, self._earlier_ranks = saved, forked, earlier_ranks
        self._start: Mapping[str, Any] | None = None
        self._first_epoch = 0
        if saved is None:
            return
        positions = saved.get("own", [saved])
        self._first_epoch = min(position["epoch"] for position in positions)
        if not self._fits(positions[0]):
            self._give_up_position("The data is not of the kind that this job began with.", "Pass it as before")
        elif "own" in saved and len(positions) != self._part.count:
            self._refuse_other_ranks(len(positions))
        else:
            self._own = "own" in saved
            self._start = positions[self._part.index if self._own else 0]

    def _fits(self, position: Mapping[str, Any]) -> bool:
        return self.KEY in position

    def _refuse_other_ranks(self, before: int) -> None:
        self._give_up_position(
            f"Each rank reads its own part of the data, and the number of parts has changed from {before} to "
            f"{self._part.count}. Going on from the saved position would skip some samples and repeat others.",
            "Use as many ranks as before",
        )

    def _give_up_position(self, cause: str, fix: str) -> None:
        if not self._forked:
            raise JobChanged(f"{cause} {fix}, {_FORK}")
        self._warn("%s This fork starts epoch %d again.", cause, self._first_epoch)
        self._start = None

    def resume(self, steps_done: int, total_steps: int) -> None:
        saved, accumulate = self._saved, self._batching.accumulate
        self._idle = saved is not None and steps_done == total_steps
        if self._idle:
            return
        if self._ranks.rank == 0:
            self._batching.warn_of_first_rules()
        exact = all(self._ranks.each(self._open))
        if (
            self.MAY_BE_OWN
            and self._ranks.size > 1
            and (self._start is None or self._saved_parts() != self._part.count)
        ):
            self._find_out_if_own()
        if not exact and self._start is not None:
            self._warn(
                "The data did not come in the same order as before the checkpoint, so this resume is not exact. "
                "It has changed, or its order depends on something that is neither seeded nor kept in an attribute."
            )
        if not self._own and (size := self._batching.batch_size or self._part.count) < self._part.count:
            raise BadInput(
                f"batch_size is {size} over all ranks, too few for {self._part.count} of them. "
                "Use fewer processes or a larger batch."
            )
        skipped = steps_done * accumulate if saved is None else 0  # an import has a step, but no position
        self._ranks.each(lambda: self._begin(skipped, (total_steps - steps_done) * accumulate))

    def _saved_parts(self) -> int | None:
        """None where the job is older than the comparison of the ranks' data."""
        return self._saved.get("parts") if self._saved else None

    def _find_out_if_own(self) -> None:
        """Under the same seeds, ranks read the same first samples unless each has data of its own."""
        found = set(self._ranks.each(lambda: (self._part.index, self._peek())))
        if len(found) > self._part.count:
            raise BadInput(
                "Ranks that hold shards of one tensor-parallel model must get the same samples, and these do not. "
                "Divide the data by the rank's place on the data-parallel dimension of the mesh, or leave it whole."
            )
        if len({first for _, first in found}) == 1:
            return
        before = self._saved_parts() or self._earlier_ranks
        if self._start is not None and before != self._part.count:
            self._refuse_other_ranks(before)
            self._ranks.each(self._open)
        elif self._start is not None:
            self._warn(
                "Each rank's stream is its own part of the data. An earlier stepsafe split it again, so until now this "
                "job lost all but 1 in %d of its samples. From here on each rank gets whole batches of its own stream.",
                before,
            )
        elif self._ranks.rank == 0:
            logger.info("The ranks read different samples, so each keeps its own batches whole.")
        self._own = True

    def fill(self, step: Step) -> None:
        batches = [self._next() for _ in range(self._batching.accumulate)]
        weights = [batch.weight for batch in batches]
        step.epoch, step.batches = batches[0].epoch, [batch.value for batch in batches]
        step._weight = weights[0] if len(set(weights)) == 1 else sum(weights) / len(weights)
        if (device := self._batching.device) is not None:
            step.batches = _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), step.batches)

    def warn_of_unused_weight(self, step: Step) -> None:
        if step._weight != 1 and not self._warned_of_weight:
            self._warned_of_weight = True
            if not step._weight_read:
                self._warn(
                    "The ranks' parts of a batch are unequal. Multiply the loss by step.weight to even that out."
                )

    def state(self) -> dict[str, Any]:
        if self._idle:
            return dict(self._saved or {})

        def contribution() -> tuple[int, tuple[Any, Any]]:
            return self._part.index, (self._position() if self._own else None, self._worker_state())

        by_part = dict(reversed(self._ranks.each(contribution)))
        positions, workers = zip(*(by_part[index] for index in range(self._part.count)), strict=True)
        state: dict[str, Any] = {"own": list(positions)} if self._own else self._position()
        if self.MAY_BE_OWN:
            state["parts"] = self._part.count
        return state | ({"workers": list(workers)} if any(workers) else {})

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    @abstractmethod
    def _open(self) -> bool:
        """Go to `_start`, or else to the start of `_first_epoch`. Returns False if the data came in another order."""

    def _peek(self) -> Any:
        """What stands for the next samples, in a comparison between ranks."""
        return None

    @abstractmethod
    def _begin(self, skipped: int, wanted: int) -> None:
        """Pass over `skipped` batches, and get ready to hand out `wanted` more."""

    @abstractmethod
    def _next(self) -> Batch: ...

    @abstractmethod
    def _position(self) -> dict[str, Any]: ...

    @property
    def _split(self) -> DataPart:
        """The part of each batch that this rank keeps."""
        return DataPart() if self._own else self._part

    @property
    def _turns(self) -> int:
        """Batches that cannot be split go whole to the ranks in turn. Returns how many one round has, or else 1."""
        loader = self._batching.loader
        whole = loader.batch_sampler is None or self._batching.data is loader
        return self._split.count if whole or (self._batching.dispatched and not loader.split_batches) else 1

    def _start_workers(self, reader: Reader) -> Workers:
        self.close()
        reader.errors = (StepsafeError,)
        count, loader = self._batching.workers, None if self._batching.first_rules else self._batching.loader
        options = {"pin_memory": self._device.type == "cuda" and (count > 0 or getattr(loader, "pin_memory", False))}
        if loader is not None and count:
            names = ("prefetch_factor", "persistent_workers", "timeout", "multiprocessing_context")
            options |= {name: getattr(loader, name) for name in names}
        self._workers = Workers(reader, count, getattr(loader, "worker_init_fn", None), **options)
        return self._workers

    def _warn(self, message: str, *values: Any) -> None:
        if self._ranks.rank == 0:
            logger.warning(message, *values)

    def _worker_state(self) -> Any:
        """What this rank stores besides the position, if anything."""
        return None


class MapFeed(Feed):
    """A feed over a map-style data set, whose loader workers may hold generators."""

    def _worker_state(self) -> Any:
        assert self._workers is not None
        state = self._workers.state()
        return state if any(state["states"]) or self._workers.differ else None

    def _saved_worker_state(self) -> Mapping[str, Any] | None:
        saved = self._saved.get("workers") if self._saved and self._start else None
        if saved is None:
            return None
        own: Mapping[str, Any] | None = saved[self._part.index] if len(saved) == self._part.count else None
        if own is not None and len(own["states"]) == max(self._batching.workers, 1):
            return own
        if any(state for each in saved if each for state in each["states"]):
            self._warn(
                "The data set has random generators of its own, and the number of ranks or loader workers has changed. "
                "They start as built, so this resume is not exact."
            )
        return None


def outline_of(data: Any) -> tuple[int | None, int]:
    """A length and a checksum that tell slices of a data set apart. It runs no __getitem__ of the user's."""
    first = None
    if isinstance(data, Subset):
        first = [int(index) for index in data.indices[:64] if not isinstance(index, str)]
    elif type(data) in (torch.Tensor, np.ndarray, TensorDataset, list, tuple, range) and len(data):
        first = data[0]
    elif is_from_datasets(data) and len(data):
        first = data.with_format(None)[0]
    return len(data) if hasattr(data, "__len__") else None, checksum(first)


def _seed_from(seed: int, *key: int | str) -> None:
    seed_host_generators(derive_seed(seed, *key))
