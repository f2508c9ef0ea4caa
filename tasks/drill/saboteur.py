"""The drill's hand inside the child. A signal from outside would come too late for a step of a millisecond."""

from __future__ import annotations

import inspect
import json
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from stepsafe.storage.backends.files import Files
from stepsafe.storage.errors import dotted
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.tensors.tree import leaves
from stepsafe.tasks.drill import faults
from stepsafe.tasks.drill.faults import Fault
from stepsafe.tasks.process import child
from stepsafe.tasks.progress import Progress, listening
from stepsafe.tasks.training.data import Step
from stepsafe.tasks.training.run import current
from stepsafe.tasks.training.tracked import untracked_state

_DEEPEST = 3
_WIDEST = 100
_STATE_OF = {
    torch.Generator: lambda generator: generator.get_state(),
    np.random.Generator: lambda generator: generator.bit_generator.state,
    np.random.RandomState: lambda generator: generator.get_state(),
    random.Random: lambda generator: generator.getstate(),
}

_SIGNALS = {faults.SIGTERM: signal.SIGTERM, faults.DAMAGE: signal.SIGTERM, faults.FREEZE: signal.SIGSTOP}


class Suspects:
    """It looks after two steps: a generator matters only if it was drawn from between them."""

    def __init__(self) -> None:
        self._looks = 0
        self._generators: list[tuple[str, Any, dict[str, str]]] = []

    def look(self, tracked: list[Any]) -> list[str]:
        self._looks += 1
        if self._looks == 1:
            reseeded = [torch.default_generator, *torch.cuda.default_generators]
            known = {id(each) for each in (*tracked, *reseeded)}
            found = {id(value): (name, value) for name, value in reversed(list(_variables())) if id(value) not in known}
            self._generators = [(name, each, _state(each)) for name, each in found.values() if type(each) in _STATE_OF]
        if self._looks != 2:
            return []
        names = {id(value): name for name, value in reversed(list(_variables()))}
        objects = [_describe(value, names.get(id(value))) for value in untracked_state(tracked)]
        drawn = [_describe(value, name) for name, value, before in self._generators if _state(value) != before]
        return [*objects, *drawn]


def _state(generator: Any) -> dict[str, str]:
    return fingerprints(_STATE_OF[type(generator)](generator))


def _describe(value: Any, name: str | None) -> str:
    roles = {torch.optim.Optimizer: "optimizer", LRScheduler: "scheduler", torch.amp.GradScaler: "gradient scaler"}
    role = next((role for kind, role in roles.items() if isinstance(value, kind)), "random generator")
    return f"the {role} {f'`{name}` ' if name else ''}({type(value).__name__}) is not tracked"


def _variables() -> Iterator[tuple[str, Any]]:
    """What the user's functions that are running now can reach, nearest first."""
    frame, level = inspect.currentframe(), dict[str, Any]()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("stepsafe", "__main__"):
            level = {**frame.f_globals, **frame.f_locals, **level}
    for _ in range(_DEEPEST):
        yield from level.items()
        level = {f"{name}{part}": inner for name, value in level.items() for part, inner in _parts(name, value)}


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    if name.startswith("__") or issubclass(type(value), type | ModuleType | FunctionType | Step):
        return []
    if issubclass(type(value), Mapping):
        return [(f"[{key!r}]", inner) for key, inner in value.items()] if len(value) <= _WIDEST else []
    if type(value) in (list, tuple):
        return [(f"[{index}]", inner) for index, inner in enumerate(value[:_WIDEST])]
    return [(f".{key}", inner) for key, inner in getattr(value, "__dict__", {}).items()]


_saboteurs: list[Saboteur] = []


def arm(trace: str, start: int, end: int | None, fault: dict[str, Any] | None, wake: int | None) -> None:
    """Among several ranks, the first is traced and struck."""
    if not _saboteurs and os.environ.get("RANK", "0") == "0":
        _saboteurs.append(Saboteur(trace, start, end, Fault(**fault) if fault else None, wake))
        child.lifetime.enter_context(listening(_saboteurs[0].on_progress))


class Saboteur:
    """Traces each step after `start`, wakes the frozen process `wake`, and strikes before step `end`."""

    def __init__(self, trace: str, start: int, end: int | None, fault: Fault | None, wake: int | None) -> None:
        self._trace = os.open(trace, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._step, self._end, self._fault, self._wake = start, end, fault, wake
        self._due = False
        self._striking = threading.Lock()
        self._step_began: float | None = None
        self._names: list[str] = []
        self._suspects = Suspects()
        self._watch_saves()

    def on_progress(self, progress: Progress) -> None:
        if progress.step > self._step:
            self._step = progress.step
            seconds = 0.0 if self._step_began is None else time.perf_counter() - self._step_began
            self._note("step", seconds=seconds, **self._observe())
            if self._wake is not None:
                with suppress(ProcessLookupError):
                    os.kill(self._wake, signal.SIGCONT)
                self._wake = None
            if self._fault is not None and self._step >= self._fault.step:
                self._take_aim(self._fault, seconds)
        self._step_began = time.perf_counter()

    def _observe(self) -> dict[str, Any]:
        if (run := current()) is None:
            return {}
        found = fingerprints(run.tracked.state())
        renamed, self._names = list(found) != self._names, list(found)
        if suspects := self._suspects.look(run.tracked.objects()):
            self._note("suspects", suspects=suspects)
        return {"hashes": " ".join(found.values()), **({"names": self._names} if renamed else {})}

    def _take_aim(self, fault: Fault, step_seconds: float) -> None:
        if fault.kind == faults.MID_SAVE:
            self._due = True
        elif self._due:
            self._strike()  # the step was quicker than the timer
        elif self._end is None or self._step < self._end:
            self._due = True
            if fault.kind == faults.MID_STEP:
                threading.Timer(fault.instant * step_seconds, self._strike).start()
            else:
                self._strike()

    def _strike(self) -> None:
        with self._striking:
            fault, self._fault = self._fault, None
            if fault is not None:
                self._note("fault", pid=os.getpid())
                # Aimed at this thread, so that it does not run on while another takes the signal.
                signal.pthread_kill(threading.get_ident(), _SIGNALS.get(fault.kind, signal.SIGKILL))

    def _watch_saves(self) -> None:
        """Only this process is changed. A save is cut short after a data file, before its commit, or just after it."""
        write, create = Files.write, Files.create

        def passing(phase: int) -> None:
            fault = self._fault
            if self._due and fault is not None and fault.kind == faults.MID_SAVE and phase >= int(3 * fault.instant):
                self._strike()

        def watched_write(files: Files, path: str, data: Any) -> None:
            write(files, path, data)
            passing(0)

        def watched_create(
            files: Files, path: str, data: bytes, before_retry: Callable[[], None] | None = None
        ) -> bool:
            if "/manifests/" not in path:
                return create(files, path, data, before_retry)
            passing(1)
            created = create(files, path, data, before_retry)
            self._note("save")
            passing(2)
            return created

        for name, watched in (("write", watched_write), ("create", watched_create)):
            setattr(Files, name, watched)

    def _note(self, event: str, **facts: Any) -> None:
        line = json.dumps({"event": event, "step": self._step, "time": time.time(), **facts})
        os.write(self._trace, f"{line}\n".encode())


def fingerprints(state: Any) -> dict[str, str]:
    return {dotted(path): digest(_bytes_of(value))[:8] for path, value in leaves(state)}


def _bytes_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        local = value.to_local() if hasattr(value, "to_local") else value
        return local.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data if local.numel() else b""
    if hasattr(value, "tobytes"):
        return value.tobytes()
    return repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value).encode()
