"""The keys of a training job, and the parameters of each built-in recipe."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, ValidationInfo, field_validator, model_validator

from stepsafe.storage.errors import BadInput, suggestion
from stepsafe.storage.format.retention import Retention
from stepsafe.tasks.inputs.fetch import refuse_credentials
from stepsafe.tasks.inputs.user_code import split_reference
from stepsafe.tasks.options import Saving
from stepsafe.tasks.specs.base import (
    CheckpointSpec,
    Duration,
    JobSpec,
    Location,
    Options,
    ResourcesSpec,
    Spec,
    as_keyword,
    as_list,
    resolve_location,
)
from stepsafe.tasks.specs.quantization import Quantization

Model = Annotated[str, AfterValidator(resolve_location)]
Trackers = Annotated[
    list[Annotated[Literal["tensorboard", "wandb"], BeforeValidator(as_keyword)]], BeforeValidator(as_list)
]

MOST_REPEATS = 1000
OPTIMIZERS = {
    "adamw": "torch.optim:AdamW",
    "adafactor": "transformers.optimization:Adafactor",
    "adamw8bit": "bitsandbytes.optim:AdamW8bit",
    "prodigy": "prodigyopt:Prodigy",
}

_FREE_IN_USERS_RECIPES = ("total_steps", "workers")
# Release 0.1 stored its jobs without these keys, so they count only where they are set.
_LATER_PARAMETERS = {"repeats", "buckets", "cache_latents", "optimizer", "optimizer_arguments"}
_LATER_PARAMETERS |= {"text_encoder_learning_rate", "caption_dropout", "quantization"}


def _optimizer(text: str) -> str:
    if (name := re.sub(r"[\s_-]", "", text.lower())) in OPTIMIZERS:
        return name
    if not re.fullmatch(r"[\w.]+(?<!\.py):\w+", text.strip()):
        hint = suggestion(name, OPTIMIZERS)
        raise ValueError(f'"{text[:100]}" is none of {", ".join(OPTIMIZERS)}, nor package.module:Class.{hint}')
    return text.strip()


class RecipeParameters(Spec):
    first_keys = ("data", "total_steps", "learning_rate", "batch_size", "resolution")

    data: Location = Field(description="A folder of images, or a .zip of one: a path or any fsspec URL.")
    revision: str | None = Field(None, description="The branch, tag or commit of a model on the Hub.")
    resolution: int | None = Field(
        None, gt=0, description="Images are scaled and cropped to a square of this side. Default: the model's own."
    )
    random_crop: bool = Field(False, description="Crop at a random place rather than in the centre.")
    random_flip: bool = Field(False, description="Mirror half of the images.")
    repeats: Literal["folder_names"] | dict[str, Annotated[int, Field(ge=0, le=MOST_REPEATS)]] | None = Field(
        None, description="How often an epoch uses a folder's images: {folder: n}, or folder_names to read 10_name."
    )
    total_steps: int = Field(1000, gt=0, description="Optimizer steps. Raising it extends the job in place.")
    batch_size: int = Field(16, gt=0, description="Images in a batch, over all processes.")
    accumulate: int = Field(1, gt=0, description="Batches in an optimizer step.")
    learning_rate: float = Field(1e-4, gt=0, description="The rate after the warm-up. For prodigy, it is 1.")
    optimizer: Annotated[str, AfterValidator(_optimizer)] = Field(
        "adamw", description="adamw, adafactor, adamw8bit, prodigy, or package.module:Class."
    )
    optimizer_arguments: Options = Field(default_factory=dict, description="Passed to the optimizer's class.")
    lr_schedule: Literal["constant", "cosine", "linear"] = Field(
        "constant", description="cosine and linear fall to zero at total_steps."
    )
    warmup_steps: int = Field(0, ge=0, description="Steps over which the rate rises to learning_rate.")
    weight_decay: float = Field(0.01, ge=0, description="The optimizer's weight decay.")
    max_grad_norm: float | None = Field(1.0, gt=0, description="Clip gradients to this norm; null for no clipping.")
    ema_decay: float | None = Field(
        0.999, gt=0, lt=1, description="The decay of the weights' moving average; null to keep none."
    )
    precision: Literal["fp32", "bf16", "fp16"] = Field(
        "fp32", description="The precision of the forward pass. Trained weights stay in fp32."
    )
    gradient_checkpointing: bool = Field(False, description="Recompute activations to save memory.")
    workers: int = Field(0, ge=0, description="Processes that load images.")
    sample_every: int | None = Field(None, gt=0, description="Draw a grid of samples after every so many steps.")
    sample_steps: int = Field(20, gt=0, le=1000, description="Denoising steps for a sample.")

    @model_validator(mode="after")
    def _rate_of_prodigy(self) -> Self:
        """It finds its own rate, and multiplies that by this one."""
        if self.optimizer == "prodigy" and "learning_rate" not in self.model_fields_set:
            self.learning_rate = 1.0
        return self


class DiffusionParameters(RecipeParameters):
    """Train or fine-tune an unconditional or class-conditional UNet on pixels."""

    model: Model | None = Field(
        None, description="A pipeline to fine-tune: hub id, folder or URL. Default: a new UNet."
    )
    unet: dict[str, Any] = Field(default_factory=dict, description="Arguments of diffusers' UNet2DModel.")
    noise_scheduler: dict[str, Any] = Field(default_factory=dict, description="Arguments of diffusers' DDPMScheduler.")
    class_conditional: bool = Field(False, description="Learn one class for each subfolder of the data.")
    sample_count: int = Field(16, gt=0, le=1024, description="Images in a grid.")

    @model_validator(mode="after")
    def _one_source_of_weights(self) -> Self:
        if self.model is not None and self.unet:
            raise ValueError("`unet` describes a new UNet and `model` names a trained one. Give only one of them")
        return self


class LoraParameters(RecipeParameters):
    """Fine-tune Stable Diffusion, SDXL or Flux with low-rank adapters."""

    model: Model = Field(description="The base pipeline: hub id, folder, URL, or one .safetensors file.")
    prompt: str | None = Field(None, description="The caption of every image that has none of its own.")
    rank: int = Field(16, gt=0, description="The adapters' rank.")
    alpha: float | None = Field(None, gt=0, description="The adapters are scaled by alpha / rank. Default: the rank.")
    target_modules: list[str] = Field(
        ["to_q", "to_k", "to_v", "to_out.0"], min_length=1, description="Layers whose names end so get an adapter."
    )
    batch_size: int = Field(1, gt=0, description="Images in a batch, over all processes.")
    sample_prompts: list[str] = Field(
        default_factory=list, max_length=64, description="A grid's prompts. Default: the first four captions."
    )
    buckets: bool = Field(False, description="Keep each picture's shape, at about resolution squared pixels.")
    cache_latents: bool = Field(False, description="Encode each picture once, and keep the VAE off the device.")
    text_encoder_learning_rate: float | None = Field(
        None, gt=0, description="Also train adapters on the CLIP encoders."
    )
    caption_dropout: float = Field(0.0, ge=0, le=1, description="The share of samples trained with an empty caption.")
    quantization: Quantization | None = Field(None, description="Quantize the frozen base as it loads.")

    @model_validator(mode="after")
    def _one_crop_to_cache(self) -> Self:
        if self.cache_latents and self.random_crop:
            raise ValueError("cache_latents encodes one crop of each picture, so random_crop cannot go with it")
        return self


def no_data_at(url: str) -> BadInput:
    return BadInput(f"There is no folder of images at {url}. A relative path starts from the job file.")


@dataclass(frozen=True)
class Recipe:
    parameters: type[RecipeParameters]
    resolve: str
    """`resolve(parameters) -> JSON`: what is decided when the job is created, such as the base model's commit."""
    prepare: str
    """`prepare(url, parameters)`: checks the data and fills the caches."""
    train: str
    """`train(run, **parameters)`"""
    sample: str
    """`sample(url, parameters, device) -> job-relative pictures`, drawn with the newest checkpoint."""
    export: str = "stepsafe.tasks.transfer.export:export_into_job"
    """`export(url) -> job-relative folder`"""
    free: tuple[str, ...] = (
        "total_steps",
        "workers",
        "gradient_checkpointing",
        "sample_every",
        "sample_steps",
        "sample_count",
        "sample_prompts",
    )
    """Parameters that may change between runs of one job."""


