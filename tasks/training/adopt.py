"""Loading weights that stepsafe did not checkpoint, from an import or an exported file, into live objects."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stepsafe.storage.errors import BadInput, dotted, some, suggestion, titled_lines
from stepsafe.storage.tensors import jax as jax_state
from stepsafe.tasks.inputs.fetch import open_source
from stepsafe.tasks.training.holder import Holder
from stepsafe.tasks.training.members import (
    DISPENSABLE,
    ContainerMember,
    GeneratorMember,
    Member,
    Mismatch,
    ModuleMember,
    OptimizerMember,
    member_for,
)
from stepsafe.tasks.transfer.foreign import read_file
from stepsafe.tasks.transfer.trees import as_tensor, is_ema, lookup, unwrapped_names

if TYPE_CHECKING:
    from stepsafe.storage import Checkpoint


logger = logging.getLogger(__name__)


def adopt(checkpoint: Checkpoint, objects: Mapping[str, Any], mapping: Mapping[str, str] | None) -> None:
    """Load the tracked objects from an import. Nothing is loaded unless all that is required is there.

    `mapping` goes from dotted paths in the source ("" for all of it) to tracked names, or to dotted paths inside them.
    A name that it leaves out is looked for under the same name.
    """
    imported = checkpoint.metadata["imported"]
    if imported["layout"] == "denoise-steps":
        raise BadInput("This import holds latents but no journal. It can be shown and exported, but not resumed.")
    adoption = _Adoption(checkpoint.state, objects, mapping or {})
    for name, value in objects.items():
        adoption.plan(member_for((name,), value))
    adoption.check()
    adoption.load()
    logger.info(
        "Going on from step %d of %s, which lacks %s.",
        checkpoint.step,
        imported["source"],
        "; ".join(imported["lacks"]),
    )


class _Adoption:
    def __init__(self, source: Any, objects: Mapping[str, Any], mapping: Mapping[str, str]) -> None:
        self._source = source
        self._sources = {target: path for path, target in mapping.items()}
        self._mismatch = Mismatch()
        self._loads: list[tuple[Member, Any]] = []
        self._averages: list[Member] = []
        self._fresh: list[str] = []
        self._from_weights: list[str] = []
        for path in mapping:
            if lookup(source, path) is None and path not in source:
                known = [str(key) for key in source]
                raise BadInput(f'The import has no "{path}".{suggestion(path, known)} It holds: {some(known)}.')
        # A later call may track these, so they are no error by themselves.
        untracked = (target for target in mapping.values() if target.partition(".")[0] not in objects)
        self._hint = "".join(
            f' The mapping names "{name}", which is not tracked.{suggestion(name, objects)}' for name in untracked
        )

    def _find(self, name: str) -> Any:
        """The longest mapped start of a tracked name says where it comes from."""
        starts = [target for target in self._sources if name == target or name.startswith(f"{target}.")]
        start = max(starts, key=len, default=None)
        return lookup(self._source, name if start is None else (self._sources[start] + name[len(start) :]).lstrip("."))

    def plan(self, member: Member) -> None:
        if isinstance(member.value, Holder):
            self._loads.append((member, self._held_state(member)))
            return
        saved = self._find(member.name)
        if any(map(is_ema, member.path)) and saved is None:
            self._averages.append(member)
        elif isinstance(member, ContainerMember):
            self._plan_container(member)
        elif saved is None or (isinstance(saved, Mapping) and not saved):
            optional = member.kind in DISPENSABLE or isinstance(member, GeneratorMember)
            (self._fresh if optional else self._mismatch.missing).append(member.name)
        else:
            saved = self._module_state(member, saved) if isinstance(member, ModuleMember) else saved
            member.compare(saved, self._mismatch)
            self._loads.append((member, saved))

    def _plan_container(self, container: ContainerMember) -> None:
        leaves = list(container.leaves())
        for leaf in leaves:
            self.plan(leaf)
        if isinstance(container.value, dict):
            holding = {leaf.path[len(container.path)] for leaf in leaves}
            plain = {key: self._find(dotted((*container.path, key))) for key in container.value if key not in holding}
            self._fresh += [dotted((*container.path, key)) for key, value in plain.items() if value is None]
            self._loads.append((container, {key: value for key, value in plain.items() if value is not None}))

    def _module_state(self, member: ModuleMember, saved: Any) -> Any:
        """Frozen weights may be absent, as in a trainable-only file, and so may a tied weight's second name."""
        entries = member.entries()
        values = jax_state.flatten(saved)
        state = {key: values.pop(short) for key, short in unwrapped_names(entries.keys()).items() if short in values}
        trainable = {key for key, entry in entries.items() if getattr(entry, "requires_grad", False)}
        if trainable and (frozen := [key for key in entries if key not in state and key not in trainable]):
            self._fresh += [f"{member.name}.{key}" for key in frozen]
            member.omitted = set(frozen)
        tied = {id(entries[key]): value for key, value in state.items()}
        state = {key: tied[id(entry)] for key, entry in entries.items() if id(entry) in tied} | state
        return {key: _like(entries[key], value) for key, value in state.items()} | values

    def _held_state(self, member: Member) -> dict[str, Any]:
        fresh = jax_state.flatten(member.value.state_dict())
        state = {key: self._find(f"{member.name}.{key}".rstrip(".")) for key in fresh}
        for target, path in self._sources.items():
            if f"{target}.".startswith(f"{member.name}."):
                names = jax_state.flatten(lookup(self._source, path), target[len(member.name) + 1 :])
                self._mismatch.unexpected += [f"{member.name}.{name}" for name in names if path and name not in fresh]
        for key in [key for key, value in state.items() if value is None]:
            parts = [member.name, *key.split(".")]
            average = next((index for index, part in enumerate(parts) if is_ema(part)), None)
            state[key] = None if average is None else self._weights_for(parts, average)
            if state[key] is None:
                self._mismatch.missing.append(dotted(tuple(parts)))
            elif (name := dotted(tuple(parts[: (average or 0) + 1]))) not in self._from_weights:
                self._from_weights.append(name)
        return state

    def _weights_for(self, parts: list[str], average: int) -> Any:
        """The parameter that a leaf of a JAX EMA follows: beside it under `params`, or in the source's `params`."""
        rest = ["params", *parts[average + 1 :]]
        beside = self._find(".".join([*parts[:average], *rest]))
        return lookup(self._source, ".".join(rest)) if beside is None else beside

    def check(self) -> None:
        problems = {
            "Required, and not in the import": self._mismatch.missing,
            "In the import, and not tracked": self._mismatch.unexpected,
            "Different": self._mismatch.different,
        }
        if lines := titled_lines(problems):
            raise BadInput(
                f"The tracked objects do not match the imported checkpoint.{lines}\n"
                f"The import holds: {some(self._source.keys())}. "
                f'Say which is which with a mapping, such as {{"state_dict": "model"}}.{self._hint}'
            )

    def load(self) -> None:
        models = [member for member, _ in self._loads if isinstance(member, ModuleMember)]
        averages = [(member, average_of(member, models)) for member in self._averages]
        for member, saved in self._loads:
            if isinstance(member, ContainerMember):
                member.value.update(saved)
            else:
                member.load(_sharded_as(member, saved))
        for member, state in averages:
            member.load(state)
        for name in (*self._from_weights, *(member.name for member in self._averages)):
            logger.warning('The import has no moving average for "%s", which starts from the weights.', name)
        if self._fresh:
            logger.warning(
                "The import has nothing for %s. They start as built, so this is not exact.", some(self._fresh)
            )


