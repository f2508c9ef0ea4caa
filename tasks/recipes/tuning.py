"""A base model with new adapters, and what feeds it. Only one frozen model is on the device at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from peft import LoraConfig

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.media import grid_png
from stepsafe.tasks.recipes.base_model import BaseModel
from stepsafe.tasks.recipes.encodings import Encodings, free_memory
from stepsafe.tasks.recipes.families import Embeddings, StableDiffusion, family_of
from stepsafe.tasks.recipes.fit import autocast, seeded
from stepsafe.tasks.recipes.samples import ImageFolder
from stepsafe.tasks.specs.train import LoraParameters
from stepsafe.tasks.training.run import Run
from stepsafe.tasks.transfer.weights import DTYPES

T = TypeVar("T")

_TEXT_PARTS = ("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")
_CLIP_LAYERS = ["q_proj", "k_proj", "v_proj", "out_proj"]


def adapter_configs(settings: LoraParameters, family: type[StableDiffusion]) -> dict[str, dict[str, Any]]:
    """By the name of each model that is tuned, the denoiser first."""
    encoders = family.clip_encoders if settings.text_encoder_learning_rate else ()
    targets = {family.denoiser: settings.target_modules, **dict.fromkeys(encoders, _CLIP_LAYERS)}
    size = {"r": settings.rank, "lora_alpha": settings.alpha or settings.rank}
    return {name: {**size, "target_modules": layers} for name, layers in targets.items()}


def add_adapters(model: Any, config: Mapping[str, Any]) -> None:
    names = [f".{name}" for name, _ in model.requires_grad_(False).named_modules()]
    for target in config["target_modules"]:
        if not any(name.endswith(f".{target}") for name in names):
            raise BadInput(f'target_modules: no layer of {type(model).__name__} is called "{target}".')
    model.add_adapter(LoraConfig(**config, init_lora_weights="gaussian"))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # or bitsandbytes repacks its weights for good to draw a sample


class Together(torch.nn.ModuleDict):
    """The tuned models as one, by their names in the pipeline. DDP and FSDP must see one call for all their work."""

    def forward(self, work: Callable[[], T]) -> T:
        return work()

    def enable_gradient_checkpointing(self) -> None:
        next(iter(self.values())).enable_gradient_checkpointing()  # type: ignore[operator]


class Captions:
    """The embeddings that training does not change."""

    def __init__(self, base: BaseModel, settings: LoraParameters, device: torch.device) -> None:
        self._base, self._settings, self._device = base, settings, device
        self._family = family_of(base.source, base.index)
        self._is_needed = self._family.has_t5 or not settings.text_encoder_learning_rate
        quantization = settings.quantization and settings.quantization.model_dump()
        self._cache = Encodings("captions", [base.reference, settings.precision, quantization], device)

    def fill(self, wanted: Sequence[tuple[str, bool]], job_url: str, rank: int = 0, ranks: int = 1) -> None:
        """Each entry is a prompt, and whether its negative is needed too."""
        family = None
        for prompt, guided in self._cache.missing(list(dict.fromkeys(wanted)) * self._is_needed, job_url, rank, ranks):
            family = family or self._family(self._load())
            with torch.no_grad():
                self._cache.put((prompt, guided), family.embed(prompt, self._device, guided))
        if family is not None:
            del family
            free_memory()

    def get(self, prompts: Sequence[str], guided: bool) -> Embeddings:
        if not self._is_needed:
            return {}
        each = [self._cache.get((prompt, guided)) for prompt in prompts]
        return {name: torch.cat([found[name] for found in each]).to(self._device) for name in each[0]}

    def _load(self) -> Any:
        dtype, without = DTYPES[self._settings.precision], (self._family.denoiser, "vae")
        return self._base.load(dtype, without, self._settings.quantization).to(self._device)


def cache_latents(run: Run, base: BaseModel, images: ImageFolder, settings: LoraParameters) -> None:
    """From here on, `images` gives each picture as the VAE has encoded it."""
    cache, kind, family = Encodings("pictures", [base.reference], run.device), family_of(base.source, base.index), None

    def key_of(name: str, mirrored: bool) -> tuple[Any, ...]:
        return images.files.hashes[name], images.shapes[name], mirrored

    ways = (False, True) if settings.random_flip else (False,)
    wanted = {key_of(name, way): (name, way) for name, count in images.repeats.items() if count for way in ways}
    for key in cache.missing(list(wanted), run.job.url, run.rank, run.world_size):
        family = family or kind(base.load(torch.float32, (kind.denoiser, *_TEXT_PARTS)).to(run.device))
        with torch.no_grad():
            cache.put(key, {"moments": family.encode(images.pixels(*wanted[key])[None].to(run.device))[0]})
    if family is not None:
        del family
        free_memory()
    images.encoded = lambda name, mirrored: cache.get(key_of(name, mirrored))["moments"]


class Tuning:
    def __init__(
        self, base: BaseModel, settings: LoraParameters, captions: Captions, device: torch.device, seed: int
    ) -> None:
        self._settings, self._captions, self._device = settings, captions, device
        kind = family_of(base.source, base.index)
        configs = adapter_configs(settings, kind)
        unused = [name for name in _TEXT_PARTS if name.replace("tokenizer", "text_encoder") not in configs]
        # Some VAEs overflow in half precision.
        pipeline = base.load(
            {"default": DTYPES[settings.precision], "vae": torch.float32}, unused, settings.quantization
        )
        pipeline.set_progress_bar_config(disable=True)
        pipeline.vae.requires_grad_(False).to("cpu" if settings.cache_latents else device)
        self.family = kind(pipeline)
        models = {name: getattr(pipeline, name) for name in configs}
        with seeded(seed):
            for name, model in models.items():
                add_adapters(model, configs[name])
        self.denoiser = models[kind.denoiser]
        # Quantized models refuse `to`, which a module around them does not call.
        self.model = Together(models) if len(models) > 1 or settings.quantization else self.denoiser
        self.side = settings.resolution or self.family.side

    def predict(self, model: torch.nn.Module, batch: Mapping[str, Any], generators: list[torch.Generator]) -> Any:
        """`model` is `self.model`, or its wrapper among several ranks. Returns the prediction and its target."""
        with torch.no_grad():
            picture = batch["picture"].to(self._device)
            moments = picture if self._settings.cache_latents else self.family.encode(picture)
            latents = self.family.draw_latents(moments, generators)

        def predict(denoiser: torch.nn.Module) -> Any:
            with autocast(self._settings, self._device):
                return self.family.predict(denoiser, latents, self._embed(batch["caption"], guided=False), generators)

        return predict(model) if self.model is self.denoiser else model(lambda: predict(self.denoiser))

    def draw(self, prompts: Sequence[str]) -> bytes:
        return self._draw(prompts) if self.model is self.denoiser else bytes(self.model(lambda: self._draw(prompts)))

    def _embed(self, prompts: Sequence[str], guided: bool) -> Embeddings:
        cached = self._captions.get(prompts, guided)
        if not self._settings.text_encoder_learning_rate:
            return cached
        return cached | self.family.embed_by_clip(list(prompts), self._device, guided)

    def _draw(self, prompts: Sequence[str]) -> bytes:
        tiles = []
        for seed, prompt in enumerate(prompts):
            with autocast(self._settings, self._device):
                latents = self.family.pipeline(
                    **self._embed([prompt], guided=True),
                    height=self.side,
                    width=self.side,
                    num_inference_steps=self._settings.sample_steps,
                    generator=torch.Generator().manual_seed(seed),
                    output_type="latent",
                ).images
            tiles.append(self.family.decode(latents, self.side))
        return grid_png(tiles)
