"""Captions and pictures, encoded once and kept on disk, so that their encoders need not stay on the device.

Jobs share the files. Each is named after all that decides its bits, so an edited picture or caption gets a new one.
"""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch

from stepsafe.storage.backends import open_files
from stepsafe.storage.backends.patience import patience_with
from stepsafe.storage.errors import AttemptFailed
from stepsafe.storage.format.sealed import digest, json_digest
from stepsafe.tasks.inputs.fetch import cache_folder

logger = logging.getLogger(__name__)

_DIGEST_LENGTH = 16


class Encodings:
    def __init__(self, kind: str, conditions: Sequence[Any], device: torch.device) -> None:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
        self._kind = kind
        self._files = open_files(
            cache_folder(kind) / json_digest([conditions, device.type, hardware, torch.__version__])
        )

    def missing(self, keys: Sequence[Any], job_url: str, rank: int = 0, ranks: int = 1) -> Iterator[Any]:
        """Each is to be `put` before the next is asked for. Ranks start apart, and pass over what others have made."""
        cached = self._files.list()
        missing = [key for key in keys if json_digest(key) not in cached]
        if missing and rank == 0:
            logger.info("Encoding %d %s.", len(missing), self._kind)
        start = len(missing) * rank // ranks
        for key in (*missing[start:], *missing[:start]):
            if self._sound(json_digest(key)) is None:
                yield key
                patience_with(job_url).on_activity(0)  # the watchdog hears of no step here

    def put(self, key: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        data = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
        self._files.publish(json_digest(key), digest(data).encode() + data)

    def get(self, key: Any) -> dict[str, torch.Tensor]:
        if (data := self._sound(json_digest(key))) is None:
            self._files.delete_all(name for name in self._files.list() if self._sound(name) is None)
            raise AttemptFailed(
                f"{self._files.locate(json_digest(key))} is damaged or gone. The next attempt makes it again."
            )
        return safetensors.torch.load(data)

    def _sound(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            stored = self._files.read(name)
            if digest(data := stored[_DIGEST_LENGTH:]).encode() == stored[:_DIGEST_LENGTH]:
                return data
        return None


def free_memory() -> None:
    """Call once an encoder is dropped or moved, and before the next model comes to the device."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
