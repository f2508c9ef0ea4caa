"""The keys of a generation job."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from stepsafe.storage.errors import BadInput, suggestion
from stepsafe.tasks.inputs.user_code import split_reference
from stepsafe.tasks.specs.base import (
    CheckpointSpec,
    Device,
    JobSpec,
    LivenessSpec,
    Names,
    Options,
    ResourcesSpec,
    Spec,
    absolute_location,
    as_keyword,
    as_list,
    job_folder,
    resolve_location,
)
from stepsafe.tasks.specs.grid import WEIGHTS, Cell, clean_grid
from stepsafe.tasks.specs.ids import Ids
from stepsafe.tasks.specs.quantization import Quantization
from stepsafe.tasks.specs.rows import LARGEST_SEED, MOST_ITEMS, clean_row, with_inputs_located

_DTYPES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
# These are not compared with the stored job's settings. vae_tiling and the items have checks of their own.
_NOT_DEFINING = {"kind", "name", "store", "retries", "budget", "checkpoint", "resources", "keep_steps"}
_NOT_DEFINING |= set(LivenessSpec.model_fields)
_NOT_DEFINING |= {
    "on_new_device",
    "denoisers",
    "vae_tiling",
    "count",
    "prompts",
    "repeat",
    "grid",
    "score",
    "on_change",
}


@functools.cache
def _names_in_diffusers() -> frozenset[str]:
    """Read from its source. `dir(diffusers)` would import torch, and add seconds to every start and restart."""
    found = importlib.util.find_spec("diffusers")
    assert found is not None
    return frozenset(re.findall(r'"([A-Z]\w+)"', Path(str(found.origin)).read_text(encoding="utf-8")))


def check_class_name(text: str, family: str) -> str:
    """Returns the name as diffusers spells it. `family` is "Pipeline" or "Scheduler"."""
    classes = (name for name in _names_in_diffusers() if family in name and not re.search("Mixin|Output|^Flax", name))
    known = {name.lower(): name for name in classes}
    name = text.strip().removeprefix("diffusers.")
    if name.lower() not in known:
        hint = suggestion(name, known.values()) or suggestion(name + family, known.values())
        raise ValueError(f'diffusers has no {family.lower()} "{name[:100]}".{hint}')
    return known[name.lower()]


def _dtype(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _dtype(each) for name, each in value.items()}
    name = str(value).strip().lower().removeprefix("torch.")
    if (name := _DTYPES.get(name, name)) not in ("auto", *_DTYPES.values()):
        raise ValueError(f'"{str(value)[:40]}" is not a dtype. Use auto, float32, float16 or bfloat16')
    return name


def _pipeline(text: str, info: ValidationInfo) -> str:
    if ":" not in text and not text.strip().endswith(".py"):
        return check_class_name(text, "Pipeline")
    return _function(text, info)


def _function(text: str, info: ValidationInfo) -> str:
    try:
        split_reference(text.strip())
    except BadInput as error:
        raise ValueError(str(error)) from None
    return resolve_location(text, info)


def _devices(value: Any) -> Any:
    if isinstance(value, int) and not isinstance(value, bool) and 0 < value <= 64:
        return [f"cuda:{index}" for index in range(value)]
    if isinstance(value, list) and value:
        return [f"cuda:{each}" if isinstance(each, int) else each for each in value]
    if value is None or as_keyword(value) == "all":
        return as_keyword(value)
    raise ValueError("write all, a number of GPUs, or a list such as [cuda:0, cuda:2]")


Source = Annotated[str, Field(min_length=1), AfterValidator(resolve_location)]


class Lora(Spec):
    source: Source = Field(description="A hub id, a folder, a file, a URL, or a training job (JOB or JOB@STEP).")
    weight_name: str | None = Field(None, description="The file to load, where the source holds several.")
    revision: str | None = Field(None, description="The branch, tag or commit of a hub id.")
    scale: float = Field(1.0, description="How strongly it applies.")


def _loras(value: Any) -> list[Any]:
    return [{"source": each} if isinstance(each, str) else each for each in as_list(value)]


def _weights(name: str, value: Any, info: ValidationInfo) -> Any:
    """A grid's value for `model` or `lora`, in its shortest spelling."""
    if name == "model":
        if not isinstance(value, str):
            raise ValueError("each model is a hub id, a folder, a URL or a training job")
        return resolve_location(value, info)
    loras = [
        Lora.model_validate(each, context=info.context).model_dump(exclude_defaults=True) for each in _loras(value)
    ]
    short = [lora["source"] if len(lora) == 1 else lora for lora in loras]
    return short[0] if len(short) == 1 else short or None


