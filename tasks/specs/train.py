"""A training job."""

from __future__ import annotations

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, ValidationInfo, field_validator, model_validator

from stepsafe.storage.errors import BadInput
from stepsafe.storage.wording import suggestion
from stepsafe.tasks.inputs.user_code import split_reference
from stepsafe.tasks.specs.base import CheckpointSpec, JobSpec, ResourcesSpec, Spec
from stepsafe.tasks.specs.recipes import BUILT_IN
from stepsafe.tasks.specs.values import (
    Duration,
    Location,
    as_keyword,
    as_list,
    refuse_credentials,
    resolve_location,
)

_FREE_IN_USERS_RECIPES = ("total_steps", "workers")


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
    mirror: Location | None = Field(
        default=None, description="Also copy the job here: a folder, a URL or hf://org/repo."
    )


class TrainResources(ResourcesSpec):
    processes: int = Field(default=1, gt=0, le=64, description="How many processes train together, one for each GPU.")
    strategy: Annotated[Literal["ddp", "fsdp"], BeforeValidator(as_keyword)] = Field(
        default="ddp", description="ddp gives every process the whole model; fsdp gives each a share of it."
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
    trackers: Annotated[
        list[Annotated[Literal["tensorboard", "wandb"], BeforeValidator(as_keyword)]], BeforeValidator(as_list)
    ] = Field(default_factory=list, description="Where committed metrics also go.")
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

    def definition(self) -> dict[str, Any]:
        """What may not change between runs. A file's folder may: a worker gets its copy somewhere else."""
        free = BUILT_IN[self.recipe].free if self.recipe in BUILT_IN else _FREE_IN_USERS_RECIPES
        parameters = self.model_dump(mode="json")["parameters"]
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
