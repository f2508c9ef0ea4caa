"""Traces and strikes the child from inside. A signal from outside would be too late for a step of a millisecond."""

from __future__ import annotations

import json
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from stepsafe.storage.backends.files import Files
from stepsafe.storage.backends.patience import is_within
from stepsafe.storage.errors import dotted
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.tensors.tree import leaves
from stepsafe.tasks.drill import faults
from stepsafe.tasks.drill.faults import Fault
from stepsafe.tasks.drill.suspects import Suspects
from stepsafe.tasks.process import child
from stepsafe.tasks.progress import Progress, listening
from stepsafe.tasks.stopping import note_signal
from stepsafe.tasks.training.run import current

_SIGNALS = {
    **dict.fromkeys([faults.SIGTERM, faults.DAMAGE, faults.OUTAGE], signal.SIGTERM),
    **dict.fromkeys([faults.FREEZE, faults.HANG], signal.SIGSTOP),
}
# Longer than a request is tried again when nothing waits for the store.
_OUTAGE_SECONDS = 4.5

_saboteurs: list[Saboteur] = []


def arm(url: str, trace: str, start: int, end: int | None, fault: dict[str, Any] | None, wake: int | None) -> None:
    """Among several ranks, the first is traced and struck."""
    if not _saboteurs and os.environ.get("RANK", "0") == "0":
        _saboteurs.append(Saboteur(url, trace, start, end, Fault(**fault) if fault else None, wake))
        child.lifetime.enter_context(listening(_saboteurs[0].on_progress))


class Saboteur:
    """Traces each step after `start`, wakes the frozen process `wake`, and strikes before step `end`."""

    def __init__(
        self, url: str, trace: str, start: int, end: int | None, fault: Fault | None, wake: int | None
    ) -> None:
        self._url = url
        self._trace = os.open(trace, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._step, self._end, self._fault, self._wake = start, end, fault, wake
        self._due = False
        self._striking = threading.Lock()
        self._step_began: float | None = None
        self._names: list[str] = []
        self._suspects: Suspects | None = None
        self._watch_saves()

    def on_progress(self, progress: Progress) -> None:
        if self._suspects is None and (run := current()) is not None:
            self._suspects = Suspects(run.tracked)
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
        if self._suspects and (suspects := self._suspects.after_step()):
            self._note("suspects", suspects=suspects)
        return {"hashes": " ".join(found.values()), **({"names": self._names} if renamed else {})}

    def _take_aim(self, fault: Fault, step_seconds: float) -> None:
        if fault.kind == faults.MID_SAVE:
            self._due = True
        elif self._due:
            self._strike()  # the step was quicker than the timer, or has been made with no store
        elif self._end is None or self._step < self._end:
            self._due = True
            if fault.kind == faults.MID_STEP:
                threading.Timer(fault.instant * step_seconds, self._strike).start()
            elif fault.kind == faults.OUTAGE:
                self._take_the_store_away()
            else:
                self._strike()

    def _take_the_store_away(self) -> None:
        """Only the job's, and only for this process. The next step ends with SIGTERM, so its save must wait."""
        request, back_at = Files._request, time.monotonic() + _OUTAGE_SECONDS

        def request_while_down(files: Files, verb: str, path: str, operation: Callable[[], Any]) -> Any:
            def unless_down() -> Any:
                if time.monotonic() < back_at and is_within(files.url, self._url):
                    raise ConnectionRefusedError("the drill has taken it away")
                return operation()

            return request(files, verb, path, unless_down)

        patched: Any = Files
        patched._request = request_while_down

    def _strike(self) -> None:
        with self._striking:
            fault, self._fault = self._fault, None
            if fault is not None:
                self._note("fault", pid=os.getpid())
                # Aimed at this thread, so that it does not run on while another takes the signal.
                signal.pthread_kill(threading.get_ident(), number := _SIGNALS.get(fault.kind, signal.SIGKILL))
                if number == signal.SIGTERM:
                    note_signal()  # only the main thread runs handlers, and a quick program could finish before that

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
