"""A built-in recipe's weights in the form that diffusers loads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

LORA_FILE = "pytorch_lora_weights.safetensors"


def unet_from(config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Any:
    from diffusers import UNet2DModel

    with torch.device("meta"):
        unet = UNet2DModel(**config)
    unet.load_state_dict(tensors, assign=True)
    return unet.eval()


def write_pipeline(folder: Path, described: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """ConsistencyModelPipeline is the one in diffusers that hands class labels to a UNet2DModel, with any scheduler."""
    from diffusers import ConsistencyModelPipeline, DDIMScheduler, DDPMPipeline, DDPMScheduler

    unet, scheduler = unet_from(described["unet"], tensors), DDPMScheduler(**described["scheduler"])
    if described["classes"]:
        ConsistencyModelPipeline(unet, DDIMScheduler.from_config(scheduler.config)).save_pretrained(folder)
        (folder / "classes.json").write_text(json.dumps(described["classes"], indent=2) + "\n")
    else:
        DDPMPipeline(unet, scheduler).save_pretrained(folder)


def lora_tensors(described: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    adapters = {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
    return {f"{described['denoiser']}.{name.replace('.default.', '.')}": tensor for name, tensor in adapters.items()}


def lora_header(described: dict[str, Any]) -> dict[str, str]:
    """`load_lora_weights` reads the rank and alpha here. Without them it would take alpha to be the rank."""
    config = {f"{described['denoiser']}.{key}": value for key, value in described["config"].items()}
    return {"lora_adapter_metadata": json.dumps(config, sort_keys=True), "base_model": json.dumps(described["base"])}
