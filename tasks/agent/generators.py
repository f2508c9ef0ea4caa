"""The states of random generators as bytes, which are quick to take, compare and store."""

from __future__ import annotations

import json
import random
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

States = dict[str, bytes]

_PYTHON = struct.Struct("<625I?d")
_TWISTER = struct.Struct("<iid")


def host_generators() -> dict[str, Any]:
    return {"torch": torch.default_generator, "python": vars(random)["_inst"], "numpy": vars(np.random.mtrand)["_rand"]}


def global_generators() -> dict[str, Any]:
    """Also those of the GPUs, if this process uses one."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    found = host_generators() | {f"cuda:{index}": each for index, each in enumerate(gpus)}
    if torch.backends.mps.is_built() and torch.backends.mps.is_available():
        found["mps"] = torch.mps._get_default_mps_generator()
    return found


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        _, words, gauss = generator.getstate()
        return _PYTHON.pack(*words, gauss is not None, gauss or 0.0)
    legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if legacy else generator.bit_generator.state
    if legacy and state["bit_generator"] == "MT19937":  # NumPy's global generator, for which JSON is too slow
        twister = state["state"]
        return b"T" + _TWISTER.pack(twister["pos"], state["has_gauss"], state["gauss"]) + bytes(twister["key"])
    return json.dumps(state, default=np.ndarray.tolist).encode()


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        *words, has_gauss, gauss = _PYTHON.unpack(state)
        generator.setstate((3, tuple(words), gauss if has_gauss else None))
    elif state.startswith(b"T"):
        key = np.frombuffer(state, np.uint32, offset=1 + _TWISTER.size)
        generator.set_state(("MT19937", key, *_TWISTER.unpack_from(state, 1)))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(json.loads(state))
    else:
        generator.bit_generator.state = json.loads(state)


def states_of(generators: Mapping[str, Any]) -> States:
    return {name: state_of(generator) for name, generator in generators.items()}


def set_states(generators: Mapping[str, Any], states: Mapping[str, bytes]) -> None:
    for name, state in states.items():
        if name in generators:
            set_state(generators[name], state)


def changed(before: States, after: States) -> list[str]:
    return [name for name, state in after.items() if before.get(name, state) != state]
