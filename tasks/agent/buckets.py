"""DDP's buckets of gradients. With three or more ranks, their layout decides the order of sums, and so low bits.

DDP lays them out anew after its first step, in the order in which the gradients arrived. A resume would make that step
with the first layout. So the order is noted, and a resume shows it to DDP in a backward pass of zeros.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .patching import around
from .state.reach import look_into

_ORDER = "_stepsafe_gradient_order"


def install() -> None:
    look_into(DistributedDataParallel, ("_modules", "training", "require_forward_param_sync", _ORDER))
    around(DistributedDataParallel, "__init__")(_note_order)


def _note_order(theirs: Any, wrapper: Any, *arguments: Any, **keywords: Any) -> None:
    theirs(wrapper, *arguments, **keywords)
    if wrapper.process_group.size() < 3 or wrapper.find_unused_parameters or wrapper.static_graph:
        return
    order: list[Any] = vars(wrapper).setdefault(_ORDER, [])
    hooks: dict[int, Any] = {}

    def arrived(index: int, _weight: torch.Tensor) -> None:
        if index not in order:  # a resume has put the list back
            order.append(index)
        hooks.pop(index).remove()

    for index, weight in enumerate(wrapper.module.parameters()):
        if weight.requires_grad:
            hooks[index] = weight.register_post_accumulate_grad_hook(partial(arrived, index))


def put_in_order(wrapper: Any) -> None:
    """Every rank calls it, with any restored object. It overwrites the gradients."""
    if not issubclass(type(wrapper), DistributedDataParallel) or not (order := vars(wrapper).get(_ORDER)):
        return
    if not (wrapper._has_rebuilt_buckets or wrapper.reducer._rebuild_buckets()):
        weights = list(wrapper.module.parameters())
        wrapper.reducer.prepare_for_backward([])
        with torch.enable_grad():
            for index in list(order):
                (weights[index].sum() * 0).backward()
        wrapper.reducer._rebuild_buckets()
    wrapper._has_rebuilt_buckets = True
