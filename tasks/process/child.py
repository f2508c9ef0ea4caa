"""The process that does a job's work. It runs the functions that its supervisor names, one at a time.

Outside a step loop there is nothing to save, so a stop signal interrupts at once. Inside one, the loop's `Stopper`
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
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from stepsafe.storage.attempts import launch
from stepsafe.storage.backends.patience import Patience
from stepsafe.storage.errors import AttemptFailed, Paused, StepsafeError, Superseded
from stepsafe.tasks.agent import stack_dumps
from stepsafe.tasks.options import Liveness
from stepsafe.tasks.process.blame import place_of, traceback_of
from stepsafe.tasks.process.channel import Channel, Message
from stepsafe.tasks.process.libraries import Imports, import_ahead
from stepsafe.tasks.progress import Progress, listening, logging_to
from stepsafe.tasks.stopping import AsSigterm, signalled, sigusr1_is_free, stopped_by_signal

logger = logging.getLogger(__name__)

lifetime = ExitStack()
"""For what lasts across calls, such as an open attempt. It is closed when the child ends, with the error if any."""

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# By the third report, the libraries that a step imports are there too.
_REPORTS_WITH_IMPORTS = (1, 3)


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


class _UnlessPassedOn(AsSigterm):
    def __call__(self, *_signal: object) -> None:
        if not (_parent and _parent.passes_sigusr1):
            super().__call__()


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
        signal.signal(signal.SIGUSR1, _UnlessPassedOn())

    def seen(self) -> bool:
        with suppress(BlockingIOError):
            self._seen |= any(number in _STOP_SIGNALS for number in os.read(self._arrivals, 65536))
        return self._seen

    def ignore(self) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


class _Parent:
    """The supervisor as this process sees it: what it has ordered, and what it must be told."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.grace = channel, Liveness.grace
        self._imports, self._reports = Imports(), 0
        self._has_orders = self.passes_sigusr1 = False

    def take_orders(self, orders: Message | None) -> None:
        if orders is None or self._has_orders:
            return
        self._has_orders, self.grace = True, orders["grace"]
        launch.time, launch.run = orders["launched"], orders["run"]
        patience = Patience(
            orders["url"],
            orders["store_patience"],
            gives_up=lambda: signalled(self.grace),
            on_activity=lambda seconds: self.channel.send(type="alive", seconds=seconds),
        )
        lifetime.enter_context(patience)

    def report(self, progress: Progress) -> None:
        self._reports += 1
        if self._reports in _REPORTS_WITH_IMPORTS:
            self.channel.send(type="imports", **self._imports.so_far())
            if not sigusr1_is_free():
                self.channel.send(type="sigusr1", pids=[os.getpid()])
        self.channel.send(type="progress", progress=vars(progress))


_parent: _Parent | None = None


def leave_sigusr1_to(pids: Collection[int]) -> None:
    """These processes of a user's program have handlers for it, so it no longer stops the job. Safe on any thread."""
    if pids and _parent is not None:
        _parent.passes_sigusr1 = True
        _parent.channel.send(type="sigusr1", pids=list(pids))


def _receive(parent: _Parent, requests: queue.SimpleQueue[Message], signals: _Signals) -> None:
    for request in parent.channel:
        requests.put(request)
    # Output goes to a pipe that may have no reader now, and a failed print would cost the last save.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    signal.setitimer(signal.ITIMER_REAL, parent.grace)
    with suppress(OSError):
        os.unlink(os.environ[stack_dumps.FILE])  # a supervisor that was killed cannot
    requests.put({"type": "end", "error": stopped_by_signal().to_json()})
    if not signals.seen():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _explained(error: BaseException) -> StepsafeError:
    if isinstance(error, StepsafeError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return stopped_by_signal()
    logger.info("%s", traceback_of(error))
    return AttemptFailed(f"{type(error).__name__}: {error}{place_of(error)}")


def importing() -> AbstractContextManager[None]:
    """Once torch is imported there may be tensors in cycles, and `starting_up` would keep those from being freed."""
    return nullcontext() if "torch" in sys.modules else starting_up()


def _imported(name: str) -> Any:
    with importing():
        return pkgutil.resolve_name(name)


def _serve(parent: _Parent, requests: queue.SimpleQueue[Message], signals: _Signals) -> StepsafeError | None:
    """Answer calls until told to end. Returns the error that the supervisor ended with."""
    while (request := requests.get())["type"] != "end":
        if signals.seen():
            raise stopped_by_signal()
        if request["type"] == "preload":
            with suppress(Exception):  # the call that needs it reports the error in its place
                _imported(request["name"])
            continue
        if request["type"] == "imports":
            with starting_up():
                if not import_ahead(request["libraries"], request["own"]):
                    parent.channel.send(type="unfit")
                    return None
            continue
        parent.take_orders(request["orders"])
        try:
            parent.channel.send(type="result", value=_imported(request["function"])(**request["arguments"]))
        except StepsafeError as error:
            if error.retryable or isinstance(error, Paused | Superseded):
                raise
            parent.channel.send(type="refusal", error=error.to_json())  # the process is sound, and keeps its model
    return StepsafeError.from_json(request["error"]) if request["error"] else None


def _close_lifetime(error: StepsafeError | None) -> StepsafeError | None:
    try:
        lifetime.__exit__(type(error) if error else None, error, None)
    except Exception as closing:
        return _explained(closing)
    return None


def main(address: str) -> None:
    global _parent
    faulthandler.enable()
    stack_dumps.dump_on_request()
    signals = _Signals()
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(address):
        return  # the supervisor died first
    channel = Channel(connection)
    # A forked loader worker that kept the socket open would hide this process's death.
    os.register_at_fork(after_in_child=channel.close)
    channel.send(type="hello", rank=int(os.environ.get("LOCAL_RANK", "0")), pid=os.getpid())
    parent = _parent = _Parent(channel)
    requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
    failure = None
    with logging_to(_Forwarder(channel)), listening(parent.report):
        try:
            threading.Thread(target=_receive, args=(parent, requests, signals), daemon=True).start()
            ending = _serve(parent, requests, signals)
            signals.ignore()
        except BaseException as error:
            signals.ignore()
            ending = failure = _explained(error)
        closing = _close_lifetime(ending)
    if failure := failure or closing:
        channel.send(type="failure", error=failure.to_json())
    # A thread that a recipe left running must not keep the process.
    signal.setitimer(signal.ITIMER_REAL, max(parent.grace, Liveness.grace))
