"""Runs work in a child process, so that a segfault, a CUDA error or the OOM killer is an ordinary exception here."""

from __future__ import annotations

import logging
import queue
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from stepsafe.storage.errors import AttemptFailed, StepsafeError
from stepsafe.tasks.child_process import ChildProcess
from stepsafe.tasks.process.channel import GRACE_SECONDS, Message
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.stopping import stopped_by_signal

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class Supervisor:
    """One child serves call after call, and so keeps its model. A call after its death starts a fresh one.

        with Supervisor() as child:
            child.call("package.module:function", url="runs/fox")

    `launcher` is a command that starts `processes` copies of the command after it, as `torchrun --no-python` does.
    Every rank then runs each call; the result is rank 0's, and the first failure stops them all.
    """

    def __init__(
        self, environment: Mapping[str, str] | None = None, processes: int = 1, launcher: Sequence[str] = ()
    ) -> None:
        self._environment = dict(environment or {})
        self._processes = processes
        self._launcher = launcher
        self._child: ChildProcess | None = None
        self._deadline: float | None = None
        self._interrupted = False
        self._starting = threading.RLock()
        self._last_output = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.close(error)

    def start(self, preload: Sequence[str] = ()) -> ChildProcess:
        """Start the child now, and have it import these modules while the caller does something else."""
        with self._starting:
            if self._interrupted:
                raise stopped_by_signal()
            if self._child is None:
                self._child = ChildProcess(self._environment, self._processes, self._launcher)
                self._deadline, self._last_output = None, ""
            for name in preload:
                self._child.send(type="preload", name=name)
            return self._child

    def call(self, function: str, /, **arguments: Any) -> Any:
        """Run "module:function" in the child. Arguments and the result are JSON."""
        child = self.start()
        results: dict[int, Any] = {}
        try:
            child.send(type="call", function=function, arguments=arguments)
            for event in self._events(child):
                if event["type"] != "result":
                    break
                results[event["rank"]] = event["value"]
                if len(results) == self._processes:
                    return results[0]
        except BaseException:
            self._stop()
            raise
        if event["type"] == "exit":
            raise stopped_by_signal() if self._interrupted else self._death(event["status"])
        if event["type"] == "gone":
            # Not left to the launcher: after its SIGTERM the other ranks would report a pause, and nothing would retry.
            child.kill()
            self._stop()
            raise stopped_by_signal() if self._interrupted else AttemptFailed(f"rank {event['rank']} died")
        error = StepsafeError.from_json(event["error"])
        if event["type"] == "failure" or self._processes > 1:
            self.close(error)
        raise error

    def interrupt(self) -> None:
        """Have the child save and stop, and start no other. Safe on any thread."""
        with self._starting:
            self._interrupted = True
            self._hang_up()

    def close(self, error: BaseException | None = None) -> None:
        """End the child and wait for it. Its `lifetime` is closed with the error."""
        if self._child is None:
            return
        if error is not None and not isinstance(error, Exception):
            self._stop()
            return
        if error is not None:
            self._deadline = time.monotonic() + GRACE_SECONDS
            error = error if isinstance(error, StepsafeError) else AttemptFailed(f"{type(error).__name__}: {error}")
        try:
            self._child.send(type="end", error=error.to_json() if error else None)
            failures = [event["error"] for event in self._events(self._child) if event["type"] == "failure"]
        except BaseException:
            self._stop()
            raise
        if failures and error is None and not self._interrupted:
            raise StepsafeError.from_json(failures[0])

    def _hang_up(self) -> None:
        if child := self._child:
            self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS
            child.hang_up()

    def _stop(self) -> None:
        """Wait for the child's last save. A second interruption does not wait."""
        if child := self._child:
            self._hang_up()
            try:
                for _ in self._events(child):
                    pass
            finally:
                child.kill()
                self._child = None

    def _events(self, child: ChildProcess) -> Iterator[Message]:
        """Pass logs and progress on, from the caller's thread, and yield the rest up to the child's exit."""
        while True:
            if self._deadline is not None and time.monotonic() > self._deadline:
                logger.warning("The child process did not stop within %d s, and is being killed.", GRACE_SECONDS)
                self._deadline = None
                child.kill()
            try:
                event = child.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if not child.exited.is_set():
                    continue
                event = {"type": "exit", "status": None}  # an interruption took the real one
            if event["type"] == "exit":
                self._child = None
                yield event
                return
            if not self._pass_on(event):
                yield event

    def _pass_on(self, event: Message) -> bool:
        match event["type"]:
            case "progress":
                if event["rank"] == 0:
                    report(Progress(event["step"], event["total"]))
            case "log":
                prefix = f"rank {event['rank']}: " if event["rank"] else ""
                logging.getLogger(event["name"]).log(event["level"], "%s%s", prefix, event["text"])
            case "output":
                self._last_output = event["text"]
                logger.info("%s", event["text"])
            case _:
                return False
        return True

    def _death(self, status: int | None) -> StepsafeError:
        if status in (-signal.SIGTERM, -signal.SIGINT):
            return stopped_by_signal()  # it arrived before the child had its handlers
        if status == -signal.SIGKILL:
            return AttemptFailed("the child process was killed (SIGKILL), by a person or for lack of memory")
        if status is not None and status < 0:
            return AttemptFailed(f"the child process died: {signal.strsignal(-status)}")
        last_words = f" after printing: {self._last_output[:300]}" if self._last_output else ""
        return AttemptFailed(f"the child process exited with status {status}{last_words}")