class Output(Spec):
    format: Annotated[
        Literal["png", "jpeg", "webp"],
        BeforeValidator(lambda name: "jpeg" if as_keyword(name) == "jpg" else as_keyword(name)),
    ] = Field(default="png", description="png, jpeg or webp.")
    quality: int = Field(default=90, ge=1, le=100, description="For jpeg and webp, from 1 to 100.")


class GenerateCheckpoints(CheckpointSpec):
    """How often to save. With no interval given, the newest step is saved whenever the last save has landed."""


class GenerateResources(ResourcesSpec):
    devices: Annotated[Literal["all"] | list[Device] | None, BeforeValidator(_devices)] = Field(
        default=None,
        description="Run one process on each of these: all, a number of GPUs, or a list such as [cuda:0, cuda:2].",
    )
    workers: int = Field(default=1, gt=0, le=200, description="Split a deployed job over this many flow runs.")
    offload: Annotated[Literal["model", "group", "sequential"] | None, BeforeValidator(as_keyword)] = Field(
        default=None, description="Keep weights in main memory until needed. model is fastest; sequential saves most."
    )

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> Self:
        if self.devices is not None and self.device != "auto":
            raise ValueError("give device or devices, not both")
        return self


class GenerateJob(JobSpec):
    """Generate images, video or audio with a diffusers pipeline, and resume in mid-denoising."""

    first_keys = ("name", "prompts", "model", "count", "steps", "seed", "arguments", "lora", "batch_size")

    kind: Literal["generate"] = Field("generate", description="The kind of job.")
    model: Source | None = Field(
        None, description="A hub id, a folder, a .safetensors file, a URL, or a training job (JOB or JOB@STEP)."
    )
    revision: str | None = Field(None, description="The branch, tag or commit of a hub model. Pinned when first run.")
    variant: str | None = Field(None, description="Which weight files to load, such as fp16.")
    pipeline: Annotated[str, AfterValidator(_pipeline)] | None = Field(
        None, description="A diffusers pipeline class, or file.py:function to build one. Default: the model's own."
    )
    scheduler: Annotated[str, AfterValidator(lambda name: check_class_name(name, "Scheduler"))] | None = Field(
        None, description="A diffusers scheduler class, built from the config of the model's own."
    )
    scheduler_arguments: Options = Field(default_factory=dict, description="Changes to the scheduler's config.")
    steps: int | None = Field(None, gt=0, description="Denoising steps. Default: the pipeline's.")
    seed: int = Field(0, ge=0, le=LARGEST_SEED, description="Item i uses seed + i, unless its row gives a seed.")
    count: int | None = Field(None, gt=0, le=MOST_ITEMS, description="How many items to make, without prompts.")
    prompts: list[str | dict[str, Any]] | str | None = Field(
        None, description="A list of prompts or rows, or a .txt, .csv, .tsv, .json, .jsonl or .parquet file."
    )
    repeat: int = Field(1, gt=0, le=MOST_ITEMS, description="Items for each row, with different seeds.")
    grid: dict[str, list[Any]] = Field(
        default_factory=dict, description="Make each row with each combination: {guidance_scale: [3, 7], lora: [...]}."
    )
    output: Output = Field(default_factory=Output, description="How pictures are saved.")
    score: Annotated[str, AfterValidator(_function)] | None = Field(
        None, description="file.py:function. It gets each output and its row, and returns {name: number}."
    )
    on_change: Annotated[Literal["refuse", "update"], BeforeValidator(as_keyword)] = Field(
        "refuse", description="For rows that were changed or dropped after they began: refuse, or update the outputs."
    )
    batch_size: int = Field(1, gt=0, description="Items in one pipeline call. It changes low bits, so it is fixed.")
    arguments: Options = Field(
        default_factory=dict, description="Passed to the pipeline: guidance_scale, height, image (a path or URL), ..."
    )
    dtype: Annotated[str | dict[str, str], BeforeValidator(_dtype)] = Field(
        "auto", description="auto, float32, float16, bfloat16, or one by component: {default: bfloat16, vae: float32}."
    )
    lora: list[Lora] = Field(default_factory=list, description="LoRA weights: one source, or a list.")
    quantization: Quantization | None = Field(None, description="Quantize models as they load.")
    vae_tiling: bool = Field(False, description="Decode in tiles, to save memory.")
    fps: float | None = Field(None, ge=0.1, le=1000, description="A video's frame rate. Default: the model's, or 16.")
    denoisers: Names = Field(default_factory=list, description="Models with unusual names that run at every step.")
    keep_steps: bool = Field(False, description="Keep every step's latents once a batch has finished.")
    on_new_device: Annotated[Literal["continue", "redo"], BeforeValidator(as_keyword)] = Field(
        "continue", description="For a batch begun on other hardware or libraries: go on inexactly, or start it again."
    )
    checkpoint: GenerateCheckpoints = Field(default_factory=GenerateCheckpoints, description="How often to save.")
    resources: GenerateResources = Field(default_factory=GenerateResources, description="Where the work runs.")

    @field_validator("lora", mode="before")
    @classmethod
    def _lora_shorthand(cls, value: Any) -> Any:
        return _loras(value)

    @field_validator("output", mode="before")
    @classmethod
    def _output_shorthand(cls, value: Any) -> Any:
        return {"format": value} if isinstance(value, str) else value

    @field_validator("grid", mode="before")
    @classmethod
    def _check_grid(cls, value: Any, info: ValidationInfo) -> Any:
        return clean_grid(value, job_folder(info), functools.partial(_weights, info=info))

    @field_validator("arguments")
    @classmethod
    def _check_arguments(cls, value: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        return with_inputs_located(value, job_folder(info))

    @field_validator("prompts", mode="before")
    @classmethod
    def _check_prompts(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str):
            if not re.search(r"\.(txt|csv|tsv|json|jsonl|ndjson|parquet)$", value.strip(), re.IGNORECASE):
                raise ValueError(
                    "name a .txt, .csv, .tsv, .json, .jsonl or .parquet file, or give a list: [a fox in snow]"
                )
            return absolute_location(value, job_folder(info))
        if value is not None and not (isinstance(value, list) and value):
            raise ValueError("give a list with at least one prompt, or the name of a file")
        ids = Ids("entry")
        return value and [_inline_row(number, row, job_folder(info), ids) for number, row in enumerate(value, 1)]

    @model_validator(mode="before")
    @classmethod
    def _first_model_of_the_grid(cls, fields: Any) -> Any:
        grid = fields.get("grid") if isinstance(fields, dict) else None
        models = as_list(grid.get("model")) if isinstance(grid, dict) else []
        return {**fields, "model": models[0]} if models and not fields.get("model") else fields

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.model is None and not self.builder:
            raise ValueError("model is missing. Name a hub id or a folder, or give pipeline: file.py:function")
        if self.builder and (self.revision or self.variant or self.quantization):
            raise ValueError("revision, variant and quantization are up to the function that builds the pipeline")
        if (self.count is None) == (self.prompts is None):
            raise ValueError("give either prompts or count. For many items of one prompt: count and arguments.prompt")
        return self

    @property
    def builder(self) -> str | None:
        """The user's function, if one builds the pipeline."""
        return self.pipeline if self.pipeline and ":" in self.pipeline else None

    @property
    def every_lora(self) -> list[Lora]:
        """The job's, and those of its grid."""
        return self.with_weights_of(
            {"lora": [each for value in self.grid.get("lora", ()) for each in as_list(value)]}
        ).lora

    def with_weights_of(self, cell: Cell) -> Self:
        """The job that loads what this cell of its grid needs. A cell's LoRAs come on top of the job's."""
        model, loras = map(cell.get, WEIGHTS)
        added = [Lora.model_construct(**each) for each in _loras(loras)]
        return self.model_copy(update={"model": model or self.model, "lora": [*self.lora, *added]})

    def definition(self) -> dict[str, Any]:
        """Leaves out the items, and the folder of the builder's file, since a worker has its copy in another."""
        # Release 0.1 had no `output`.
        defining = self.model_dump(
            mode="json", exclude=_NOT_DEFINING | ({"output"} if self.output.format == "png" else set())
        )
        return {**defining, "pipeline": self.pipeline and os.path.basename(self.pipeline)}


def _inline_row(number: int, row: Any, folder: str, ids: Ids) -> Any:
    try:
        cleaned = clean_row(row if isinstance(row, dict) else {"prompt": row}, folder)
        ids.add(cleaned, number)
    except ValueError as error:
        raise ValueError(f"entry {number}: {error}") from None
    return cleaned["prompt"] if list(cleaned) == ["prompt"] else cleaned
