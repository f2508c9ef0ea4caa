"""The check that keeps NaN and infinity out of checkpoints."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from stepsafe.storage.wording import dotted
from stepsafe.tasks.training.members import Path
from stepsafe.tasks.training.tracked import Tracked
from stepsafe.tasks.transfer.trees import is_array, leaves


def non_finite_weights(tracked: Tracked) -> list[str]:
    """Only trained weights are looked at, since masks and best scores hold infinities on purpose.

    With no torch weights, as under JAX, nothing tells which are trained, and every array counts.
    """
    weights: dict[Path, Any] = {**tracked.trained()} or _float_arrays(tracked.state())
    broken = [path for path, value in weights.items() if isinstance(value, np.ndarray) and not np.isfinite(value).all()]
    by_device: dict[torch.device, dict[Path, torch.Tensor]] = defaultdict(dict)
    for path, value in weights.items():
        if isinstance(value, torch.Tensor):
            local = getattr(value.detach(), "to_local", value.detach)()
            by_device[local.device][path] = local
    for tensors in by_device.values():
        # A sum reads once, allocates nothing and waits for the device once. It can overflow, hence the second look.
        sums = torch.stack([tensor.sum().isfinite() for tensor in tensors.values()]).tolist()
        broken += [path for path, ok in zip(tensors, sums, strict=True) if not (ok or tensors[path].isfinite().all())]
    return [dotted(path) for path in broken]


def _float_arrays(state: Any) -> dict[Path, Any]:
    return {path: each for path, each in leaves(state) if is_array(each) and each.ndim and "float" in str(each.dtype)}
