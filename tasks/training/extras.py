"""What tracked objects carry from step to step that their `state_dict` leaves out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from stepsafe.storage.format.sealed import digest
from stepsafe.tasks.agent.attributes import Watcher
from stepsafe.tasks.agent.tensors import fill, is_sharded
from stepsafe.tasks.training.members import M, Member, Mismatch, ModuleMember, OptimizerMember

EXTRAS = "_extras"
"""The key in the state that holds them. It has these sections, each by dotted name, and none that is empty:

attributes    what differs from how it was built
prepared      the attributes that the program set between `track` and the first step, which are always stored
gradients     those that are not None
weights       tensors that only an optimizer holds
groups        the parameters of each group, for an optimizer whose groups are not as built
rebound       options of a group that were built as a tensor, and no longer are that tensor
out_of_reach  what could not be stored, and why
"""
Sections = dict[str, dict[str, Any]]


def extras_of(state: Mapping[str, Any], names: Collection[str]) -> Sections:
    """The extras in a checkpoint's state that belong to these tracked names."""
    starts = tuple(f"{name}." for name in names)
    return {
        section: {key: value for key, value in entries.items() if f"{key}.".startswith(starts)}
        for section, entries in state.get(EXTRAS, {}).items()
    }


class Extras:
    def __init__(self, members: Mapping[str, Member]) -> None:
        self._members = members
        self._watcher = Watcher(self._objects, digest)
        self._calls: dict[str, int] = {}
        self._built_groups: dict[str, list[list[torch.Tensor]]] = {}
        self._built_options: dict[str, torch.Tensor] = {}
        self._restored: Sections = {}
        self._prepared: dict[str, bool] = {}

    def _leaves(self, of: type[M]) -> list[M]:
        return [leaf for member in self._members.values() for leaf in member.leaves() if isinstance(leaf, of)]

    def _objects(self) -> dict[str, Any]:
        return {each.name: each.value for member in self._members.values() for each in (member, *member.leaves())}

    def watch(self, names: Collection[str]) -> None:
        """Note how these newly tracked objects are built."""
        self._calls |= dict.fromkeys(names, len(self._calls))
        self._watcher.watch(names)
        for optimizer in self._leaves(OptimizerMember):
            if optimizer.path[0] in names:
                self._built_groups[optimizer.name] = [list(group["params"]) for group in optimizer.value.param_groups]
                self._built_options |= optimizer.tensor_options()

    def stored(self) -> Mapping[str, Any]:
        """By name, each object whose state a checkpoint holds."""
        return self._watcher.stored()

    def weights(self) -> dict[str, torch.Tensor]:
        return self._watcher.weights()

    def capture(self) -> tuple[Sections, dict[str, torch.Tensor]]:
        """The sections to store, and the same as `weights()`, which one walk gives together."""
        changes, weights = self._watcher.changes(self._prepared)
        optimizers = self._leaves(OptimizerMember)
        options = {name: option for optimizer in optimizers for name, option in optimizer.tensor_options().items()}
        held = tuple(f"{optimizer.name}.params." for optimizer in optimizers)
        regrouped = [optimizer for optimizer in optimizers if self._is_regrouped(optimizer)]
        sections: Sections = {
            "attributes": changes.found,
            "prepared": self._prepared,
            "gradients": self._gradients(weights),
            "weights": {name: weight.detach() for name, weight in weights.items() if name.startswith(held)},
            "groups": {each.name: self._groups(each, weights, changes.out_of_reach) for each in regrouped},
            "rebound": {name: True for name, built in self._built_options.items() if options.get(name) is not built},
            "out_of_reach": changes.out_of_reach,
        }
        return {section: entries for section, entries in sections.items() if entries}, weights

    def _gradients(self, weights: dict[str, Any]) -> dict[str, torch.Tensor]:
        """All are stored. Only the next step would show whether it clears them before it reads or adds to them."""
        found = {name: weight for name, weight in weights.items() if weight.is_leaf and weight.grad is not None}
        for module in self._leaves(ModuleMember) if found else ():
            for key in module.omitted:
                found.pop(f"{module.name}.{key}", None)
        return {name: _gradient_of(weight) for name, weight in found.items()}

    def _is_regrouped(self, optimizer: OptimizerMember) -> bool:
        now = [list(map(id, group["params"])) for group in optimizer.value.param_groups]
        built = self._built_groups.get(optimizer.name)
        return built is not None and now != [list(map(id, group)) for group in built]

    def _groups(self, optimizer: OptimizerMember, weights: dict[str, Any], out_of_reach: dict[str, str]) -> Any:
        """Each parameter is given by its name, or by its position in the optimizer as built."""
        in_time = tuple(f"{name}." for name, call in self._calls.items() if call <= self._calls[optimizer.path[0]])
        built = [weight for group in self._built_groups[optimizer.name] for weight in group]
        sources: dict[int, str | int] = {id(weight): index for index, weight in enumerate(built)}
        for name, weight in weights.items():
            if f"{name}.".startswith(in_time) and not name.startswith(f"{optimizer.name}.params."):
                sources[id(weight)] = name
        groups = [[sources.get(id(weight)) for weight in group["params"]] for group in optimizer.value.param_groups]
        if any(None in group for group in groups):
            out_of_reach[optimizer.name] = (
                "was given a parameter that belongs to nothing tracked before it or with it, so a resume is refused"
            )
        return groups

    def undo(self) -> None:
        """Put back as built what was restored, so that another checkpoint can be."""
        self._watcher.undo()
        for optimizer in self._leaves(OptimizerMember):
            if optimizer.name in self._restored.get("groups", ()):
                optimizer.regroup(self._built_groups[optimizer.name])
        self._restored = {}

    def reshape(self, outline: Sections, mismatch: Mismatch) -> None:
        """Give the objects the children, shapes and parameter groups that they had, so that their states fit."""
        self._watcher.reshape(outline.get("attributes", {}))
        weights = self.weights()
        for optimizer in self._leaves(OptimizerMember):
            optimizer.rebound = set(outline.get("rebound", ()))
            if groups := outline.get("groups", {}).get(optimizer.name):
                built = [weight for group in self._built_groups[optimizer.name] for weight in group]
                known: dict[Any, torch.Tensor] = {**weights, **dict(enumerate(built))}
                if all(source in known for group in groups for source in group):
                    optimizer.regroup([[known[source] for source in group] for group in groups])
                    self._restored.setdefault("groups", {})[optimizer.name] = groups
        weights = self.weights()
        for name, saved in outline.get("weights", {}).items():
            if name in weights:
                mismatch.compare_tensors((name,), weights[name], saved)

    def targets(self, outline: Sections) -> Sections:
        """Where tensors can be read straight to. A gradient is laid out like its weight."""
        weights = self.weights()
        fitting = {
            section: {
                name: saved.dtype
                for name, saved in outline.get(section, {}).items()
                if name in weights and weights[name].shape == saved.shape
            }
            for section in ("weights", "gradients")
        }
        return {
            "weights": {name: weights[name].detach() for name in fitting["weights"]},
            "gradients": {
                name: torch.empty_like(weights[name], dtype=dtype, requires_grad=False)
                for name, dtype in fitting["gradients"].items()
            },
        }

    def load(self, saved: Sections) -> None:
        weights = self.weights()
        for name, values in saved.pop("weights", {}).items():
            if name in weights:
                fill(weights[name], values)
        self._watcher.restore(saved.get("attributes", {}))
        for section, entries in saved.items():
            self._restored.setdefault(section, {}).update(entries)

    def begin(self, resumed: bool, forked: bool) -> dict[str, str]:
        """Call just before the first step. Returns by name why something did not come back.

        Attributes are restored once more, since code after `track`, such as `model.train()`, has run again. Only a fork
        keeps what that code has set.
        """
        saved, self._restored = self._restored, {}
        self._watcher.settle()
        prepared = saved.get("prepared", {}) if resumed else self._watcher.changes()[0].found
        self._prepared = dict.fromkeys(prepared, True)
        attributes = saved.get("attributes", {})
        lost = self._watcher.restore(
            {name: attributes[name] for name in attributes if not (forked and name in prepared)}
        )
        self._watcher.commit()
        weights = self.weights()
        for name, gradient in saved.get("gradients", {}).items():
            if name in weights and weights[name].shape == gradient.shape:
                weights[name].grad = gradient if is_sharded(gradient) else gradient.to(weights[name].device)
            else:
                lost[f"{name}.grad"] = "does not fit its weight"
        return saved.get("out_of_reach", {}) | lost


def _gradient_of(weight: Any) -> torch.Tensor:
    gradient = weight.grad.detach()
    if is_sharded(gradient) and gradient.placements != weight.placements:  # a partial sum over the ranks
        gradient = gradient.redistribute(placements=weight.placements)
    return gradient  # type: ignore[no-any-return]
