"""Batches for a step loop, from any position. `batching` reads the arguments, and one of four feeds supplies them."""

from __future__ import annotations

import torch

from stepsafe.storage.errors import BadInput
from stepsafe.storage.ranks import Ranks
from stepsafe.tasks.training.data.batching import Batching, is_map_style, whole_number
from stepsafe.tasks.training.data.feed import Feed, Step
from stepsafe.tasks.training.data.indexed import IndexedFeed
from stepsafe.tasks.training.data.sampled import SamplerFeed
from stepsafe.tasks.training.data.streamed import IterableFeed, IterableLoaderFeed
from stepsafe.tasks.training.parallel import DataPart

__all__ = ["Batching", "Feed", "Step", "open_feed", "whole_number"]


def open_feed(batching: Batching, seed: int, ranks: Ranks, part: DataPart, device: torch.device) -> Feed:
    """Every rank calls this. It reads no batch yet."""
    kind: type[Feed]
    if is_map_style(batching.data):
        kind = SamplerFeed if batching.follows_loader else IndexedFeed
    elif hasattr(batching.data, "__iter__"):
        kind = IterableLoaderFeed if batching.follows_loader else IterableFeed
    else:
        name = type(batching.data).__name__
        raise BadInput(f"data= needs __len__ and __getitem__, or __iter__. A {name} has neither.")
    return kind(batching, seed, ranks, part, device)
