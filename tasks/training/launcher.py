"""How a supervisor starts several ranks on its own machine."""

from __future__ import annotations

import os
import sys
from typing import Any

LOOPBACK = "127.0.0.1"


def through_torchrun(processes: int) -> dict[str, Any]:
    """The arguments of `Runner.supervisor`. Nothing listens outside the machine, and torchrun restarts nothing."""
    if processes == 1:
        return {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // processes)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
    options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--local-addr={LOOPBACK}", "--max-restarts=0"]
    launcher = [sys.executable, "-P", "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={processes}"]
    return {
        "environment": environment | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        "processes": processes,
        "launcher": [*launcher, *options, "--no-python"],
    }
