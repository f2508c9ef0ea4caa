"""The `diffusion` recipe: an unconditional or class-conditional UNet on pixels, new or fine-tuned."""

from __future__ import annotations

import inspect
import json
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import ConsistencyModelPipeline, DDIMScheduler, DDPMScheduler, UNet2DModel
from diffusers.utils.torch_utils import randn_tensor
from torch.nn.functional import mse_loss

from stepsafe.storage.errors import BadInput, suggestion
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
from stepsafe.tasks.recipes.images import FOLDER_RULES, MODES, ImageFiles
from stepsafe.tasks.recipes.optimizers import check_optimizer
from stepsafe.tasks.recipes.samples import ImageFolder
from stepsafe.tasks.specs.train import DiffusionParameters
from stepsafe.tasks.training.run import Run
from stepsafe.tasks.transfer.export import unet_from
from stepsafe.tasks.transfer.weights import newest_weights

_NEW_UNET = {"sample_size": 64, "block_out_channels": [128, 256, 256, 256]}
_SAMPLES_AT_ONCE = 32


def resolve(parameters: dict[str, Any]) -> dict[str, Any]:
    settings = DiffusionParameters(**parameters)
    resolved: dict[str, Any] = {"model": BaseModel.pin(settings.model, settings.revision)} if settings.model else {}
    return (
        FOLDER_RULES
        | resolved
        | ({"classes": ImageFiles(settings.data).classes()} if settings.class_conditional else {})
    )


def prepare(url: str, parameters: dict[str, Any]) -> None:
    settings = DiffusionParameters(**parameters)
    ImageFiles.of(Job(url), settings)
    check_optimizer(settings)
    if settings.model:
        BaseModel.of(Job(url), settings.model, settings.revision).download()


def train(run: Run, **parameters: Any) -> None:
    settings = DiffusionParameters(**parameters)
    files = ImageFiles.of(run.job, settings)
    if run.rank == 0:
        files.report(settings)
    classes = (run.job.require().resolved.get("classes") or files.classes()) if settings.class_conditional else []
    with seeded(run.seed):
        unet, scheduler = _build(run.job, settings, len(classes))
    images = ImageFolder(files, settings, unet.config.sample_size, unet.config.in_channels, classes)
    run.metadata["pipeline"] = {"unet": _config_of(unet), "scheduler": _config_of(scheduler), "classes": classes}

    def loss_of(model: torch.nn.Module, batch: dict[str, Any]) -> torch.Tensor:
        clean, generators = batch["picture"].to(run.device), sample_generators(batch)
        labels = batch["label"].to(run.device) if classes else None
        timesteps = draw_timesteps(generators, scheduler.config.num_train_timesteps).to(run.device)
        noise = randn_tensor(clean.shape, generators, run.device)
        with autocast(settings, run.device):
            predicted = model(scheduler.add_noise(clean, noise, timesteps), timesteps, labels, return_dict=False)[0]
        return mse_loss(predicted.float(), denoising_target(scheduler, clean, noise, timesteps))

    fit(run, settings, unet, images, loss_of, lambda: _draw(unet, scheduler.config, classes, settings))


def sample(url: str, parameters: dict[str, Any], device: str) -> list[str]:
    weights = newest_weights(url)
    described = weights.metadata["pipeline"]
    unet = unet_from(described["unet"], weights.tensors).to(device)
    grid = _draw(unet, described["scheduler"], described["classes"], DiffusionParameters(**parameters))
    return publish_final_grid(url, grid)


