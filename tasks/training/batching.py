"""The arguments of `Run.steps` that describe batches, checked, with a DataLoader taken apart."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from stepsafe.storage.errors import BadInput


@dataclass(frozen=True)
class Batching:
    data: Any
    batch_size: int
    accumulate: int
    workers: int
    collate: Callable[[list[Any]], Any]
    shuffle: bool
    device: torch.device | None = None
    """Where a loader from `accelerator.prepare` would have put its batches."""

    @classmethod
    def of(
        cls,
        data: Any,
        batch_size: int | None,
        accumulate: int,
        workers: int | None,
        collate: Callable[[list[Any]], Any] | None,
        shuffle: bool | None,
    ) -> Batching:
        device = None
        if isinstance(data, DataLoader):
            if batch_size is None:
                batch_size = getattr(data, "total_batch_size", data.batch_size)
            workers = data.num_workers if workers is None else workers
            shuffle = _shuffles(data) if shuffle is None else shuffle
            data, collate, device = data.dataset, collate or data.collate_fn, getattr(data, "device", None)
        if batch_size is None:
            raise BadInput("steps(data=...) also needs batch_size=, the number of samples in a batch over all ranks.")
        return cls(
            data,
            whole_number("batch_size", batch_size, least=1),
            whole_number("accumulate", accumulate, least=1),
            whole_number("workers", workers or 0, least=0),
            collate or default_collate,
            shuffle is None or bool(shuffle),
            device,
        )

    def settings(self) -> dict[str, str]:
        """What defines the result, in the form that `settings.py` compares."""
        return {name: repr(getattr(self, name)) for name in ("batch_size", "accumulate", "shuffle")}

    def share(self, rank: int, world_size: int) -> range:
        """The places in each global batch that this rank works on."""
        if self.batch_size < world_size:
            raise BadInput(
                f"batch_size is {self.batch_size} over all ranks, too few for {world_size} of them. "
                "Use fewer processes or a larger batch."
            )
        return range(self.batch_size * rank // world_size, self.batch_size * (rank + 1) // world_size)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise BadInput(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def _shuffles(loader: DataLoader[Any]) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return False
    sampler: Any = loader
    while inner := getattr(sampler, "batch_sampler", None):
        sampler = inner
    sampler = getattr(sampler, "sampler", sampler)
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    if isinstance(sampler, SequentialSampler):
        return False
    if isinstance(sampler, RandomSampler) and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return True
    raise BadInput(
        f"Run chooses the order of samples, so it cannot follow this DataLoader's {type(sampler).__name__}. "
        "Pass a data set that makes that choice in __getitem__, where every generator is seeded for the sample."
    )
