"""What the arguments of `Run.steps` ask for, and whether stepsafe or the user's DataLoader chooses the order."""

from __future__ import annotations

import logging
import numbers
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    IterDataPipe,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.agent.loaders.samplers import inner_samplers
from stepsafe.tasks.agent.loaders.workers import fetches_batches, unchanged

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batching:
    data: Any
    batch_size: int | None
    """None where the loader's batch sampler or data set makes the batches."""
    accumulate: int
    workers: int
    collate: Callable[[Any], Any]
    shuffle: bool
    loader: Any = None
    follows_loader: bool = False
    """Whether the batches are those that `loader` gives in torch, and not stepsafe's full ones."""
    first_rules: bool = False
    """The job began when a loader's sampler, worker_init_fn and __getitems__ were not used, and goes on so."""

    @classmethod
    def of(
        cls,
        data: Any,
        batch_size: int | None,
        accumulate: int,
        workers: int | None,
        collate: Callable[[Any], Any] | None,
        shuffle: bool | None,
        begun: Mapping[str, str] | None = None,
    ) -> Batching:
        """`begun` is the `settings()` of the checkpoint that the job goes on from."""
        loader = data if isinstance(data, DataLoader) else None
        if loader is None and batch_size is None:
            raise BadInput("steps(data=...) also needs batch_size=, the number of samples in a batch over all ranks.")
        asked = cls(
            data if loader is None else loader.dataset,
            None if batch_size is None else whole_number("batch_size", batch_size, least=1),
            whole_number("accumulate", accumulate, least=1),
            whole_number("workers", getattr(loader, "num_workers", 0) if workers is None else workers, least=0),
            collate or (default_collate if loader is None else loader.collate_fn),
            shuffle is None or bool(shuffle),
            loader,
        )
        ours = asked if loader is None else asked._in_our_order(shuffle)
        stock = loader is None or _is_stock(loader)
        if ours is not None and begun is not None and "sampler" not in begun:
            hooks = fetches_batches(asked.data) or getattr(loader, "worker_init_fn", None)
            return replace(ours, first_rules=bool(hooks) or not stock)
        return ours if ours is not None and stock else asked._as_in_torch(shuffle, collate)

    def _in_our_order(self, shuffle: bool | None) -> Batching | None:
        """None if the loader has no batch size, or a sampler that does not go through each sample once."""
        size = self.batch_size
        with suppress(TypeError):  # Accelerate multiplies a batch size of None
            size = size or getattr(self.loader, "total_batch_size", self.loader.batch_size)
        shuffle = _shuffles(self.loader) if shuffle is None else shuffle
        return None if size is None or shuffle is None else replace(self, batch_size=int(size), shuffle=bool(shuffle))

    def _as_in_torch(self, shuffle: bool | None, collate: Callable[[Any], Any] | None) -> Batching:
        loader = self.loader
        if not loader.in_order and loader.num_workers:
            raise BadInput(
                "A DataLoader with in_order=False hands out batches as its workers finish them, "
                "so no resume could repeat its order. Leave in_order out."
            )
        if getattr(loader, "skip_batches", 0):
            raise BadInput("Pass the whole loader, without skip_first_batches: Run moves it to its saved position.")
        if shuffle is not None and is_map_style(self.data) and shuffle != _shuffles(loader):
            raise BadInput(
                f"This DataLoader's {self._sampler_name()} chooses the order of samples. Leave shuffle= out."
            )
        closed = _has_own_loop(loader)
        if self.batch_size not in (None, loader.batch_size) and (closed or loader.batch_size is None):
            raise BadInput("This DataLoader makes its own batches. Leave batch_size= out.")
        if closed and collate:
            raise BadInput(f"A {type(loader).__name__} makes its own batches. Give it collate_fn=, and not steps().")
        followed = replace(self, batch_size=self.batch_size or loader.batch_size, follows_loader=True)
        return replace(followed, data=loader, batch_size=None, workers=0, collate=unchanged) if closed else followed

    def settings(self) -> dict[str, str]:
        """What defines the result, in the form that `hyperparameters.py` compares."""
        found = {name: repr(getattr(self, name)) for name in ("batch_size", "accumulate")}
        if not self.follows_loader:
            return found | {"shuffle": repr(self.shuffle)} | ({} if self.first_rules else {"sampler": "stock"})
        found |= {"sampler": self._sampler_name(), "drop_last": repr(self.loader.drop_last)}
        # Each loader worker reads a stream by itself, so their number decides the order.
        return found if is_map_style(self.data) else found | {"workers": repr(max(self.workers, 1))}

    def _sampler_name(self) -> str:
        if not is_map_style(self.data):
            return "stream"
        samplers = inner_samplers(self.loader)[1:]
        return type(next((each for each in samplers if not _only_groups(each)), samplers[-1])).__name__

    def warn_of_first_rules(self) -> None:
        if self.first_rules:
            logger.warning(
                "This job was begun by an earlier stepsafe, and keeps the batches that it began with: the DataLoader's "
                "own order and worker_init_fn, and the data set's __getitems__, are not used. A new job uses them."
            )

    @property
    def fetches_batches(self) -> bool:
        return not self.first_rules and fetches_batches(self.data)

    @property
    def device(self) -> torch.device | None:
        """Where a loader from `accelerator.prepare` would have put its batches."""
        holder = self.loader.state if self.dispatched and self.follows_loader else self.loader
        return None if self.data is self.loader else getattr(holder, "device", None)

    @property
    def dispatched(self) -> bool:
        """Whether Accelerate would read the loader on one rank, and send the batches to the others."""
        return type(self.loader).__name__ == "DataLoaderDispatcher"


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise BadInput(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def is_map_style(data: Any) -> bool:
    """A data set with no length counts if it cannot be iterated, since a sampler may know its keys."""
    countable = hasattr(data, "__len__") or hasattr(data, "listing") or not hasattr(data, "__iter__")
    return countable and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)


def _from_accelerate(value: Any) -> bool:
    return type(value).__module__ == "accelerate.data_loader"


def _has_own_loop(loader: Any) -> bool:
    """Whether only iterating over the loader itself gives its batches."""
    overridden = type(loader).__iter__ is not DataLoader.__iter__ and not _from_accelerate(loader)
    return overridden or isinstance(loader.dataset, IterDataPipe)


def _only_groups(sampler: Any) -> bool:
    return type(sampler) is BatchSampler or (_from_accelerate(sampler) and isinstance(sampler, BatchSampler))


def _is_stock(loader: Any) -> bool:
    """Whether the loader goes through its whole data set with one of torch's two default samplers."""
    _, *grouping, sampler = inner_samplers(loader)
    return (
        is_map_style(loader.dataset)
        and not _has_own_loop(loader)
        and loader.batch_sampler is not None
        and all(map(_only_groups, grouping))
        and (type(sampler) in (SequentialSampler, RandomSampler) or _from_accelerate(sampler))
        and _shuffles(loader) is not None
        and (sampler.data_source is loader.dataset or len(sampler) == len(loader.dataset))
    )


def _shuffles(loader: Any) -> bool | None:
    """None unless the sampler is of a class that goes through each sample once."""
    if isinstance(loader.dataset, IterableDataset):
        return False
    sampler = inner_samplers(loader)[-1]
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    if isinstance(sampler, SequentialSampler):
        return False
    if isinstance(sampler, RandomSampler) and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return True
    return None
