"""The built-in recipes. Functions are named rather than imported, so that a job file is checked without torch."""

from __future__ import annotations

from dataclasses import dataclass

from stepsafe.tasks.specs.recipe_parameters import DiffusionParameters, LoraParameters, RecipeParameters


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


def _recipe(name: str, parameters: type[RecipeParameters]) -> Recipe:
    module = f"stepsafe.tasks.recipes.{name}"
    return Recipe(parameters, f"{module}:resolve", f"{module}:prepare", f"{module}:train", f"{module}:sample")


BUILT_IN = {"diffusion": _recipe("diffusion", DiffusionParameters), "lora": _recipe("lora", LoraParameters)}
