"""One denoiser call, as the journal holds it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from stepsafe.tasks.replay.digests import digest, find
from stepsafe.tasks.replay.values import Unstorable, pack, unpack
from stepsafe.tasks.rng import capture_generators, restore_generators

Record = dict[str, Any]
_MADE_FROM_CONTROLNET = re.compile(r"controlnet_\w*samples|controlnet_hidden_states|block_additional_residual")


def is_controlnet(model: str) -> bool:
    return model.startswith("controlnet")


@dataclass
class Call:
    model: str
    forward: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    pipeline_generators: Sequence[torch.Generator]

    @cached_property
    def device(self) -> torch.device:
        tensors = find(torch.Tensor, [self.args, self.kwargs])
        return next((tensor.device for tensor in tensors if tensor.ndim), torch.device("cpu"))

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def digests(self) -> dict[str, str]:
        """ControlNet's outputs are not stored, so what is made from them cannot be compared."""
        named = {name: value for name, value in self.kwargs.items() if not _MADE_FROM_CONTROLNET.search(name)}
        return {str(name): digest(value) for name, value in [*enumerate(self.args), *named.items()]}

    def holds_nan(self) -> bool:
        return any(tensor.isnan().any() for tensor in find(torch.Tensor, [self.args, self.kwargs]))

    def record(self) -> tuple[Any, Record]:
        """Run it. The record either holds the output, or says under "again" why the call cannot be replayed."""
        digests, generators = self.digests(), self._generator_states()
        output = self.run()
        record: Record = {"model": self.model, "arguments": digests}
        if changed := [name for name, value in self.digests().items() if digests.get(name) != value]:
            return output, {**record, "again": f"it changes its argument {changed[0]}"}
        try:
            record["output"] = pack(output, self.device, "shape" if is_controlnet(self.model) else "copy")
        except Unstorable as error:
            return output, {**record, "again": f"it returns {error}, which cannot be stored"}
        advanced = {name: now for name, now in self._generator_states().items() if not _same(now, generators.get(name))}
        return output, {**record, "generators": advanced} if advanced else record

    def replay(self, record: Record) -> Any:
        advanced = record.get("generators", {})
        restore_generators({name: state for name, state in advanced.items() if isinstance(name, str)})
        for index, generator in enumerate(self._generators if advanced else ()):
            if index in advanced:
                generator.set_state(advanced[index])
        return unpack(record["output"], self.device)

    @cached_property
    def _generators(self) -> list[torch.Generator]:
        return [*self.pipeline_generators, *find(torch.Generator, [self.args, self.kwargs])]

    def _generator_states(self) -> dict[Any, Any]:
        own = {index: generator.get_state() for index, generator in enumerate(self._generators)}
        return {**capture_generators(), **own}


def _same(state: Any, other: Any) -> bool:
    if isinstance(state, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.equal(state, other)
    if isinstance(state, dict):
        return isinstance(other, dict) and all(_same(part, other.get(name)) for name, part in state.items())
    return bool(np.array_equal(state, other) if isinstance(state, np.ndarray) else state == other)
