"""Page-aligned memory for one data file, as direct I/O needs it."""

from __future__ import annotations

import contextlib
import mmap

import torch

from stepsafe.storage.format.manifest import LARGEST_FILE
from stepsafe.storage.tensors.tree import TORCH_DTYPES

# One page more lets a reader see that a file is longer than it should be.
_CAPACITY = LARGEST_FILE + mmap.PAGESIZE


class Buffer:
    """Only the pages that get used take memory."""

    def __init__(self) -> None:
        self._map = mmap.mmap(-1, _CAPACITY, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # A forked data loader would otherwise make the next save pay for a copy of every page.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            with contextlib.suppress(AttributeError, OSError):
                self._map.madvise(getattr(mmap, advice))
        self.bytes = memoryview(self._map)
        self._pinned_at: int | None = None

    def touch(self, size: int) -> None:
        """Take the page faults now. They cost several times the copy that would otherwise meet them."""
        tensor_in(self.bytes, "uint8", 0, size)[:: mmap.PAGESIZE].zero_()

    def pin(self) -> None:
        """Let CUDA copy into it without the host's help. If that is refused, copies are only slower."""
        if self._pinned_at is None:
            address = tensor_in(self.bytes, "uint8", 0, 1).data_ptr()
            if int(torch.cuda.cudart().cudaHostRegister(address, _CAPACITY, 1)) == 0:
                self._pinned_at = address

    def unpin(self) -> None:
        if self._pinned_at is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned_at)
            self._pinned_at = None

    def move(self, destination: int, source: int, size: int) -> None:
        self._map.move(destination, source, size)


def tensor_in(data: memoryview, dtype: str, offset: int, size: int) -> torch.Tensor:
    """A flat tensor over some of the bytes."""
    element = TORCH_DTYPES[dtype]
    return torch.frombuffer(data, dtype=element, count=size // element.itemsize, offset=offset)