def _like(entry: Any, value: Any) -> Any:
    """Exports are often in bf16 while training is not."""
    if isinstance(entry, torch.Tensor) and isinstance(value, torch.Tensor | np.ndarray):
        tensor = as_tensor(value)
        return tensor.to(entry.dtype) if tensor.is_floating_point() and entry.is_floating_point() else tensor
    return value


def _sharded_as(member: Member, saved: Any) -> Any:
    """Under FSDP every rank has read whole tensors, and keeps its own part of each."""
    if not isinstance(member, OptimizerMember):
        return _shard(saved, member.state())
    parameters = member.parameters()
    moments = {index: _shard(each, dict.fromkeys(each, parameters[index])) for index, each in saved["state"].items()}
    return {**saved, "state": moments}


def _shard(saved: Any, like: Any) -> Any:
    if isinstance(saved, Mapping) and isinstance(like, Mapping):
        return {key: _shard(value, like.get(key)) for key, value in saved.items()}
    if hasattr(like, "placements") and getattr(saved, "shape", None) == like.shape:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(saved, like.device_mesh, like.placements, src_data_rank=None)
    return saved


def average_of(average: Member, models: list[ModuleMember]) -> Any:
    """The average's own state, with the live tensors of the model that it follows in place of its own."""
    for model in models:
        if (state := _following(average.state(), model.entries())) is not None:
            return state
    raise BadInput(
        f'The import has nothing for "{average.name}", and no tracked model has the tensors to start it from.'
    )


