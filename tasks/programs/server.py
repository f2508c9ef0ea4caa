"""The keeper's socket. Nothing here imports torch, so that a program starts while its keeper is still importing."""

from __future__ import annotations

import collections
import json
import os
import shutil
import socket
import threading
import time
import zlib
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol, Self

from stepsafe.tasks.agent.wire import Message, Wire
from stepsafe.tasks.process.channel import listen

_SECONDS_TO_DIE = 5


class Answerer(Protocol):
    def answer(self, line: object, message: Message) -> Message:
        """`line` is the same for all messages of one process."""

    def hung_up(self, line: object) -> None: ...


class Server:
    """Each process has a thread here. `salt` makes this job's seeds its own."""

    def __init__(self, salt: str) -> None:
        self.keeper: Future[Answerer] = Future()
        self.has_met_python = False
        self._salt = salt
        self._started: collections.Counter[str] = collections.Counter()
        self._lifelines: set[Wire] = set()
        self._lines: dict[Wire, threading.Thread] = {}
        self._lock = threading.Lock()
        self._listener, self.address = listen()
        threading.Thread(target=self._accept, name="stepsafe-keeper", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.keeper.cancel()
        for connection in (self._listener, *(wire.socket for wire in self._lines.copy())):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        shutil.rmtree(os.path.dirname(self.address), ignore_errors=True)

    def release_processes(self) -> None:
        """Let live what the program has left running on purpose. Any other process ends when this server does."""
        for wire in self._lifelines.copy():
            with suppress(OSError):
                wire.send({})

    def start_over(self) -> None:
        """Forget the program's processes, which have been killed."""
        self.wait_for_others(_SECONDS_TO_DIE)
        self._started.clear()

    def wait_for_others(self, seconds: float) -> None:
        """Until every process has hung up, so that each has had its last answer."""
        deadline = time.monotonic() + seconds
        for thread in list(self._lines.values()):
            thread.join(max(0.0, deadline - time.monotonic()))

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                wire = Wire(self._listener.accept()[0])
                self._lines[wire] = thread = threading.Thread(target=self._serve, args=(wire,), daemon=True)
                thread.start()

    def _serve(self, wire: Wire) -> None:
        keeper = None
        with wire.socket, suppress(OSError):
            while not self.keeper.cancelled():
                message = wire.receive()
                if message["what"] == "started":
                    self._lifelines.add(wire)
                    wire.send({"seed": self._seed_for(json.dumps(message["name"]))})
                elif keeper := self._keeper():
                    wire.send(keeper.answer(wire, message))
        if keeper:
            keeper.hung_up(wire)
        self._lifelines.discard(wire)
        del self._lines[wire]

    def _keeper(self) -> Answerer | None:
        with suppress(Exception):
            return self.keeper.result()
        return None

    def _seed_for(self, name: str) -> int:
        """Each process of an attempt gets another seed, and the same one as in every other attempt."""
        with self._lock:
            self.has_met_python = True
            self._started[name] += 1
            return zlib.crc32(f"{self._salt} {name} {self._started[name]}".encode())
