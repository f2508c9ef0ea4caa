"""What modules, optimizers and schedulers carry from step to step outside their `state_dict`.

    watcher.watch(names)            # as they are built
    watcher.settle()                # just before the first step
    changes, _ = watcher.changes()  # at a save
    watcher.restore(changes.found)  # in the next process, after the same two calls

Only what differs from how it was built is reported. Each change is a pair, of where the value lives and its node.
"""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler

from .packing import map_state
from .tensors import Digest, is_sharded
from .values import (
    TORCHS_OWN,
    Catalogue,
    Decoder,
    Encoder,
    OutOfReach,
    class_name,
    fingerprint,
    is_constant,
    loaded_class,
    package_of,
)

Change = tuple[str, Any]

# By name, because importing these classes takes seconds.
WRAPPED_IN = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}
_FSDP1 = "_fsdp_wrapped_module"
_WRAPPED_CHILDREN = ("_checkpoint_wrapped_module", _FSDP1)

_STORES = {"parameter": "_parameters", "buffer": "_buffers", "unsaved buffer": "_buffers", "module": "_modules"}
_SHAPES = ("parameter", "buffer", "module", "absent")
"""These changes decide the keys and shapes of a `state_dict`, so they are made before one is loaded."""
_OF_WRAPPERS = ("training", "require_forward_param_sync")  # after `no_sync`, DDP sends no buffers for one step
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_NOT_OF_MODULES = TORCHS_OWN | {*_STORES.values(), "_non_persistent_buffers_set"}
# transformers adds these hooks at a model's first call, in any process that has not set this attribute.
_LAZY_HOOKS_MODULE = "transformers.utils.output_capturing"
_NOT_OF_MODULES |= {"_output_capturing_hooks_installed"}
_NOT_OF_OPTIMIZERS = TORCHS_OWN | {"state", "param_groups", "defaults", "step"}
_LAZY = {"parameter": nn.UninitializedParameter, "buffer": nn.UninitializedBuffer}
_ABSENT: Change = ("absent", None)


