"""Notice NaN and infinity in a loop's latents and in what its decoders return, and name the model that made them.

A healthy step never waits for the device here. The journal has copied each denoiser's output to the CPU anyway, and
only if that copy is not finite are the step's latents read. Otherwise they are read once, after the last step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from stepsafe.tasks.media import Overflow
from stepsafe.tasks.replay.values import find


class OverflowCheck:
    """Passes the first overflow in one call of a pipeline to `report`."""

    def __init__(self, report: Callable[[Overflow], None]) -> None:
        self._report = report
        self._reported = False
        self._suspect = ""  # says which call of this step returned values that are not finite
        self._decoded: list[tuple[str, list[torch.Tensor]]] = []

    def denoised(self, model: str, step: int, inputs: Any, copied_output: Any) -> None:
        if not (self._reported or self._suspect or _is_finite(copied_output)):
            earlier = "" if _is_finite(inputs) else ", and its inputs held them already"
            self._suspect = f"{model} returned values that are not finite (NaN or infinity) in step {step}{earlier}"

    def stepped(self, latents: Any) -> None:
        """A suspect is harmless if the latents are finite: a model may mask its output with infinity."""
        if self._suspect and not _is_finite(latents):
            self._found(self._suspect)

    def step_begins(self) -> None:
        self._suspect = ""

    def decoded(self, model: str, output: Any) -> None:
        """Looks before the pipeline clamps the output, which would turn infinity into white."""
        self._decoded.append((model, _extremes(output)))

    def finish(self, step: int, latents: Any) -> None:
        if not _is_finite(latents):
            self._found(f"the latents are not finite (NaN or infinity) after step {step}")
        if self._suspect and not latents:  # the loop has no scheduler, so there is nothing else to judge by
            self._found(self._suspect)
        for model, extremes in self._decoded:
            if not _is_finite(extremes):
                self._found(f"{model} decoded the latents to values that are not finite (NaN or infinity)")

    def _found(self, where: str) -> None:
        if not self._reported:
            self._reported = True
            self._report(Overflow(where))


def _extremes(tree: Any) -> list[torch.Tensor]:
    """The least and greatest value of each tensor. NaN spreads to both, and unlike `isfinite` they need no memory."""
    tensors = [each.detach() for each in find(torch.Tensor, tree) if each.is_floating_point() and each.numel()]
    # torch has no such reductions for float8.
    tensors = [each.float() if each.itemsize == 1 else each for each in tensors]
    return [extreme for each in tensors for extreme in (each.amin(), each.amax())]


def _is_finite(tree: Any) -> bool:
    return all(math.isfinite(extreme) for extreme in _extremes(tree))
