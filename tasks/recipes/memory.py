"""How much of a GPU's memory the `lora` recipe will take, counted on the meta device. It is an estimate."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.inputs.models import peek_at_model
from stepsafe.tasks.recipes.families import Flux, StableDiffusion
from stepsafe.tasks.recipes.outline import outline, side_of
from stepsafe.tasks.recipes.tuning import adapter_configs, add_adapters
from stepsafe.tasks.specs.quantization import Quantization
from stepsafe.tasks.specs.train import LoraParameters

logger = logging.getLogger(__name__)

_GB = 1 << 30
_CUDA_BYTES, _ALLOCATOR_WASTE = _GB, 1.1
_RECOMPUTED = ("ResnetBlock2D", "BasicTransformerBlock", "FluxTransformerBlock", "FluxSingleTransformerBlock")
_OPTIMIZER_BYTES = {"adamw": 8, "adafactor": 1, "adamw8bit": 2, "prodigy": 16}
_VAE_TENSORS = 4
"""Of its first block's size, that an encoder holds at one time. A decoder holds twice as much."""
_T5_TOKENS, _CLIP_TOKENS = 512, 77
_NF4 = Quantization(backend="bitsandbytes_4bit", arguments={"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
# What to turn on, with what costs least first.
_SAVINGS: dict[str, dict[str, Any]] = {
    "precision: bf16": {"precision": "bf16"},
    "gradient_checkpointing: true": {"gradient_checkpointing": True},
    "cache_latents: true": {"cache_latents": True},
    "batch_size: 1, and accumulate": {"batch_size": 1},
    "quantization to 4 bits": {"quantization": _NF4},
}


def memory_plan(settings: LoraParameters, processes: int) -> list[dict[str, Any]]:
    """The peak on each GPU as the job stands, and with one more saving in each row. Empty if the model is unknown."""
    try:
        source = peek_at_model(settings.model, settings.revision)
    except BadInput as error:  # it may be only on the machine that trains
        logger.warning("The memory is not estimated. %s", error)
        return []
    if source is None:
        return []
    counts = Counts.of(outline(source), settings)
    settings = settings.model_copy(update={"batch_size": -(-settings.batch_size // processes)})
    rows = [{"with": "the job as it is", "peak_gb": round(counts.peak(settings) / _GB, 2)}]
    for saving, change in _SAVINGS.items():
        leaner = settings.model_copy(update=change)
        if counts.peak(leaner) < counts.peak(settings):
            settings = leaner
            rows.append({"with": f"and {saving}", "peak_gb": round(counts.peak(settings) / _GB, 2)})
    _warn_if_too_small(rows)
    return rows


def _warn_if_too_small(rows: list[dict[str, Any]]) -> None:
    if not torch.cuda.is_available() or rows[0]["peak_gb"] <= (
        card := torch.cuda.get_device_properties(0).total_memory / _GB
    ):
        return
    enough = next((number for number, row in enumerate(rows) if row["peak_gb"] <= card), None)
    cure = f"Set {', '.join(row['with'][4:] for row in rows[1 : enough + 1])}" if enough else "Lower the resolution too"
    logger.warning("This machine's GPU has %.0f GB, and the job needs about %.0f. %s.", card, rows[0]["peak_gb"], cure)


@dataclass(frozen=True)
class Counts:
    """Numbers of values. Those of activations are for one picture."""

    weights: dict[str, tuple[int, int]]
    """For each model: all its frozen weights, and those in linear layers, which quantization shrinks."""
    denoiser: str
    tuned: list[str]
    adapters: int
    activations: int
    checkpointed_activations: int
    vae_activations: int

    @classmethod
    def of(cls, family: StableDiffusion, settings: LoraParameters) -> Counts:
        models = {name: part for name, part in family.pipeline.components.items() if isinstance(part, torch.nn.Module)}
        weights = {
            name: (_count(model), sum(_count(each) for each in model.modules() if isinstance(each, torch.nn.Linear)))
            for name, model in models.items()
        }
        configs, side = adapter_configs(settings, type(family)), side_of(family, settings)
        for name, config in configs.items():
            add_adapters(models[name], config)
        adapters = sum(_count(models[name]) - weights[name][0] for name in configs)
        vae = _VAE_TENSORS * models["vae"].config.block_out_channels[0] * side**2  # type: ignore[union-attr, index]
        return cls(weights, family.denoiser, list(configs), adapters, *_activations(family, side), int(vae))

    def peak(self, settings: LoraParameters) -> float:
        width, vae = 4 if settings.precision == "fp32" else 2, 4 * self.weights["vae"][0]
        encoders = sum(self._bytes(name, width, settings) for name in self.weights if name.startswith("text_encoder"))
        # Each adapter weight has a gradient, perhaps an average, and the optimizer's state.
        each = 4 * (2 + bool(settings.ema_decay)) + _OPTIMIZER_BYTES.get(settings.optimizer, 8)
        resident = sum(self._bytes(name, width, settings) for name in self.tuned) + each * self.adapters
        kept = self.checkpointed_activations if settings.gradient_checkpointing else self.activations
        passing = [width * kept * settings.batch_size]
        if not settings.cache_latents:
            resident += vae
            passing.append(4 * self.vae_activations * max(settings.batch_size, 2))
        stages = (encoders, vae + 4 * self.vae_activations, resident + max(passing))
        return _CUDA_BYTES + _ALLOCATOR_WASTE * max(stages)

    def _bytes(self, name: str, width: int, settings: LoraParameters) -> float:
        (weights, linear), wanted = self.weights[name], settings.quantization
        if wanted is None or name not in (wanted.components or [self.denoiser]):
            return width * weights
        is_four_bits = any(sign in str(wanted).lower() for sign in ("4bit", "int4"))
        return width * (weights - linear) + (0.5625 if is_four_bits else 1) * linear  # with a scale for every 64


def _count(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _activations(family: StableDiffusion, side: int) -> tuple[int, int]:
    """What autograd keeps of one forward pass; and what it keeps if blocks are computed again, one at a time."""
    denoiser = getattr(family.pipeline, family.denoiser)
    weights = {each.untyped_storage()._cdata for each in denoiser.parameters()}
    kept: dict[Any, dict[int, torch.Tensor]] = defaultdict(dict)  # by block, or None outside the blocks
    inside: list[Any] = [None]

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()._cdata) not in weights:
            kept[inside[-1]][storage] = tensor
        return tensor

    def enter(block: torch.nn.Module, args: Any, kwargs: Any) -> None:
        for each in (*args, *kwargs.values()):
            if isinstance(each, torch.Tensor):
                keep(each)
        inside.append(block)

    def leave(*_: Any) -> None:
        inside.pop()

    for block in _blocks(denoiser):
        block.register_forward_pre_hook(enter, with_kwargs=True)
        block.register_forward_hook(leave)
    size = side // family.pipeline.vae_scale_factor
    latents = torch.empty(1, family.pipeline.vae.config.latent_channels, size, size, device="meta")
    with _FusedAttention(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        family.predict(denoiser, latents, _embeddings(family), [torch.Generator()])

    def total(tensors: Mapping[int, torch.Tensor]) -> int:
        return sum(each.untyped_storage().nbytes() // each.element_size() for each in tensors.values())

    everything = total({storage: tensor for tensors in kept.values() for storage, tensor in tensors.items()})
    outside = total(kept.pop(None))
    # A block's backward pass holds its activations and their gradients.
    largest = max(map(total, kept.values()))
    return everything + largest, outside + 2 * largest


def _blocks(denoiser: torch.nn.Module) -> Iterator[torch.nn.Module]:
    return (module for module in denoiser.modules() if type(module).__name__ in _RECOMPUTED)


def _embeddings(family: StableDiffusion) -> dict[str, torch.Tensor]:
    config = getattr(family.pipeline, family.denoiser).config
    if isinstance(family, Flux):
        tokens, pooled = (_T5_TOKENS, config.joint_attention_dim), config.pooled_projection_dim
    else:
        sizes = 6 * (config.addition_time_embed_dim or 0)
        tokens, pooled = (
            (_CLIP_TOKENS, config.cross_attention_dim),
            (config.projection_class_embeddings_input_dim or 0) - sizes,
        )
    return {
        "prompt_embeds": torch.empty(1, *tokens, device="meta"),
        "pooled_prompt_embeds": torch.empty(1, pooled, device="meta"),
    }


class _FusedAttention(TorchFunctionMode):
    """A GPU's kernel keeps its inputs and output. The meta device would keep the whole matrix of scores."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        given = dict(zip(("query", "key", "value"), args, strict=False)) | (kwargs or {})
        return _Attention.apply(given["query"], given["key"], given["value"])  # type: ignore[no-untyped-call]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(query, key, value, output := torch.empty_like(query))
        return output
