"""Turn what a model returns or holds into plain containers that a checkpoint can store, and back."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

# "copy" is for values that the pipeline goes on to change in place; "shape" keeps no values at all.
Keep = Literal["copy", "reference", "shape"]
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype)
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
# Output classes are rebuilt only from these families, and only when the process has imported them already.
_OUTPUT_BASES = (("diffusers.utils.outputs", "BaseOutput"), ("transformers.utils.generic", "ModelOutput"))


class Unstorable(Exception):
    """The value holds an object that could not be rebuilt without running code from the checkpoint."""


def is_cache_state(kind: type) -> bool:
    """Whether this is one of the bare records in which diffusers' feature caches keep their values."""
    return kind.__module__.startswith("diffusers.hooks.") and kind.__name__.endswith("State")


def pack(value: Any, home: torch.device, keep: Keep) -> Any:
    """Tensors on the `home` device come back on whichever device is home then."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.generic):
        return value
    if kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta:
        return _pack_tensor(value, home, keep)
    if kind is np.ndarray and value.dtype != object:
        return {"array": value.copy()}
    if kind is torch.device:
        return {"device": None if value == home else str(value)}
    if kind in _SEQUENCES.values():
        return {kind.__name__: [pack(item, home, keep) for item in value]}
    if kind is dict:
        return {"dict": [[pack(key, home, keep), pack(item, home, keep)] for key, item in value.items()]}
    if is_cache_state(kind):
        return {"cache": _class_name(kind), "fields": pack(vars(value), home, keep)}
    if dataclasses.is_dataclass(kind) and isinstance(value, _output_bases()):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        return {"output": _class_name(kind), "fields": pack(fields, home, keep)}
    raise Unstorable(f"a {kind.__name__}")


def unpack(packed: Any, home: torch.device) -> Any:
    if not isinstance(packed, dict):
        return packed
    if "shape" in packed:
        return _unpack_tensor(packed, home)
    if "cache" in packed:
        state: Any = object.__new__(_cache_class(packed["cache"]))
        vars(state).update(unpack(packed["fields"], home))
        return state
    if "output" in packed:
        return _output_class(packed["output"])(**unpack(packed["fields"], home))
    ((tag, content),) = packed.items()
    if tag == "array":
        return content
    if tag == "device":
        return torch.device(content) if content else home
    if tag == "dict":
        return {unpack(key, home): unpack(item, home) for key, item in content}
    return _SEQUENCES[tag](unpack(item, home) for item in content)


def _pack_tensor(tensor: torch.Tensor, home: torch.device, keep: Keep) -> dict[str, Any]:
    packed: dict[str, Any] = {"shape": list(tensor.shape)}
    if tensor.device != home:
        packed["on"] = str(tensor.device)
    if keep == "shape" and tensor.is_floating_point():
        return {**packed, "dtype": tensor.dtype}
    # Kernels are chosen by memory layout, so the same values with other strides can round differently.
    if not tensor.is_contiguous() and 0 not in tensor.stride():
        packed["strides"] = list(tensor.stride())
    values = tensor.detach()
    if keep != "reference":
        values = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return {**packed, "values": values}


def _unpack_tensor(packed: dict[str, Any], home: torch.device) -> torch.Tensor:
    device = packed.get("on", home)
    if "values" not in packed:
        # NaN, so that a stand-in which reaches a real computation cannot pass unnoticed.
        return torch.full(packed["shape"], torch.nan, dtype=packed["dtype"], device=device)
    values: torch.Tensor = packed["values"]
    if "strides" not in packed:
        return values.to(device).contiguous()
    return torch.empty_strided(packed["shape"], packed["strides"], dtype=values.dtype, device=device).copy_(values)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _output_bases() -> tuple[type, ...]:
    return tuple(getattr(sys.modules[module], name) for module, name in _OUTPUT_BASES if module in sys.modules)


def _subclasses(kind: type) -> Iterator[type]:
    child: type
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _output_class(name: str) -> type:
    loaded = (kind for base in _output_bases() for kind in _subclasses(base) if _class_name(kind) == name)
    if (kind := next(loaded, None)) is None:
        raise Unstorable(f"a {name}, which is not loaded")
    return kind


def _cache_class(name: str) -> type:
    module, _, class_name = name.partition(":")
    kind = vars(sys.modules[module]).get(class_name) if module in sys.modules else None
    if not isinstance(kind, type) or not is_cache_state(kind):
        raise Unstorable(f"a {name}, which is not loaded")
    return kind
