"""What differs between the pipelines that the `lora` recipe tunes: their text embeddings, objective and latents."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from diffusers import DDPMScheduler
from diffusers.utils.torch_utils import randn_tensor

from stepsafe.tasks.recipes.fit import denoising_target, draw_timesteps

Embeddings = dict[str, torch.Tensor]
"""By the names under which the pipeline takes them."""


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
        """The model's answer to noised latents, and the right answer."""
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
