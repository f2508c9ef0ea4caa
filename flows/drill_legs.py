"""A leg of a drill: the job's real tasks in real children, from where the job stands to its end or the next fault."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from stepsafe.storage.errors import AttemptFailed, Paused, Superseded
from stepsafe.tasks.drill.faults import FREEZE, Fault
from stepsafe.tasks.drill.trace import Trace
from stepsafe.tasks.kinds import kind_of
from stepsafe.tasks.process.runner import DirectRunner
from stepsafe.tasks.process.supervisor import Supervisor
from stepsafe.tasks.specs.base import JobSpec
from stepsafe.tasks.stopping import stopped_by_signal

_POLL_SECONDS = 0.05


class Leg:
    """Runs on a thread, so that the drill can go on while this leg's child is frozen."""

    def __init__(
        self, spec: JobSpec, trace: Trace, start: int, end: int | None, fault: Fault | None, frozen: Leg | None
    ) -> None:
        self.trace = trace
        self.began = time.time()
        self._fault = fault
        wake = frozen.struck() if frozen else None
        orders = {"start": start, "end": end, "fault": fault and asdict(fault), "wake": wake and wake["pid"]}
        self._runner = _Runner(trace, orders)
        self._thread = ThreadPoolExecutor(1)
        self._outcome = self._thread.submit(self._run, spec)

    def struck(self) -> dict[str, Any] | None:
        return self.trace.first("fault")

    @property
    def is_frozen(self) -> bool:
        return self._fault is not None and self._fault.kind == FREEZE and self.struck() is not None

    def wait(self) -> None:
        """Until it has ended, or its child has frozen."""
        while wait([self._outcome], _POLL_SECONDS).not_done:
            if self.is_frozen:
                return
        self._outcome.result()

    def finish(self) -> None:
        """Wake its child if need be, which must then stop by itself."""
        while wait([self._outcome], _POLL_SECONDS).not_done:
            if self.is_frozen and (fault := self.struck()):
                with suppress(ProcessLookupError):
                    os.kill(fault["pid"], signal.SIGCONT)
        self._thread.shutdown()
        self._outcome.result()

    def abandon(self) -> None:
        self._runner.stop()
        with suppress(Exception):
            self.finish()

    def _run(self, spec: JobSpec) -> None:
        try:
            with self._runner:
                kind_of(spec).run(spec, self._runner)
        except Paused as pause:
            if pause.reason != "budget" and not self.struck():
                raise
        except Superseded:
            if not self.is_frozen:
                raise


class _Runner(DirectRunner):
    def __init__(self, trace: Trace, orders: dict[str, Any]) -> None:
        super().__init__()
        self.run_id = "drill"  # the legs are restarts of one run, and share its budget
        self._trace, self._orders = trace, orders

    def _new_supervisor(self, environment: Mapping[str, str], processes: int, launcher: Sequence[str]) -> Supervisor:
        return _Supervisor(self._trace, self._orders, environment, processes, launcher)


class _Supervisor(Supervisor):
    def __init__(self, trace: Trace, orders: dict[str, Any], *options: Any) -> None:
        super().__init__(*options)
        self._trace, self._orders = trace, orders

    def call(self, function: str, /, **arguments: Any) -> Any:
        try:
            super().call("stepsafe.tasks.drill.saboteur:arm", trace=str(self._trace.path), **self._orders)
            return super().call(function, **arguments)
        except AttemptFailed:
            if self._trace.first("fault"):
                raise stopped_by_signal() from None  # the drill starts the next leg itself, to measure it
            raise
