"""What a step leaves as evidence: checksums by which the same step can be recognised, and the values that it logs."""

from __future__ import annotations

import numbers
import time
import weakref
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .generators import global_generators, state_of
from .loaders.hooks import Reads
from .state.variables import own_namespaces
from .tensors import is_dense, sampled

_SAMPLED_WEIGHTS = 8
_MOST_UNREAD = 256
_GLIMPSE_SECONDS = 2

optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
"""Those that have stepped since the last checksums."""


def checksums(wanted: bool) -> dict[str, int] | None:
    """Call once after each step."""
    batches, Reads.checksum = Reads.checksum, 0
    stepped = list(optimizers)
    optimizers.clear()
    if not wanted:
        return None
    found = {"batches": batches, "random numbers": zlib.crc32(b"".join(map(state_of, global_generators().values())))}
    weights = [each for optimizer in stepped for group in optimizer.param_groups for each in group["params"]]
    some = [each for each in weights[:: len(weights) // _SAMPLED_WEIGHTS + 1] if is_dense(each)]
    # Most GPU kernels give other low bits each time.
    if torch.are_deterministic_algorithms_enabled() or all(each.device.type == "cpu" for each in some):
        found["weights"] = zlib.crc32(repr([sampled(each) for each in some]).encode())
    return found


def conditions() -> dict[str, Any]:
    """What decides the low bits of a result, besides the program."""
    return {
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "CPU": torch.backends.cpu.get_cpu_capability(),
        "device": "cuda" if torch.cuda.is_available() else "cpu",
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
    }


def sources() -> dict[str, int]:
    """A checksum of each of the program's own files, by a path that does not depend on the program's folder."""
    found = {}
    for names in own_namespaces():
        file = Path(names["__file__"])
        with suppress(OSError):
            found["/".join(file.parts[-1 - str(names.get("__name__")).count(".") - (file.stem == "__init__") :])] = (
                zlib.crc32(file.read_bytes())
            )
    return found


class Log:
    """The rows of `metrics.jsonl`. A step's loss is the sum of what it called `backward` on, unless it logs one."""

    def __init__(self) -> None:
        self._current: dict[str, Any] = {}
        self._losses: list[torch.Tensor] = []
        self._unscaled: torch.Tensor | None = None
        self._rows: list[dict[str, Any]] = []
        self._glimpsed = 0.0

    def scaling(self, loss: Any) -> None:
        self._unscaled = _single(loss)

    def backward(self, roots: Any) -> None:
        loss, self._unscaled = _single(roots) if self._unscaled is None else self._unscaled, None
        if loss is not None:
            self._losses = [*self._losses[-_MOST_UNREAD:], loss]

    def add(self, values: Mapping[Any, Any]) -> None:
        """Speeds are left out, so that two equal jobs log the same."""
        for name, value in values.items():
            number = value if isinstance(value, numbers.Real) else _single(value)
            if number is not None and name != "step" and not str(name).endswith(("runtime", "per_second")):
                self._current[str(name)] = number

    def end_step(self, step: int) -> list[str]:
        """Returns the names that the step logged."""
        losses = [each for each in self._losses if each.device == self._losses[0].device]
        row = ({"loss": sum(losses[1:], losses[0])} if losses else {}) | self._current
        self._losses, self._current = [], {}
        if self._rows and self._rows[-1]["step"] == step:
            self._rows[-1] |= row
        elif row:
            self._rows.append({"step": step, **row})
        if len(self._rows) > _MOST_UNREAD:  # reading a value from a GPU waits for it, unless it is this old
            self._rows[-_MOST_UNREAD] = _read(self._rows[-_MOST_UNREAD])
        return list(row)

    def glimpse(self) -> dict[str, Any]:
        """The newest row, to show. Most calls get none, since reading it makes a GPU finish its queue."""
        if not self._rows or time.monotonic() < self._glimpsed + _GLIMPSE_SECONDS:
            return {}
        self._glimpsed = time.monotonic()
        return {name: value for name, value in _read(self._rows[-1]).items() if name != "step"}

    def take(self) -> list[dict[str, Any]]:
        rows, self._rows = self._rows, []
        return [_read(row) for row in rows]

    def forget(self) -> None:
        self._current, self._losses, self._rows = {}, [], []


def _single(value: Any) -> torch.Tensor | None:
    is_single = isinstance(value, torch.Tensor) and is_dense(value) and value.numel() == 1 and not value.is_complex()
    return value.detach().clone() if is_single else None


def _read(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value if type(value) is int else float(value) for name, value in row.items()}


log = Log()
