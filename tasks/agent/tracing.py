"""For a drill: a checksum of the weights after each optimizer step. It is all that a bare run has of ours."""

from __future__ import annotations

import os
import signal
import sys
import zlib
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .tensors import checksum
from .wire import LAST_STEP, TRACE

_steps = 0


def install(_torch: ModuleType) -> None:
    register_optimizer_step_post_hook(_stepped)


def _stepped(optimizer: Any, _arguments: Any, _keywords: Any) -> None:
    global _steps
    loops = sys.modules.get(f"{__package__}.adapters.loops")
    is_first_rank = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    if not is_first_rank or (loops and loops.is_resuming()):
        return
    sums = [checksum(weight) for group in optimizer.param_groups for weight in group["params"]]
    with open(os.environ[TRACE], "a") as trace:
        trace.write(f"{zlib.crc32(repr(sums).encode()):x}\n")
    _steps += 1
    if str(_steps) == os.environ.get(LAST_STEP):
        os.killpg(0, signal.SIGKILL)
