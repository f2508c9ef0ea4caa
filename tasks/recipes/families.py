"""What differs between the families of models that the `lora` recipe tunes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from diffusers import DDPMScheduler
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.utils.torch_utils import randn_tensor

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.recipes.fit import denoising_target, draw_timesteps

Embeddings = dict[str, torch.Tensor]
"""A prompt's embeddings, by the names of the pipeline's arguments."""


class StableDiffusion:
    denoiser = "unet"
    clip_encoders: tuple[str, ...] = ("text_encoder",)
    has_t5 = False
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
        """The pipeline draws only such sizes."""
        return max(8, self.grain)

    @property
    def grain(self) -> int:
        """The model trains on multiples of this."""
        return int(self.pipeline.vae_scale_factor)

    def embed(self, prompt: str | list[str], device: torch.device, guided: bool) -> Embeddings:
        found = self.pipeline.encode_prompt(
            prompt, device=device, num_images_per_prompt=1, do_classifier_free_guidance=guided
        )
        return {name: value for name, value in zip(self.embedding_names, found, strict=True) if value is not None}

    def embed_by_clip(self, prompts: list[str], device: torch.device, guided: bool) -> Embeddings:
        """The embeddings that change when the CLIP encoders are trained."""
        return self.embed(prompts, device, guided)

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        """The means and variances from which each use of a picture draws its latents."""
        moments: torch.Tensor = self.pipeline.vae.encode(pixels).latent_dist.parameters
        return moments

    def draw_latents(self, moments: torch.Tensor, generators: list[torch.Generator]) -> torch.Tensor:
        config = self.pipeline.vae.config
        latents: torch.Tensor = DiagonalGaussianDistribution(moments).sample(generators)
        return (latents - (config.shift_factor or 0.0)) * float(config.scaling_factor)

    def decode(self, latents: torch.Tensor, side: int) -> Any:
        vae = self.pipeline.vae
        latents = latents.to(vae.device).float() / vae.config.scaling_factor + (vae.config.shift_factor or 0.0)
        return self.pipeline.image_processor.postprocess(vae.decode(latents).sample)[0]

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
    clip_encoders = ("text_encoder", "text_encoder_2")
    embedding_names = (*StableDiffusion.embedding_names, "pooled_prompt_embeds", "negative_pooled_prompt_embeds")

    def _extra(self, latents: torch.Tensor, text: Embeddings) -> dict[str, Any]:
        """Each image is declared whole and at the training size, which is what the pipeline asks for by default."""
        size = [side * self.pipeline.vae_scale_factor for side in latents.shape[-2:]]
        sizes = latents.new_tensor([*size, 0, 0, *size]).repeat(len(latents), 1)
        return {"added_cond_kwargs": {"text_embeds": text["pooled_prompt_embeds"], "time_ids": sizes}}


class Flux(StableDiffusion):
    denoiser = "transformer"
    has_t5 = True

    @property
    def side(self) -> int:
        return int(self.pipeline.default_sample_size * self.pipeline.vae_scale_factor)

    @property
    def side_multiple(self) -> int:
        return self.grain

    @property
    def grain(self) -> int:
        return int(2 * self.pipeline.vae_scale_factor)

    def embed_by_clip(self, prompts: list[str], device: torch.device, guided: bool) -> Embeddings:
        return {"pooled_prompt_embeds": self.pipeline._get_clip_prompt_embeds(prompts, device=device)}

    def embed(self, prompt: str | list[str], device: torch.device, guided: bool) -> Embeddings:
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


def family_of(source: str, index: Mapping[str, Any]) -> type[StableDiffusion]:
    name = index["_class_name"]
    if name not in FAMILIES:
        raise BadInput(
            f"{source} is a {name}, and the lora recipe tunes {', '.join(FAMILIES)}. "
            "Use `recipe: diffusion` for a UNet on pixels, or a recipe of your own."
        )
    return FAMILIES[name]
