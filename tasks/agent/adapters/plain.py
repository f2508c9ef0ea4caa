"""Hooks torch under `stepsafe exec`, so that the program's own loops are protected."""

from __future__ import annotations

import builtins
import sys
from types import ModuleType
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..patching import around
from ..rewriting import HOOKS
from . import loops
from .common import Process, attach_to_command, hook_torch


def install(_torch: ModuleType) -> None:
    attach_to_command()
    hook_torch()
    around(torch.autograd, "backward")(_backward)
    # A compiled optimizer step must call the hook, and not trace it.
    register_optimizer_step_post_hook(_disable_dynamo(_stepped))
    setattr(builtins, HOOKS, loops.Hooks)


def _backward(theirs: Any, *arguments: Any, **keywords: Any) -> Any:
    if not Process.in_framework:
        loops.backward_called()
    return theirs(*arguments, **keywords)


def _stepped(_optimizer: Any, _arguments: Any, _keywords: Any) -> None:
    if not Process.in_framework and not _is_inside_another_step():
        loops.optimizer_stepped()


def _is_inside_another_step() -> bool:
    """An optimizer that wraps another, such as Lookahead, makes one step and not two."""
    frame, steps = sys._getframe().f_back, 0
    while frame:
        steps += frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        frame = frame.f_back
    return steps > 1
