"""Live values of a pipeline: packed into plain containers that a checkpoint can store, or digested for comparing."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import math
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import torch
import xxhash
from PIL import Image

from stepsafe.storage.tensors.tree import leaves

# "copy" is for values that the pipeline goes on to change in place; "shape" keeps no values at all.
Keep = Literal["copy", "reference", "shape"]
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype)
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
# Output classes are rebuilt only from these families, and only when the process has imported them already.
_OUTPUT_BASES = (("diffusers.utils.outputs", "BaseOutput"), ("transformers.utils.generic", "ModelOutput"))

MAX_DEPTH = 8


class Unstorable(Exception):
    """The value holds an object that could not be rebuilt without running code from the checkpoint."""


def is_cache_state(kind: type) -> bool:
    """Whether this is one of the bare records in which diffusers' feature caches keep their values."""
    return kind.__module__.startswith("diffusers.hooks.") and kind.__name__.endswith("State")


class Aliases:
    """Finds the tensors that alias one of a model's parameters, whose name can then be stored in their place."""

    def __init__(self, model: torch.nn.Module) -> None:
        plain = (pair for pair in model.named_parameters() if not hasattr(pair[1], "__tensor_flatten__"))
        self._parameters = {name: each for name, each in plain if each.layout == torch.strided and not each.is_meta}
        self._names = {parameter.data_ptr(): name for name, parameter in self._parameters.items()}

    def name_of(self, tensor: torch.Tensor) -> str | None:
        name = self._names.get(tensor.data_ptr())
        # Offloading may have moved the parameter since, and another tensor may have its address now.
        return name if name is not None and _memory(self._parameters[name]) == _memory(tensor) else None

    def view(self, name: str, shape: list[int], strides: list[int]) -> torch.Tensor:
        if name not in self._parameters:
            raise Unstorable(f"a view of {name}, which is not loaded")
        return self._parameters[name].data.as_strided(shape, strides)


def _memory(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.numel()


def pack(value: Any, home: torch.device, keep: Keep, aliases: Aliases | None = None) -> Any:
    """Tensors on the `home` device come back on whichever device is home then."""
    kind, inner = type(value), functools.partial(pack, home=home, keep=keep, aliases=aliases)
    if kind in _PLAIN or isinstance(value, np.generic):
        return value
    if kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta:
        return _pack_tensor(value, home, keep, aliases)
    if kind is np.ndarray and value.dtype != object:
        return {"array": value.copy()}
    if kind is torch.device:
        return {"device": None if value == home else str(value)}
    if kind in _SEQUENCES.values():
        return {kind.__name__: [inner(item) for item in value]}
    if kind is dict:
        return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
    if is_cache_state(kind):
        return {"cache": _class_name(kind), "fields": inner(vars(value))}
    if dataclasses.is_dataclass(kind) and isinstance(value, _output_bases()):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        return {"output": _class_name(kind), "fields": inner(fields)}
    raise Unstorable(f"a {kind.__name__}")


def unpack(packed: Any, home: torch.device, aliases: Aliases | None = None) -> Any:
    if not isinstance(packed, dict):
        return packed
    if aliases is not None and "parameter" in packed:
        return aliases.view(packed["parameter"], packed["shape"], packed["strides"]).to(packed.get("on", home))
    if "shape" in packed:
        return _unpack_tensor(packed, home)
    if "cache" in packed:
        state: Any = object.__new__(_cache_class(packed["cache"]))
        vars(state).update(unpack(packed["fields"], home, aliases))
        return state
    if "output" in packed:
        return _output_class(packed["output"])(**unpack(packed["fields"], home, aliases))
    ((tag, content),) = packed.items()
    if tag == "array":
        return content
    if tag == "device":
        return torch.device(content) if content else home
    if tag == "dict":
        return {unpack(key, home): unpack(item, home, aliases) for key, item in content}
    return _SEQUENCES[tag](unpack(item, home, aliases) for item in content)


def _pack_tensor(tensor: torch.Tensor, home: torch.device, keep: Keep, aliases: Aliases | None) -> dict[str, Any]:
    packed: dict[str, Any] = {"shape": list(tensor.shape)}
    if tensor.device != home:
        packed["on"] = str(tensor.device)
    if aliases is not None and (name := aliases.name_of(tensor)):
        return {**packed, "parameter": name, "strides": list(tensor.stride())}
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


def tensor_hash(tensor: torch.Tensor) -> str:
    """A hash of the values alone: device and memory layout do not count."""
    if hasattr(tensor, "__tensor_flatten__"):  # quantized weights wrap plain tensors
        return text_hash([tensor_hash(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]])
    if tensor.is_meta or tensor.numel() == 0:
        return ""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    flat = tensor.cpu().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return xxhash.xxh3_64_hexdigest(flat.view(torch.uint8).numpy().data)


def text_hash(description: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(description, sort_keys=True).encode())


def digest(value: Any) -> str:
    return text_hash(describe(value))


def describe(value: Any, depth: int = 0) -> Any:
    """JSON that people can read in a message, with a hash in place of anything large."""
    if isinstance(value, Enum | np.generic):
        value = value.value if isinstance(value, Enum) else value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(value)
    if (text := _describe_leaf(value)) is not None:
        return text
    if depth >= MAX_DEPTH:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): describe(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [describe(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((describe(item, depth + 1) for item in value), key=repr)
    return {"class": type(value).__name__, **describe(getattr(value, "__dict__", {}), depth)}


def _describe_leaf(value: Any) -> str | None:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)} {tensor_hash(value)}"
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"{value.dtype}{list(value.shape)} {xxhash.xxh3_64_hexdigest(value.tobytes())}"
    if isinstance(value, Image.Image):
        pixels = value.convert("RGBA") if value.mode == "P" else value
        return f"{value.mode} image {value.width}x{value.height} {xxhash.xxh3_64_hexdigest(pixels.tobytes())}"
    if isinstance(value, bytes):
        return f"bytes {xxhash.xxh3_64_hexdigest(value)}"
    if isinstance(value, torch.dtype | PurePath | complex | slice):
        return str(value)
    # A retry may be on another device, and generators are followed on their own.
    if isinstance(value, torch.device | torch.Generator | torch.nn.Module) or inspect.isroutine(value):
        return str(type(value).__name__)
    return value.__name__ if inspect.isclass(value) or inspect.ismodule(value) else None


def find(kind: type, tree: Any) -> list[Any]:
    """Every instance of `kind` in nested lists, tuples and dicts."""
    return [value for _, value in leaves(tree) if isinstance(value, kind)]
