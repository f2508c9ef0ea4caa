"""Tell the errors that another try would only repeat from those that may be the machine's fault."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stepsafe.storage.errors import JobFailed
from stepsafe.tasks.replay.loop import Loop
from stepsafe.tasks.specs.generate import GenerateJob

_BAD_VALUES = (ValueError, TypeError, LookupError, AssertionError, ArithmeticError)
_BAD_CODE = (AttributeError, NameError, ImportError, NotImplementedError)
_LEANER_OFFLOAD = {None: "model", "model": "group", "group": "sequential"}


@contextmanager
def explaining_bad_items() -> Iterator[None]:
    try:
        yield
    except (*_BAD_VALUES, *_BAD_CODE) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}:{place.lineno}"
        raise JobFailed(f"{type(error).__name__}: {str(error)[:500]} (at {where})") from error


@contextmanager
def explaining_memory(spec: GenerateJob, loop: Loop | None = None) -> Iterator[None]:
    """Around a batch's loop, or with none, around loading the model."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        says_so = any(sign in str(error) for sign in ("out of memory", "can't allocate memory"))
        if not (says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise JobFailed(_memory_advice(spec, loop)) from None


def _memory_advice(spec: GenerateJob, loop: Loop | None) -> str:
    is_decoding = loop is not None and loop.step == loop.total
    cures = ["set vae_tiling: true"] if is_decoding and not spec.vae_tiling else []
    if leaner := _LEANER_OFFLOAD.get(spec.resources.offload):
        cures.append(f"set resources.offload: {leaner}")
    keeping_the_work = ", or ".join([*cures, "use a larger device"])
    if loop is None:
        return f"Out of memory while loading the model: {keeping_the_work}. A smaller dtype or quantization also helps."
    smaller = f"a batch_size below {spec.batch_size}, " if spec.batch_size > 1 else ""
    return (
        f"Out of memory while {'decoding' if is_decoding else 'denoising'}. "
        f"To go on from step {loop.step}, {keeping_the_work}. "
        f"To start again, use {smaller}a smaller height and width, or quantization, under a new name."
    )
