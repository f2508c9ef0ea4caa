"""The process that does a job's work. It runs the functions that its supervisor names, one at a time.

Outside a step loop there is nothing to save, so SIGTERM and SIGINT interrupt at once. Inside one, the loop's `Stopper`
defers them. Losing the supervisor counts as SIGTERM.
"""

from __future__ import annotations

import faulthandler
import gc
import logging
import os
import pkgutil
import queue
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from stepsafe.storage.errors import AttemptFailed, Paused, StepsafeError, Superseded
from stepsafe.tasks.process.channel import GRACE_SECONDS, Channel, Message
from stepsafe.tasks.progress import Progress, listening, logging_to
from stepsafe.tasks.stopping import stopped_by_signal

logger = logging.getLogger(__name__)

lifetime = ExitStack()
"""For what lasts across calls, such as an open attempt. It is closed when the child ends, with the error if any."""

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def starting_up() -> Iterator[None]:
    """Keep the garbage collector off the millions of lasting objects that importing torch or Prefect makes.

    Walking them would take about a quarter of a short run's time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _Forwarder(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._pid = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._pid:
            self._channel.send(type="log", name=record.name, level=record.levelno, text=self.format(record))
        else:  # a forked loader worker, which has no socket
            print(self.format(record))


class _Signals:
    """Knows whether a stop signal ever arrived, whichever handler took it."""

    def __init__(self) -> None:
        self._seen = False
        self._arrivals, notices = os.pipe()
        os.set_blocking(self._arrivals, False)
        os.set_blocking(notices, False)
        signal.set_wakeup_fd(notices, warn_on_full_buffer=False)
        # A loader worker that is told to end must not look like a signal to us.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)

    def seen(self) -> bool:
        with suppress(BlockingIOError):
            self._seen |= any(number in _STOP_SIGNALS for number in os.read(self._arrivals, 65536))
        return self._seen

    def ignore(self) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


def _receive(channel: Channel, requests: queue.SimpleQueue[Message], signals: _Signals) -> None:
    for request in channel:
        requests.put(request)
    # Output goes to a pipe that may have no reader now, and a failed print would cost the last save.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    signal.alarm(GRACE_SECONDS)
    requests.put({"type": "end", "error": stopped_by_signal().to_json()})
    if not signals.seen():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _explained(error: BaseException) -> StepsafeError:
    if isinstance(error, StepsafeError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return stopped_by_signal()
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    logger.info("".join(traceback.format_exception(error)).rstrip())
    where = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return AttemptFailed(f"{type(error).__name__}: {error}{where}")


def importing() -> AbstractContextManager[None]:
    """Once torch is imported there may be tensors in cycles, and `starting_up` would keep those from being freed."""
    return nullcontext() if "torch" in sys.modules else starting_up()


def _imported(name: str) -> Any:
    with importing():
        return pkgutil.resolve_name(name)


def _serve(channel: Channel, requests: queue.SimpleQueue[Message], signals: _Signals) -> StepsafeError | None:
    """Answer calls until told to end. Returns the error that the supervisor ended with."""
    while (request := requests.get())["type"] != "end":
        if signals.seen():
            raise stopped_by_signal()
        if request["type"] == "preload":
            with suppress(Exception):  # the call that needs it reports the error in its place
                _imported(request["name"])
            continue
        try:
            channel.send(type="result", value=_imported(request["function"])(**request["arguments"]))
        except StepsafeError as error:
            if error.retryable or isinstance(error, Paused | Superseded):
                raise
            channel.send(type="refusal", error=error.to_json())  # the process is sound, and keeps its model
    return StepsafeError.from_json(request["error"]) if request["error"] else None


def _close_lifetime(error: StepsafeError | None) -> StepsafeError | None:
    try:
        lifetime.__exit__(type(error) if error else None, error, None)
    except Exception as closing:
        return _explained(closing)
    return None


def main(address: str) -> None:
    faulthandler.enable()
    signals = _Signals()
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(address):
        return  # the supervisor died first
    channel = Channel(connection)
    # A forked loader worker that kept the socket open would hide this process's death.
    os.register_at_fork(after_in_child=channel.close)
    channel.send(type="hello", rank=int(os.environ.get("LOCAL_RANK", "0")))

    def forward(progress: Progress) -> None:
        channel.send(type="progress", step=progress.step, total=progress.total)

    requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
    failure = None
    with logging_to(_Forwarder(channel)), listening(forward):
        try:
            threading.Thread(target=_receive, args=(channel, requests, signals), daemon=True).start()
            ending = _serve(channel, requests, signals)
            signals.ignore()
        except BaseException as error:
            signals.ignore()
            ending = failure = _explained(error)
        closing = _close_lifetime(ending)
    if failure := failure or closing:
        channel.send(type="failure", error=failure.to_json())
    signal.alarm(GRACE_SECONDS)  # a thread that a recipe left running must not keep the process
