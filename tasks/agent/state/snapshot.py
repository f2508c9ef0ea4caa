"""A program's state at one step, as named tensors. Two of them hold the graph."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Dataset

from ..attributes import Watcher, wrapped_in
from ..carried import find, generator_paths
from ..generators import state_of
from ..tensors import is_sharded
from ..values import package_of
from .constants import JSON
from .graph import Node, Scopes, Walk, inline
from .reach import only_reports
from .unchanged import AsBuilt, is_data

STATE = "_state"
"""A tensor's name is GROUP/KEY. Each trained model is a group with its `state_dict`'s keys, and this holds the rest."""
GRAPH, BLOB = "_graph/json", "_graph/bytes"

PlaceOf = Callable[[Any, Callable[[Any], Any]], Node | None]
"""Says where an iterator stands, if that matters. Its second argument makes a reference to an object."""

MOST_OBJECTS = 1_000_000

_LARGEST_INLINE = 64
_SMALLEST_FROZEN = 1 << 16


@dataclass
class Snapshot:
    """Its tensors are still the program's."""

    graph: dict[str, Any]
    numbers: dict[int, int]
    """By an object's id, the number of its node."""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    may_be_frozen: set[str] = field(default_factory=set)
    tied: dict[str, str] = field(default_factory=dict)
    """The second names of a model's weights, each with its first."""
    trainable: dict[str, list[str]] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    """By path, why something may not come back as it is."""
    sharded: list[str] = field(default_factory=list)


def as_tensors(document: Any) -> dict[str, torch.Tensor]:
    """JSON, with its `bytes` values moved to a second tensor."""
    blob, places = bytearray(b"\0"), dict[bytes, int]()

    def move(data: bytes) -> dict[str, Any]:
        if data not in places:
            places[data] = len(blob)
            blob.extend(data)
        return {"$bytes": [places[data], len(data)]}

    text = bytearray(json.dumps(document, default=move, separators=(",", ":"), check_circular=False).encode())
    return {GRAPH: torch.frombuffer(text, dtype=torch.uint8), BLOB: torch.frombuffer(blob, dtype=torch.uint8)}


def document_in(tensors: Mapping[str, torch.Tensor]) -> Any:
    blob = tensors[BLOB].numpy().data

    def fetch(node: dict[str, Any]) -> Any:
        return bytes(blob[node["$bytes"][0] :][: node["$bytes"][1]]) if "$bytes" in node else node

    return json.loads(tensors[GRAPH].numpy().tobytes(), object_hook=fetch)


class Surveyor:
    """Takes the snapshots of one phase."""

    def __init__(self) -> None:
        self.as_built = AsBuilt()
        self.foreign: dict[str, tuple[int, Any, str]] = {}
        """By path, a closed object's id, the paths of its generators, and its plain fields."""

    def take(self, scopes: Scopes, place_of: PlaceOf, opening: bool, thorough: bool) -> Snapshot:
        """An `opening` snapshot shows how the program built its data."""
        walk = _WholeWalk(self, place_of, opening, thorough)
        snapshot = Snapshot(walk.graph(scopes), walk.numbers, doubts=walk.doubts)
        self.as_built.forget_the_rest()
        walk.name_tensors(snapshot)
        return snapshot


