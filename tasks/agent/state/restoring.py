"""From a graph back to live objects.

The new process has built its own model, optimizer and data. Each stored object is matched with the live one that is
reached by the same path, and fills it in place, so that every reference to it stays good. The others are made anew.
"""

from __future__ import annotations

import array
import collections
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..generators import set_state
from ..packing import unpack
from ..tensors import fill, is_dense
from ..values import OutOfReach, blank, is_only_fields, new_generator, refill, set_field
from .constants import class_name, class_named, decode_constant, named, stable_name
from .graph import Node, Scopes, fields_in
from .reach import CONTAINERS, EVERY_FIELD, fields_to_keep

ABSENT: Any = object()

_BUILT_WITH_CARE = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


class Restore:
    """`stand_in` gets the class of an object that neither exists nor can be made, and returns what takes its place.

    Without it, the variable or field stays as it is. So does every field of a library's object.
    """

    def __init__(
        self,
        graph: Mapping[str, Any],
        tensors: Mapping[str, torch.Tensor],
        stand_in: Callable[[str], Any] | None = None,
        known: Mapping[int, Any] | None = None,
    ) -> None:
        self.nodes: list[Node] = graph["nodes"]
        self.objects: dict[int, Any] = dict(known or {})
        """By node, the live object."""
        self._variables, self._tensors, self._stand_in = graph["variables"], tensors, stand_in
        self._claimed: set[int] = set()
        self._candidates: list[tuple[int, torch.Tensor]] = []
        self._blocks: dict[int, int] = {}
        self._made: set[int] = set()
        self._unfilled: collections.deque[int] = collections.deque()

    def into(self, scopes: Scopes, rebound: Collection[str] = ()) -> dict[str, dict[str, Any]]:
        """Fill the objects, and return the variables that must be assigned.

        `rebound` names the variables that the loop assigns again and again. Such a one may now point at any part of
        the data, which must not be overwritten with the part that it pointed at then.
        """
        variables = self._match_variables(scopes, rebound)
        self._unfilled.extend(self.objects)
        assigned: dict[str, dict[str, Any]] = {scope: {} for scope in scopes}
        for scope, name, saved, live in variables:
            if (value := self.value(saved, live)) is not live:
                assigned[scope][name] = value
        self._fill_all()
        return assigned

    def weights_into(self, scopes: Scopes) -> None:
        """Fill only the parameters that exist already, and change nothing else."""
        self._match_variables(scopes, ())
        for number, live in self.objects.items():
            is_weight = issubclass(type(live), torch.nn.Parameter) and "name" in self.nodes[number]
            if is_weight and (saved := self._values(self.nodes[number])).shape == live.shape:
                fill(live, saved)

    def _match_variables(self, scopes: Scopes, rebound: Collection[str]) -> list[tuple[str, str, Any, Any]]:
        variables = [
            (scope, name, saved, names.get(name, ABSENT))
            for scope, names in scopes.items()
            for name, saved in self._variables.get(scope, {}).items()
        ]
        self._match([(saved, live) for _, name, saved, live in variables if name not in rebound])
        self._match([(saved, live) for _, name, saved, live in variables if name in rebound and _is_built(live)])
        self._match_tensors()
        return variables

    def value(self, saved: Any, live: Any = ABSENT) -> Any:
        """The object or constant that was stored. Where it equals the live one, that one stays."""
        if type(saved) is not list:
            constant = self._constant(saved)
            return live if type(live) is type(constant) and type(live) in (str, int) and live == constant else constant
        number = saved[0]
        if number not in self.objects:
            node = self.nodes[number]
            if "closed" in node and self._fits(node, live):
                return live
            try:
                self.objects[number] = self._make(node, live)
            except OutOfReach:
                return live if self._stand_in is None or "library" in node else self._stand_in(node["class"])
            self._made.add(number)
            self._unfilled.append(number)
        return self.objects[number]

    def _constant(self, saved: Any) -> Any:
        if type(saved) is dict:
            return id(self.value(saved["id"])) if "id" in saved else decode_constant(saved)
        # Pickle writes one text object once, so `torch.save` gives the same bytes only if keys are shared as before.
        return sys.intern(saved) if type(saved) is str else saved

    def _fits(self, node: Node, live: Any) -> bool:
        if live is ABSENT or class_name(type(live)) != node["class"]:
            return False
        if "array" in node:  # a view may look into the data set
            same = live.dtype.str == node["array"] and list(live.shape) == list(node["shape"])
            return bool(same and live.flags.owndata and live.flags.writeable)
        return "code" not in node or stable_name(live) == node["code"]

    def _match(self, pairs: list[tuple[Any, Any]]) -> None:
        waiting, looked_into = collections.deque(pairs), set()
        while waiting:
            saved, live = waiting.popleft()
            if type(saved) is not list or (number := saved[0]) in self.objects or id(live) in self._claimed:
                continue
            node = self.nodes[number]
            if (number, id(live)) in looked_into or not self._fits(node, live):
                continue
            looked_into.add((number, id(live)))
            if "tensor" in node:
                self._candidates.append((number, live))
            elif "immutable" not in node and "text" not in node:
                self.objects[number] = live
                self._claimed.add(id(live))
            waiting.extend(self._parts(node, live))

    def _parts(self, node: Node, live: Any) -> Iterator[tuple[Any, Any]]:
        """Each stored value inside the node, with the live one at the same place."""
        if "fields" in node:
            fields = fields_in(live)
            yield from ((saved, fields.get(name, ABSENT)) for name, saved in node["fields"].items())
        if "items" in node:
            yield from zip(node["items"], self._live_items(node, live), strict=True)

    def _live_items(self, node: Node, live: Any) -> list[Any]:
        in_order = [] if live is ABSENT else list(dict.values(live) if "keys" in node else live)
        in_order = in_order[: len(node["items"])] + [ABSENT] * (len(node["items"]) - len(in_order))
        if "keys" not in node:
            return in_order
        pairs = zip(node["keys"], in_order, strict=True)
        return [item if type(key) in (list, dict) else dict.get(live, key, ABSENT) for key, item in pairs]

    def _match_tensors(self) -> None:
        """Two tensors that share memory now, and did not then, cannot both be filled. Parameters come first."""
        self._candidates.sort(key=lambda each: (not isinstance(each[1], torch.nn.Parameter), -each[1].numel()))
        for number, live in self._candidates:
            if (
                number not in self.objects
                and id(live) not in self._claimed
                and self._can_fill(self.nodes[number], live)
            ):
                self.objects[number] = live
                self._claimed.add(id(live))

    def _can_fill(self, node: Node, live: torch.Tensor) -> bool:
        if "packed" in node or not is_dense(live):
            return "packed" in node and not is_dense(live) and live.layout is torch.strided
        if not live.is_leaf:
            return "computed" in node and live._is_view()  # it follows the weight that it is a view of
        is_parameter = isinstance(live, torch.nn.Parameter)
        if not is_parameter and "memory" in node:
            saved = self._values(node)
            place = [live.storage_offset(), live.untyped_storage().nbytes()]
            if (live.shape, live.dtype, place) != (saved.shape, saved.dtype, node["memory"][1:]):
                return False
        block = node.get("memory", [None])[0]
        owner = self._blocks.setdefault(live.untyped_storage().data_ptr(), block)
        return is_parameter or (block is not None and owner == block)

    def _values(self, node: Node) -> torch.Tensor:
        if "alias" in node:
            return self._values(self.nodes[node["alias"]])
        if "name" in node:
            return self._tensors[node["name"]]
        if "values" not in node:
            raise OutOfReach("was not stored")
        name, shape, data = node["values"]
        raw = torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
        return raw.view(getattr(torch, name)).view(shape) if data else torch.empty(shape, dtype=getattr(torch, name))

    def _make(self, node: Node, live: Any) -> Any:
        if "closed" in node:
            if (found := named(node["code"]) if "code" in node else None) is None:
                raise OutOfReach("cannot be made")
            return found
        if "text" in node:
            return node["text"]
        if "tensor" in node:
            return self._make_tensor(node)
        if "array" in node:
            return np.empty(node["shape"], node["array"])
        if "generator" in node:
            return new_generator(node)
        if "immutable" in node:
            return self._make_immutable(node, live)
        kind = class_named(node["class"])
        if fields_to_keep(kind) not in ((), EVERY_FIELD) or not is_only_fields(kind):
            raise OutOfReach("cannot be made")
        made = blank(kind)
        if "maxlen" in node:
            collections.deque.__init__(made, (), node["maxlen"])
        return made

    def _make_immutable(self, node: Node, live: Any) -> Any:
        fits = self._fits(node, live)
        items = self._items(node, live if fits else ABSENT)
        if fits and _are_same(items, live):
            return live
        kind = class_named(node["class"])
        return getattr(kind, "_make", kind)(items)

    def _make_tensor(self, node: Node) -> Any:
        if "packed" in node:
            made = self._unpacked(node).clone().to(_present(node["tensor"]))
        elif "alias" in node:
            made = self.value([node["alias"]]).detach()
        else:
            saved, device = self._values(node), _present(node["tensor"])
            is_layout = "stride" in node and 0 not in node["stride"] and node["memory"][2] == saved.nbytes
            stride = node["stride"] if is_layout else saved.stride()
            made = torch.empty_strided(saved.shape, stride, dtype=saved.dtype, device=device)
        kind = class_named(node["class"], torch.Tensor)
        if kind is torch.nn.Parameter:
            return torch.nn.Parameter(made, requires_grad=False)
        return made if type(made) is kind else made.as_subclass(kind)

    def _unpacked(self, node: Node) -> Any:
        """Its parts are made apart from all else, since they must be filled before they can be put together."""
        parts = Restore({"nodes": self.nodes, "variables": {}}, self._tensors)
        packed = parts.value(node["packed"])
        parts._fill_all()
        return unpack(packed)

    def _fill_all(self) -> None:
        gradients = []
        while self._unfilled:
            number = self._unfilled.popleft()
            node, value = self.nodes[number], self.objects[number]
            if "tensor" in node:
                self._fill_tensor(value, node)
                gradients.append((value, self.value(node.get("fields", {}).get("grad"))))
            elif "array" in node:
                np.copyto(value, self._values(node).numpy().view(node["array"]).reshape(node["shape"]))
            elif "generator" in node:
                set_state(value, node["generator"])
            elif isinstance(value, CONTAINERS) and ("items" in node or "numbers" in node):
                self._fill_container(value, node)
            if "fields" in node and class_name(type(value)) == node["class"]:
                self._fill_fields(value, node, is_new=number in self._made)
        for tensor, gradient in gradients:
            if tensor.requires_grad and tensor.is_leaf:
                tensor.grad = gradient

    def _fill_tensor(self, tensor: torch.Tensor, node: Node) -> None:
        if not tensor.is_leaf:
            return
        if "packed" in node:
            fill(tensor, self._unpacked(node))
        elif (saved := self._values(node)).shape != tensor.shape or saved.dtype != tensor.dtype:
            tensor.data = saved.to(tensor.device, copy=True)
        elif not same_bytes(tensor, saved):  # it may be mapped from a file, or be an expanded constant
            fill(tensor, saved)
        if tensor.requires_grad != node["trained"]:
            tensor.requires_grad_(node["trained"])

    def _items(self, node: Node, live: Any) -> list[Any]:
        if "numbers" in node:
            return array.array(node["numbers"], node["data"]).tolist()
        return list(map(self.value, node["items"], self._live_items(node, live)))

    def _fill_container(self, container: Any, node: Node) -> None:
        items = self._items(node, container)
        keys = [self.value(key) for key in node["keys"]] if "keys" in node else None
        kept = [i for i, item in enumerate(items) if item is not ABSENT and (keys is None or keys[i] is not ABSENT)]
        keys, items = keys and [keys[i] for i in kept], [items[i] for i in kept]
        # A loop may be going over the container, and would raise if it were emptied.
        if not _are_same(items if keys is None else keys, container):
            refill(container, keys, items)
        elif keys is not None:
            dict.update(container, zip(keys, items, strict=True))
        if "factory" in node and callable(factory := self.value(node["factory"], container.default_factory)):
            container.default_factory = factory

    def _fill_fields(self, value: Any, node: Node, is_new: bool) -> None:
        live, stored = fields_in(value), node["fields"]
        for name, saved in stored.items():
            old = live.get(name, ABSENT)
            # A name in brackets leads to an object that is filled in place. It cannot be assigned.
            if name.startswith("<") or (name == "grad" and "tensor" in node) or (new := self.value(saved, old)) is old:
                continue
            (setattr if isinstance(value, type | types.CellType) else set_field)(value, name, new)
        if fields_to_keep(type(value)) is EVERY_FIELD:
            for name in live.keys() - stored.keys():
                object.__delattr__(value, name)
        if is_new and isinstance(value, torch.optim.Optimizer):
            torch.optim.Optimizer.__setstate__(value, {})  # gives it the tables of hooks


def _are_same(new: list[Any], old: Any) -> bool:
    return len(new) == len(old) and all(
        a is b or (type(a) is type(b) and type(a) in (str, int) and a == b) for a, b in zip(new, old, strict=True)
    )


def _is_built(live: Any) -> bool:
    """Whether there is more to it than a checkpoint holds, so that it is better filled than made anew."""
    kind = type(live)
    is_value = issubclass(kind, torch.Tensor | np.ndarray | tuple) or fields_to_keep(kind) in ((), EVERY_FIELD)
    return issubclass(kind, _BUILT_WITH_CARE) or not is_value


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For tensors of one shape and dtype. False where telling would cost more than copying."""
    if first.device != second.device or first.is_conj() or first.is_neg():
        return False
    with suppress(RuntimeError):
        return torch.equal(*(each.detach().reshape(-1).view(torch.uint8) for each in (first, second)))
    return False


def _present(device: str) -> str:
    """The device, or the CPU on a machine that lacks it."""
    kind, _, index = device.partition(":")
    return "cpu" if kind == "cuda" and int(index or 0) >= torch.cuda.device_count() else device
