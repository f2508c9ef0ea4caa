"""The `lora` recipe: low-rank adapters for Stable Diffusion, SDXL or Flux. Only the adapters are stored."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch.nn.functional import mse_loss

from stepsafe.storage.job import Job
from stepsafe.tasks.recipes.base_model import BaseModel
from stepsafe.tasks.recipes.families import family_of
from stepsafe.tasks.recipes.fit import fit, publish_final_grid, sample_generators
from stepsafe.tasks.recipes.images import FOLDER_RULES, ImageFiles
from stepsafe.tasks.recipes.optimizers import check_optimizer
from stepsafe.tasks.recipes.outline import outline, side_of
from stepsafe.tasks.recipes.samples import ImageFolder, buckets_of, repeats_by_name
from stepsafe.tasks.recipes.tuning import Captions, Tuning, adapter_configs, cache_latents
from stepsafe.tasks.specs.quantization import quantization_config
from stepsafe.tasks.specs.train import LoraParameters
from stepsafe.tasks.training.run import Run
from stepsafe.tasks.transfer.weights import newest_weights

logger = logging.getLogger(__name__)

_DEFAULT_SAMPLES = 4


def resolve(parameters: dict[str, Any]) -> dict[str, Any]:
    settings = LoraParameters(**parameters)
    return {"model": BaseModel.pin(settings.model, settings.revision), **FOLDER_RULES}


def prepare(url: str, parameters: dict[str, Any]) -> None:
    settings = LoraParameters(**parameters)
    (files := ImageFiles.of(Job(url), settings)).captions(settings.prompt)
    repeats_by_name(files, settings.repeats)
    check_optimizer(settings)
    base = BaseModel.of(Job(url), settings.model, settings.revision)
    family_of(base.source, base.index)
    quantization_config(settings.quantization, base.index)
    base.download()


def train(run: Run, **parameters: Any) -> None:
    settings = LoraParameters(**parameters)
    files = ImageFiles.of(run.job, settings)
    if run.rank == 0:
        files.report(settings)
    base, captions = BaseModel.of(run.job, settings.model, settings.revision), files.captions(settings.prompt)
    images = _samples(base, files, settings, captions)
    first_captions = list(dict.fromkeys(captions.values()))[:_DEFAULT_SAMPLES]
    prompts = settings.sample_prompts or first_captions
    trained_on = [*captions.values(), *[""] * bool(settings.caption_dropout)]
    encoded = Captions(base, settings, run.device)
    wanted = [(caption, False) for caption in trained_on] + [(prompt, True) for prompt in prompts]
    encoded.fill(wanted, run.job.url, run.rank, run.world_size)
    if settings.cache_latents:
        cache_latents(run, base, images, settings)
    tuning = Tuning(base, settings, encoded, run.device, run.seed)
    (denoiser, config), *encoders = adapter_configs(settings, type(tuning.family)).items()
    run.metadata["lora"] = {"base": base.reference, "denoiser": denoiser, "config": config, "captions": first_captions}
    if tuning.model is not tuning.denoiser:
        run.metadata["lora"] |= {"text_encoders": dict(encoders)}

    def loss_of(model: torch.nn.Module, batch: dict[str, Any]) -> torch.Tensor:
        predicted, target = tuning.predict(model, batch, sample_generators(batch))
        return mse_loss(predicted.float(), target)

    fit(run, settings, tuning.model, images, loss_of, lambda: tuning.draw(prompts), _text_encoder_rate(settings))


def sample(url: str, parameters: dict[str, Any], device: str) -> list[str]:
    settings, weights = LoraParameters(**parameters), newest_weights(url)
    prompts = settings.sample_prompts or weights.metadata["lora"]["captions"]
    base = BaseModel.of(Job(url), settings.model, settings.revision)
    encoded = Captions(base, settings, torch.device(device))
    encoded.fill([(prompt, True) for prompt in prompts], url)
    tuning = Tuning(base, settings, encoded, torch.device(device), seed=0)
    entries = tuning.model.state_dict()
    with torch.no_grad():
        for name, tensor in weights.tensors.items():
            entries[name].copy_(tensor)
        tuning.model.to(device).eval()
        return publish_final_grid(url, tuning.draw(prompts))


def _samples(base: BaseModel, files: ImageFiles, settings: LoraParameters, captions: dict[str, str]) -> ImageFolder:
    side = side_of(family := outline(base.found), settings)
    buckets = buckets_of(files, side, family.grain) if settings.buckets else None
    return ImageFolder(
        files, settings, side, captions=captions, caption_dropout=settings.caption_dropout, buckets=buckets
    )


def _text_encoder_rate(settings: LoraParameters) -> float | None:
    rate = settings.text_encoder_learning_rate
    if settings.optimizer == "prodigy" and rate not in (None, settings.learning_rate):
        logger.warning("prodigy finds one rate for all weights, so the text encoders get learning_rate too.")
        return settings.learning_rate
    return rate
