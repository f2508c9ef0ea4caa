"""The socket between a program and its keeper: JSON messages, each with at most one open file."""

from __future__ import annotations

import json
import socket
import struct
import threading
from typing import Any

Message = dict[str, Any]

ADDRESS = "STEPSAFE_KEEPER"
"""The environment variable that holds the path of the keeper's socket."""
TRACE = "STEPSAFE_TRACE"
"""The one with which a drill names a file for a checksum of the weights after each step."""
LAST_STEP = "STEPSAFE_TRACE_STEPS"
"""The one with which a drill ends a bare run after so many steps."""
FILE = "file"
"""The key of a message's file descriptor. The receiver must close it."""

_LENGTH = struct.Struct("<Q")


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._turn = threading.Lock()

    @staticmethod
    def to(address: str) -> Wire:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # a program may have set a default for its downloads
        try:
            connection.connect(address)
        except OSError:
            connection.close()
            raise
        return Wire(connection)

    def ask(self, message: Message) -> Message:
        """Send, and wait for the reply. Threads take turns."""
        with self._turn:
            self.send(message)
            return self.receive()

    def send(self, message: Message) -> None:
        body = json.dumps(message).encode()
        socket.send_fds(self.socket, [_LENGTH.pack(len(body))], [message[FILE]] if FILE in message else [])
        self.socket.sendall(body)

    def receive(self) -> Message:
        """Raises ConnectionError once the other side is gone."""
        head, files, _, _ = socket.recv_fds(self.socket, _LENGTH.size, 1)
        message: Message = json.loads(self._read(_LENGTH.unpack(head + self._read(_LENGTH.size - len(head)))[0]))
        return message | {FILE: files[0]} if files else message

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (part := self.socket.recv(size - len(data))):
                raise ConnectionResetError
            data += part
        return bytes(data)
