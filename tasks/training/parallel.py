"""This process's place among the ranks: its process group, its device, and its share of a model."""

from __future__ import annotations

import atexit
import datetime
import os
import socket
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import Store, TCPStore

from stepsafe.storage.errors import BadInput
from stepsafe.tasks.devices import resolve_device
from stepsafe.tasks.process.supervisor import LOOPBACK


def take_device(requested: str | torch.device) -> torch.device:
    """`cuda` means this rank's GPU."""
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
    """Under torchrun, start the group unless the user's script has."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    if size == 1 or dist.is_initialized():
        return
    rank, patience = int(os.environ["RANK"]), datetime.timedelta(seconds=timeout)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=size, timeout=patience, store=_store(rank, size, patience))
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _store(rank: int, size: int, patience: datetime.timedelta) -> Store | None:
    """torch's own store listens on every interface, with no password, even when all ranks are on one machine."""
    if os.environ.get("MASTER_ADDR") != LOOPBACK or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    port = int(os.environ["MASTER_PORT"])
    listener = socket.create_server((LOOPBACK, port)).detach() if rank == 0 else None
    return TCPStore(LOOPBACK, port, size, is_master=rank == 0, timeout=patience, master_listen_fd=listener)


def parallelize(model: nn.Module, strategy: str, device: torch.device, world_size: int) -> nn.Module:
    if world_size == 1:
        return model.to(device)
    if strategy == "ddp":
        # Otherwise DDP regroups its buckets after each attempt's first step, which changes the order of sums.
        return nn.parallel.DistributedDataParallel(model.to(device), find_unused_parameters=True)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (world_size,))
    for module in (*_blocks(model), model):
        fully_shard(module, mesh=mesh)
    return model


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers. Only one of them is whole in memory at a time."""
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        if not listed:
            yield from _blocks(child)
        elif next(child.parameters(), None) is not None:
            yield child
