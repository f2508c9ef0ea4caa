"""Sparse, quantized and subclass tensors as dicts of dense ones, which is all that a checkpoint holds."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch

from .tensors import PLAIN_TENSORS, has_values, inner_tensors, is_dense, is_sharded
from .values import Catalogue, Decoder, Encoder, OutOfReach, class_name, loaded_class, package_of

PACKED = "$tensor"
"""The key that marks a packed tensor, and says of which kind it is."""
_DEEPEST = 64
_CONTAINERS = (dict, list, tuple)


def map_state(change: Callable[[Any], Any], state: Any, depth: int = 0) -> Any:
    """The state with `change` applied to each tensor, packed or not. Containers without a change are not copied."""
    if isinstance(state, torch.Tensor) or (type(state) is dict and PACKED in state):
        return change(state)
    if not isinstance(state, _CONTAINERS) or depth > _DEEPEST:
        return state
    old = state.values() if isinstance(state, dict) else state
    new = [map_state(change, item, depth + 1) for item in old]
    if all(map(operator.is_, old, new)):
        return state
    if not isinstance(state, dict):
        return getattr(state, "_make", type(state))(new)
    changed = copy.copy(state)
    for key, item in zip(state, new, strict=True):
        changed[key] = item
    return changed


def _is_all_dense(state: Any, depth: int = 0) -> bool:
    """True for nearly every state, and much quicker than going through it with `map_state`."""
    for item in state.values() if isinstance(state, dict) else state:
        if type(item) is torch.Tensor:
            if item.layout is not torch.strided or item.is_quantized:
                return False
        elif isinstance(item, _CONTAINERS):
            if depth < _DEEPEST and not _is_all_dense(item, depth + 1):
                return False
        elif type(item) not in (int, float) and isinstance(item, torch.Tensor) and not is_sharded(item):
            return False
    return True


def pack(state: Any) -> Any:
    """A tensor that cannot be packed stays as it is, for the store to refuse by name."""
    return state if _is_all_dense([state]) else map_state(_packed, state)


def unpack(state: Any) -> Any:
    return map_state(lambda each: _unpacked(each) if isinstance(each, dict) else each, state)


def unpack_shapes(outline: Any) -> Any:
    """Like `unpack`, for a state whose tensors have no values."""

    def shape_of(each: Any) -> Any:
        return _Shape(each["shape"], each["dtype"]) if isinstance(each, dict) else each

    return map_state(shape_of, outline)


class _Shape(torch.Tensor):
    """Has a shape and a dtype. An ordinary meta tensor cannot have a quantized dtype."""

    def __new__(cls, shape: torch.Size, dtype: torch.dtype) -> _Shape:
        made = torch.empty(shape, device="meta").as_subclass(cls)
        vars(made)["_dtype"] = dtype
        return made

    dtype = property(lambda self: vars(self)["_dtype"])


def _packed(tensor: Any) -> Any:
    if type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided and not tensor.is_quantized:
        return tensor
    if isinstance(tensor, dict) or is_sharded(tensor) or not has_values(tensor):
        return tensor
    found: dict[str, Any] = {
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "parts": pack(inner_tensors(tensor.detach())),
    }
    if type(tensor) not in PLAIN_TENSORS:
        return _packed_subclass(tensor, found)
    if tensor.is_quantized:
        axis = None if tensor.qscheme() is torch.per_tensor_affine else tensor.q_per_channel_axis()
        return {PACKED: "quantized", **found, "axis": axis}
    coalesced = tensor.layout is torch.sparse_coo and tensor.is_coalesced()
    return {PACKED: str(tensor.layout).removeprefix("torch."), **found, "coalesced": coalesced}


def _packed_subclass(tensor: Any, found: dict[str, Any]) -> Any:
    kind, dense = type(tensor), is_dense(tensor)
    if dense:
        found["parts"] = {"values": torch.Tensor.as_subclass(tensor, torch.Tensor).detach()}
    try:
        context = vars(tensor) if dense else tensor.__tensor_flatten__()[1]
        node = Encoder(Catalogue([package_of(kind)])).encode(context, "context")
    except OutOfReach:
        return tensor
    return {PACKED: "subclass", **found, "class": class_name(kind), "stride": tensor.stride(), "context": pack(node)}


def _unpacked(packed: dict[str, Any]) -> Any:
    kind, shape, parts = packed[PACKED], packed["shape"], unpack(packed["parts"])
    if kind == "subclass":
        subclass = loaded_class(packed["class"], torch.Tensor)
        context = Decoder(Catalogue([package_of(subclass)])).decode(unpack(packed["context"]))
        if hasattr(subclass, "__tensor_unflatten__"):
            return subclass.__tensor_unflatten__(parts, context, shape, packed["stride"])
        tensor = parts["values"].as_subclass(subclass)
        vars(tensor).update(context)
        return tensor
    if kind == "quantized":
        codes, scales, zeros = parts.values()
        if packed["axis"] is None:
            return torch._make_per_tensor_quantized_tensor(codes, scales.item(), zeros.item())
        return torch._make_per_channel_quantized_tensor(codes, scales, zeros, packed["axis"])
    if kind == "sparse_coo":
        indices, values = parts.values()
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=packed["coalesced"], check_invariants=True)
    compressed, plain, values = parts.values()
    layout = getattr(torch, kind)
    return torch.sparse_compressed_tensor(compressed, plain, values, shape, layout=layout, check_invariants=True)
