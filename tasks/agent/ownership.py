"""Which code is the program's own, and which belongs to Python or to a library."""

from __future__ import annotations

import functools
import os
import sys

PACKAGES = "STEPSAFE_PACKAGES"
"""The environment variable that names installed packages which count as the program's own, separated by commas."""

# These count as libraries even when they are installed from a source folder.
_LIBRARIES = frozenset(
    [
        "accelerate",
        "bitsandbytes",
        "datasets",
        "deepspeed",
        "diffusers",
        "lightning",
        "lightning_fabric",
        "numpy",
        "peft",
        "pytorch_lightning",
        "timm",
        "torch",
        "torchmetrics",
        "torchvision",
        "transformers",
        "trl",
        "stepsafe",
        "_stepsafe",
        "pip",
        "pytest",
    ]
)
_PYTHON = os.path.dirname(os.__file__) + os.sep
_OURS = os.path.dirname(__file__) + os.sep

_adopted = set(filter(None, os.environ.get(PACKAGES, "").replace(" ", "").split(",")))


def adopt(package: str) -> None:
    """Count an installed package as the program's own, as when the command runs it with `-m`."""
    if package not in _LIBRARIES and package not in sys.stdlib_module_names:
        _adopted.add(package)


def package_at(file: str) -> str | None:
    """The name of the installed package that holds this file."""
    _, found, inside = file.rpartition(f"-packages{os.sep}")
    return inside.partition(os.sep)[0].removesuffix(".py") if found else None


def is_library(package: str) -> bool:
    return package in _LIBRARIES


def is_own(module: str, file: str | None) -> bool:
    if not file or file.startswith(("<", _OURS)) or module.partition(".")[0] in _LIBRARIES:
        return False
    package = package_at(file)
    return package in _adopted if package else not file.startswith(_PYTHON)


@functools.cache
def is_own_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")  # `getattr` on a lazy module imports more
    package = name.partition(".")[0]
    # A notebook, or `python -c`, has no file.
    return (
        is_own(name, file) if isinstance(file, str) else not (package in sys.stdlib_module_names or is_library(package))
    )
