"""A LoRA's tensors under the names that diffusers reads, or under those of kohya's scripts."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from stepsafe.tasks.transfer.weights import Tensors, Weights

_SUFFIXES = {"lora_A.weight": "lora_down.weight", "lora_B.weight": "lora_up.weight"}


def for_diffusers(weights: Weights) -> tuple[Weights, dict[str, str]]:
    """Returns the header too. Without it, `load_lora_weights` would take alpha to be the rank."""
    described = weights.metadata["lora"]
    prefix = "" if "text_encoders" in described else f"{described['denoiser']}."
    tensors = {
        # Some releases of transformers leave this level out of CLIP's names, and other tools expect it.
        re.sub(r"^(text_encoder\w*\.)(?=encoder)", r"\1text_model.", prefix + name.replace(".default.", ".")): tensor
        for name, tensor in weights.tensors.items()
        if ".lora_" in name
    }
    config = {f"{model}.{key}": value for model, each in _configs(described).items() for key, value in each.items()}
    header = {"lora_adapter_metadata": json.dumps(config, sort_keys=True), "base_model": json.dumps(described["base"])}
    return replace(weights, tensors=tensors), header


def for_kohya(weights: Weights) -> tuple[Weights, dict[str, str]]:
    described, (adapters, header) = weights.metadata["lora"], for_diffusers(weights)
    is_first_of_two = "text_encoder_2" in _configs(described) or described["denoiser"] == "transformer"
    owners = {"text_encoder": "te1" if is_first_of_two else "te", "text_encoder_2": "te2"}
    tensors, alphas, config = {}, {}, described["config"]
    for name, tensor in adapters.tensors.items():
        model, *layer, half, last = name.split(".")
        stem = "_".join(["lora", owners.get(model, model), *layer])
        tensors[f"{stem}.{_SUFFIXES[f'{half}.{last}']}"] = tensor
        alphas[f"{stem}.alpha"] = torch.tensor(float(config["lora_alpha"]))

    def read(_wanted: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        yield from weights.read(tensors)
        yield from alphas.items()

    network = {"module": "networks.lora", "dim": config["r"], "alpha": config["lora_alpha"]}
    header = {"base_model": header["base_model"]} | {f"ss_network_{key}": str(value) for key, value in network.items()}
    return replace(adapters, tensors=tensors | alphas, read=read), header


def _configs(described: Mapping[str, Any]) -> dict[str, Any]:
    return {described["denoiser"]: described["config"], **described.get("text_encoders", {})}
