"""Copying tensors into staging buffers. On CUDA the copies run on a side stream, and the host does not wait."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stepsafe.storage.packing import Part, Shard
from stepsafe.storage.tensors.buffers import Buffer


class DeviceCopies:
    def __init__(self, sources: Sequence[torch.Tensor]) -> None:
        self._sources = sources
        self._flattened: tuple[int, torch.Tensor] | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._may_use_cuda = torch.cuda.is_initialized()

    def fill(self, buffer: Buffer, windows: list[torch.Tensor], shard: Shard, split: bool) -> None:
        if split:
            sources = [self._source(index, part) for index, part in zip(shard.tensors, shard.parts, strict=True)]
        else:
            sources = [self._sources[index] for index in shard.tensors]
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
            torch.cuda.current_stream(device).wait_stream(stream)
        self._sources, self._flattened = (), None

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
