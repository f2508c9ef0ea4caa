"""Short descriptions of live values, equal exactly when the values are."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

MAX_DEPTH = 8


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


def find(kind: type, value: Any, depth: int = 0) -> list[Any]:
    """Every instance of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return [value]
    if depth >= MAX_DEPTH or not isinstance(value, Mapping | list | tuple):
        return []
    items = value.values() if isinstance(value, Mapping) else value
    return [found for item in items for found in find(kind, item, depth + 1)]
