"""Copying a save's large tensors beside the next forward and backward pass, and knowing that none was written to.

On a CPU each gets torch's copy-on-write flag, which goes as soon as anything asks to write to its memory. A
copy that ends with every flag in place is whole. Code that keeps a raw address never asks, so a tensor is copied late
only after two rehearsals in which its bytes stayed the same too.

A GPU's graphs and collectives write without the host's knowledge, so there the tensors are cloned on the device.
"""

from __future__ import annotations

import functools
import os
import time
import types
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .tensors import PLAIN_TENSORS

Tensors = dict[str, torch.Tensor]

REHEARSALS = 2
# A smaller tensor is copied about as quickly as it is flagged.
SMALLEST_DEFERRED = 32 << 10
_RESTLESS = -1
_SPARE_DEVICE_MEMORY = 1.2


class Deferral:
    """The tensors of one save that are copied late, by name."""

    def __init__(self, flagged: Tensors, clones: Tensors, thread: ThreadPoolExecutor) -> None:
        self.tensors = flagged | clones
        self.objection: Callable[[], str | None] = lambda: None
        """Asked once the copy has ended, before the loop may write again. An answer voids the save."""
        self.flagged, self._thread = flagged, thread
        self.copied: Future[str | None] | None = None
        self._streams = {device: torch.cuda.Stream(device) for device in {each.device for each in clones.values()}}
        for device, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))
        for clone in clones.values():
            clone.record_stream(self._streams[clone.device])

    def start(
        self, copy: Callable[[Tensors], None], then: Callable[[str | None], object] = lambda _reason: None
    ) -> Future[str | None]:
        """Call `copy` on another thread. `then` and the future get the reason why the save is void, or None."""

        def run() -> str | None:
            with ExitStack() as streams, torch.no_grad():
                for stream in self._streams.values():
                    streams.enter_context(torch.cuda.stream(stream))
                copy(self.tensors)
            self.tensors = {}
            reason = self.objection() or self._tear()
            then(reason)
            return reason

        self.copied = self._thread.submit(run)
        return self.copied

    def _tear(self) -> str | None:
        written = next((name for name, tensor in self.flagged.items() if not _is_flagged(tensor)), None)
        return written and f"{written} was written to while it was being copied"


