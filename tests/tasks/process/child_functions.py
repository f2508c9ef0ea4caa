"""What the supervisor's tests run in a child. No torch, so that each child starts in a moment."""

import logging
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

from stepsafe.storage.errors import JobFailed, Paused
from stepsafe.tasks.process.child import lifetime
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.stopping import Stopper, signalled


def talk():
    logging.getLogger("stepsafe.test").warning("100% [bold]logged")
    print("bar 1%\rbar \x1b[32m100%")
    report(Progress(3, 9))
    return {"pid": os.getpid()}


def refuse():
    raise JobFailed("this item is bad")


def die(number):
    os.kill(os.getpid(), number)


def open_lifetime(path):
    @contextmanager
    def note_ending():
        try:
            yield
            Path(path).write_text("clean")
        except Exception as error:
            Path(path).write_text(type(error).__name__)

    lifetime.enter_context(note_ending())


def loop(folder):
    """As a step loop does: it runs until signalled, then takes its time to save."""
    Stopper().defer_signals()
    report(Progress(0, None))
    Path(folder, f"looping-{os.getpid()}").touch()
    while not signalled():
        print("a step")
        time.sleep(0.01)
    print("saving")
    Path(folder, f"saved-{os.getpid()}").touch()
    raise Paused("saved", 1, "signal")


def hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    report(Progress(0, None))
    time.sleep(600)
