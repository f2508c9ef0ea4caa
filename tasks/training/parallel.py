"""A rank's place among the others: its process group, its device, its shard of a model and its part of the data."""

from __future__ import annotations

import atexit
import datetime
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import Store, TCPStore

from stepsafe.storage.errors import BadInput
from stepsafe.storage.ranks import Ranks
from stepsafe.tasks.devices import resolve_device
from stepsafe.tasks.process.child_process import LOOPBACK

T = TypeVar("T")

_DATA_DIMENSIONS = ("dp", "ddp", "fsdp", "data", "ep", "expert")
"""Ranks along a mesh dimension whose name starts so have different inputs, even if it shards weights."""


def take_device(requested: str | torch.device) -> torch.device:
    """The device to train on. A plain `cuda` means this rank's GPU, which is also made the current one."""
    device = torch.device(resolve_device(str(requested)))
    many = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if device.type == "mps" and many:
        return torch.device("cpu")  # no collectives run on it
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) if device.index is None else device.index
        if index >= (gpus := torch.cuda.device_count()):
            raise BadInput(f"Process {index} of this machine needs a GPU, and there are {gpus}. Use fewer processes.")
        torch.cuda.set_device(device := torch.device("cuda", index))
    return device


def join_process_group(device: torch.device, timeout: float) -> None:
    """Under torchrun, start the process group, unless the user's script has done so."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    if size == 1 or dist.is_initialized():
        return
    rank, patience = int(os.environ["RANK"]), datetime.timedelta(seconds=timeout)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=size, timeout=patience, store=_store(rank, size, patience))
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _store(rank: int, size: int, patience: datetime.timedelta) -> Store | None:
    """Where ranks on one machine meet, on loopback. torch's own listens on every interface, with no password."""
    if os.environ.get("MASTER_ADDR") != LOOPBACK or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    port = int(os.environ["MASTER_PORT"])
    listener = socket.create_server((LOOPBACK, port)).detach() if rank == 0 else None
    return TCPStore(LOOPBACK, port, size, is_master=rank == 0, timeout=patience, master_listen_fd=listener)


def parallelize(model: nn.Module, strategy: str, device: torch.device, world_size: int) -> nn.Module:
    if world_size == 1:
        return model.to(device)
    if strategy == "ddp":
        # DDP cannot broadcast torchao's tensors. They are frozen, and every rank has quantized the same weights.
        if packed := [name for name, weight in model.named_parameters() if _is_packed(weight)]:
            nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, packed)
        # Otherwise DDP regroups its buckets after each attempt's first step, which changes the order of sums.
        return nn.parallel.DistributedDataParallel(model.to(device), find_unused_parameters=True)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (world_size,))
    for module in (*_blocks(model), model):
        fully_shard(module, mesh=mesh)
    return model


def _is_packed(weight: nn.Parameter) -> bool:
    return not weight.requires_grad and type(weight).__module__.startswith("torchao.")


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers. Only one of them is whole in memory at a time."""
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        if not listed:
            yield from _blocks(child)
        elif next(child.parameters(), None) is not None:
            yield child


@dataclass(frozen=True)
class DataPart:
    """Which of `count` parts of the data a rank works on. Tensor-parallel ranks work on the same one."""

    index: int = 0
    count: int = 1

    def of(self, batch: Sequence[T]) -> Sequence[T]:
        """This part of a batch. Where the batch is too short to go round, it repeats a sample, with a weight of 0."""
        start, stop = self._bounds(len(batch))
        return batch[start : max(stop, start + 1)]

    def weight(self, size: int) -> float:
        start, stop = self._bounds(size)
        return (stop - start) * self.count / size

    def _bounds(self, size: int) -> tuple[int, int]:
        return size * self.index // self.count, size * (self.index + 1) // self.count


def data_part(tracked: Iterable[Any], ranks: Ranks) -> DataPart:
    """This rank's place on the data-parallel dimensions, judged by how the tracked weights are sharded."""
    if ranks.size == 1:
        return DataPart()
    groups: list[set[int]] = []
    for peers in ranks.each(lambda: {ranks.rank} | _tensor_parallel_peers(_weights(tracked))):
        groups = [each for each in groups if not each & peers] + [peers.union(*(g for g in groups if g & peers))]
    groups.sort(key=min)
    return DataPart(next(index for index, group in enumerate(groups) if ranks.rank in group), len(groups))


def _weights(tracked: Iterable[Any]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for value in tracked:
        if isinstance(value, nn.Module):
            found += value.parameters()
        elif isinstance(value, torch.optim.Optimizer):
            found += [weight for group in value.param_groups for weight in group["params"]]
    return found


def _tensor_parallel_peers(weights: list[torch.Tensor]) -> set[int]:
    """The ranks along each mesh dimension that shards a weight, unless FSDP2 or its name makes it data-parallel."""
    dimensions = set()
    for weight in weights:
        # Under DDP, torch keeps a tensor-parallel weight as a plain tensor, with its layout in `_st_info`.
        layout = getattr(weight, "_st_info", weight)
        for dimension, placement in enumerate(getattr(layout, "placements", ())):
            if not placement.is_replicate():
                dimensions.add((layout.device_mesh, dimension))  # type: ignore[union-attr]
    if not dimensions:
        return set()
    data_parallel, peers = _fsdp_ranks(weights), set()
    for mesh, dimension in dimensions:
        name = mesh.mesh_dim_names[dimension] if mesh.mesh_dim_names else ""
        along = set(dist.get_process_group_ranks(mesh.get_group(dimension)))
        if not along <= data_parallel and not name.lower().startswith(_DATA_DIMENSIONS):
            peers |= along
    return peers


def _fsdp_ranks(weights: list[torch.Tensor]) -> set[int]:
    """The ranks over which FSDP2 averages the gradients of these weights. The module that it wraps may be untracked."""
    from torch.distributed._composable_state import _module_state_mapping

    known = set(map(id, weights))
    return {
        rank
        for state in list(_module_state_mapping.values())
        for group in getattr(state(), "_fsdp_param_groups", ())
        if any(id(each.sharded_param) in known for each in group.fsdp_params)
        for rank in group.mesh_info.mesh.mesh.flatten().tolist()
    }