class _WholeWalk(Walk):
    def __init__(self, surveyor: Surveyor, place_of: PlaceOf, opening: bool, thorough: bool) -> None:
        super().__init__()
        self.doubts: dict[str, str] = {}
        self._surveyor, self._place_of, self._opening, self._thorough = surveyor, place_of, opening, thorough
        self._kept: dict[int, torch.Tensor] = {}

    def leaves_out(self, value: Any, number: int) -> Node | None:
        if number >= MOST_OBJECTS:
            self.doubts["The program"] = f"holds more than {MOST_OBJECTS:,} objects, and those beyond are not stored"
            return {"closed": True, "library": True}
        if not is_data(value):
            return None
        as_built = self._surveyor.as_built
        # A tensor outside a data set may be a memory bank, written through `.data` a few rows at a time.
        thorough = self._thorough or (isinstance(value, torch.Tensor) and id(value) not in self._held_by_data_sets())
        summary = as_built.add(value) if self._opening else as_built.summary_if_same(value, thorough)
        return None if summary is None else {"closed": True, "as_built": summary, "path": self.paths[number]}

    def keep(self, tensor: torch.Tensor, number: int) -> Node:
        self._kept[number] = tensor
        return {}

    def closed(self, value: Any, number: int) -> Node:
        kind, path = type(value), self.paths[number]
        if issubclass(kind, io.IOBase):
            with suppress(OSError, ValueError):
                value.flush()  # what the program logged up to a checkpoint is not logged again
        elif issubclass(kind, torch.Tensor):
            if isinstance(value, torch.nn.Parameter) and value.requires_grad and _hides_values(value):
                self.doubts[path] = f"is a {kind.__name__} whose values cannot be read"
        elif issubclass(kind, Iterator):
            if node := self._place_of(value, lambda part: self.value(part, path, "<source>")):
                return node | {"path": path}
        elif not (only_reports(kind) or issubclass(kind, type)):
            return self._foreign(value, path)
        return {}

    def _foreign(self, value: Any, path: str) -> Node:
        """Of another library's object, such as a chain of augmentations, only the generators are kept."""
        now = repr([(name, each) for name, each in getattr(value, "__dict__", {}).items() if type(each) in JSON])
        identity, paths, before = self._surveyor.foreign.get(path, (0, [], now))
        if identity != id(value):
            paths = [each for each in generator_paths(value) if all(type(key) in JSON for key in each)]
        self._surveyor.foreign[path] = id(value), paths, before
        if now != before:
            self.doubts[path] = f"is a {type(value).__name__} of the library {package_of(type(value))}, and has changed"
        found = [(each, find(value, each)) for each in paths]
        return {"generators": [[each, state_of(generator)] for each, generator in found if generator]} if found else {}

    def _held_by_data_sets(self) -> set[int]:
        fields = [each for data in self.objects if issubclass(type(data), Dataset) for each in vars(data).values()]
        return {id(part) for each in fields for part in (each[:16] if type(each) in (list, tuple) else [each])}

    def name_tensors(self, snapshot: Snapshot) -> None:
        names = self._weight_names(snapshot)
        data = self._held_by_data_sets()
        for number, tensor in self._kept.items():
            node, name = self.nodes[number], names.get((tensor.data_ptr(), tensor.shape))
            if name is None and tensor.nbytes <= _LARGEST_INLINE and type(tensor) is torch.Tensor:
                node.update(inline(tensor))
                continue
            name = name or f"{STATE}/{self.paths[number]}"
            while name in snapshot.tensors:
                name += "'"
            node["name"], snapshot.tensors[name] = name, tensor
            rests = isinstance(tensor, torch.nn.Parameter) or id(tensor) in data
            if rests and not tensor.requires_grad and tensor.nbytes >= _SMALLEST_FROZEN:
                snapshot.may_be_frozen.add(name)
        snapshot.tied = {second: first for second, first in snapshot.tied.items() if first in snapshot.tensors}
        snapshot.sharded = [path for value, path in zip(self.objects, self.paths, strict=True) if _is_split(value)]

    def _weight_names(self, snapshot: Snapshot) -> dict[Any, str]:
        """By memory, the names that `show` and `export` know the trained models' weights by."""
        names: dict[Any, str] = {}
        for model_name, model in self._trained_models().items():
            trainable = snapshot.trainable[model_name] = []
            for path, weight in Watcher({"": model}.copy).weights().items():
                if (
                    type(weight).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
                    and weight.layout is torch.strided
                ):
                    name = f"{model_name}/{path[1:]}"
                    if (first := names.setdefault((weight.data_ptr(), weight.shape), name)) != name:
                        snapshot.tied[name] = first
                    trainable += [path[1:]] * weight.requires_grad
        return names

    def _trained_models(self) -> dict[str, torch.nn.Module]:
        """The outermost modules that hold a parameter of some optimizer."""
        kinds = [(type(value), value, path) for value, path in zip(self.objects, self.paths, strict=True)]
        optimizers = [vars(value) for kind, value, _ in kinds if issubclass(kind, torch.optim.Optimizer)]
        trained = {id(p) for each in optimizers for group in each.get("param_groups", ()) for p in group["params"]}
        modules = [(value, path) for kind, value, path in kinds if issubclass(kind, torch.nn.Module)]
        modules = [(module, path) for module, path in modules if not wrapped_in(module)]
        inner = {
            id(_unwrapped(child)) for module, _ in modules for child in module._modules.values() if child is not None
        }
        found: dict[str, torch.nn.Module] = {}
        for module, path in modules:
            if id(module) not in inner and any(id(p) in trained for p in module.parameters()):
                name = next(part for part in reversed(path.split(".")) if part not in ("module", "_orig_mod"))
                name = name if name.isidentifier() and name[0] != "_" else "model"
                found[f"{name}{len(found)}" if name in found else name] = module
        return found


def _unwrapped(module: Any) -> Any:
    while inner := wrapped_in(module):
        module = module._modules[inner]
    return module


def _hides_values(tensor: torch.Tensor) -> bool:
    return not (is_sharded(tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)


def _is_split(value: Any) -> bool:
    """Whether the ranks each hold a part of it, as under FSDP or DeepSpeed."""
    kind = type(value)
    if kind.__name__ in ("FullyShardedDataParallel", "DeepSpeedEngine"):
        return True
    return issubclass(kind, torch.Tensor) and is_sharded(value)
