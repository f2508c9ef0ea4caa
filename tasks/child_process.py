"""One child process as its supervisor sees it: all that it says, prints and suffers arrives on one queue."""

from __future__ import annotations

import os
import queue
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

from stepsafe.tasks.process.channel import Channel, Message

# -P keeps the working folder off the path, so that nothing in a user's project shadows a library.
_COMMAND = [sys.executable, "-P", "-u", "-c", "import sys; from stepsafe.tasks.child import main; main(sys.argv[1])"]
_LONGEST_SOCKET_FOLDER = 70
_REDRAW_SECONDS = 10
_LONGEST_LINE = 65536


class ChildProcess:
    """With a launcher such as torchrun, `processes` ranks connect, and each gets every request."""

    def __init__(self, environment: Mapping[str, str], processes: int, launcher: Sequence[str]) -> None:
        self.events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.exited = threading.Event()
        self._lock = threading.RLock()
        self._channels: list[Channel] = []
        self._deliveries: list[Callable[[Channel], None]] = []
        self._processes = processes
        self._readers: list[threading.Thread] = []

        short = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER
        self._folder = tempfile.mkdtemp(prefix="stepsafe-", dir=None if short else "/tmp")
        address = os.path.join(self._folder, "socket")
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        self._process = subprocess.Popen(
            [*launcher, *_COMMAND, address],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._read_with(self._accept)
        self._read_with(self._read_output)
        threading.Thread(target=self._wait, daemon=True).start()

    def send(self, **message: Any) -> None:
        self._deliver(lambda channel: channel.send(**message))

    def hang_up(self) -> None:
        self._deliver(Channel.hang_up)

    def kill(self) -> None:
        """A launcher's ranks are in sessions of their own, so walk the tree."""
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
