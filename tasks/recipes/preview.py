"""What `plan` adds for a recipe that it knows."""

from __future__ import annotations

from typing import Any

from stepsafe.tasks.specs.train import LoraParameters, TrainJob
from stepsafe.tasks.training.job import plan_training


def preview_training(spec: TrainJob) -> dict[str, Any]:
    plan = plan_training(spec)
    if spec.recipe != "lora":
        return plan
    # These import diffusers, which takes seconds.
    from stepsafe.tasks.recipes.memory import memory_plan
    from stepsafe.tasks.recipes.optimizers import check_optimizer

    check_optimizer(settings := LoraParameters(**spec.parameters))
    return plan | {"memory_estimates": memory_plan(settings, spec.resources.processes)}
