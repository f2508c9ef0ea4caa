"""What a result's low bits may depend on, recorded with each checkpoint."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
import sys
from typing import Any

_LIBRARIES = ("torch", "numpy", "diffusers", "transformers", "jax")


def describe_environment() -> dict[str, Any]:
    """It imports nothing and starts no device: only what the process already uses is described."""
    found: dict[str, Any] = {"stepsafe": _own_version(), "python": platform.python_version()}
    found["machine"] = platform.machine()
    found.update(
        {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    )
    if torch := sys.modules.get("torch"):
        found["cpu"] = torch.backends.cpu.get_cpu_capability()
        found["threads"] = torch.get_num_threads()
        if torch.cuda.is_initialized():
            found["gpu"] = torch.cuda.get_device_name()
    return found


@functools.cache
def _own_version() -> str:
    try:
        return importlib.metadata.version("stepsafe")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
