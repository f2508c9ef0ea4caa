"""What can be refused before any weights load. This runs in the child, which has diffusers and the secrets."""

from __future__ import annotations

from typing import Any

import diffusers
import torch

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.devices import resolve_device
from stepsafe.tasks.generation.arguments import Parameters, with_files_opened
from stepsafe.tasks.generation.loading import (
    builder_arguments,
    check_scheduler_arguments,
    pipeline_class,
    quantization_config,
    unloaded,
)
from stepsafe.tasks.generation.sources import locate
from stepsafe.tasks.inputs.models import is_hub_id, local_copy
from stepsafe.tasks.specs.generate import GenerateJob


def check_job(job: dict[str, Any], pins: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """Returns what job.json keeps as resolved. `arguments` names all that the job and its rows pass."""
    spec = GenerateJob.model_validate(job)
    with_files_opened(spec.arguments)
    for lora in spec.lora:
        if not is_hub_id(lora.source):
            local_copy(lora.source)
    if spec.builder:
        builder_arguments(spec, "cpu", {})
        return {}
    source = locate(spec, pins)
    pipeline = unloaded(pipeline_class(spec, source), source)
    parameters = Parameters.of(pipeline)
    parameters.check(arguments)
    components = [name for name, value in source.index.items() if isinstance(value, list) and value[0]]
    for name in spec.dtype if isinstance(spec.dtype, dict) else ():
        if name not in ("default", *components):
            raise BadInput(f'dtype names "{name}", but the model has only {", ".join(components)}.')
    if spec.lora and not hasattr(pipeline, "load_lora_weights"):
        raise BadInput(f"{parameters.owner} takes no LoRA weights. Remove lora.")
    if scheduler := spec.scheduler or source.index.get("scheduler", [None, None])[1]:
        check_scheduler_arguments(spec, getattr(diffusers, scheduler, None))
    quantization_config(spec, source)
    return {**source.pins, "steps": parameters.default_steps}


def list_devices(job: dict[str, Any]) -> list[str]:
    """One for each child to start on this machine."""
    resources = GenerateJob.model_validate(job).resources
    if resources.devices == "all":
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or [resolve_device("auto")]
    return [resolve_device(device) for device in resources.devices or [resources.device]]
