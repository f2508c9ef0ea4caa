"""The arguments of one batch's pipeline call."""

from __future__ import annotations

import difflib
import inspect
import io
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image, ImageOps

from stepsafe.storage.errors import BadInput, suggestion
from stepsafe.tasks import media
from stepsafe.tasks.generation.batches import PICTURES, Batch, pictures_of
from stepsafe.tasks.generation.items import Item
from stepsafe.tasks.inputs.fetch import read_file
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.specs.rows import is_input_file, is_text

LARGEST_INPUT = 1 << 30
_SETTING = re.compile(r"(^|_)((re)?scale|strength|height|width|fps)$|^(guidance|cfg|num_frames|frame_rate|clip_skip)$")
_ONE_PICTURE_EACH = re.compile(
    r"(StableDiffusion(XL|3)?|Flux)(ControlNet|Control)?(Img2Img|Inpaint|Fill|InstructPix2Pix)?Pipeline"
)


@dataclass(frozen=True)
class Parameters:
    """What a pipeline takes. A modular one ignores unknown arguments, so they have to be caught here."""

    owner: str
    defaults: dict[str, Any]
    required: frozenset[str]
    takes_any: bool = False

    @classmethod
    def of(cls, pipeline: Any) -> Parameters:
        """From a pipeline, or from the class of a classic one."""
        kind = pipeline if isinstance(pipeline, type) else type(pipeline)
        if hasattr(pipeline, "default_call_parameters"):
            defaults = {name: value for name, value in pipeline.default_call_parameters.items() if name}
            return cls(kind.__name__, defaults, frozenset())
        parameters = list(inspect.signature(kind.__call__).parameters.values())[1:]
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        required = frozenset(each.name for each in named if each.default is each.empty)
        # diffusers' own pipelines take **kwargs only to warn of old names, and drop the rest.
        takes_any = len(named) < len(parameters) and not kind.__call__.__module__.startswith("diffusers.")
        return cls(kind.__name__, {each.name: each.default for each in named}, required, takes_any)

    def check_names(self, given: Collection[str]) -> None:
        for name in [] if self.takes_any else sorted(set(given) - set(self.defaults)):
            if name == "prompt":
                raise BadInput(f"{self.owner} takes no prompts. Use count in their place, or another model.")
            hint = suggestion(name, self.defaults) or f" It takes: {', '.join(self.defaults)}."
            notes = " To keep a column of notes in a prompt file, start its heading with #."
            raise BadInput(f'{self.owner} has no argument "{name}".{hint}{notes}')

    def is_note(self, name: str) -> bool:
        """Whether a column only describes its prompt. To ignore a misspelt or unsupported argument would be wrong."""
        if self.takes_any or name in self.defaults or not may_be_note(name):
            return False
        # "prompt_id" is about the prompt, and no slip for "prompt" or "prompt_2".
        others = [known for known in self.defaults if not name.startswith(known.removesuffix("_2") + "_")]
        return not difflib.get_close_matches(name, others, cutoff=0.8)

    def check(self, given: Collection[str]) -> None:
        """`given` names every argument that the job or any of its rows sets."""
        self.check_names(given)
        missing = self.required - {*given, "generator", "batch_size"}
        if "prompt" in self.defaults and not any(name == "prompt" or is_input_file(name) for name in given):
            missing |= {"prompt"}
        for name in sorted(missing):
            where = "prompts in place of count" if name == "prompt" else "it under arguments"
            raise BadInput(f"{self.owner} needs {name}. Give {where}.")

    @property
    def makes_video(self) -> bool:
        return "num_frames" in self.defaults

    @property
    def default_steps(self) -> int | None:
        steps = self.defaults.get("num_inference_steps")
        return steps if isinstance(steps, int) else None


def may_be_note(name: str) -> bool:
    return not (is_text(name) or is_input_file(name) or _SETTING.search(name))


def calls_for(spec: GenerateJob, batch: Batch, pipeline: Any) -> list[tuple[list[Item], dict[str, Any]]]:
    """The items and arguments of each call. That is one, unless the pipeline would misread a list of their pictures."""
    parameters, pictures = Parameters.of(pipeline), list(map(pictures_of, batch.items))
    differing = [name for name in pictures[0] if any(each[name] != pictures[0][name] for each in pictures)]
    if differing and not _takes_a_picture_for_each_item(pipeline):
        return [([item], _arguments(spec, [item], parameters, {})) for item in batch.items]
    lists = {name: [each[name] for each in pictures] for name in pictures[0]} if differing else {}
    return [(batch.items, _arguments(spec, batch.items, parameters, lists))]


def _takes_a_picture_for_each_item(pipeline: Any) -> bool:
    """To other pipelines, a list may be several references for one item, or one picture for each ControlNet."""
    has_several = re.match("Multi|FluxMulti|SD3Multi", type(getattr(pipeline, "controlnet", None)).__name__)
    return not has_several and any(_ONE_PICTURE_EACH.fullmatch(kind.__name__) for kind in type(pipeline).__mro__)


def _arguments(
    spec: GenerateJob, items: list[Item], parameters: Parameters, pictures: Mapping[str, Any]
) -> dict[str, Any]:
    first, size = items[0], len(items)
    arguments = with_files_opened({**spec.arguments, **first.get("arguments", {}), **pictures})
    for name in arguments.keys() & PICTURES if pictures else ():
        if isinstance(arguments[name], Image.Image):  # the job's own, which not every pipeline would repeat
            arguments[name] = [arguments[name]] * size
    for name, value in arguments.items():
        if (is_text(name) and isinstance(value, str) and size > 1) or (name == "class_labels" and type(value) is int):
            arguments[name] = [value] * size
    each = {"generator": [torch.Generator("cpu").manual_seed(item["seed"]) for item in items]}
    each |= {
        name: [item[name] for item in items] for name in ("prompt", "negative_prompt") if first.get(name) is not None
    }
    if "generator" not in parameters.defaults and not parameters.takes_any:
        del each["generator"]
    # Some pipelines make one item at a time, and refuse lists.
    arguments |= {name: values[0] if size == 1 else values for name, values in each.items()}
    if "batch_size" in parameters.defaults and first["prompt"] is None:
        arguments["batch_size"] = size
    if steps := first.get("steps", spec.steps):
        arguments["num_inference_steps"] = steps
    return arguments


def with_files_opened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _opened(name, value) if is_input_file(name) else value for name, value in arguments.items()}


def _opened(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_opened(name, each) for each in value]
    if not isinstance(value, str):
        return value
    data = read_file(value, LARGEST_INPUT)
    is_video = value.lower().endswith((".mp4", ".mov", ".webm", ".mkv", ".avi")) or (
        name.endswith("video") and value.lower().endswith(".gif")
    )
    try:
        # An image comes out as diffusers' load_image would give it.
        return (
            media.decode_frames(data)
            if is_video
            else ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
        )
    except (OSError, ValueError, LookupError, SyntaxError, Image.DecompressionBombError):
        kind = "a video" if is_video else "an image"
        raise BadInput(
            f"{value}, given as {name}, is not {kind} that can be read. Save it as PNG, JPEG or mp4."
        ) from None
