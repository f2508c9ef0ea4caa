"""What decides how a step rounds."""

from __future__ import annotations

import functools
import platform
import sys
from collections.abc import Mapping

import torch

_LIBRARIES = ("torch", "diffusers", "transformers")


def environment_of(device: torch.device) -> dict[str, str]:
    versions = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    threads = {"threads": str(torch.get_num_threads())} if device.type == "cpu" else {}
    return {"device": _device_name(device), **threads, **versions}


@functools.cache
def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return device.type


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Empty if there are none."""
    return ", ".join(f"{key} was {old} and is {now[key]}" for key, old in then.items() if now.get(key, old) != old)


def within_rounding(stored: torch.Tensor, replayed: torch.Tensor) -> bool:
    if stored.shape != replayed.shape or stored.dtype != replayed.dtype or not stored.is_floating_point():
        return False
    tolerance = max(1e-3, 4 * torch.finfo(stored.dtype).eps)
    return bool((stored.double() - replayed.cpu().double()).norm() <= tolerance * stored.double().norm())
