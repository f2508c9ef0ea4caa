"""Find the parts of a pipeline that replay has to watch."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from stepsafe.storage.errors import BadInput
from stepsafe.storage.wording import suggestion

_DENOISER = re.compile(r"(^|_)(unet|transformer|controlnet|prior|decoder)(_|\d|$)")
_NOT_A_DENOISER = re.compile(r"encoder|tokenizer|processor")


def components_of(pipeline: Any) -> dict[str, Any]:
    """By name, in the same order in every process. Some pipelines hold a model in only one of the two places."""
    try:
        registered = dict(pipeline.components)
    except (AttributeError, ValueError):  # a subclass whose __init__ does not match what it registers
        registered = {}
    held = {
        name: value
        for name, value in vars(pipeline).items()
        if isinstance(value, torch.nn.Module) or _is_scheduler(value)
    }
    return {name: value for name, value in sorted({**held, **registered}.items()) if value is not None}


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def _is_scheduler(value: Any) -> bool:
    return callable(getattr(value, "step", None)) and "scheduler" in type(value).__name__.lower()


@dataclass(frozen=True)
class Parts:
    denoisers: dict[str, torch.nn.Module]
    schedulers: dict[str, Any]
    decoders: dict[str, torch.nn.Module]

    @classmethod
    def of(cls, pipeline: Any, other_denoisers: Iterable[str] = ()) -> Parts:
        components = components_of(pipeline)
        models = {name: value for name, value in components.items() if isinstance(value, torch.nn.Module)}
        named = set(other_denoisers)
        for name in sorted(named - set(models)):
            raise BadInput(f'{type(pipeline).__name__} has no model "{name}".{suggestion(name, models)}')
        denoisers = {
            name: model
            for name, model in models.items()
            if name in named or (_DENOISER.search(name) and not _NOT_A_DENOISER.search(name))
        }
        if not denoisers:
            raise BadInput(
                f"{type(pipeline).__name__} cannot be resumed: none of its models ({', '.join(models) or 'none'}) is "
                "named like a denoiser. List the one that runs at every step under `denoisers`."
            )
        schedulers = {
            name: value
            for name, value in components.items()
            if _is_scheduler(value) or ("scheduler" in name and hasattr(value, "step"))
        }
        decoders = {name: model for name, model in models.items() if hasattr(model, "decode")}
        return cls(_distinct(denoisers), _distinct(schedulers), _distinct(decoders))

    def latents_name(self, scheduler: Any, taken: Iterable[str]) -> str:
        """What a step's checkpoint calls this scheduler's output."""
        name = next((name for name, known in self.schedulers.items() if known is scheduler), None)
        if name is None and "audio_vae" in self.decoders:  # LTX2 steps its sound with a copy of the scheduler
            name = "audio_scheduler"
        prefix = name.removesuffix("scheduler") if name and name.startswith(("audio_", "sound_")) else ""
        used = set(taken)
        return f"{prefix}latents" if f"{prefix}latents" not in used else f"scheduler_{len(used) + 1}_latents"


def _distinct(named: dict[str, Any]) -> dict[str, Any]:
    first_names = {id(value): name for name, value in reversed(named.items())}
    return {name: value for name, value in named.items() if first_names[id(value)] == name}


def expected_steps(pipeline: Any, scheduler: Any) -> int | None:
    """How many times the running loop will step. Image-to-image skips some, and Heun adds some."""
    declared = getattr(pipeline, "_num_timesteps", None)
    if isinstance(declared, int):
        return declared
    timesteps = getattr(scheduler, "timesteps", None)
    return None if timesteps is None else len(timesteps) - (getattr(scheduler, "begin_index", None) or 0)
