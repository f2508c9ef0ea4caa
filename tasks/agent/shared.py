"""Tensors in memory that a program and its keeper both map, so that a save costs the program one copy."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

import torch

Slot = tuple[str, tuple[int, ...], int]
"""A tensor's dtype, shape and offset."""

_ALIGNMENT = 64
# Pages take memory only once they are used, so room to grow is free.
_ROOM_TO_GROW = 4


def lay_out(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, Slot], int]:
    """A slot for each tensor, in order, and the size of them all."""
    slots, end = {}, 0
    for name, tensor in tensors.items():
        slots[name] = (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), end)
        end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    return slots, end


def _new_file() -> int:
    """A file in memory that /dev/shm's limit, 64 MB in Docker, does not apply to."""
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    # Through libc, because conda's Python has no os.memfd_create.
    return int(ctypes.CDLL(None).memfd_create(b"stepsafe", 1))


class SharedMemory:
    def __init__(self, file: int) -> None:
        """Takes the file over."""
        self._file = os.fdopen(file, "r+b", buffering=0)
        self._map = mmap.mmap(file, 0)
        self._views: dict[Slot, torch.Tensor] = {}
        self.file, self.size = file, len(self._map)

    @staticmethod
    def with_room_for(size: int) -> SharedMemory:
        file = _new_file()
        os.ftruncate(file, _ROOM_TO_GROW * size + (1 << 20))
        return SharedMemory(file)

    def is_same_as(self, file: int) -> bool:
        return os.path.sameopenfile(self.file, file)

    def tensors(self, slots: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        keys = {name: (dtype, tuple(shape), offset) for name, (dtype, shape, offset) in slots.items()}
        known = self._views
        self._views = {slot: known[slot] if slot in known else self._view(slot) for slot in keys.values()}
        return {name: self._views[slot] for name, slot in keys.items()}

    def _view(self, slot: Slot) -> torch.Tensor:
        dtype, shape, count = getattr(torch, slot[0]), slot[1], math.prod(slot[1])
        with torch.inference_mode(False):
            if not count:
                return torch.empty(shape, dtype=dtype, device="cpu")
            return torch.frombuffer(self._map, dtype=dtype, count=count, offset=slot[2]).view(shape)

    def __del__(self) -> None:
        self._file.close()