def _built_in(name: str, parameters: type[RecipeParameters]) -> Recipe:
    module = f"stepsafe.tasks.recipes.{name}"
    return Recipe(parameters, f"{module}:resolve", f"{module}:prepare", f"{module}:train", f"{module}:sample")


BUILT_IN = {"diffusion": _built_in("diffusion", DiffusionParameters), "lora": _built_in("lora", LoraParameters)}


class KeepBest(Spec):
    metric: str = Field(description="A name given to run.log, such as loss.")
    mode: Annotated[Literal["min", "max"], BeforeValidator(as_keyword)] = Field(
        default="min", description="Which end is best."
    )
    count: int = Field(default=1, gt=0, description="How many to keep.")


class TrainCheckpoints(CheckpointSpec):
    """When to save, and what to keep. With no interval given, saving takes at most 2% of the time."""

    keep_last: int | None = Field(
        default=3, gt=0, description="Keep this many of the newest checkpoints; null keeps all."
    )
    keep_every: int | None = Field(
        default=None, gt=0, description="Also save and keep every step that is a multiple of this."
    )
    keep_best: KeepBest | None = Field(
        default=None, description="Also keep the checkpoints with the best value of a metric."
    )
    max_staging_bytes: ByteSize | None = Field(
        default=None,
        gt=0,
        description="The most memory that a save may take, such as 4GB. A larger state blocks for longer.",
    )
    overlap: bool | None = Field(
        default=None,
        description="Copy the state beside the next forward and backward pass. Default: on a CPU, and not on a GPU.",
    )
    mirror: Location | None = Field(
        default=None, description="Also copy the job here: a folder, a URL or hf://org/repo."
    )

    def options(self) -> Saving:
        retention = Retention.of(self.keep_last, self.keep_every, self.model_dump()["keep_best"])
        copies = self.model_dump(include={"max_staging_bytes", "overlap", "mirror"})
        return replace(super().options(), retention=retention, **copies)


