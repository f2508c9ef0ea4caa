"""Starting a child, or several ranks of it, and turning all that it says and does into events."""

from __future__ import annotations

import os
import queue
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from stepsafe.tasks.agent import stack_dumps
from stepsafe.tasks.process import stacks
from stepsafe.tasks.process.channel import Channel, Message, listen
from stepsafe.tasks.process.child import main

LOOPBACK = "127.0.0.1"

# -P keeps the working folder off the path, so that nothing in a user's project shadows a library.
_COMMAND = [sys.executable, "-P", "-u", "-c", f"import sys; from {main.__module__} import main; main(sys.argv[1])"]
_REDRAW_SECONDS = 10
_LONGEST_LINE = 65536
_SECONDS_FOR_LAST_WORDS = 0.4
_SECONDS_TO_DIE = 10


class ChildProcess:
    """With a launcher such as torchrun, `processes` ranks connect, and each gets every request."""

    def __init__(
        self, environment: Mapping[str, str], processes: int, launcher: Sequence[str], output: int | None
    ) -> None:
        self.events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.exited = threading.Event()
        self.pids: set[int] = set()
        """Of its ranks."""
        self.is_unfit = False
        """As a spare it has imported what it should not have, and is ending."""
        self._lock = threading.RLock()
        self._channels: list[Channel] = []
        self._deliveries: list[Callable[[Channel], None]] = []
        self._processes = processes
        self._readers: list[threading.Thread] = []

        self._listener, address = listen()
        self._folder = os.path.dirname(address)
        captured = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        streams: dict[str, Any] = captured if output is None else {"stdout": output}
        with tempfile.NamedTemporaryFile(prefix="stepsafe-stacks-", delete=False) as file:
            self._stacks = Path(file.name).resolve()
        variables = {**os.environ, **environment, stack_dumps.FILE: str(self._stacks)}
        self._process = subprocess.Popen([*launcher, *_COMMAND, address], env=variables, **streams)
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
        for descendant in self._family()[1:]:
            with suppress(psutil.Error):
                descendant.kill()
        self._process.kill()
        # A process that waits for a dead mount or driver outlives even SIGKILL. Claims fence it if it ever wakes.
        abandon = threading.Timer(_SECONDS_TO_DIE, self._end, [None])
        abandon.daemon = True
        abandon.start()

    def kill_for_its_stacks(self) -> dict[str, str]:
        return stacks.kill_and_collect(self._family(), self._stacks)

    def processor_seconds(self) -> float:
        return processor_seconds(self._family())

    def _family(self) -> list[psutil.Process]:
        return family_of(self._process.pid) if self._process.returncode is None else []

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
                self.pids.add(message["pid"])
            else:
                self.is_unfit |= message["type"] == "unfit"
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
            reader.join(_SECONDS_FOR_LAST_WORDS)
        self._end(status)

    def _end(self, status: int | None) -> None:
        self._stacks.unlink(missing_ok=True)
        with self._lock:
            for channel in self._channels:
                channel.hang_up()
                channel.close()
        self.exited.set()
        self.events.put({"type": "exit", "status": status})


def family_of(pid: int) -> list[psutil.Process]:
    """The process and its descendants, each after its parent."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def processor_seconds(processes: Sequence[psutil.Process]) -> float:
    """With the time of their children that have ended, such as a compiler's."""
    used = 0.0
    for process in processes:
        with suppress(psutil.Error):
            used += sum(process.cpu_times()[:4])
    return used


def on_one_machine() -> dict[str, str]:
    """The variables that keep ranks to loopback, unless the user has chosen an interface."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {name: os.environ.get(name, loopback) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}


def through_torchrun(processes: int) -> dict[str, Any]:
    """The arguments of `Runner.supervisor`. Nothing listens outside the machine, and torchrun restarts nothing."""
    if processes == 1:
        return {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, cores // processes)))
    environment = on_one_machine() | {"OMP_NUM_THREADS": threads}
    options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--local-addr={LOOPBACK}", "--max-restarts=0"]
    launcher = [sys.executable, "-P", "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={processes}"]
    return {
        "environment": environment | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        "processes": processes,
        "launcher": [*launcher, *options, "--no-python"],
    }
