"""Host memory for data files, and copying tensors into it."""

from __future__ import annotations

import contextlib
import logging
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stepsafe.storage.format.manifest import LARGEST_FILE
from stepsafe.storage.tensors.snapshot import Part
from stepsafe.storage.tensors.tree import TORCH_DTYPES

logger = logging.getLogger(__name__)

# One page more lets a reader see that a file is longer than it should be.
_CAPACITY = LARGEST_FILE + mmap.PAGESIZE


class Buffer:
    """Room for one data file. Only the pages that get used take memory."""

    _may_pin = True

    def __init__(self) -> None:
        self._map = mmap.mmap(-1, _CAPACITY, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # A forked data loader would otherwise make the next save pay for a copy of every page.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            with contextlib.suppress(AttributeError, OSError):
                self._map.madvise(getattr(mmap, advice))
        self.bytes = memoryview(self._map)
        self._unpin: Any = None

    def touch(self, size: int) -> None:
        """Take the page faults now. They cost several times the copy that would otherwise meet them."""
        tensor_in(self.bytes, "uint8", 0, size)[:: mmap.PAGESIZE].zero_()

    def pin(self) -> None:
        """Let CUDA copy into it without the host's help. After one refusal no buffer asks again."""
        if self._unpin is not None or not Buffer._may_pin:
            return
        address = tensor_in(self.bytes, "uint8", 0, 1).data_ptr()
        if int(torch.cuda.cudart().cudaHostRegister(address, _CAPACITY, 1)) == 0:
            # The finalizer holds the mapping, so that memory is never unmapped while CUDA has it registered.
            self._unpin = weakref.finalize(self, _unregister, address, os.getpid(), self._map)
            self._unpin.atexit = False
            return
        Buffer._may_pin = False
        # CUDA keeps the error for the next kernel launch to raise. This launch takes it, and not one of the user's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
        logger.warning("CUDA refused to pin memory for checkpoints, so copying from the GPU will be slower.")

    def unpin(self) -> None:
        if self._unpin is not None:
            self._unpin()
            self._unpin = None

    def move(self, destination: int, source: int, size: int) -> None:
        self._map.move(destination, source, size)


def _unregister(address: int, owner: int, _memory: mmap.mmap) -> None:
    if os.getpid() == owner:  # a forked loader worker cannot call CUDA
        torch.cuda.cudart().cudaHostUnregister(address)


def tensor_in(data: memoryview, dtype: str, offset: int, size: int) -> torch.Tensor:
    """A flat tensor over some of the bytes."""
    element = TORCH_DTYPES[dtype]
    return torch.frombuffer(data, dtype=element, count=size // element.itemsize, offset=offset)


class Place(NamedTuple):
    """Where in a buffer a part goes, and the number of the tensor that it comes from."""

    number: int
    part: Part
    memory: torch.Tensor


class DeviceCopies:
    """Copies one snapshot's tensors into buffers. Those on a GPU go through a CUDA stream of their own."""

    def __init__(self, sources: Sequence[torch.Tensor] | Mapping[int, torch.Tensor]) -> None:
        self._sources = sources
        self._flattened: tuple[int, torch.Tensor] | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._stalls: list[tuple[Any, Any]] = []
        self._may_use_cuda = torch.cuda.is_initialized()

    def fill(self, buffer: Buffer, places: Sequence[Place], split: bool) -> None:
        if not places:
            return
        windows = [place.memory for place in places]
        if split:
            sources = [self._source(place.number, place.part) for place in places]
        else:
            sources = [self._sources[place.number] for place in places]
        if not (self._may_use_cuda and any(source.is_cuda for source in sources)):
            torch._foreach_copy_(windows, sources)
            return
        buffer.pin()
        for device in {source.device for source in sources if source.is_cuda}:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))
        for window, source in zip(windows, sources, strict=True):
            with torch.cuda.stream(self._streams.get(source.device)):
                # A lazy view would be resolved on the host, before an asynchronous copy has arrived.
                window.copy_(source.resolve_conj().resolve_neg(), non_blocking=source.is_cuda)
            if source.is_cuda:
                source.record_stream(self._streams[source.device])

    def finish(self) -> None:
        """Make later kernels wait, since they may change what is still being copied, and let go of the tensors."""
        for device, stream in self._streams.items():
            kernels = torch.cuda.current_stream(device)
            began = _timed_event(kernels)
            kernels.wait_stream(stream)
            self._stalls.append((began, _timed_event(kernels)))
        self._sources, self._flattened = (), None

    def stall_seconds(self) -> float:
        """How long those kernels waited. The host did not wait with them, so its clock cannot tell."""
        for _, ended in self._stalls:
            ended.synchronize()
        return float(max((began.elapsed_time(ended) for began, ended in self._stalls), default=0)) / 1000

    def wait(self) -> None:
        """Block until the buffers hold what was asked for."""
        for stream in self._streams.values():
            stream.synchronize()

    def _source(self, index: int, part: Part) -> torch.Tensor:
        tensor = self._sources[index]
        if tensor.nbytes == part.size:
            return tensor
        if self._flattened is None or self._flattened[0] != index:
            self._flattened = index, tensor.reshape(-1)  # a copy only if it is not contiguous
        return self._flattened[1][part.start : part.start + part.shape[0]]


def _timed_event(stream: Any) -> Any:
    return stream.record_event(torch.cuda.Event(enable_timing=True))