class TrainResources(ResourcesSpec):
    processes: int = Field(default=1, gt=0, le=64, description="How many processes train together, one for each GPU.")
    strategy: Annotated[Literal["ddp", "fsdp"], BeforeValidator(as_keyword)] = Field(
        default="ddp", description="ddp gives every process the whole model; fsdp gives each a shard of it."
    )
    rank_timeout: Duration = Field(default=600, description="How long processes wait for one that hangs.")
    deterministic: bool = Field(default=False, description="Use only kernels that repeat exactly. Slower on a GPU.")

    @model_validator(mode="after")
    def _one_device_each(self) -> Self:
        if self.processes > 1 and self.device not in ("auto", "cpu", "cuda"):
            raise ValueError(
                f"{self.processes} processes cannot share {self.device}. Use cuda, and CUDA_VISIBLE_DEVICES to choose"
            )
        return self


def _recipe(text: str, info: ValidationInfo) -> str:
    if text.strip().lower() in BUILT_IN:
        return text.strip().lower()
    try:
        split_reference(text.strip())
    except BadInput:
        known = ", ".join(BUILT_IN)
        hint = suggestion(text, BUILT_IN) or " Or name your own, as file.py:function or package.module:function."
        raise ValueError(f'"{text[:200]}" is none of the recipes {known}.{hint}') from None
    return resolve_location(text, info)


class TrainJob(JobSpec):
    """Train with a recipe, and resume bit for bit."""

    first_keys = ("name", "recipe", "parameters", "budget", "seed", "checkpoint", "resources")

    kind: Literal["train"] = Field(default="train", description="The kind of job.")
    recipe: Annotated[str, AfterValidator(_recipe)] = Field(
        description="diffusion, lora, or your own function: train.py:train or package.module:train."
    )
    seed: int = Field(default=0, ge=0, description="Decides the first weights, the order of samples and all noise.")
    parameters: dict[str, Any] = Field(
        default_factory=dict,
        validate_default=True,
        description="The recipe's own, such as data, total_steps, batch_size and learning_rate.",
    )
    checkpoint: TrainCheckpoints = Field(default_factory=TrainCheckpoints, description="When to save, what to keep.")
    resources: TrainResources = Field(default_factory=TrainResources, description="Where the work runs.")
    trackers: Trackers = Field(default_factory=list, description="Where committed metrics also go.")
    mapping: dict[str, str] = Field(
        default_factory=dict, description="To go on from an imported checkpoint: its keys, each with a tracked name."
    )

    @field_validator("parameters", mode="before")
    @classmethod
    def _check_parameters(cls, value: Any, info: ValidationInfo) -> Any:
        value = {} if value is None else value
        if recipe := BUILT_IN.get(info.data.get("recipe", "")):
            return recipe.parameters.model_validate(value, context=info.context).model_dump(mode="json")
        return _with_paths_resolved(value, info)

    @model_validator(mode="after")
    def _whole_tensors_where_needed(self) -> Self:
        if self.recipe in BUILT_IN and self.resources.processes > 1 and self.resources.strategy == "fsdp":
            optimizer = self.parameters["optimizer"]
            if self.parameters.get("quantization") or optimizer in OPTIMIZERS.keys() - {"adamw"}:
                what = "quantization" if self.parameters.get("quantization") else optimizer
                raise ValueError(f"{what} cannot work on the shards of strategy: fsdp. Use ddp")
        return self

    def definition(self) -> dict[str, Any]:
        """Leaves out the folder of the recipe's file, since a deployed run has its copy in another."""
        free = BUILT_IN[self.recipe].free if self.recipe in BUILT_IN else _FREE_IN_USERS_RECIPES
        parameters = self.model_dump(mode="json")["parameters"]
        for name in _LATER_PARAMETERS & parameters.keys() if self.recipe in BUILT_IN else ():
            if parameters[name] == BUILT_IN[self.recipe].parameters.model_fields[name].get_default(
                call_default_factory=True
            ):
                del parameters[name]
        return {
            "recipe": os.path.basename(self.recipe),
            "seed": self.seed,
            "parameters": {name: value for name, value in parameters.items() if name not in free},
        }


def _with_paths_resolved(value: Any, info: ValidationInfo) -> Any:
    """Nothing says which of a user's parameters are paths, so only those spelt as one count: ./x, ../x and ~/x."""
    if isinstance(value, dict):
        return {key: _with_paths_resolved(item, info) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_paths_resolved(item, info) for item in value]
    if isinstance(value, str):
        return resolve_location(value, info) if value.startswith(("./", "../", "~/")) else refuse_credentials(value)
    return value
