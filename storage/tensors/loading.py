"""Reading a checkpoint's tensors: several files at a time, each verified before a byte of it reaches a tensor."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.manifest import Contents, Piece, StoredTensor
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.stream import Stream
from stepsafe.storage.tensors.buffers import Buffer, tensor_in
from stepsafe.storage.tensors.tree import TORCH_DTYPES

logger = logging.getLogger(__name__)

READERS = 4
_SMALLEST_BUFFERED = 1 << 20
_Copy = tuple[Piece, torch.Tensor]


def load_tensors(
    stream: Stream, contents: Contents, indices: Iterable[int], targets: Mapping[int, torch.Tensor] | None = None
) -> dict[int, torch.Tensor]:
    """The tensors with these numbers. Each of `targets` must have its number's dtype and shape, and is filled."""
    table, given, wanted = contents.tensors, dict(targets or {}), set(indices)
    windows = {index: base for index in wanted if (base := table[index].base) is not None}
    cut_up = {base for index, base in windows.items() if not _is_alias(table[index], table[base])}
    loaded: dict[int, torch.Tensor] = {}
    for index in sorted((wanted - set(windows)) | set(windows.values())):
        target = given.get(index)
        fits = target is not None and index not in cut_up and (len(table[index].pieces) < 2 or target.is_contiguous())
        loaded[index] = target if fits and target is not None else _allocate(stream, contents, index)
    _Reader(stream, contents, loaded, given).read()
    with torch.no_grad():
        for index, tensor in loaded.items():
            if tensor is not given.get(index) and table[index].stride not in (None, tensor.stride()):
                loaded[index] = _strided(table[index]).copy_(tensor)
        for index, base in windows.items():
            loaded[index] = (
                loaded[base] if _is_alias(table[index], table[base]) else _window(table[index], loaded[base])
            )
        for index, target in given.items():
            _fill(target, loaded[index])
    return {index: given.get(index, loaded[index]) for index in wanted}


class _Reader:
    def __init__(
        self,
        stream: Stream,
        contents: Contents,
        destinations: Mapping[int, torch.Tensor],
        given: Mapping[int, torch.Tensor],
    ) -> None:
        self._stream = stream
        self._contents = contents
        self._local = threading.local()
        self._failed = False
        self._copies: dict[str, list[_Copy]] = defaultdict(list)
        self._dtypes: dict[Piece, str] = {}
        self._fresh: set[str] = set()
        for index, destination in destinations.items():
            stored, start = contents.tensors[index], 0
            whole = destination.detach()
            for piece in stored.pieces:
                count = piece.size // whole.itemsize
                part = whole if len(stored.pieces) == 1 else whole.view(-1)[start : start + count]
                self._copies[piece.file].append((piece, part))
                self._dtypes[piece] = stored.dtype
                start += count
                if given.get(index) is not destination:
                    self._fresh.add(piece.file)

    def read(self) -> None:
        if len(self._copies) < 2:
            for name in self._copies:
                self._read_file(name)
            return
        with ThreadPoolExecutor(READERS, "stepsafe-read") as threads:
            list(threads.map(self._read_file, self._copies))

    def _read_file(self, name: str) -> None:
        if self._failed:
            return
        try:
            data = self._verified(name)
        except BaseException as error:
            if isinstance(error, CorruptCheckpoint) and self._already_there(name):
                logger.warning(f"{error}, but the tensors being loaded into hold its values already.")
                return
            self._failed = True
            raise
        with torch.inference_mode():
            sources = [
                tensor_in(data, self._dtypes[piece], piece.offset, piece.size).view(part.shape)
                for piece, part in self._copies[name]
            ]
            torch._foreach_copy_([part for _, part in self._copies[name]], sources)

    def _verified(self, name: str) -> memoryview:
        expected = self._contents.files[name]
        if expected.size < _SMALLEST_BUFFERED:
            return memoryview(bytearray(self._stream.data_file(name, expected)))
        if not hasattr(self._local, "buffer"):
            self._local.buffer = Buffer()
        buffer: memoryview = self._local.buffer.bytes
        data = self._stream.data_file(name, expected, buffer)
        if not isinstance(data, memoryview):
            buffer[: len(data)] = data  # torch takes only memory that it may write to
        return buffer

    def _already_there(self, name: str) -> bool:
        """A frozen base model, freshly built, can stand in for the damaged file that every checkpoint shares."""
        return name not in self._fresh and all(
            digest(part.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data) == piece.xxh3
            for piece, part in self._copies[name]
        )


def _allocate(stream: Stream, contents: Contents, index: int) -> torch.Tensor:
    stored = contents.tensors[index]
    try:
        # Several pieces can only be laid into contiguous memory. The strides come afterwards.
        return _strided(stored if len(stored.pieces) < 2 else replace(stored, stride=None))
    except RuntimeError:
        # Too little memory for a real checkpoint is no damage; a size that no file bears out is.
        for piece in stored.pieces:
            stream.data_file(piece.file, contents.files[piece.file])
        raise


def _strided(stored: StoredTensor) -> torch.Tensor:
    dtype = TORCH_DTYPES[stored.dtype]
    if stored.stride is None:
        return torch.empty(stored.shape, dtype=dtype, device="cpu")
    return torch.empty_strided(stored.shape, stored.stride, dtype=dtype, device="cpu")


def _is_alias(window: StoredTensor, base: StoredTensor) -> bool:
    stride = base.stride or torch.empty(base.shape, device="meta").stride()
    return (window.dtype, window.shape, window.stride, window.offset) == (base.dtype, base.shape, stride, 0)


def _window(stored: StoredTensor, base: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=TORCH_DTYPES[stored.dtype], device="cpu")
    return empty.set_(base.untyped_storage(), stored.offset // empty.itemsize, stored.shape, stored.stride or ())


def _fill(target: torch.Tensor, source: torch.Tensor) -> None:
    if target is not source and (target.data_ptr(), target.stride()) != (source.data_ptr(), source.stride()):
        target.copy_(source)