def _build(job: Job, settings: DiffusionParameters, classes: int) -> tuple[Any, Any]:
    scheduler_config: dict[str, Any] = {}
    if settings.model is None:
        unet = _construct(UNet2DModel, "unet", _new_unet(settings.unet) | {"num_class_embeds": classes or None})
    else:
        pipeline = BaseModel.of(job, settings.model, settings.revision).load(torch.float32)
        unet = getattr(pipeline, "unet", None)
        if not isinstance(unet, UNet2DModel) or pipeline.components.keys() - {"unet", "scheduler"}:
            raise BadInput(
                f"{settings.model} is a {type(pipeline).__name__}, and the diffusion recipe trains a UNet2DModel on "
                "pixels. For Stable Diffusion, SDXL or Flux, use `recipe: lora`."
            )
        scheduler_config = _config_of(DDPMScheduler.from_config(pipeline.scheduler.config))
        _fit_classes(unet, classes, settings.model)
    unet.register_to_config(sample_size=settings.resolution or unet.config.sample_size)
    _check_shape(unet.config)
    scheduler = _construct(DDPMScheduler, "noise_scheduler", scheduler_config | settings.noise_scheduler)
    if scheduler.config.prediction_type not in ("epsilon", "v_prediction", "sample"):
        raise BadInput("parameters.noise_scheduler.prediction_type must be epsilon, v_prediction or sample.")
    return unet, scheduler


def _new_unet(given: dict[str, Any]) -> dict[str, Any]:
    """By default there is attention at the two lowest resolutions, and as many channels go out as in."""
    config = _NEW_UNET | given
    widths = config["block_out_channels"]
    levels = len(widths) if isinstance(widths, list) else 0
    attends = ["Attn" if level >= max(1, levels - 2) else "" for level in range(levels)]
    return {
        "down_block_types": [f"{prefix}DownBlock2D" for prefix in attends],
        "up_block_types": [f"{prefix}UpBlock2D" for prefix in reversed(attends)],
        "out_channels": config.get("in_channels", 3),
    } | config


def _construct(kind: Any, section: str, arguments: dict[str, Any]) -> Any:
    known = inspect.signature(kind.__init__).parameters
    for name in arguments:
        if name not in known:
            raise BadInput(f'parameters.{section}: {kind.__name__} has no argument "{name}".{suggestion(name, known)}')
    try:
        return kind(**arguments)
    except (ValueError, TypeError, NotImplementedError, RuntimeError, IndexError) as error:
        raise BadInput(f"parameters.{section} does not describe a {kind.__name__}: {error}") from None


def _fit_classes(unet: Any, classes: int, name: str) -> None:
    places = unet.config.num_class_embeds or 0
    if classes and not places:
        # Zeros, so that the model starts out drawing what it drew before.
        width = unet.time_embedding.linear_2.out_features
        unet.class_embedding = torch.nn.Embedding.from_pretrained(torch.zeros(classes, width), freeze=False)
        unet.register_to_config(num_class_embeds=classes)
    elif places and not 0 < classes <= places:
        raise BadInput(f"{name} knows {places} classes. Set class_conditional: true, with up to {places} subfolders.")


def _check_shape(config: Any) -> None:
    multiple = 2 ** (len(config.block_out_channels) - 1)
    if not isinstance(config.sample_size, int) or config.sample_size % multiple:
        raise BadInput(f"This UNet needs a resolution that is a multiple of {multiple}, not {config.sample_size}.")
    if config.in_channels not in MODES or config.out_channels != config.in_channels:
        raise BadInput("The UNet needs 1 (grey), 3 (RGB) or 4 (RGBA) in_channels, and as many out_channels.")


def _config_of(component: Any) -> dict[str, Any]:
    known = inspect.signature(type(component).__init__).parameters
    return {key: value for key, value in json.loads(component.to_json_string()).items() if key in known}


def _draw(unet: Any, scheduler_config: Any, classes: Sequence[str], settings: DiffusionParameters) -> bytes:
    """DDIM from fixed noise, so that grids of different steps can be compared. Each column is a class."""
    pipeline = ConsistencyModelPipeline(unet, DDIMScheduler.from_config(scheduler_config))
    pipeline.set_progress_bar_config(disable=True)
    tiles = []
    for start in range(0, settings.sample_count, _SAMPLES_AT_ONCE):
        items = range(start, min(settings.sample_count, start + _SAMPLES_AT_ONCE))
        tiles += pipeline(
            batch_size=len(items),
            class_labels=[item % len(classes) for item in items] if classes else None,
            num_inference_steps=min(settings.sample_steps, pipeline.scheduler.config.num_train_timesteps),
            generator=[torch.Generator().manual_seed(item) for item in items],
        ).images
    return grid_png(tiles, columns=len(classes) if 2 < len(classes) <= 16 else None)
