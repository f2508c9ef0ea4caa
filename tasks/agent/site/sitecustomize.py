"""Python imports this as it starts, because `stepsafe exec` puts this folder on PYTHONPATH.

The folder holds nothing else, so nothing of ours can shadow one of the program's packages.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)
_OLDEST_PYTHON = (3, 10)


def _run(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if sys.version_info[:2] >= _OLDEST_PYTHON:  # of an older one, the keeper says that nothing is protected
    _run(importlib.util.spec_from_file_location("_stepsafe", os.path.join(os.path.dirname(_HERE), "__init__.py")))
    importlib.import_module("_stepsafe.startup").attach()
# The environment may have a sitecustomize of its own, which this one hides.
_run(importlib.machinery.PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != _HERE]))
