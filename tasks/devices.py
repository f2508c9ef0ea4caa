"""Which device a child computes on."""

from __future__ import annotations

import torch

from stepsafe.storage.errors import BadInput


def resolve_device(requested: str) -> str:
    """`auto` is CUDA, then MPS, then the CPU. A device asked for by name must be there."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = [*(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    present += [*(["mps"] if torch.backends.mps.is_available() else []), "cpu"]
    if requested == "auto":
        return present[0]
    if requested not in present:
        raise BadInput(
            f"resources.device is {requested}, but PyTorch finds only {', '.join(present)} on this machine. "
            "Name one of those, or auto."
        )
    return requested
