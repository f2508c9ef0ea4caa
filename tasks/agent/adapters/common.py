"""What the adapters of one process share."""

from __future__ import annotations

import collections
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import buckets, witness
from ..link import Link
from ..loaders import hooks
from ..patching import around
from ..phase import Phase
from ..state.variables import Holder, holders, own_frames
from ..wire import ADDRESS

CALLBACK = "protect_with_stepsafe"
"""The method by which a callback is known. It is a context manager that gives a Link."""


class Process:
    link: Link | None = None
    """Set under `stepsafe exec`."""
    in_framework = False
    """While a framework trains, its adapter finds the steps, and the program's own loops are not watched."""
    in_loops = False
    """While the program's own loops train, a framework's `train()` inside them is only part of a step."""
    opened: collections.Counter[str] = collections.Counter()  # noqa: RUF012


def attach_to_command() -> Link:
    Process.link = Process.link or Link(os.environ[ADDRESS])
    return Process.link


@functools.cache
def hook_torch() -> None:
    hooks.install()
    buckets.install()
    around(torch.amp.GradScaler, "scale")(_scale)
    around(torch.autograd, "backward")(_backward)
    around(torch, "save")(before_own_save)
    register_optimizer_step_post_hook(_stepped)


def _scale(theirs: Any, scaler: Any, outputs: Any) -> Any:
    witness.log.scaling(outputs)
    return theirs(scaler, outputs)


def _backward(theirs: Any, tensors: Any, *arguments: Any, **keywords: Any) -> Any:
    witness.log.backward(tensors)
    return theirs(tensors, *arguments, **keywords)


def _stepped(optimizer: Any, _arguments: Any, _keywords: Any) -> None:
    witness.optimizers[optimizer] = None


def before_own_save(theirs: Any, *arguments: Any, **keywords: Any) -> Any:
    Phase.before_own_save()
    return theirs(*arguments, **keywords)


def is_protected(callbacks: Iterable[Any]) -> bool:
    """Whether a framework's training, which is about to begin with these callbacks, is to be a phase."""
    wanted = Process.link is not None or any(hasattr(each, CALLBACK) for each in callbacks)
    return wanted and not (Process.in_framework or Process.in_loops)


@contextmanager
def framework_phase(call: str, callbacks: Iterable[Any]) -> Iterator[Phase]:
    """A phase that is named after the call, and after the function of the program that makes it."""
    callback: Any = next((each for each in callbacks if hasattr(each, CALLBACK)), None)
    with _link_of(callback) as link:
        opened, name = (Process.opened, _caller() + call) if link is Process.link else (callback.opened, call)
        opened[name] += 1
        phase = Phase(link, f"{name} #{opened[name]}")
        Process.in_framework = True
        try:
            yield phase
        finally:
            Process.in_framework = False
            phase.close()


@contextmanager
def _link_of(callback: Any) -> Iterator[Link]:
    if Process.link is None:
        with getattr(callback, CALLBACK)() as link:
            yield link
        return
    if callback is not None:
        Process.link.warn("The program has a stepsafe callback. It does nothing, since `stepsafe exec` protects it.")
    yield Process.link


def _caller() -> str:
    frames = own_frames(sys._getframe())
    code = frames[-1].f_code if frames else None
    return f"{os.path.basename(code.co_filename)}: {code.co_name}: ".replace("<module>: ", "") if code else ""


def holders_around(frame: FrameType, link: Link) -> dict[str, Holder]:
    """A callback may run inside a larger application, of which only the main script counts as the program."""
    return holders(frame, main_only=link is not Process.link)
