"""Runs work in a child process, so that a segfault, a CUDA error, the OOM killer or a hang is an exception here."""

from __future__ import annotations

import logging
import queue
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from stepsafe.storage.attempts import LastSeen
from stepsafe.storage.errors import AttemptFailed, Paused, PauseReason, StepsafeError, StoreError, in_words
from stepsafe.tasks.process import stacks
from stepsafe.tasks.process.channel import Message
from stepsafe.tasks.process.child_process import ChildProcess
from stepsafe.tasks.process.lookout import Lookout
from stepsafe.tasks.process.spare import Spare
from stepsafe.tasks.process.watchdog import Watchdog
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.stopping import stopped_by_signal

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_WHY = {"stop": "it was asked to stop", "budget": "its budget is spent"}


class Supervisor:
    """One child serves call after call, and so keeps its model. A call after its death goes to a spare, or a new one.

        with Supervisor() as child:
            child.call("package.module:function", url="runs/fox")

    `launcher` is a command that starts `processes` copies of the command after it, as `torchrun --no-python` does.
    Every rank then runs each call; the result is rank 0's, and the first failure stops them all.
    """

    def __init__(
        self, environment: Mapping[str, str] | None = None, processes: int = 1, launcher: Sequence[str] = ()
    ) -> None:
        self.output: int | None = None
        """If set, the child has this process's terminal, and this file as its stdout. Else its output is logged."""
        self.lookout = Lookout()
        self.watchdog: Watchdog | None = None
        """The child's, from its first call on."""
        self.sigusr1_pids: set[int] = set()
        """The processes in which the user's code has a handler for SIGUSR1."""
        self._environment, self._processes, self._launcher = dict(environment or {}), processes, launcher
        self.spare = Spare(self._new_child)
        self._child: ChildProcess | None = None
        self._deadline: float | None = None
        self._interrupted = False
        self._starting = threading.RLock()
        self._last_output, self._launched = "", 0.0
        self._last_traceback: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.close(error)

    def _new_child(self) -> ChildProcess:
        return ChildProcess(self._environment, self._processes, self._launcher, self.output)

    def start(self, preload: Sequence[str] = ()) -> ChildProcess:
        """Start the child now, and have it import these modules while the caller does something else."""
        with self._starting:
            if self._interrupted:
                raise stopped_by_signal()
            if self._child is None:
                self._child = self.spare.take() or self._new_child()
                self._deadline, self._last_output, self.watchdog, self.sigusr1_pids = None, "", None, set()
            for name in preload:
                self._child.send(type="preload", name=name)
            return self._child

    def call(self, function: str, /, **arguments: Any) -> Any:
        """Run "module:function" in the child. Arguments and the result are JSON."""
        self.lookout.recall_stalls()
        while (event := self._outcome_of(child := self.start(), function, arguments))["type"] == "unfit":
            self.spare.limit_to_our_own()
            self._kill(child)
        if event["type"] == "result":
            self.lookout.keep_stalls()
            return event["value"]
        if "error" not in event:
            raise self._lost(child, event)
        error = StepsafeError.from_json(event["error"])
        if event["type"] == "failure" or self._processes > 1:
            self._end_child(error)
        if isinstance(error, Paused) and error.reason != "signal":
            self.lookout.keep_stalls()
        raise error

    def _outcome_of(self, child: ChildProcess, function: str, arguments: Mapping[str, Any]) -> Message:
        """Rank 0's result once all ranks have one, or the first event that is no result."""
        if self.watchdog is None:
            self._launched = time.time()
            self.watchdog = Watchdog(self.lookout.liveness, self.lookout.stalls, child.processor_seconds)
        self.watchdog.begin(f"the start of `{function.rpartition(':')[2]}`")
        self.spare.module = function.partition(":")[0]
        results: dict[int, Message] = {}
        try:
            child.send(type="call", function=function, arguments=arguments, orders=self.lookout.orders(self._launched))
            for event in self._events(child):
                if event["type"] != "result":
                    break
                results[event["rank"]] = event
                if len(results) == self._processes:
                    return results[0]
        except BaseException:
            self._stop()
            raise
        return event

    def _lost(self, child: ChildProcess, event: Message) -> StepsafeError:
        """The error for a child that has died or hangs. It could not record its own ending, so that is done here."""
        assert self.watchdog is not None
        ended, (progress, stepped) = time.time(), self.watchdog.newest or (None, None)
        step = progress.step if progress else None
        seen = LastSeen(child.pids, self._launched, ended, self.watchdog.first, stepped, step)
        if event["type"] == "stalled":
            error: StepsafeError = self._stall(child, self.watchdog)
        elif event["type"] == "gone":
            error = AttemptFailed(f"rank {event['rank']} died")
        else:
            error = self._death(event["status"])
        # Other ranks are killed too. After the launcher's SIGTERM they would report a pause, and nothing would retry.
        self._kill(child)
        if self._interrupted or isinstance(error, Paused):
            return stopped_by_signal()
        reason: PauseReason | None = event.get("pause")
        with suppress(StoreError):  # the next request meets it again
            self.lookout.record(seen, error, then_paused=reason is not None)
            self.lookout.keep_stalls(always=event["type"] == "stalled")
        if reason is None:
            return error
        return Paused(f"Paused at the last checkpoint: {_WHY[reason]}, and {error}. Run it again to go on.", 0, reason)

    @staticmethod
    def _stall(child: ChildProcess, watchdog: Watchdog) -> AttemptFailed:
        dumps = child.kill_for_its_stacks()
        for name, text in dumps.items():
            logger.info("The threads of %s:\n%s", name, text)
        return watchdog.stall(stacks.places(dumps))

    def interrupt(self) -> None:
        """Have the child save and stop, and start no other. Safe on any thread."""
        with self._starting:
            self._interrupted = True
            self._hang_up()

    def close(self, error: BaseException | None = None) -> None:
        """End the child and wait for it. Its `lifetime` is closed with the error."""
        try:
            self._end_child(error)
        finally:
            self.spare.end()

    def _end_child(self, error: BaseException | None) -> None:
        if (child := self._child) is None:
            return
        if error is not None and not isinstance(error, Exception):
            self._stop()
            return
        if error is not None:
            self._deadline = time.monotonic() + self.lookout.liveness.grace
            error = error if isinstance(error, StepsafeError) else AttemptFailed(f"{type(error).__name__}: {error}")
        if self.watchdog:
            self.watchdog.begin("its exit")
        try:
            child.send(type="end", error=error.to_json() if error else None)
            failures = [event["error"] for event in self._events_to_the_end(child) if event["type"] == "failure"]
        except BaseException:
            self._stop()
            raise
        if failures and error is None and not self._interrupted:
            raise StepsafeError.from_json(failures[0])

    def _hang_up(self) -> None:
        if child := self._child:
            self._deadline = self._deadline or time.monotonic() + self.lookout.liveness.grace
            child.hang_up()

    def _stop(self) -> None:
        """Wait for the child's last save. A second Ctrl-C does not wait."""
        if child := self._child:
            self._hang_up()
            try:
                self._events_to_the_end(child)
            except (KeyboardInterrupt, Exception):
                raise
            except BaseException:  # Prefect's answer to SIGTERM, which Slurm sends twice
                self._events_to_the_end(child)
            finally:
                child.kill()
                self._child = None

    def _kill(self, child: ChildProcess) -> None:
        if self._child is child:
            child.kill()
            self._events_to_the_end(child)

    def _events_to_the_end(self, child: ChildProcess) -> list[Message]:
        events = []
        for event in self._events(child):
            events.append(event)
            if event["type"] == "stalled":
                self.watchdog = None
                child.kill()
        return events

    def _events(self, child: ChildProcess) -> Iterator[Message]:
        """Pass logs and progress on, from the caller's thread, and yield the rest up to the child's exit."""
        while True:
            if self._deadline is not None and time.monotonic() > self._deadline:
                grace = in_words(self.lookout.liveness.grace)
                logger.warning("The child process did not stop within %s (grace), and is being killed.", grace)
                self._deadline = None
                child.kill()
            # What it has said may lie unread while a slow terminal or log holds this thread up.
            if child.events.empty() and (stalled := self._look_after()):
                yield stalled
            try:
                event = child.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if not child.exited.is_set():
                    continue
                event = {"type": "exit", "status": None}  # a KeyboardInterrupt lost the real event
            if event["type"] == "exit":
                self._child = None
                yield event
                return
            if not self._pass_on(event):
                yield event

    def _look_after(self) -> Message | None:
        """Returns an event if the child hangs."""
        if self.watchdog is None or self._deadline is not None:
            return None
        self.spare.keep_ready()
        self.watchdog.tick()
        pause = self.lookout.overdue_pause(self.watchdog)
        return {"type": "stalled", "pause": pause} if pause or self.watchdog.has_stalled else None

    def _pass_on(self, event: Message) -> bool:
        match event["type"]:
            case "progress" if event["rank"] == 0:
                progress = Progress(**event["progress"])
                if self.watchdog:
                    self.watchdog.heard(progress)
                report(progress)
            case "alive" if self.watchdog:
                self.watchdog.excuse(event["seconds"])
            case "imports" if event["rank"] == 0:
                self.spare.follow(event["libraries"], event["own"])
            case "sigusr1":
                self.sigusr1_pids |= set(event["pids"])
            case "log" if event["text"] == self._last_traceback:
                pass  # each retry, and each rank, would show it again
            case "log":
                self._last_traceback = event["text"] if event["text"].startswith("Traceback") else self._last_traceback
                prefix = f"rank {event['rank']}: " if event["rank"] else ""
                logging.getLogger(event["name"]).log(event["level"], "%s%s", prefix, event["text"])
            case "output":
                self._last_output = event["text"]
                logger.info("%s", event["text"])
            case other:
                return other in ("progress", "alive", "imports")
        return True

    def _death(self, status: int | None) -> StepsafeError:
        if status in (-signal.SIGTERM, -signal.SIGINT, -signal.SIGUSR1):
            return stopped_by_signal()  # the signal came before the child had its handlers
        if status == -signal.SIGKILL:
            return AttemptFailed("the child process was killed (SIGKILL), by a person or for lack of memory")
        if status is not None and status < 0:
            return AttemptFailed(f"the child process died: {signal.strsignal(-status)}")
        last_words = f" after printing: {self._last_output[:300]}" if self._last_output else ""
        return AttemptFailed(f"the child process exited with status {status}{last_words}")
