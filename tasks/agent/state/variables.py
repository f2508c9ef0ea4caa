"""The program's variables: those of its running functions, and of its modules."""

from __future__ import annotations

import ctypes
import pathlib
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ..ownership import is_own, is_own_module

# Until Python 3.13, `f_locals` is a copy.
_LOCALS_ARE_COPIED = sys.version_info < (3, 13)

Holder = types.FrameType | dict[str, Any]
"""A function's frame, or a module's globals."""


def read(holder: Holder, names: Collection[str] | None = None) -> dict[str, Any]:
    """The variables that may hold state, or those with these names."""
    found = dict(holder) if isinstance(holder, dict) else _locals(holder)
    if names is not None:
        return {name: found[name] for name in names if name in found}
    return {
        name: value
        for name, value in found.items()
        if name.isidentifier() and not name.startswith("__") and not issubclass(type(value), types.ModuleType)
    }


def visible(frame: types.FrameType, names: Collection[str]) -> dict[str, Any]:
    """What these names mean in the frame."""
    return {name: frame.f_globals[name] for name in names if name in frame.f_globals} | read(frame, names)


def globals_behind(values: Iterable[Any]) -> dict[str, Any]:
    """The globals that these functions and generators of the program use, also through the functions that they call.

    Their names start with a dot, and `assign` passes over such names.
    """
    found: dict[str, Any] = {}
    waiting = list(values)
    for value in waiting:
        is_function = type(value) is types.FunctionType
        frame = value.gi_frame if type(value) is types.GeneratorType else None
        if is_function or frame:
            code, names = (frame.f_code, frame.f_globals) if frame else (value.__code__, value.__globals__)
            used = [name for name in _names_in(code) if name in names and f".{name}" not in found]
            if is_own_module(str(names.get("__name__"))):
                found |= {f".{name}": each for name, each in read(names).items() if name in used}
                waiting += [names[name] for name in used if f".{name}" in found]
    return found


def _names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _locals(frame: types.FrameType) -> dict[str, Any]:
    names = frame.f_locals
    found = dict(names)
    _let_go(frame, names)
    return found


def _let_go(frame: types.FrameType, names: dict[str, Any]) -> None:
    """The frame's copy would keep a tensor alive after the program's `del`."""
    if _LOCALS_ARE_COPIED and frame.f_code.co_flags & 1 and frame.f_trace is None:  # CO_OPTIMIZED: a function
        names.clear()


def assign(holder: Holder, values: Mapping[str, Any]) -> None:
    values = {name: value for name, value in values.items() if name.isidentifier()}
    if isinstance(holder, dict):
        holder.update(values)
    elif values:
        code, names = holder.f_code, holder.f_locals
        own = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        for name, value in values.items():
            (names if name in own else holder.f_globals)[name] = value
        if _LOCALS_ARE_COPIED:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(holder), ctypes.c_int(0))
        _let_go(holder, names)


def own_frames(innermost: types.FrameType | None) -> list[types.FrameType]:
    """The program's own, outermost first."""
    frames = []
    while innermost:
        if is_own(str(innermost.f_globals.get("__name__")), innermost.f_code.co_filename):
            frames.append(innermost)
        innermost = innermost.f_back
    return frames[::-1]


def holders(innermost: types.FrameType | None, main_only: bool = False) -> dict[str, Holder]:
    """By a name that is the same in every process. Functions come first, so that their names are used for tensors."""
    frames = [frame for frame in own_frames(innermost) if not main_only or _module_name(frame.f_globals) == "__main__"]
    found: dict[str, Holder] = {}
    for frame in frames:
        if (name := frame.f_code.co_name) != "<module>":
            while name in found:
                name += "'"
            found[name] = frame
    namespaces = [*(frame.f_globals for frame in frames), *(() if main_only else own_namespaces())]
    for names in namespaces:
        found.setdefault(_module_name(names), names)
    return found


def own_namespaces() -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and is_own_module(name) and vars(module).get("__file__"):
            yield vars(module)


def _module_name(names: Mapping[str, Any]) -> str:
    return str(names.get("__name__")).replace("__mp_main__", "__main__")


def is_setting(value: Any) -> bool:
    """Whether it is a plain value, which cannot change unless its variable is assigned."""
    return value is None or issubclass(type(value), int | float | str | bytes | pathlib.PurePath)
