"""A training process's line to its keeper."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

from .wire import Message, Wire

Raise = Callable[[Message], NoReturn]


def _await_the_end(_error: Message) -> NoReturn:
    """The keeper ends the process. An exception could run a `finally` that exports a half-trained model."""
    threading.Event().wait()
    raise AssertionError


class Link:
    """`end` gets the error with which the keeper ends the job's attempt, and does not return."""

    def __init__(self, address: str, end: Raise = _await_the_end) -> None:
        self.signalled = False
        self.owns_process = end is _await_the_end
        self._address, self._end = address, end
        self._wires: dict[int, Wire] = {}
        self._recorded: list[str] | None = None
        self._warned: set[str] = set()

    def ask(self, what: str, **fields: Any) -> Message:
        try:
            if (pid := os.getpid()) not in self._wires:  # a forked rank needs a line of its own
                self._wires[pid] = Wire.to(self._address)
            reply = self._wires[pid].ask({"what": what, **fields})
        except OSError:
            reply = {"error": {"type": "AttemptFailed", "message": "the process that saves has died", "fields": {}}}
        if "error" in reply:
            self._end(reply["error"])
        return reply

    def close(self) -> None:
        if wire := self._wires.pop(os.getpid(), None):
            with wire.socket, suppress(OSError):
                wire.socket.shutdown(socket.SHUT_RDWR)  # a forked loader worker may hold it open too

    @property
    def recorded(self) -> list[str]:
        """The phases that the job had begun by its newest checkpoint, in order."""
        if self._recorded is None:
            self._recorded = self.ask("recorded")["phases"]
        return self._recorded

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.ask("warn", text=text)

    def refuse(self, text: str) -> NoReturn:
        """For what stepsafe cannot protect."""
        self._leave("refuse", text=text)

    def pause(self, reason: str) -> NoReturn:
        self._leave("pause", reason=reason)

    def lost(self, text: str) -> NoReturn:
        """For a resume that cannot go on at all."""
        self._leave("lost", text=text)

    def differs(self, text: str, reading_may_mend: bool = False) -> None:
        """For a resume that is not exact. Returns only if the user has allowed that."""
        flush_output()
        self.ask("differs", text=text, reading_may_mend=reading_may_mend)

    def _leave(self, what: str, **fields: Any) -> NoReturn:
        flush_output()
        self.ask(what, **fields)
        raise AssertionError(f"the keeper let the program go on after {what}")

    def catch_signals(self, in_place_of_theirs: bool) -> Callable[[], object]:
        """From now on SIGTERM and SIGUSR1 are noted, and the next step saves and stops. Returns what undoes this.

        A handler for SIGUSR1 always stays, and one for SIGTERM unless ours is to be `in_place_of_theirs`.
        """
        owner = os.getpid()

        def note(number: int, _frame: object) -> None:
            if os.getpid() != owner and number == signal.SIGTERM:  # a forked pool ends its workers with it
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            self.signalled = True

        is_free = {
            signal.SIGTERM: in_place_of_theirs or signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
            signal.SIGUSR1: not handles_sigusr1(),
        }
        is_main = threading.current_thread() is threading.main_thread()
        replaced = {number: signal.signal(number, note) for number, free in is_free.items() if free and is_main}
        return lambda: [signal.signal(*each) for each in replaced.items() if signal.getsignal(each[0]) is note]


def handles_sigusr1() -> bool:
    return signal.getsignal(signal.SIGUSR1) != signal.SIG_DFL


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def rank_and_count() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    is_launched = "LOCAL_WORLD_SIZE" in os.environ
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_launched else (0, 1)
