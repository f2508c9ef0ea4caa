"""What code calls once `rewriting.py` has compiled it, and what torch's hooks tell the loops."""

from __future__ import annotations

import builtins
import collections
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ..loaders import held
from ..loaders.cursors import drawing
from ..rewriting import Site
from .common import Process, attach_to_command
from .nests import MANY_STEPS, Loop, quiet, returned, stack, way_out

_STEPS_OUTSIDE_LOOPS = 3  # a program may step once or twice to warm up

_unprotected: collections.Counter[str] = collections.Counter()


class Hooks:
    """Rewritten code finds it among the builtins. It is a class, because torch.compile refuses a module there."""

    @staticmethod
    def watches(name: str) -> bool:
        if torch.compiler.is_compiling() or name in quiet or Process.in_framework or drawing:
            return False
        return threading.current_thread() is threading.main_thread() and get_worker_info() is None

    @staticmethod
    def loop(site: tuple[Any, ...]) -> Loop:
        return Loop(Site(*site), sys._getframe(1))

    @staticmethod
    def turns(iterable: Any) -> Iterator[Any]:
        return stack[-1].turns(iterable)

    @staticmethod
    def before_test() -> bool:
        return stack[-1].before_test()

    @staticmethod
    def tested(condition: Any) -> bool:
        return stack[-1].tested(bool(condition))

    @staticmethod
    def returning(value: Any = None) -> Any:
        if stack and stack[0].frame is sys._getframe(1):
            stack[0].nest.result["value"] = value
        return value

    @staticmethod
    def had_returned() -> bool:
        """Whether a nest that a resume has passed over was left by `return`."""
        return bool(returned)

    @staticmethod
    def returned_value() -> Any:
        return returned.pop()

    @staticmethod
    def call_next(function: Callable[..., Any], iterator: Any, *default: Any) -> Any:
        if torch.compiler.is_compiling() or function is not builtins.next or not Hooks.watches(""):
            return function(iterator, *default)
        try:
            return held.draw(iterator, training=bool(stack))
        except StopIteration:
            if default:
                return default[0]
            raise


def backward_called() -> None:
    for each in stack:
        each.encloses_backward = True
    if stack:
        stack[-1].calls_backward = True
    _unprotected["backward"] += 1
    if _unprotected["backward"] == MANY_STEPS:
        attach_to_command().warn(
            f"The program has called backward {MANY_STEPS} times with no step of a torch optimizer. stepsafe saves "
            "between such steps, so until there is one, nothing is protected."
        )


def optimizer_stepped() -> None:
    _unprotected["backward"] = 0
    if get_worker_info() is not None:
        return
    if stack and threading.current_thread() is threading.main_thread():
        stack[0].nest.stepped()
        return
    _unprotected["steps"] += 1
    if _unprotected["steps"] >= _STEPS_OUTSIDE_LOOPS:
        attach_to_command().refuse(f"An optimizer steps outside any loop that stepsafe can see. {way_out()}")


def is_resuming() -> bool:
    return bool(stack) and stack[0].nest.is_resuming
