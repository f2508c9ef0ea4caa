"""Where a diffusers model lies: in a folder or one file, behind a URL, or on the Hub at one commit."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.inputs.fetch import local_copy

CLASSIC_INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
_PROBE_SECONDS = 3
_DENOISERS = ("model.diffusion_model.", "double_blocks.", "transformer_blocks.")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    model: str
    """A local folder or file, or a hub id."""
    commit: str | None
    index: dict[str, Any]
    pins: dict[str, Any]
    """What it takes to find the same weights again."""
    trained_lora: str | None = None
    configs: str | None = None
    """For one file: the folder or hub id that has its configs and tokenizers, and any model that it lacks."""


def find_model(model: str, revision: str | None = None, modular: bool = False) -> ModelSource:
    """Turns a hub id, an absolute path or a URL into something that from_pretrained takes."""
    names = [MODULAR_INDEX, CLASSIC_INDEX] if modular else [CLASSIC_INDEX, MODULAR_INDEX]
    if is_single_file(model):
        if is_hub_id(model):
            raise BadInput(f"{model} does not exist. A relative path starts from the job file.")
        configs = _configs_of(file := Path(local_copy(model)))
        try:
            return ModelSource(str(file), None, find_model(configs).index, {}, configs=configs)
        except BadInput as error:
            raise BadInput(
                f"{model} holds no configs. Put them in the folder {file.with_suffix('')}. {error}"
            ) from None
    if is_hub_id(model):
        path = _hub_index(model, revision, names)
        return ModelSource(model, path.parent.name, _read_index(path), {"revision": path.parent.name})
    folder = Path(local_copy(model))
    for name in names:
        if (folder / name).is_file():
            return ModelSource(str(folder), None, _read_index(folder / name), {})
    raise BadInput(
        f"{model} has no {CLASSIC_INDEX}, so it is not a diffusers pipeline. Name the folder that save_pretrained "
        "wrote, or load the model in a function of your own: pipeline: file.py:function."
    )


def peek_at_model(model: str, revision: str | None, modular: bool = False) -> ModelSource | None:
    """Like `find_model`, for `plan`. None if that would download weights, or wait for the Hub."""
    if "://" in model:
        return None
    repository = _configs_of(Path(model)) if is_single_file(model) and os.path.isfile(model) else model
    if is_hub_id(repository) and not is_single_file(repository) and not _hub_serves(repository, revision):
        logger.warning('"%s" is not a folder, and the Hub did not serve it, so the model is not looked at.', repository)
        return None
    return find_model(model, revision, modular)


def is_single_file(model: str) -> bool:
    return model.lower().endswith(".safetensors")


def shapes_in(file: str | Path) -> dict[str, Any]:
    """A safetensors file's tensors, with no values."""
    import safetensors
    import torch

    try:
        with safetensors.safe_open(file, "pt") as opened:
            return {key: torch.empty(opened.get_slice(key).get_shape(), device="meta") for key in opened.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise BadInput(f"{file} is not a whole safetensors file ({error}). Download it again.") from None


def _configs_of(file: Path) -> str:
    """A folder beside it with its name, or else the repository that diffusers takes for such weights."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    shapes = shapes_in(file)
    if not any(key.startswith(_DENOISERS) and "lora" not in key for key in shapes):
        raise BadInput(
            f"{file} holds no whole denoiser of Stable Diffusion, SDXL or Flux. If it is a LoRA, give it as `lora`."
        )
    if (file.with_suffix("") / CLASSIC_INDEX).is_file():
        return str(file.with_suffix(""))
    return str(fetch_diffusers_config(shapes)["pretrained_model_name_or_path"])


def _hub_serves(model: str, revision: str | None) -> bool:
    """Whether `find_model` would find it at once. With no connection, that would first try again for a long while."""
    for name in (CLASSIC_INDEX, MODULAR_INDEX):
        try:
            if not _is_cached(model, name, revision):
                url = huggingface_hub.hf_hub_url(model, name, revision=revision)
                huggingface_hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)
            return True
        except hub_errors.RemoteEntryNotFoundError:
            continue
        except Exception:  # its HTTP client has errors of its own
            break
    return False


def is_hub_id(text: str) -> bool:
    return "://" not in text and not os.path.isabs(text)


def _hub_index(model: str, revision: str | None, names: list[str]) -> Path:
    for name in names:
        try:
            return Path(huggingface_hub.hf_hub_download(model, name, revision=revision))
        except hub_errors.RemoteEntryNotFoundError:
            continue
        except (hub_errors.HfHubHTTPError, OSError, ValueError) as error:
            if isinstance(error, hub_errors.LocalEntryNotFoundError) and _is_cached(model, names[-1], revision):
                continue
            raise hub_refusal(model, revision, error) from None
    raise BadInput(f"{model} has no {CLASSIC_INDEX}, so it is not a diffusers pipeline. Name one that is.")


def _is_cached(model: str, name: str, revision: str | None) -> bool:
    return isinstance(huggingface_hub.try_to_load_from_cache(model, name, revision=revision), str)


def hub_refusal(model: str, revision: str | None, error: Exception) -> BadInput:
    token = "set HF_TOKEN (for a deployment: `stepsafe deploy --secret HF_TOKEN=BLOCK`)"
    if isinstance(error, hub_errors.GatedRepoError):
        return BadInput(f"{model} is gated. Accept its licence at https://huggingface.co/{model}, then {token}.")
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return BadInput(f'{model} has no revision "{revision}". Name a branch, a tag or a commit.')
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        return BadInput(f'The model "{model}" is neither a folder nor on the Hub. Check its name; if private, {token}.')
    return BadInput(
        f'The model "{model}" is not a folder, is not in the local cache, and the Hub did not serve it. '
        f"Check its name and the connection; if it is private or gated, {token}."
    )


def _read_index(path: Path) -> dict[str, Any]:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        index = None
    if not isinstance(index, dict) or not isinstance(index.get("_class_name"), str):
        raise BadInput(f"{path} is damaged, or names no diffusers pipeline. Save or download the model again.")
    return index
