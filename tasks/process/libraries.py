"""Which imports a spare process may do ahead of time, with no change to any result."""

from __future__ import annotations

import importlib
import os
import random
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from stepsafe.tasks.agent.ownership import is_own
from stepsafe.tasks.inputs.user_code import loaded_packages


class Imports:
    """Watches this process from its start."""

    def __init__(self) -> None:
        self._before_setting: set[str] | None = None
        self._putenv = os.putenv
        os.putenv = self._note_setting

    def _note_setting(self, name: Any, value: Any, /) -> None:
        """A library that is imported after the user's code has set a variable, such as HF_HOME, may depend on it."""
        if self._before_setting is None and _user_is_calling():
            self._before_setting = set(sys.modules)
        self._putenv(name, value)

    def so_far(self) -> dict[str, list[str]]:
        """The libraries' modules in the order of their import, and the names of the user's own packages."""
        libraries, own = [], set(loaded_packages)
        for name, module in list(sys.modules.items()):
            fields = getattr(module, "__dict__", {})  # `getattr` on a lazy module would import more
            if isinstance(file := fields.get("__file__"), str) and name.partition(".")[0] not in own:
                if is_own(name, file):
                    own.add(name.partition(".")[0])
                elif self._before_setting is None or name in self._before_setting:
                    libraries.append(name)
        return {"libraries": [name for name in libraries if name.partition(".")[0] not in own], "own": sorted(own)}


def _user_is_calling() -> bool:
    """Not if a library is being imported, which would do the same in a spare."""
    frame = sys._getframe().f_back
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        module = str(frame.f_globals.get("__name__"))
        if is_own(module, frame.f_code.co_filename) or module.partition(".")[0] in loaded_packages:
            return True
        frame = frame.f_back
    return False


def import_ahead(libraries: Sequence[str], own: Collection[str]) -> bool:
    """Returns False if the imports did what must wait: ran the user's code, drew random numbers or opened a GPU."""
    present = [name for name in ("torch", "numpy.random") if name in sys.modules]
    before = _traces(present, own)
    for name in libraries:
        with suppress(Exception):  # the code that needs it reports the error in its place
            importlib.import_module(name)
    return _traces(present, own) == before


def _traces(present: Collection[str], own: Collection[str]) -> list[Any]:
    torch = sys.modules.get("torch")
    return [
        [name for name in own if name in sys.modules],
        random.getstate(),
        "numpy.random" in present and [str(each) for each in sys.modules["numpy.random"].get_state()],
        "torch" in present and sys.modules["torch"].get_rng_state().tolist(),
        bool(torch and torch.cuda.is_initialized()),
    ]
