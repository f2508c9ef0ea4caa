"""Which weights a generation job names: a model, or a checkpoint of a training job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.generation.trained import trained_model
from stepsafe.tasks.inputs.models import ModelSource, find_model, is_hub_id
from stepsafe.tasks.specs.generate import GenerateJob


def locate(spec: GenerateJob, pins: Mapping[str, Any]) -> ModelSource:
    """Reads no weights of a hub model."""
    assert spec.model is not None
    model, revision, lora, found = spec.model, spec.revision, None, {}
    if not is_hub_id(model):
        if revision is not None:
            raise BadInput(f"revision is for models on the Hub, and {model} is not one. Remove it.")
        if trained := trained_model(model, pinned=pins.get("checkpoint")):
            model, revision, found = str(trained.model), trained.revision, {"checkpoint": trained.pin}
            lora = trained.lora and str(trained.lora)
    source = find_model(model, pins.get("revision") or revision, modular="Modular" in (spec.pipeline or ""))
    return replace(source, pins={**source.pins, **found}, trained_lora=lora)
