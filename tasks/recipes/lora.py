"""The `lora` recipe: low-rank adapters for Stable Diffusion, SDXL or Flux. Only the adapters are stored."""

from __future__ import annotations

import logging
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from diffusers import DDPMScheduler
from diffusers.utils.torch_utils import randn_tensor
from huggingface_hub import cached_assets_path
from peft import LoraConfig
from torch.nn.functional import mse_loss

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import Job
from stepsafe.tasks.media import grid_png
from stepsafe.tasks.recipes.base_model import BaseModel
from stepsafe.tasks.recipes.fit import (
    autocast,
    denoising_target,
    draw_timesteps,
    fit,
    publish_final_grid,
    sample_generators,
    seeded,
)
from stepsafe.tasks.recipes.images import FOLDER_RULES, ImageFiles, ImageFolder
from stepsafe.tasks.specs.train import LoraParameters
from stepsafe.tasks.training.run import Run
from stepsafe.tasks.transfer.weights import DTYPES, newest_weights

Embeddings = dict[str, torch.Tensor]
"""A prompt's embeddings, by the names of the pipeline's arguments."""

logger = logging.getLogger(__name__)

_TEXT_PARTS = ("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")
_DEFAULT_SAMPLES = 4


class StableDiffusion:
    denoiser = "unet"
    embedding_names: tuple[str, ...] = ("prompt_embeds", "negative_prompt_embeds")

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline

    @cached_property
    def _noising(self) -> Any:
        return DDPMScheduler.from_config(self.pipeline.scheduler.config)

    @property
    def side(self) -> int:
        return int(self.pipeline.unet.config.sample_size * self.pipeline.vae_scale_factor)

    @property
    def side_multiple(self) -> int:
        return max(8, int(self.pipeline.vae_scale_factor))

    def embed(self, prompt: str, device: torch.device, guided: bool) -> Embeddings:
        found = self.pipeline.encode_prompt(
            prompt, device=device, num_images_per_prompt=1, do_classifier_free_guidance=guided
        )
        return {name: value for name, value in zip(self.embedding_names, found, strict=True) if value is not None}

    def encode(self, pixels: torch.Tensor, generators: list[torch.Generator]) -> torch.Tensor:
        vae = self.pipeline.vae
        latents: torch.Tensor = vae.encode(pixels).latent_dist.sample(generators)
        return (latents - (vae.config.shift_factor or 0.0)) * float(vae.config.scaling_factor)

    def decode(self, latents: torch.Tensor, side: int) -> Any:
        vae = self.pipeline.vae
        pixels = vae.decode(latents.float() / vae.config.scaling_factor + (vae.config.shift_factor or 0.0)).sample
        return self.pipeline.image_processor.postprocess(pixels)[0]

    def predict(
        self, model: torch.nn.Module, latents: torch.Tensor, text: Embeddings, generators: list[torch.Generator]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Adds noise to the latents, and returns the model's prediction and its target."""
        timesteps = draw_timesteps(generators, self._noising.config.num_train_timesteps).to(latents.device)
        noise = randn_tensor(latents.shape, generators, latents.device)
        noisy = self._noising.add_noise(latents, noise, timesteps)
        predicted = model(noisy, timesteps, text["prompt_embeds"], return_dict=False, **self._extra(latents, text))[0]
        return predicted, denoising_target(self._noising, latents, noise, timesteps)

    def _extra(self, latents: torch.Tensor, text: Embeddings) -> dict[str, Any]:
        return {}


class StableDiffusionXL(StableDiffusion):
    embedding_names = (*StableDiffusion.embedding_names, "pooled_prompt_embeds", "negative_pooled_prompt_embeds")

    def _extra(self, latents: torch.Tensor, text: Embeddings) -> dict[str, Any]:
        """Each image is declared whole and at the training size, which is what the pipeline asks for by default."""
        side = latents.shape[-1] * self.pipeline.vae_scale_factor
        sizes = latents.new_tensor([side, side, 0, 0, side, side]).repeat(len(latents), 1)
        return {"added_cond_kwargs": {"text_embeds": text["pooled_prompt_embeds"], "time_ids": sizes}}


class Flux(StableDiffusion):
    denoiser = "transformer"

    @property
    def side(self) -> int:
        return int(self.pipeline.default_sample_size * self.pipeline.vae_scale_factor)

    @property
    def side_multiple(self) -> int:
        return int(2 * self.pipeline.vae_scale_factor)

    def embed(self, prompt: str, device: torch.device, guided: bool) -> Embeddings:
        tokens, pooled, _ = self.pipeline.encode_prompt(prompt, device=device)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}

    def decode(self, latents: torch.Tensor, side: int) -> Any:
        return super().decode(self.pipeline._unpack_latents(latents, side, side, self.pipeline.vae_scale_factor), side)

    def predict(
        self, model: torch.nn.Module, latents: torch.Tensor, text: Embeddings, generators: list[torch.Generator]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Flow matching, at noise levels from a logit-normal distribution."""
        count, channels, height, width = latents.shape
        clean, device = (
            self.pipeline._pack_latents(latents.contiguous(), count, channels, height, width),
            latents.device,
        )
        levels = randn_tensor((count, 1, 1), generators, device).sigmoid()
        noise = randn_tensor(clean.shape, generators, device)
        predicted = model(
            hidden_states=torch.lerp(clean, noise, levels),
            timestep=levels.flatten(),
            guidance=clean.new_ones(count) if self.pipeline.transformer.config.guidance_embeds else None,
            pooled_projections=text["pooled_prompt_embeds"],
            encoder_hidden_states=text["prompt_embeds"],
            txt_ids=clean.new_zeros(text["prompt_embeds"].shape[1], 3),
            img_ids=self.pipeline._prepare_latent_image_ids(count, height // 2, width // 2, device, clean.dtype),
            return_dict=False,
        )[0]
        return predicted, noise - clean


FAMILIES: dict[str, type[StableDiffusion]] = {
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusionXL,
    "FluxPipeline": Flux,
}


def resolve(parameters: dict[str, Any]) -> dict[str, Any]:
    settings = LoraParameters(**parameters)
    return {"model": BaseModel.pin(settings.model, settings.revision), **FOLDER_RULES}


def prepare(url: str, parameters: dict[str, Any]) -> None:
    settings = LoraParameters(**parameters)
    ImageFiles.of(Job(url), settings).captions(settings.prompt)
    base = BaseModel.of(Job(url), settings.model, settings.revision)
    _family_of(base)
    base.download()


def train(run: Run, **parameters: Any) -> None:
    settings = LoraParameters(**parameters)
    files = ImageFiles.of(run.job, settings)
    if run.rank == 0:
        files.report(settings)
    captions = files.captions(settings.prompt)
    first_captions = list(dict.fromkeys(captions.values()))[:_DEFAULT_SAMPLES]
    prompts = settings.sample_prompts or first_captions
    base = BaseModel.of(run.job, settings.model, settings.revision)
    texts = _Texts(base, settings, run.device)
    texts.fill([(caption, False) for caption in captions.values()] + [(prompt, True) for prompt in prompts])
    tuning = _Tuning(base, settings, run.device, run.seed)
    run.metadata["lora"] = {
        "base": base.reference,
        "denoiser": tuning.family.denoiser,
        "config": _adapter_config(settings),
        "captions": first_captions,
    }

    def loss_of(model: torch.nn.Module, batch: dict[str, Any]) -> torch.Tensor:
        generators = sample_generators(batch)
        with torch.no_grad():
            latents = tuning.family.encode(batch["pixels"].to(run.device), generators)
        with autocast(settings, run.device):
            predicted, target = tuning.family.predict(model, latents, texts.get(batch["caption"]), generators)
        return mse_loss(predicted.float(), target)

    images = ImageFolder(files, settings, tuning.side, captions=captions)
    fit(run, settings, tuning.denoiser, images, loss_of, lambda: tuning.draw(texts, prompts))


def sample(url: str, parameters: dict[str, Any], device: str) -> list[str]:
    settings, weights = LoraParameters(**parameters), newest_weights(url)
    prompts = settings.sample_prompts or weights.metadata["lora"]["captions"]
    base = BaseModel.of(Job(url), settings.model, settings.revision)
    texts = _Texts(base, settings, torch.device(device))
    texts.fill([(prompt, True) for prompt in prompts])
    tuning = _Tuning(base, settings, torch.device(device), seed=0)
    entries = tuning.denoiser.state_dict()
    with torch.no_grad():
        for name, tensor in weights.tensors.items():
            entries[name].copy_(tensor)
        tuning.denoiser.to(device).eval()
        return publish_final_grid(url, tuning.draw(texts, prompts))


def _adapter_config(settings: LoraParameters) -> dict[str, Any]:
    return {
        "r": settings.rank,
        "lora_alpha": settings.alpha or settings.rank,
        "target_modules": settings.target_modules,
    }


def _family_of(base: BaseModel) -> type[StableDiffusion]:
    name = base.index["_class_name"]
    if name not in FAMILIES:
        raise BadInput(
            f"{base.source} is a {name}, and the lora recipe tunes {', '.join(FAMILIES)}. "
            "Use `recipe: diffusion` for a UNet on pixels, or a recipe of your own."
        )
    return FAMILIES[name]


class _Texts:
    """Text embeddings, cached on disk so that the text encoders are in memory only while some are missing."""

    def __init__(self, base: BaseModel, settings: LoraParameters, device: torch.device) -> None:
        self._base, self._device, self._dtype = base, device, DTYPES[settings.precision]
        # The cache is keyed by everything that affects the embeddings' low bits.
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
        conditions = [base.reference, settings.precision, device.type, hardware, torch.__version__]
        self._files = open_files(cached_assets_path("stepsafe", "embeddings") / json_digest(conditions))

    def fill(self, wanted: list[tuple[str, bool]]) -> None:
        """Encodes what is not cached. Each entry is a prompt, and whether its negative is needed too."""
        cached = self._files.list()
        missing = [each for each in dict.fromkeys(wanted) if self._name(*each) not in cached]
        if not missing:
            return
        logger.info("Encoding %d captions.", len(missing))
        kind = _family_of(self._base)
        family = kind(self._base.load(self._dtype, without=(kind.denoiser, "vae")).to(self._device))
        for prompt, guided in missing:
            with torch.no_grad():
                found = {name: value.contiguous() for name, value in family.embed(prompt, self._device, guided).items()}
            self._files.publish(self._name(prompt, guided), safetensors.torch.save(found))

    def get(self, prompts: list[str], guided: bool = False) -> Embeddings:
        each = [safetensors.torch.load(self._files.read(self._name(prompt, guided))) for prompt in prompts]
        return {name: torch.cat([found[name] for found in each]).to(self._device) for name in each[0]}

    @staticmethod
    def _name(prompt: str, guided: bool) -> str:
        return f"{json_digest([prompt, guided])}.safetensors"


class _Tuning:
    """The base model without its text encoders, with new adapters on its denoiser."""

    def __init__(self, base: BaseModel, settings: LoraParameters, device: torch.device, seed: int) -> None:
        self._settings, self._device = settings, device
        # Some VAEs overflow in half precision.
        pipeline = base.load({"default": DTYPES[settings.precision], "vae": torch.float32}, without=_TEXT_PARTS)
        pipeline.set_progress_bar_config(disable=True)
        pipeline.vae.requires_grad_(False).to(device)
        self.family = _family_of(base)(pipeline)
        self.side = settings.resolution or self.family.side
        if self.side % self.family.side_multiple:
            raise BadInput(f"This model needs a resolution that is a multiple of {self.family.side_multiple}.")
        self.denoiser = getattr(pipeline, self.family.denoiser).requires_grad_(False)
        names = [f".{name}" for name, _ in self.denoiser.named_modules()]
        for target in settings.target_modules:
            if not any(name.endswith(f".{target}") for name in names):
                raise BadInput(f'target_modules: no layer of {type(self.denoiser).__name__} is called "{target}".')
        with seeded(seed):
            self.denoiser.add_adapter(LoraConfig(**_adapter_config(settings), init_lora_weights="gaussian"))
        for parameter in self.denoiser.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def draw(self, texts: _Texts, prompts: list[str]) -> bytes:
        tiles = []
        for seed, prompt in enumerate(prompts):
            with autocast(self._settings, self._device):
                latents = self.family.pipeline(
                    **texts.get([prompt], guided=True),
                    height=self.side,
                    width=self.side,
                    num_inference_steps=self._settings.sample_steps,
                    generator=torch.Generator().manual_seed(seed),
                    output_type="latent",
                ).images
            tiles.append(self.family.decode(latents, self.side))
        return grid_png(tiles)
