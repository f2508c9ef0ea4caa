"""A loaded pipeline: the parts that replay has to watch, and a fingerprint of its weights and settings."""

from __future__ import annotations

import dataclasses
import inspect
import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import safetensors
import torch

from stepsafe.storage.errors import BadInput, suggestion
from stepsafe.tasks.replay.values import describe, tensor_hash, text_hash

_DENOISER = re.compile(r"(^|_)(unet|transformer|controlnet|prior|decoder)(_|\d|$)")
_NOT_A_DENOISER = re.compile(r"encoder|tokenizer|processor")

_HASHED_WHOLE, _SAMPLED_VALUES = 1 << 13, 64
# One scheduler rewrites its own lower_order_final. Where that matters, the latents show it.
_NOT_SETTINGS = {"lower_order_final", "transformers_version", "architectures", "dtype", "torch_dtype"}
_hashed: weakref.WeakKeyDictionary[torch.nn.Module, tuple[str, str]] = weakref.WeakKeyDictionary()


def components_of(pipeline: Any) -> dict[str, Any]:
    """The components by name, sorted. Some pipelines have a model only in `components`, or only as an attribute."""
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
    adapted: dict[str, torch.nn.Module]
    """The other models that have LoRA adapters. A callback that sets the denoiser's adapters sets theirs too."""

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
        others = {name: model for name, model in models.items() if model not in denoisers.values()}
        adapted = {name: model for name, model in others.items() if hasattr(model, "peft_config")}
        return cls(*map(_distinct, (denoisers, schedulers, decoders, adapted)))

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


def offload_predecessor(model: torch.nn.Module) -> None:
    """Under model offloading, move the model that runs before this one off the device, as this one's call would."""
    for hook in _accelerate_hooks(model):
        if (previous := getattr(hook, "prev_module_hook", None)) is not None:
            previous.offload()


def offload_all(pipeline: Any) -> None:
    """Under model offloading, clear the device. A pipeline does so itself only if its call reaches the end."""
    if getattr(pipeline, "_all_hooks", None):
        pipeline.maybe_free_model_hooks()


def _accelerate_hooks(module: torch.nn.Module) -> list[Any]:
    hook = getattr(module, "_hf_hook", None)
    return list(getattr(hook, "hooks", [hook]))


def fingerprint(pipeline: Any, hash_weights: bool = True) -> dict[str, Any]:
    """Describe each component as JSON. Where a hub commit identifies the weights, only adapters need hashing."""
    parts = {name: _component(uncompiled(part), hash_weights) for name, part in components_of(pipeline).items()}
    options = {name: value for name, value in _settings(pipeline).items() if not isinstance(value, list | dict)}
    return {"class": type(pipeline).__name__, **options, **parts}


def _component(component: Any, hash_weights: bool) -> dict[str, Any]:
    described = {"class": type(component).__name__, **_settings(component)}
    if not isinstance(component, torch.nn.Module):
        return described
    described["dtype"] = sorted({str(parameter.dtype) for parameter in component.parameters()})
    if hash_weights:
        described["weights"] = _weights_hash(component)
    if adapters := _adapters(component):
        described["adapters"] = text_hash(adapters)
    if switches := _switches(component):
        described["switches"] = switches
    if cache := getattr(component, "_cache_config", None):
        fields = {field.name: getattr(cache, field.name) for field in dataclasses.fields(cache)}
        # diffusers fills in default callbacks when a cache is first used.
        described[type(cache).__name__] = describe({k: v for k, v in fields.items() if not k.endswith("callback")})
    return described


def _settings(component: Any) -> dict[str, Any]:
    """The config without its private keys and default values, since a library's next release adds to those."""
    config = getattr(component, "config", None)
    if hasattr(config, "to_diff_dict"):
        config = config.to_diff_dict()  # type: ignore[union-attr]
    if not isinstance(config, dict):
        return {}
    defaults = {name: p.default for name, p in inspect.signature(type(component).__init__).parameters.items()}
    described: dict[str, Any] = _public(describe(config))
    return {
        name: value for name, value in described.items() if name not in defaults or value != describe(defaults[name])
    }


