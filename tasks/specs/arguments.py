"""What a job may pass to its pipeline."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from stepsafe.tasks.specs.values import absolute_location, refuse_credentials

_ONE_OUTPUT_EACH = "each item makes one output. Repeat the prompt, or raise count"
_RESERVED = {
    "generator": "the job makes one for each item, from its seed",
    "seed": "write seed at the top of the job file",
    "num_inference_steps": "write steps at the top of the job file",
    "batch_size": "write batch_size at the top of the job file",
    "num_images_per_prompt": _ONE_OUTPUT_EACH,
    "num_videos_per_prompt": _ONE_OUTPUT_EACH,
    "num_waveforms_per_prompt": _ONE_OUTPUT_EACH,
    **dict.fromkeys(["output", "output_type", "return_dict"], "the job writes PNG, mp4 or wav files"),
}


def is_text(name: str) -> bool:
    """Pipelines take one of these for each item of a batch."""
    return re.fullmatch(r"(negative_)?prompt(_\d)?", name) is not None


def is_number(name: str) -> bool:
    return re.search(r"(^|_)((re)?scale(_\d)?|strength|height|width|eta|fps|rate|length)$|^num_", name) is not None


def is_input_file(name: str) -> bool:
    return re.search(r"(^|_)(image|images|mask|video)$", name) is not None


def with_inputs_located(arguments: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """Raises ValueError for an argument that the job sets itself. `folder` may be a URL."""
    for name in arguments.keys() & _RESERVED.keys():
        raise ValueError(f"{name} cannot be passed to the pipeline: {_RESERVED[name]}")
    for name, value in arguments.items():
        if name in ("prompt", "negative_prompt") and not isinstance(value, str | None):
            raise ValueError(f"{name} must be one text here. Give each item its own under prompts")
    return {name: _located(value, folder) if is_input_file(name) else value for name, value in arguments.items()}


def _located(value: Any, folder: str) -> Any:
    if isinstance(value, list):
        return [_located(each, folder) for each in value]
    if not isinstance(value, str):
        return value
    if "://" in folder and "://" not in value and not value.startswith(("/", "~")):
        return refuse_credentials(f"{folder}/{value.strip().removeprefix('./')}")
    return absolute_location(value, folder)
