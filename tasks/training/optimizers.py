"""Optimizers. torch numbers their parameters, so a reordered model would silently get other parameters' moments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from stepsafe.tasks.training.members import Member, Mismatch, Path

# These choose kernels, so they follow the device of this attempt and not the checkpoint.
KERNEL_CHOICES = ("foreach", "fused", "capturable")


class OptimizerMember(Member):
    kind = "optimizer"

    def __init__(self, path: Path, value: torch.optim.Optimizer) -> None:
        super().__init__(path, value)
        self.names: list[str | None] = []
        """Of each parameter; None for one that belongs to nothing tracked."""
        self.saved_names: list[str | None] = []

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.value.state_dict()
        return state

    @property
    def matched_by_name(self) -> bool:
        return bool(self.saved_names) and None not in self.names and None not in self.saved_names

    def _places(self) -> dict[int, int]:
        """Where each saved parameter is now."""
        if not self.matched_by_name:
            return {index: index for index in range(len(self.parameters()))}
        now = {name: index for index, name in enumerate(self.names)}
        return {index: now[name] for index, name in enumerate(self.saved_names) if name in now}

    def compare(self, saved: Any, mismatch: Mismatch) -> None:
        if not (isinstance(saved, Mapping) and "param_groups" in saved):
            mismatch.compare_tensors(self.path, self.value, saved)
            return
        if self.matched_by_name:
            mismatch.compare_keys(self.path, dict.fromkeys(self.names), dict.fromkeys(self.saved_names))
        places = self._places()
        old = [sorted(places.get(index, -1) for index in group["params"]) for group in saved["param_groups"]]
        new = [group["params"] for group in self.state()["param_groups"]]
        if old != new:
            sizes = [[len(group) for group in groups] for groups in (old, new)]
            mismatch.different.append(f"{self.name} (its groups held {sizes[0]} parameters, and hold other {sizes[1]})")

    def targets(self, saved: Any) -> Any:
        """Moments are laid out like their parameter: on its device, and sharded as it is."""
        parameters, places = self.parameters(), self._places()
        moments = {}
        for index, entries in saved["state"].items():
            if index in places:
                parameter = parameters[places[index]]
                self.value.state.pop(parameter, None)  # Adagrad makes its sums at once
                moments[index] = {
                    key: torch.empty_like(parameter, dtype=entry.dtype, requires_grad=False)
                    for key, entry in entries.items()
                    if isinstance(entry, torch.Tensor) and entry.ndim and entry.shape == parameter.shape
                }
        return {"state": moments}

    def load(self, saved: Any) -> None:
        places = self._places()
        groups = [
            old | {key: new[key] for key in ("params", "param_names", *KERNEL_CHOICES) if key in new}
            for old, new in zip(saved["param_groups"], self.state()["param_groups"], strict=True)
        ]
        state = {places.get(index, index): entries for index, entries in saved["state"].items()}
        self.value.load_state_dict(saved | {"state": state, "param_groups": groups})
        for index, parameter in enumerate(self.parameters()):
            _undo_casts(self.value.state.get(parameter, {}), state.get(index, {}))


def _undo_casts(loaded: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """`load_state_dict` casts state to its parameter's dtype, which rounds float32 moments of bfloat16 weights."""
    for key, entry in saved.items():
        now = loaded.get(key)
        if isinstance(entry, torch.Tensor) and isinstance(now, torch.Tensor) and now.dtype != entry.dtype:
            loaded[key] = entry.to(now.device)
