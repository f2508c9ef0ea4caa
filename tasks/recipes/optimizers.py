"""The optimizer that a recipe's parameters name."""

from __future__ import annotations

import inspect
import pkgutil
from typing import Any

import torch

from stepsafe.storage.errors import BadInput, suggestion
from stepsafe.tasks.specs.train import OPTIMIZERS, RecipeParameters

# Left to itself, Adafactor would ignore the rate and its schedule.
_DEFAULTS = {"adafactor": {"relative_step": False, "scale_parameter": False}}


def optimizer_for(settings: RecipeParameters, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    name = settings.optimizer
    reference = OPTIMIZERS.get(name, name)
    try:
        kind = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        package = reference.replace(":", ".").partition(".")[0]
        raise BadInput(
            f"The optimizer {name} cannot be loaded: {error}. Check its name, or install {package}."
        ) from None
    known = inspect.signature(kind).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
    for key in settings.optimizer_arguments:
        if key in ("lr", "params") or not (key in known or takes_any):
            hint = " Use learning_rate." if key == "lr" else suggestion(key, known)
            raise BadInput(f'optimizer_arguments cannot give "{key}" to {name}.{hint}')
    given = {
        key: tuple(value) if isinstance(value, list) else value for key, value in settings.optimizer_arguments.items()
    }
    decay = {"weight_decay": settings.weight_decay} if "weight_decay" in known or takes_any else {}
    try:
        optimizer = kind(groups, lr=settings.learning_rate, **decay | _DEFAULTS.get(name, {}) | given)
    except (ValueError, TypeError, AssertionError) as error:
        raise BadInput(f"{name} cannot be built with these parameters: {error}") from None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise BadInput(f"{name} is not a torch optimizer.")
    return optimizer


def check_optimizer(settings: RecipeParameters) -> None:
    optimizer_for(settings, [{"params": [torch.nn.Parameter(torch.zeros(1))]}])
