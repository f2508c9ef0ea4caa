"""The `quantization` of a generation job or a LoRA's base, and the config that diffusers wants for it."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import Field

from stepsafe.storage.errors import BadInput, suggestion
from stepsafe.tasks.specs.base import Names, Options, Spec


class Quantization(Spec):
    backend: str = Field(description="One of diffusers' backends, such as bitsandbytes_4bit.")
    arguments: Options = Field(description="Passed to the backend's config, such as load_in_4bit: true.")
    components: Names = Field(default_factory=list, description="Which models to quantize. Default: the denoisers.")


def quantization_config(wanted: Quantization | None, index: Mapping[str, Any], left_out: Collection[str] = ()) -> Any:
    """Build a config for each component, since diffusers and transformers each have their own class for a backend."""
    if wanted is None:
        return None
    import diffusers

    libraries = {name: value[0] for name, value in index.items() if isinstance(value, list) and value[0]}
    configs = {}
    for name in wanted.components or [name for name in libraries if name.startswith(("transformer", "unet"))]:
        if libraries.get(name) not in ("diffusers", "transformers"):
            raise BadInput(f'quantization names "{name}", which is not one of the models.{suggestion(name, libraries)}')
        backends = importlib.import_module(f"{libraries[name]}.quantizers.auto").AUTO_QUANTIZATION_CONFIG_MAPPING
        if wanted.backend not in backends:
            raise BadInput(f'There is no quantization backend "{wanted.backend}". Use one of {", ".join(backends)}.')
        known = inspect.signature(backends[wanted.backend]).parameters
        try:
            arguments = _torchao_arguments(wanted.arguments, known) if wanted.backend == "torchao" else wanted.arguments
            for unknown in sorted(set(arguments) - set(known)):
                raise BadInput(f'{wanted.backend} has no argument "{unknown}" for {name}.{suggestion(unknown, known)}')
            configs[name] = backends[wanted.backend](**arguments)
        except (ValueError, TypeError, AttributeError, ImportError, AssertionError) as error:
            raise BadInput(f"{wanted.backend} cannot quantize {name}: {error}") from None
    if not configs:
        raise BadInput("The model has no transformer or unet. Name what to quantize under quantization.components.")
    loaded = {name: config for name, config in configs.items() if name not in left_out}
    return diffusers.PipelineQuantizationConfig(quant_mapping=loaded) if loaded else None


def _torchao_arguments(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Build the object that TorchAoConfig wants as its `quant_type`, from a class name and that class's arguments."""
    library = importlib.import_module("torchao.quantization")
    base = importlib.import_module("torchao.core.config").AOBaseConfig
    kinds = {name: kind for name, kind in vars(library).items() if isinstance(kind, type) and issubclass(kind, base)}
    if (name := str(given.get("quant_type"))) not in kinds:
        hint = suggestion(name, kinds) or f" Use one of {', '.join(sorted(kinds))}."
        raise BadInput(f"torchao needs the name of a config class as quantization.arguments.quant_type.{hint}")
    fields, own = inspect.signature(kinds[name]).parameters, {}
    for key in sorted(set(given) - set(known)):
        if key not in fields:
            raise BadInput(f'{name} has no argument "{key}".{suggestion(key, [*fields, *known])}')
        own[key] = _torchao_value(library, key, given[key])
    return {**{key: value for key, value in given.items() if key in known}, "quant_type": kinds[name](**own)}


def _torchao_value(library: Any, key: str, value: Any) -> Any:
    """A job file writes a dtype as `int4`, and a granularity as `PerRow` or `{PerGroup: 32}`."""
    if key.endswith("dtype") and isinstance(value, str):
        return getattr(importlib.import_module("torch"), value.removeprefix("torch."))
    if not key.endswith("granularity") or value is None:
        return value
    name, *arguments = next(iter(value.items()), ("",)) if isinstance(value, dict) else (value,)
    if not str(name).startswith("Per"):
        raise BadInput(f"Write {key} as the name of a torchao granularity, such as PerRow or {{PerGroup: 32}}.")
    return getattr(library, name)(*arguments)
