"""A base model built from its configs alone, on the meta device. It has every shape and no weights."""

from __future__ import annotations

import importlib
from typing import Any

import diffusers
import torch

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.inputs.models import ModelSource
from stepsafe.tasks.recipes.families import StableDiffusion, family_of
from stepsafe.tasks.specs.train import LoraParameters

_PARTS = ("unet", "transformer", "vae", "text_encoder", "text_encoder_2", "scheduler")


def outline(source: ModelSource) -> StableDiffusion:
    family, kind = family_of(source.model, source.index), getattr(diffusers, source.index["_class_name"])
    parts = dict.fromkeys(kind._get_signature_keys(kind)[0])
    parts |= {name: _built(source, name) for name in _PARTS if source.index.get(name, [None])[0]}
    return family(kind(**parts, **({"requires_safety_checker": False} if "safety_checker" in parts else {})))


def side_of(family: StableDiffusion, settings: LoraParameters) -> int:
    if (side := settings.resolution or family.side) % family.side_multiple:
        raise BadInput(f"This model needs a resolution that is a multiple of {family.side_multiple}.")
    return side


def _built(source: ModelSource, name: str) -> Any:
    library, class_name = source.index[name]
    kind = getattr(importlib.import_module(library), class_name)
    place = {"subfolder": name, "revision": source.commit}
    if name == "scheduler":
        return kind.from_pretrained(source.configs or source.model, **place)
    with torch.device("meta"):
        if library == "transformers":
            return kind(kind.config_class.from_pretrained(source.configs or source.model, **place))
        return kind.from_config(kind.load_config(source.configs or source.model, **place))
