"""Which device a process computes on, and with which kernels."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stepsafe.storage.errors import AttemptFailed, BadInput
from stepsafe.storage.job import Job

_KIND_OF_DEVICE = "device"


def resolve_device(requested: str) -> str:
    """`auto` is CUDA, then MPS, then the CPU. A device asked for by name must be there."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = [*(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    present += [*(["mps"] if torch.backends.mps.is_available() else []), "cpu"]
    if requested == "auto":
        return present[0]
    if requested not in present:
        raise BadInput(
            f"resources.device is {requested}, but PyTorch finds only {', '.join(present)} on this machine. "
            "Name one of those, or auto."
        )
    return requested


def keep_accelerator(job: Job, requested: str, device: str, unrecorded: str | None = None) -> None:
    """Record the job's kind of device, and raise if `auto` would now move it down to the CPU.

    A driver that fails to start looks just like a machine with no GPU. `unrecorded` is the kind that the job ran on,
    for one that has no such record yet.
    """
    kind, recorded = device.partition(":")[0], job.records.get_or_ignore(_KIND_OF_DEVICE)
    if requested == "auto" and kind == "cpu" and (earlier := recorded or unrecorded) not in (None, "cpu"):
        raise AttemptFailed(
            f"{job.url} ran on {earlier}, and PyTorch finds only a CPU here. Check the driver, or use another machine. "
            "To go on on the CPU, set the device to cpu."
        )
    if kind != recorded:
        job.records.put(_KIND_OF_DEVICE, kind)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Use only deterministic kernels. An operation that has none raises an error that names it."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when cuBLAS is first used
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False  # it picks kernels by timing them, so each attempt may pick others
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
