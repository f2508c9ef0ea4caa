"""The global random generators of Python, NumPy and torch, on every device."""

from __future__ import annotations

import functools
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash


def capture_generators() -> dict[str, Any]:
    """The state of every global generator, as values that a checkpoint can hold."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states |= {f"cuda:{index}": state for index, state in enumerate(torch.cuda.get_rng_state_all())}
    if _has_mps():
        states["mps"] = torch.mps.get_rng_state()
    return states


def restore_generators(states: Mapping[str, Any]) -> None:
    """Put back what `capture_generators` returned, or any part of it. Devices that are not here are passed over."""
    for name, state in states.items():
        if name == "python":
            random.setstate(state)
        elif name == "numpy":
            np.random.set_state(state)
        elif name == "torch":
            torch.set_rng_state(state)
        elif name == "mps":
            if _has_mps():
                torch.mps.set_rng_state(state)
        elif (index := int(name.removeprefix("cuda:"))) < torch.cuda.device_count():
            torch.cuda.init()  # or a seed queued earlier would be applied after this state
            torch.cuda.set_rng_state(state, index)


def derive_seed(*key: int | str) -> int:
    """A seed that depends only on the key. It has 32 bits, because NumPy's and torch's CPU generators use no more."""
    return xxhash.xxh32_intdigest(repr(key).encode())


def seed_host_generators(seed: int) -> None:
    random.seed(seed)
    # The same number would start NumPy and torch on one stream of bits.
    np.random.seed(seed ^ 0x9E3779B9)
    torch.default_generator.manual_seed(seed)


def seed_generators(seed: int) -> None:
    seed_host_generators(seed)
    if _has_cuda():
        torch.cuda.manual_seed_all(seed)
    if _has_mps():
        torch.mps.manual_seed(seed)


@functools.cache
def _has_cuda() -> bool:
    return torch.cuda.is_available()


@functools.cache
def _has_mps() -> bool:
    return torch.backends.mps.is_available()
