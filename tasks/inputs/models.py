"""Where a diffusers model lies: in a folder, behind a URL, or on the Hub at one commit."""

from __future__ import annotations

import json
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


@dataclass(frozen=True)
class ModelSource:
    model: str
    """A local folder or a hub id."""
    commit: str | None
    index: dict[str, Any]
    pins: dict[str, Any]
    """What it takes to find the same weights again."""
    trained_lora: str | None = None


def find_model(model: str, revision: str | None = None, modular: bool = False) -> ModelSource:
    """Turns a hub id, an absolute path or a URL into something that from_pretrained takes."""
    names = [MODULAR_INDEX, CLASSIC_INDEX] if modular else [CLASSIC_INDEX, MODULAR_INDEX]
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


def hub_serves(model: str, revision: str | None) -> bool:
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
