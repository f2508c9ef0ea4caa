"""Reading and filling live tensors of any layout, subclass or device."""

from __future__ import annotations

import ctypes
import functools
import zlib
from collections.abc import Callable
from typing import Any

import torch

Digest = Callable[[Any], Any]
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_WORDS_AT_ONCE = 1 << 20
_SAMPLED_VALUES = 256


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor. The class itself takes a second to import."""
    return isinstance(value, torch.Tensor) and hasattr(value, "placements")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values lie in its own memory, one after the other or in strides."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta or torch.nn.parameter.is_lazy(tensor))
    )


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """The tensors that hold the values of one that is not dense. Empty if it has none, or does not show them."""
    if tensor.is_nested or tensor.is_meta:
        return {}
    if hasattr(tensor, "__tensor_flatten__"):
        found = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
        return {name: inner for name, inner in found.items() if isinstance(inner, torch.Tensor)}
    if tensor.layout is torch.sparse_coo:
        return {"indices": tensor._indices(), "values": tensor._values()}
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return {"compressed": tensor.crow_indices(), "plain": tensor.col_indices(), "values": tensor.values()}
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return {"compressed": tensor.ccol_indices(), "plain": tensor.row_indices(), "values": tensor.values()}
    if not tensor.is_quantized:
        return {}
    if tensor.qscheme() is torch.per_tensor_affine:
        scales, zeros = torch.tensor(tensor.q_scale(), dtype=torch.float64), torch.tensor(tensor.q_zero_point())
    else:
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {"codes": tensor.int_repr(), "scales": scales, "zeros": zeros}


def has_values(tensor: torch.Tensor) -> bool:
    """False for a meta or lazy tensor, one whose memory was freed, and a subclass that hides its values."""
    if is_dense(tensor):
        return not tensor.numel() or tensor.untyped_storage().nbytes() > 0
    return bool(inner_tensors(tensor))


def fill(target: Any, source: torch.Tensor) -> None:
    """Copy the values in place. A DTensor takes this rank's shard of a whole tensor."""
    if is_sharded(target) and not is_sharded(source):
        from torch.distributed.tensor import distribute_tensor

        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if hasattr(target, "__tensor_flatten__") and not is_sharded(target):  # such a subclass may lack `copy_`
            sources = inner_tensors(source)
            for name, inner in inner_tensors(target).items():
                fill(inner, sources[name])
            return
        if target.layout not in (torch.strided, torch.sparse_coo):
            target.resize_as_sparse_(source)
        target.copy_(source)


def checksum(tensor: torch.Tensor, digest: Digest = zlib.crc32) -> Any:
    """A value that changes with the tensor's bytes. `_version` would miss a write through `.data` or NumPy."""
    if not is_dense(tensor):
        return tuple(checksum(inner, digest) for inner in inner_tensors(tensor).values())
    if not tensor.numel():
        return None
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if dense.device.type != "cpu":
        return weighted_sums(dense)
    # Not through `.numpy()`, after which the tensor could never be resized.
    return digest(memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())))


def weighted_sums(dense: torch.Tensor) -> tuple[int, ...]:
    """A checksum that is computed on the tensor's own device. Each position has its own weight, so order counts."""
    words = dense.as_strided((dense.numel(),), (1,)).view(
        {1: torch.uint8, 2: torch.int16}.get(dense.itemsize, torch.int32)
    )
    weights = _weights(dense.device)
    return tuple(torch.stack([(part * weights[: len(part)]).sum() for part in words.split(_WORDS_AT_ONCE)]).tolist())


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    return (torch.randint(1 << 62, (_WORDS_AT_ONCE,), generator=torch.Generator().manual_seed(0), device="cpu") | 1).to(
        device
    )


def sampled(tensor: torch.Tensor, start: int = 0) -> int:
    """A CRC of a few hundred evenly spaced values of a dense tensor. It costs the same at any size."""
    if not tensor.numel():
        return start
    plain = torch.Tensor.as_subclass(tensor.detach(), torch.Tensor).resolve_conj().resolve_neg()
    some = plain.reshape(-1)[:: (tensor.numel() // _SAMPLED_VALUES) | 1]  # odd, so as not to stay in one column
    return zlib.crc32(some.to("cpu", copy=True).contiguous().view(torch.uint8).numpy().data, start)
