"""What to tell the user when memory runs out or values overflow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stepsafe.storage.errors import JobFailed
from stepsafe.tasks.media import Overflow
from stepsafe.tasks.replay.loop import Loop
from stepsafe.tasks.replay.pipeline import components_of
from stepsafe.tasks.specs.generate import GenerateJob

_LEANER_OFFLOAD = {None: "model", "model": "group", "group": "sequential"}


@contextmanager
def explaining_memory(spec: GenerateJob, loop: Loop | None = None) -> Iterator[None]:
    """Turn running out of memory into advice. Without a `loop`, the advice is about loading the model."""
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


def overflow_advice(spec: GenerateJob, pipeline: Any, overflow: Overflow) -> str:
    """The wider dtype is for the whole pipeline, since many pipelines do not convert between their models' dtypes."""
    models = [part for part in components_of(pipeline).values() if isinstance(part, torch.nn.Module)]
    dtypes = {parameter.dtype for model in models for parameter in model.parameters()}
    wider = "bfloat16 or float32" if torch.float16 in dtypes else "float32" if torch.bfloat16 in dtypes else None
    if wider is None:
        cure = "No dtype is wider than the models' own, so check their weights, the LoRA scales and the arguments"
    else:
        cure = f"Have {spec.builder} load the models in {wider}" if spec.builder else f"Set dtype to {wider}"
    return (
        f"{overflow}, so no file was written. {cure}, and run the job again. If other batches are saved, such a "
        "change needs a new name. To keep them, try another seed in this batch's rows."
    )
