"""Real processes to signal and kill, without paying for torch's and diffusers' imports in each."""

import contextlib
import multiprocessing
import os
import signal
import socket
import time
import traceback

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
_started = []


def wait_until(condition, timeout=180, what=None):
    """Poll until the condition returns something true, and return that. A costly condition is polled less often."""
    deadline = time.monotonic() + timeout
    while True:
        before = time.thread_time()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(min(max(0.01, 9 * (time.thread_time() - before)), 1))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _main(connection, environment, function, args, kwargs):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    # As in a fresh interpreter, so that a DataLoader's workers fork.
    multiprocessing.set_start_method(None, force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    connection.send("started")
    try:
        connection.send(("returned", function(*args, **kwargs)))
    except BaseException as error:
        error.add_note(traceback.format_exc())
        connection.send(("raised", error))


class Process:
    """A module-level function running in a session of its own."""

    def __init__(self, function, args, kwargs):
        self._connection, theirs = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_main, args=(theirs, dict(os.environ), function, args, kwargs))
        self._process.start()
        theirs.close()
        self._connection.recv()
        self.pid = self._process.pid

    def alive(self):
        return self._process.is_alive()

    def send(self, number):
        os.kill(self.pid, number)

    def kill(self):
        """SIGKILL its whole process group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()

    def wait(self, timeout=300):
        """The exit code; negative for a signal."""
        self._process.join(timeout)
        assert not self.alive(), "the process did not end"
        return self._process.exitcode

    def result(self, timeout=300):
        """What the function returned, or raise what it raised. Return plain values, not tensors."""
        assert self._connection.poll(timeout), "the process gave no result"
        outcome, value = self._connection.recv()
        self.wait()
        if outcome == "raised":
            raise value
        return value


def start(function, *args, **kwargs):
    _started.append(Process(function, args, kwargs))
    return _started[-1]


def kill_leftovers():
    while _started:
        if (process := _started.pop()).alive():
            process.kill()