def _following(state: Any, entries: dict[str, Any]) -> Any:
    if isinstance(state, list):  # diffusers' EMAModel keeps parameters by position
        parameters = list(
            {id(entry): entry for entry in entries.values() if isinstance(entry, torch.nn.Parameter)}.values()
        )
        for group in (parameters, [parameter for parameter in parameters if parameter.requires_grad]):
            if group and [getattr(item, "shape", None) for item in state] == [item.shape for item in group]:
                return [parameter.detach() for parameter in group]
    elif isinstance(state, Mapping):
        # torch's AveragedModel puts its copy under `module`.
        named = {key: entries.get(key, entries.get(str(key).removeprefix("module."))) for key in state}
        found = {key: entry.detach() for key, entry in named.items() if isinstance(entry, torch.Tensor)}
        found = found or {key: new for key, part in state.items() if (new := _following(part, entries)) is not None}
        return {**state, **found} if found else None
    return None


@dataclass(frozen=True)
class LoadReport:
    missing: list[str]
    """Trainable parameters that the file does not have."""
    unexpected: list[str]
    """Tensors in the file that the model does not have."""
    metadata: dict[str, Any]
    """The file's header, with JSON values such as `config` parsed."""


def load_trainable(model: torch.nn.Module, path: str | os.PathLike[str], *, strict: bool = True) -> LoadReport:
    """Load a file from `stepsafe export`, which need hold only the parameters that require gradients.

        config = stepsafe.load_trainable(model, "predictor.safetensors").metadata["config"]

    The path may be a URL or `org/repo/file` on the Hub, and the model may be wrapped or compiled. Missing and
    unexpected keys are an error that loads nothing, or with `strict=False` are only reported.
    """
    with tempfile.TemporaryDirectory(prefix="stepsafe-weights-") as downloads:
        source = open_source(os.fspath(path), Path(downloads))
        layout, tensors, metadata = ("folder", {}, {}) if source.is_folder else read_file(source)
        if layout != "safetensors":
            raise BadInput(f"{source} is not a safetensors file. `stepsafe export JOB FILE.safetensors` writes one.")
        entries = ModuleMember((), model).entries()
        filled = {id(entries[key]) for key in tensors if key in entries}
        trainable = [key for key, entry in entries.items() if getattr(entry, "requires_grad", False)]
        missing = [key for key in trainable if id(entries[key]) not in filled]
        report = LoadReport(missing, [key for key in tensors if key not in entries], metadata)
        known = {key: tensor for key, tensor in tensors.items() if key in entries}
        shapes = Mismatch()
        for key, tensor in known.items():
            shapes.compare_tensors((key,), entries[key], tensor.to("meta", entries[key].dtype))
        problems = {"Missing trainable keys": missing, "Unexpected keys": report.unexpected} if strict else {}
        problems["Other shapes"] = shapes.different
        if lines := titled_lines(problems):
            raise BadInput(f"{source} does not fit this {type(model).__name__}, so nothing was loaded.{lines}")
        for key, tensor in known.items():
            entries[key].detach().copy_(tensor)
    return report
