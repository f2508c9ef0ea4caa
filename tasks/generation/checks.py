"""What can be refused with no weights loaded. A run calls these in its child, and `plan` calls them itself."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import diffusers

from stepsafe.storage.errors import BadInput
from stepsafe.tasks import media
from stepsafe.tasks.devices import resolve_device
from stepsafe.tasks.generation.advice import explaining_memory
from stepsafe.tasks.generation.arguments import Parameters, may_be_note, with_files_opened
from stepsafe.tasks.generation.loading import (
    automatic_dtype,
    builder_arguments,
    check_scheduler_arguments,
    load_pipeline,
    locate,
    pipeline_class,
    trained_lora,
    unloaded,
)
from stepsafe.tasks.inputs.fetch import local_copy
from stepsafe.tasks.inputs.models import ModelSource, is_hub_id
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.specs.quantization import quantization_config


def check_job(document: dict[str, Any], pins: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """Returns what job.json keeps as resolved. `arguments` names all that the job and its rows pass."""
    spec = GenerateJob.model_validate(document)
    with_files_opened(spec.arguments)
    for lora in spec.every_lora:
        if not trained_lora(lora.source) and not is_hub_id(lora.source):
            local_copy(lora.source)
    if spec.builder:
        builder_arguments(spec, "cpu", {})
        return {}
    for model in set(spec.grid.get("model", ())) - {spec.model}:
        other = spec.with_weights_of({"model": model})
        check_pipeline(other, locate(other, {}), arguments)
    source = locate(spec, pins)
    return {**source.pins, "steps": check_pipeline(spec, source, arguments).default_steps}


def check_pipeline(spec: GenerateJob, source: ModelSource, arguments: Collection[str]) -> Parameters:
    pipeline = unloaded(pipeline_class(spec, source), source)
    parameters = Parameters.of(pipeline)
    parameters.check(arguments)
    if parameters.makes_video:
        media.import_av()
    components = [name for name, value in source.index.items() if isinstance(value, list) and value[0]]
    for name in spec.dtype if isinstance(spec.dtype, dict) else ():
        if name not in ("default", *components):
            raise BadInput(f'dtype names "{name}", but the model has only {", ".join(components)}.')
    if spec.every_lora and not hasattr(pipeline, "load_lora_weights"):
        raise BadInput(f"{parameters.owner} takes no LoRA weights. Remove lora.")
    if scheduler := spec.scheduler or source.index.get("scheduler", [None, None])[1]:
        check_scheduler_arguments(spec, getattr(diffusers, scheduler, None))
    quantization_config(spec.quantization, source.index)
    return parameters


def note_columns(document: dict[str, Any], pins: dict[str, Any], names: list[str]) -> list[str]:
    """Returns the names that are notes to the job's pipeline. Only the user's own function has to be run to tell."""
    spec = GenerateJob.model_validate(document)
    if not spec.builder:
        return notes_to(spec, locate(spec, pins), names)
    if not any(map(may_be_note, names)):
        return []
    device = resolve_device(spec.resources.device)
    with explaining_memory(spec):
        pipeline = load_pipeline(spec.model_copy(update={"lora": []}), None, device, automatic_dtype(device, None))
    return list(filter(Parameters.of(pipeline).is_note, names))


def notes_to(spec: GenerateJob, source: ModelSource, names: Collection[str]) -> list[str]:
    return list(filter(Parameters.of(unloaded(pipeline_class(spec, source), source)).is_note, names))
