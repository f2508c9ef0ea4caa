"""Small state that ranks may not share, such as a generator or a counter. One key would keep only one rank's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from stepsafe.tasks.training.tracked import Tracked

LARGEST = 1 << 20
"""Anything larger is taken to be the same on every rank, as a moving average is."""


def own_state(tracked: Tracked, state: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, member in tracked.members.items():
        if all(leaf.kind == "other" for leaf in member.leaves()):
            arrays = [leaf for leaf in _pytree.tree_leaves(state[name]) if isinstance(leaf, torch.Tensor | np.ndarray)]
            if sum(each.nbytes for each in arrays) <= LARGEST and not any(hasattr(each, "to_local") for each in arrays):
                found[name] = _pytree.tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), state[name])
    return found


def differing(by_rank: Sequence[Mapping[str, Any]]) -> dict[int, dict[str, Any]]:
    """For each rank, what is not as on rank 0."""
    first = by_rank[0]
    found = {
        rank: {name: state for name, state in own.items() if not _same(state, first.get(name))}
        for rank, own in enumerate(by_rank[1:], 1)
    }
    return {rank: own for rank, own in found.items() if own}


def _same(one: Any, other: Any) -> bool:
    (ones, shape), (others, other_shape) = _pytree.tree_flatten(one), _pytree.tree_flatten(other)
    return shape == other_shape and all(map(_same_leaf, ones, others))


def _same_leaf(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else bool(np.array_equal(one, other))
