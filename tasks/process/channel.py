"""The socket between a supervisor and its child: one JSON object a line, and never a pickle."""

from __future__ import annotations

import json
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

_LONGEST_SOCKET_FOLDER = 70


def listen() -> tuple[socket.socket, str]:
    """A Unix socket and its path, in a new folder that only this user can enter. The caller removes the folder."""
    short = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER
    address = os.path.join(tempfile.mkdtemp(prefix="stepsafe-", dir=None if short else "/tmp"), "socket")
    return socket.create_server(address, family=socket.AF_UNIX), address


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.RLock()

    def send(self, **message: Any) -> None:
        """A peer that is gone is no error here: the receiving side finds that out."""
        line = json.dumps(message).encode() + b"\n"
        with self._sending, suppress(OSError):
            self._socket.sendall(line)

    def __iter__(self) -> Iterator[Message]:
        """Messages until the peer hangs up or dies. A line that its death cut short is dropped."""
        with suppress(OSError), self._socket.makefile("rb") as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    yield json.loads(line)

    def hang_up(self) -> None:
        """Send no more. To a child this looks just like its parent's death, so one path handles both."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """At once, even while a reader holds the socket."""
        if (descriptor := self._socket.detach()) >= 0:
            os.close(descriptor)