def wrapped_in(module: nn.Module) -> str | None:
    """The name of the child that this module only wraps, if it is DDP or the like."""
    return next((WRAPPED_IN[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in WRAPPED_IN), None)


@dataclass
class Changes:
    found: dict[str, Change] = field(default_factory=dict)
    """By dotted name, parents first."""
    out_of_reach: dict[str, str] = field(default_factory=dict)
    """By dotted name, why something that may have changed is not among them."""


class _Survey:
    """Every object that is watched, and every weight, under names that wrappers do not change."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.holders: dict[str, Any] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self.stored: dict[str, Any] = {}
        self._wrappers: dict[type, str | None] = {}
        self._flattened: set[int] = set()
        self._seen: set[int] = set()
        for name, root in roots.items():
            if isinstance(root, nn.Module):
                self._add_module(name, root, flattened=False)
            elif isinstance(root, torch.Tensor):
                self._add_weight(name, root)
            elif isinstance(root, torch.optim.Optimizer | LRScheduler):
                self.holders[name] = root
        self.stored = {**self.weights, **roots, **self.stored}
        for name, root in roots.items():
            if isinstance(root, torch.optim.Optimizer):
                self._add_optimizer(name, root)

    def _inner(self, module: nn.Module) -> str | None:
        if (kind := type(module)) not in self._wrappers:
            children = (name for name in _WRAPPED_CHILDREN if name in module._modules)
            self._wrappers[kind] = wrapped_in(module) or next(children, None)
        return self._wrappers[kind]

    def unwrapped(self, module: Any) -> Any:
        while module is not None and (inner := self._inner(module)):
            module = module._modules[inner]
        return module

    def _add_module(self, name: str, module: Any, flattened: bool) -> None:
        if inner := self._inner(module):
            self.holders[f"{name}.<{type(module).__name__}>"] = module
            self._add_module(name, module._modules[inner], flattened or inner == _FSDP1)
            return
        self.stored[name] = module
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        self.holders[name] = module
        if flattened:
            self._flattened.add(id(module))
        for key, weight in (*module._parameters.items(), *module._buffers.items()):
            if weight is not None and key not in module._non_persistent_buffers_set:
                self._add_weight(f"{name}.{key}", weight, watched=key in module._parameters)
        for key, child in module._modules.items():
            if child is not None:
                self._add_module(f"{name}.{key}", child, flattened)

    def _add_weight(self, name: str, weight: torch.Tensor, watched: bool = True) -> None:
        self.weights[name] = weight
        if id(weight) not in self._seen and watched:
            self.holders[name] = weight
        self._seen.add(id(weight))

    def _add_optimizer(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        groups = optimizer.param_groups
        self.stored |= {f"{name}.state": optimizer.state, f"{name}.param_groups": groups}
        self.stored |= {f"{name}.param_groups.{index}": group for index, group in enumerate(groups)}
        for index, weight in enumerate(weight for group in groups for weight in group["params"]):
            if id(weight) not in self._seen:
                self._add_weight(f"{name}.params.{index}", weight)
                self.stored[f"{name}.params.{index}"] = weight

    def attributes(self, holder: Any) -> dict[str, Any]:
        if isinstance(holder, torch.Tensor):
            hides = hasattr(holder, "__tensor_flatten__") or hasattr(holder, "_fsdp_flattened")
            own = {} if hides else {key: value for key, value in vars(holder).items() if key not in TORCHS_OWN}
            return own | {"requires_grad": holder.requires_grad}
        if isinstance(holder, nn.Module):
            if self._inner(holder):
                return {key: getattr(holder, key) for key in _OF_WRAPPERS if key in vars(holder)}
            own = {key: value for key, value in vars(holder).items() if key not in _NOT_OF_MODULES and key[:2] != "__"}
            if isinstance(holder, torch.jit.ScriptModule):
                return {"training": holder.training} if hasattr(holder, "training") else {}
            if id(holder) in self._flattened:  # FSDP1 puts views of its own memory in place of the parameters
                return {key: value for key, value in own.items() if not isinstance(value, torch.Tensor)}
            return own
        saved = {*holder.state_dict(), "optimizer"} if isinstance(holder, LRScheduler) else ()
        return {key: value for key, value in vars(holder).items() if key not in _NOT_OF_OPTIMIZERS and key not in saved}

    def registered(self, holder: Any) -> Iterator[tuple[str, str, Any]]:
        """The name, place and value of each parameter, buffer and child."""
        if not isinstance(holder, nn.Module) or self._inner(holder):
            return
        value: Any
        if id(holder) not in self._flattened:
            for key, value in holder._parameters.items():
                yield key, "parameter", value
        for key, value in holder._buffers.items():
            yield key, "unsaved buffer" if key in holder._non_persistent_buffers_set else "buffer", value
        for key, value in holder._modules.items():
            yield key, "module", self.unwrapped(value)


class _Glance:
    """Tells quickly that a holder is as built, if it has only constants and lists of them. Most layers do."""

    def __init__(self, holder: Any, lists: list[list[Any]], weights: list[torch.Tensor]) -> None:
        self._holder, self._lists, self._weights = holder, lists, weights
        self._objects, self._shapes = self._look()

    @staticmethod
    def of(holder: Any, survey: _Survey) -> _Glance | None:
        if isinstance(holder, torch.jit.ScriptModule):  # its attributes are not in `vars`
            return None
        registered = [(place, value) for _, place, value in survey.registered(holder) if value is not None]
        weights = [value for place, value in registered if place != "module"]
        lists = [value for value in survey.attributes(holder).values() if not is_constant(value)]
        simple = all(type(each) is list and is_constant(tuple(each)) for each in lists) and not any(
            map(is_lazy, weights)
        )
        return _Glance(holder, lists, weights) if simple and "unsaved buffer" not in dict(registered) else None

    def _look(self) -> tuple[list[Any], list[Any]]:
        holder = self._holder
        objects = [*vars(holder).values()]
        if isinstance(holder, nn.Module):
            for store in (
                holder._parameters,
                holder._buffers,
                holder._modules,
                holder._forward_pre_hooks,
                holder._forward_hooks,
            ):
                objects += store.values()
        elif isinstance(holder, torch.Tensor):
            objects.append(holder.requires_grad)
        for items in self._lists:
            objects += (*items, items)
        return objects, [(each.shape, each.dtype) for each in self._weights]

    def is_same(self) -> bool:
        objects, shapes = self._look()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and shapes == self._shapes
        )


@dataclass
class _AsBuilt:
    holder: Any
    constants: dict[str, Any] = field(default_factory=dict)
    """Attributes that need no second look for as long as they are the same objects."""
    fingerprints: dict[str, Any] = field(default_factory=dict)
    too_large: dict[str, str] = field(default_factory=dict)
    hooks: dict[str, set[int]] | None = None
    glance: _Glance | None = None


class Watcher:
    """`roots` returns the objects by name. Those of other kinds are not looked into, as being stored elsewhere."""

    def __init__(self, roots: Callable[[], Mapping[str, Any]], digest: Digest = zlib.crc32) -> None:
        self._roots, self._digest = roots, digest
        self._catalogue = Catalogue()
        self._built: dict[int, _AsBuilt] = {}
        self._replaced: dict[str, Change] = {}

    def weights(self) -> dict[str, torch.Tensor]:
        """Parameters, persistent buffers, watched tensors, and those that only an optimizer holds, by dotted name."""
        return _Survey(self._roots()).weights

    def stored(self) -> dict[str, Any]:
        """The roots, and the modules, weights, parameter groups and attributes below them."""
        return self._catalogue.built | _Survey(self._roots()).stored

    def watch(self, names: Collection[str]) -> None:
        """Note how the roots with these names, and those below them, are built."""
        survey, encoder = self._survey(), Encoder(self._catalogue, building=True)
        starts = tuple(f"{name}." for name in names)
        new = {
            name: each
            for name, each in survey.holders.items()
            if f"{name}.".startswith(starts) and id(each) not in self._built
        }
        for name, holder in new.items():
            self._catalogue.packages.add(package_of(type(holder)))
            self._catalogue.add_built(holder, name)
        for name, holder in new.items():
            built = self._built[id(holder)] = _AsBuilt(holder)
            current = self._current(name, holder, survey, encoder, built.too_large)
            built.fingerprints = {key: self._fingerprint(change) for key, change in current.items()}
            attributes = survey.attributes(holder).items()
            built.constants = {key: value for key, value in attributes if is_constant(value) or current[key] is None}
            built.glance = _Glance.of(holder, survey)

    def settle(self) -> None:
        """Count as built the objects and hooks that the program has attached since `watch`. It does so every time."""
        survey, encoder = self._survey(), Encoder(self._catalogue, building=True)
        for name, holder in survey.holders.items():
            built = self._built.get(id(holder))
            self._current(f"{name}@start", holder, survey, encoder, {}, built.constants if built else None)
            if built and isinstance(holder, nn.Module):
                built.hooks = {kind: set(getattr(holder, kind)) for kind in _HOOKS}

    def changes(self, also: Collection[str] = ()) -> tuple[Changes, dict[str, torch.Tensor]]:
        """What differs from how it was built, and the attributes named in `also`. Then the same as `weights()`."""
        survey, encoder, changes = self._survey(), Encoder(self._catalogue), Changes()
        forced = {name.rpartition(".")[0] for name in also}
        for name, holder in survey.holders.items():
            built = self._built.get(id(holder))
            if _holds_back_gradients(holder):
                changes.out_of_reach[name] = "has gradients that FSDP2 has not reduced. Let each step end with a sync"
            if built is None and type(holder) is torch.Tensor:
                continue  # a result that the loop keeps
            if built and built.glance and name not in forced and built.glance.is_same():
                continue
            built = built or _AsBuilt(holder)
            skipped = {} if name in forced else built.constants
            current = self._current(name, holder, survey, encoder, changes.out_of_reach, skipped)
            for key, change in current.items():
                if change and (f"{name}.{key}" in also or self._fingerprint(change) != built.fingerprints.get(key)):
                    changes.found[f"{name}.{key}"] = change
            changes.found |= {f"{name}.{key}": _ABSENT for key in built.fingerprints if key not in current}
            changes.out_of_reach |= built.too_large
        changes.out_of_reach |= encoder.doubts
        return changes, survey.weights

    def undo(self) -> None:
        """Put back what `reshape` and `restore` have replaced."""
        replaced, self._replaced = self._replaced, {}
        self._apply(replaced, remember=False)

    def reshape(self, found: Mapping[str, Change]) -> None:
        """Give modules the children, and weights the shapes, that they had."""
        weights = self.weights() if found else {}
        # A weight may have become a plain attribute, as pruning makes it.
        shapes = {name: change for name, change in found.items() if change[0] in _SHAPES or name in weights}
        self._apply({name: change if change[0] in _SHAPES else _ABSENT for name, change in shapes.items()})

    def restore(self, found: Mapping[str, Change]) -> dict[str, str]:
        """Put back all but shapes. It may be repeated. Returns by name why something could not be put back."""
        return self._apply({name: change for name, change in found.items() if change[0] not in _SHAPES})

    def commit(self) -> None:
        """No restore will be undone, so let go of what that would take."""
        self._replaced, self._catalogue.made = {}, {}

    def _survey(self) -> _Survey:
        survey = _Survey(self._roots())
        self._catalogue.set_stored(survey.stored)
        return survey

    def _current(
        self,
        name: str,
        holder: Any,
        survey: _Survey,
        encoder: Encoder,
        out_of_reach: dict[str, str],
        skipped: Mapping[str, Any] | None = None,
    ) -> dict[str, Change | None]:
        """All that the holder has. None stands for a value that is out of reach, or is still that in `skipped`."""
        current: dict[str, Change | None] = {}
        values = []
        for key, value in survey.attributes(holder).items():
            if skipped and skipped.get(key, current) is value:
                current[key] = None
            else:
                values.append((key, "attribute", value))
        for key, place, value in (*values, *survey.registered(holder), *self._added_hooks(holder)):
            try:
                node = self._shape(place, value) if place in _SHAPES else encoder.encode(value, f"{name}.{key}")
                current[key] = place, node
            except OutOfReach as reason:
                current[key], out_of_reach[f"{name}.{key}"] = None, str(reason)
        return current

    def _fingerprint(self, change: Change | None) -> Any:
        if change is None or change[0] not in _SHAPES:
            return change and (change[0], fingerprint(change[1], self._digest))
        place, node = change
        # A weight that is replaced by one of the same shape, as many buffers are at each step, comes back all the same.
        return change if node is None or place == "module" else (place, node["shape"], node["dtype"])

    def _added_hooks(self, holder: Any) -> Iterator[tuple[str, str, Any]]:
        built = self._built.get(id(holder))
        if isinstance(holder, nn.Module) and (built is None or built.hooks is not None):
            for kind in _HOOKS:
                old = built.hooks[kind] if built and built.hooks else ()
                new = (hook for key, hook in getattr(holder, kind).items() if key not in old)
                if added := tuple(hook for hook in new if getattr(hook, "__module__", "") != _LAZY_HOOKS_MODULE):
                    yield kind, "hooks", added

    def _shape(self, place: str, value: Any) -> dict[str, Any] | None:
        if value is None:
            return None
        built = self._catalogue.built_names.get(id(value))
        if place == "module":
            if built is None and not self._catalogue.can_make(type(value)):
                raise OutOfReach(f"is a new {type(value).__name__}, which cannot be made again")
            return {"built": built, "class": None if built else class_name(type(value))}
        return {"built": built, "shape": None if is_lazy(value) else value.shape, "dtype": value.dtype}

    def _apply(self, found: Mapping[str, Change], remember: bool = True) -> dict[str, str]:
        failed: dict[str, str] = {}
        if not found:
            return failed
        survey, decoder = self._survey(), Decoder(self._catalogue)
        if remember and (new := [name for name in found if name not in self._replaced]):
            self._remember(new, survey)
        for name, (place, node) in found.items():
            owner, _, key = name.rpartition(".")
            try:
                if owner in survey.holders:
                    self._put(survey.holders[owner], key, place, node, decoder)
                elif not owner.endswith(">"):  # a wrapper may have gone
                    raise OutOfReach(f"belongs to {owner}, which has not been built")
            except OutOfReach as reason:
                failed[name] = str(reason)
            if place == "module":
                survey = self._survey()
        return failed

    def _remember(self, names: list[str], survey: _Survey) -> None:
        """Keep what is about to be replaced, in case this checkpoint turns out to be damaged."""
        encoder, held = Encoder(self._catalogue), {}
        for name in names:
            owner, _, key = name.rpartition(".")
            if id(survey.holders.get(owner)) in self._built:
                if owner not in held:
                    held[owner] = self._current(owner, survey.holders[owner], survey, encoder, {})
                if change := held[owner].get(key, _ABSENT):
                    self._replaced[name] = map_state(lambda tensor: tensor.clone(), change)

    def _put(self, holder: Any, key: str, place: str, node: Any, decoder: Decoder) -> None:
        if key == ("requires_grad" if isinstance(holder, torch.Tensor) else "training"):
            setattr(holder, key, node)
        elif place == "hooks":
            self._put_hooks(holder, key, decoder.decode(node))
        elif key not in _HOOKS:
            value = self._shaped(holder, key, place, node) if place in _SHAPES else decoder.decode(node)
            target = getattr(holder, _STORES[place]) if place in _STORES else vars(holder)
            others = [getattr(holder, store, {}) for store in _STORES.values()]
            for store in (vars(holder), *others):
                if store is not target or place == "absent":
                    store.pop(key, None)
            if place != "absent":
                target[key] = value
            if place.endswith("buffer"):
                unsaved = holder._non_persistent_buffers_set
                (unsaved.discard if place == "buffer" else unsaved.add)(key)

    def _put_hooks(self, module: nn.Module, kind: str, hooks: Any) -> None:
        built = self._built.get(id(module))
        if built is None:
            getattr(module, kind).clear()
        elif built.hooks is None:  # `settle` would take them for the program's own
            return
        for hook in hooks:
            (module.register_forward_hook if kind == "_forward_hooks" else module.register_forward_pre_hook)(hook)

    def _shaped(self, holder: Any, key: str, place: str, node: dict[str, Any] | None) -> Any:
        """A child or a weight of the stored class or shape. Its values come with the `state_dict`."""
        if node is None:
            return None
        value = self._catalogue.built.get(node["built"])
        if place == "module":
            if node["built"]:
                return value if value is not None else holder._modules.get(key)
            value = object.__new__(loaded_class(node["class"], nn.Module))
            nn.Module.__init__(value)
            return value
        value = getattr(holder, _STORES[place]).get(key) if value is None else value
        if is_sharded(value) or (value is None and node["shape"] is None):
            return value
        if node["shape"] is None:  # lazy again, as it was built
            value.data, value.__class__ = torch.empty(0, dtype=value.dtype, device=value.device), _LAZY[place]
        elif value is not None and is_lazy(value):
            value.materialize(node["shape"], dtype=node["dtype"])
        elif value is not None and value.shape == node["shape"]:
            if value.dtype != node["dtype"]:  # its values must stay, since an omitted weight gets no others
                value.data = value.data.to(node["dtype"])
        else:
            device = self._catalogue.device if value is None else value.device
            empty = torch.zeros(node["shape"], dtype=node["dtype"], device=device)
            if value is None:
                return nn.Parameter(empty, requires_grad=False) if place == "parameter" else empty
            value.data = empty
        return value


def _holds_back_gradients(holder: Any) -> bool:
    """After `set_requires_gradient_sync(False)`, FSDP2 sums gradients in whole copies that only it can reach."""
    if not hasattr(type(holder), "_get_fsdp_state"):
        return False
    state = holder._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return any(
        each.unsharded_accumulated_grad is not None
        or getattr(vars(each).get("_unsharded_param"), "grad", None) is not None
        for group in groups
        for each in group.fsdp_params
    )
