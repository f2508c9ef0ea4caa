"""Runs work in a child process, so that a segfault, a CUDA error or the OOM killer is an ordinary exception here."""

from __future__ import annotations

import logging
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import psutil

from stepsafe.storage.errors import AttemptFailed, StepsafeError
from stepsafe.tasks.process.channel import GRACE_SECONDS, Channel, Message, listen
from stepsafe.tasks.process.child import main
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.stopping import stopped_by_signal

# -P keeps the working folder off the path, so that nothing in a user's project shadows a library.
_COMMAND = [sys.executable, "-P", "-u", "-c", f"import sys; from {main.__module__} import main; main(sys.argv[1])"]
_REDRAW_SECONDS = 10
_LONGEST_LINE = 65536

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2

LOOPBACK = "127.0.0.1"


class ChildProcess:
    """With a launcher such as torchrun, `processes` ranks connect, and each gets every request."""

    def __init__(
        self, environment: Mapping[str, str], processes: int, launcher: Sequence[str], output: int | None
    ) -> None:
        self.events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.exited = threading.Event()
        self._lock = threading.RLock()
        self._channels: list[Channel] = []
        self._deliveries: list[Callable[[Channel], None]] = []
        self._processes = processes
        self._readers: list[threading.Thread] = []

        self._listener, address = listen()
        self._folder = os.path.dirname(address)
        captured = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        streams: dict[str, Any] = captured if output is None else {"stdout": output}
        self._process = subprocess.Popen([*launcher, *_COMMAND, address], env={**os.environ, **environment}, **streams)
        self._read_with(self._accept)
        if output is None:
            self._read_with(self._read_output)
        threading.Thread(target=self._wait, daemon=True).start()

    def send(self, **message: Any) -> None:
        self._deliver(lambda channel: channel.send(**message))

    def hang_up(self) -> None:
        self._deliver(Channel.hang_up)

    def kill(self) -> None:
        """Kill it and all its descendants. A launcher's ranks are in sessions of their own, so no group holds them."""
        if self.exited.is_set():
            return
        with suppress(psutil.Error):
            for descendant in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    descendant.kill()
        self._process.kill()

    def _deliver(self, delivery: Callable[[Channel], None]) -> None:
        with self._lock:
            if len(self._channels) < self._processes:
                self._deliveries.append(delivery)
            for channel in self._channels:
                delivery(channel)

    def _read_with(self, reader: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=reader, args=arguments, daemon=True)
        thread.start()
        self._readers.append(thread)

    def _accept(self) -> None:
        self._listener.settimeout(0.1)
        with self._listener:
            while len(self._channels) < self._processes and self._process.returncode is None:
                try:
                    channel = Channel(self._listener.accept()[0])
                except TimeoutError:
                    continue
                self._read_with(self._read_messages, channel)
                with self._lock:
                    self._channels.append(channel)
                    for delivery in self._deliveries:
                        delivery(channel)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read_messages(self, channel: Channel) -> None:
        rank = 0
        for message in channel:
            if message["type"] == "hello":
                rank = message["rank"] if self._processes > 1 else 0
            else:
                self.events.put({**message, "rank": rank})
        if self._processes > 1:
            self.events.put({"type": "gone", "rank": rank})

    def _read_output(self) -> None:
        assert self._process.stdout is not None
        pending, redrawn = b"", time.monotonic()
        with self._process.stdout as output:
            while chunk := os.read(output.fileno(), _LONGEST_LINE):
                *lines, pending = (pending + chunk).split(b"\n")
                # A progress bar redraws one line for as long as a download takes: pass it on now and then.
                if len(pending) > _LONGEST_LINE or (b"\r" in pending and time.monotonic() > redrawn + _REDRAW_SECONDS):
                    lines, pending, redrawn = [*lines, pending], b"", time.monotonic()
                for line in lines:
                    self._printed(line)
        self._printed(pending)

    def _printed(self, line: bytes) -> None:
        shown = line.decode(errors="replace").rstrip().rpartition("\r")[2]
        if text := re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown):
            self.events.put({"type": "output", "text": text})

    def _wait(self) -> None:
        status = self._process.wait()
        # Forked loader workers may hold the pipes open for a while, so their end of file cannot be waited for.
        for reader in self._readers:
            reader.join(timeout=1)
        with self._lock:
            for channel in self._channels:
                channel.hang_up()
                channel.close()
        self.exited.set()
        self.events.put({"type": "exit", "status": status})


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
        self.output: int | None = None
        """If set, the child has this process's terminal, and this file as its stdout. Else its output is logged."""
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
                self._child = ChildProcess(self._environment, self._processes, self._launcher, self.output)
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
            # Kill the other ranks now. After the launcher's SIGTERM they would report a pause, and nothing would retry.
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
                event = {"type": "exit", "status": None}  # a KeyboardInterrupt lost the real event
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
            return stopped_by_signal()  # the signal came before the child had its handlers
        if status == -signal.SIGKILL:
            return AttemptFailed("the child process was killed (SIGKILL), by a person or for lack of memory")
        if status is not None and status < 0:
            return AttemptFailed(f"the child process died: {signal.strsignal(-status)}")
        last_words = f" after printing: {self._last_output[:300]}" if self._last_output else ""
        return AttemptFailed(f"the child process exited with status {status}{last_words}")


def through_torchrun(processes: int) -> dict[str, Any]:
    """The arguments of `Runner.supervisor`. Nothing listens outside the machine, and torchrun restarts nothing."""
    if processes == 1:
        return {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // processes)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
    options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--local-addr={LOOPBACK}", "--max-restarts=0"]
    launcher = [sys.executable, "-P", "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={processes}"]
    return {
        "environment": environment | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        "processes": processes,
        "launcher": [*launcher, *options, "--no-python"],
    }