def _public(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _public(value) for key, value in config.items() if key[:1] != "_" and key not in _NOT_SETTINGS}


def _switches(model: torch.nn.Module) -> list[str]:
    """The settings that no config shows: FreeU, IP-Adapter scales and stateful hooks."""
    found = set()
    for module in model.modules():
        attributes = vars(module)
        if attributes.get("b1"):
            found.add(f"FreeU {[attributes.get(name) for name in ('s1', 's2', 'b1', 'b2')]}")
        if "IPAdapter" in type(module).__name__ and "scale" in attributes:
            found.add(f"IP-Adapter scale {describe(attributes['scale'])}")
        if registry := attributes.get("_diffusers_hook"):
            found.update(name for name, hook in registry.hooks.items() if hook._is_stateful)
    return sorted(found)


def _adapters(model: torch.nn.Module) -> list[Any]:
    layers: list[tuple[str, Any]] = [
        (n, m) for n, m in model.named_modules() if hasattr(type(m), "adapter_layer_names")
    ]
    if not layers:
        return []
    settings = [
        # Pipelines multiply and divide the scale around each call, which moves its last bit.
        [name, layer.active_adapters, layer.disable_adapters, layer.merged_adapters, _rounded(layer)]
        for name, layer in layers
    ]
    return [settings, [tensor_hash(tensor) for _, tensor in _tensors(model, containing="lora_")]]


def _rounded(layer: Any) -> dict[str, str]:
    return {name: f"{float(scale):.9g}" for name, scale in getattr(layer, "scaling", {}).items()}


def _weights_hash(model: torch.nn.Module) -> str:
    """Hashed once, and again only if a sample of the values shows a change, as after fusing a LoRA."""
    sample = text_hash([(name, _sample(tensor)) for name, tensor in _tensors(model)])
    if model not in _hashed or _hashed[model][0] != sample:
        hashes = sorted((name.replace("_orig_mod.", ""), tensor_hash(tensor)) for name, tensor in _tensors(model))
        _hashed[model] = sample, text_hash(hashes)
    return _hashed[model][1]


def _sample(tensor: torch.Tensor) -> tuple[int, str]:
    version = 0 if tensor.is_inference() else tensor._version
    if hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided:
        return version, ""
    if (size := tensor.numel()) > _HASHED_WHOLE:
        tensor = tensor.detach().flatten()[:: size // _SAMPLED_VALUES]
    return version, tensor_hash(tensor)


def _tensors(model: torch.nn.Module, containing: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The model's weights, wherever offloading has put them."""
    on_disk = _offloaded_to_disk(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if containing not in name or not isinstance(tensor, torch.Tensor):
            continue
        if id(tensor) in on_disk:
            path, key = on_disk[id(tensor)]
            with safetensors.safe_open(path, "pt") as file:
                tensor = file.get_tensor(key)
        yield name, _offloaded_by_accelerate(model, name, tensor) if tensor.is_meta else tensor


def _offloaded_by_accelerate(model: torch.nn.Module, name: str, placeholder: torch.Tensor) -> torch.Tensor:
    path = name.split(".")
    for depth in reversed(range(len(path))):
        for each in _accelerate_hooks(model.get_submodule(".".join(path[:depth]))):
            if getattr(each, "weights_map", None) is not None:
                weights: torch.Tensor = each.weights_map[".".join(path[depth:])]
                return weights
    return placeholder


def _offloaded_to_disk(model: torch.nn.Module) -> dict[int, tuple[str, str]]:
    """Group offloading to disk leaves uninitialised memory in the model's own tensors."""
    registries = [vars(module)["_diffusers_hook"] for module in model.modules() if "_diffusers_hook" in vars(module)]
    groups = [getattr(registry.get_hook("group_offloading"), "group", None) for registry in registries]
    return {
        id(tensor): (group.safetensors_file_path, key)
        for group in groups
        if group is not None and group.offload_to_disk_path
        for tensor, key in group.tensor_to_key.items()
    }
