"""Hooking into other people's classes, and checking that they are as the hooks expect."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

Hook = Callable[..., Any]

TRIED = {"torch": ((2, 6), 2), "transformers": ((4, 54), 5), "lightning": ((2, 4), 2)}
"""Each library's oldest version, and its newest major one."""


def around(owner: Any, name: str) -> Callable[[Hook], Hook]:
    """A decorator. Calls of `owner.name` now go to the hook, which gets the original as its first argument.

    If the owner has no such name, nothing is hooked. `missing` reports that when the adapter is first needed.
    """

    def replace(hook: Hook) -> Hook:
        if (original := getattr(owner, name, None)) is not None:

            @functools.wraps(original)
            def hooked(*arguments: Any, **keywords: Any) -> Any:
                return hook(original, *arguments, **keywords)

            setattr(owner, name, hooked)
        return hook

    return replace


def missing(root: Any, paths: Iterable[str]) -> list[str]:
    """Those of the dotted attribute paths that do not exist."""
    absent = object()
    return [
        path for path in paths if functools.reduce(lambda o, n: getattr(o, n, absent), path.split("."), root) is absent
    ]


def missing_variables(function: Any, names: Iterable[str]) -> list[str]:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = function.__code__
    return [f"{code.co_name}'s {name}" for name in names if name not in (*code.co_varnames, *code.co_cellvars)]


def unknown_version(library: str, lacks: Iterable[str]) -> str:
    version = getattr(sys.modules.get(library), "__version__", "")
    return (
        f"stepsafe does not know the insides of {library} {version}, which lack what it hooks: {', '.join(lacks)}. "
        "Use a version that docs/programs.md lists, or a loop of your own with stepsafe.Run."
    )


def untried_version(library: str) -> str | None:
    """A name can stay while its meaning moves, so a version outside the tried ones gets a warning."""
    package = library.partition(".")[0].removeprefix("pytorch_")
    (oldest, newest_major), version = TRIED[package], str(sys.modules[library].__version__)
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if oldest <= numbers < (newest_major + 1,):
        return None
    return (
        f"stepsafe knows {package} from {oldest[0]}.{oldest[1]} to {newest_major}.x, and this is {version}. Its hooks "
        "are there, but may mean something else. Check with `stepsafe drill` that a resume is exact."
    )
