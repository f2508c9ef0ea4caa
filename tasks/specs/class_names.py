"""Check the name of a diffusers class without the seconds that importing diffusers takes."""

from __future__ import annotations

import functools
import importlib.util
import re
from pathlib import Path

from stepsafe.storage.wording import suggestion


@functools.cache
def _exported() -> frozenset[str]:
    found = importlib.util.find_spec("diffusers")
    assert found is not None
    return frozenset(re.findall(r'"([A-Z]\w+)"', Path(str(found.origin)).read_text(encoding="utf-8")))


def check_class_name(text: str, family: str) -> str:
    """The name as diffusers spells it. `family` is "Pipeline" or "Scheduler"."""
    known = {name.lower(): name for name in _exported() if family in name and not re.search("Mixin|Output|^Flax", name)}
    name = text.strip().removeprefix("diffusers.")
    if name.lower() not in known:
        hint = suggestion(name, known.values()) or suggestion(name + family, known.values())
        raise ValueError(f'diffusers has no {family.lower()} "{name[:100]}".{hint}')
    return known[name.lower()]