class Overlap:
    """For one loop, and used on its thread. `chosen` is the user's `overlap`: None means on a CPU only.

    overlap.defer(tensors).start(copy)  # at a save. The next optimizer step waits for the copy
    overlap.settle()                    # as each step ends, in case no optimizer has stepped
    """

    def __init__(self, chosen: bool | None) -> None:
        self._on_cpu, self._on_gpu = chosen is not False, chosen is True
        self._quiet_rehearsals: dict[str, int] = {}
        self._rehearsal: dict[str, tuple[torch.Tensor, int]] = {}
        self._deferral: Deferral | None = None
        self._has_room: dict[torch.device, bool] = {}
        self._thread = ThreadPoolExecutor(1, "stepsafe-copy")
        self._hook: Any = None
        self._waited = 0.0
        self._process = os.getpid()

    @property
    def is_rehearsed(self) -> bool:
        """Whether some tensor on the CPU may now be copied late."""
        return self._on_cpu and REHEARSALS in self._quiet_rehearsals.values()

    def defer(self, tensors: Mapping[str, torch.Tensor]) -> Deferral:
        """Choose those that are copied late. Call it after the last `data_ptr()`, which removes a flag."""
        large = {name: each for name, each in tensors.items() if each.nbytes >= SMALLEST_DEFERRED}
        flagged = self._flag_quiet(large) if self._on_cpu else {}
        self._deferral = Deferral(flagged, self._clone_on_gpus(large) if self._on_gpu else {}, self._thread)
        if self._hook is None and (flagged or self._rehearsal):
            self._hook = register_optimizer_step_pre_hook(self._before_optimizer)
        return self._deferral

    def settle(self) -> float:
        """Wait for the copy. Returns the seconds for which the loop has waited since the last call."""
        self._release(wholly=True)
        waited, self._waited = self._waited, 0.0
        return waited

    def close(self) -> None:
        self.settle()
        self._thread.shutdown()
        if self._hook is not None:
            self._hook.remove()

    def _flag_quiet(self, tensors: Tensors) -> Tensors:
        quiet: Tensors = {}
        unknown: Tensors = {}
        for name, tensor in tensors.items():
            rehearsals = self._quiet_rehearsals.get(name, 0)
            if rehearsals != _RESTLESS and _can_be_flagged(tensor):
                # Detached, so that it keeps its memory and shape whatever is assigned to `.data`.
                (quiet if rehearsals == REHEARSALS else unknown)[name] = tensor.detach()
        words = {name: _words_of(tensor) for name, tensor in unknown.items()}
        self._rehearsal = {name: (each, _sum(each)) for name, each in words.items() if _flag(each)}
        return {name: tensor for name, tensor in quiet.items() if _flag(tensor)}

    def _clone_on_gpus(self, tensors: Tensors) -> Tensors:
        on_gpus = {name: tensor for name, tensor in tensors.items() if tensor.is_cuda}
        for device in {tensor.device for tensor in on_gpus.values()} - self._has_room.keys():
            # The clones live through the next backward pass, when the loop needs the most.
            ours = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            needed = _SPARE_DEVICE_MEMORY * sum(each.nbytes for each in on_gpus.values() if each.device == device)
            self._has_room[device] = ours - torch.cuda.max_memory_allocated(device) >= needed
        return {name: tensor.detach().clone() for name, tensor in on_gpus.items() if self._has_room[tensor.device]}

    def _before_optimizer(self, _optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or self._deferral is None:
            return None
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not isinstance(closure, types.FunctionType | functools.partial):
            self._release()
            return None

        # Lightning's forward and backward passes run inside the step, as its closure.
        def closure_then_wait(*own: Any, **named: Any) -> Any:
            result = closure(*own, **named)
            self._release()
            return result

        if "closure" in keywords:
            return arguments, keywords | {"closure": closure_then_wait}
        return (arguments[0], closure_then_wait, *arguments[2:]), keywords

    def _release(self, wholly: bool = False) -> None:
        """Let the loop write again. A copy from clones holds nothing up, unless it must end `wholly`."""
        deferral = self._deferral
        if deferral is None or os.getpid() != self._process or not (wholly or deferral.flagged or self._rehearsal):
            return
        began, self._deferral = time.perf_counter(), None
        if deferral.copied is not None:
            wait([deferral.copied])
            if deferral.copied.exception() or deferral.copied.result():
                self._on_cpu = self._on_gpu = False  # or a loop could void save after save
        rehearsal, self._rehearsal = self._rehearsal, {}
        for name, (words, before) in rehearsal.items():
            is_quiet = _is_flagged(words) and _sum(words) == before
            self._quiet_rehearsals[name] = self._quiet_rehearsals.get(name, 0) + 1 if is_quiet else _RESTLESS
        for tensor in (*deferral.flagged.values(), *(words for words, _ in rehearsal.values())):
            tensor.data_ptr()  # removes the flag
        deferral.flagged = {}
        self._waited += time.perf_counter() - began


def _can_be_flagged(tensor: torch.Tensor) -> bool:
    """Memory that NumPy, a file or another process shares is not resizable, and is written to without asking."""
    if not tensor.is_cpu or type(tensor) not in PLAIN_TENSORS:
        return False
    return tensor.untyped_storage().resizable() and _flags_work()


def _flag(tensor: torch.Tensor) -> bool:
    """The clone is dropped at once, so the memory never has a second owner and never moves."""
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # it has an allocator of its own
        return False
    return True


def _is_flagged(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


@functools.cache
def _flags_work() -> bool:
    """Both of torch's names are private, so they are tried before they are trusted."""
    probe = torch.zeros(4, device="cpu")
    try:
        stays = _flag(probe) and probe.sum().item() == 0 and _is_flagged(probe)
        return stays and not _is_flagged(probe.data.add_(1))
    except AttributeError:
        return False


def _words_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that it reaches over, as integers."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    words = {1: torch.int8, 2: torch.int16}.get(tensor.itemsize, torch.int32)
    scale = tensor.itemsize // words.itemsize
    empty = torch.empty(0, dtype=words, device="cpu")
    return empty.set_(tensor.untyped_storage(), int(tensor.storage_offset()) * scale, (span * scale,), (1,))


def _sum(words: torch.Tensor) -> int:
    return int(words.sum(dtype=torch.int32))
