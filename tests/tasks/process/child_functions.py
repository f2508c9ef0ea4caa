"""What the supervisor's tests run in a child. No torch, so that each child starts in a moment."""

import ctypes
import logging
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from stepsafe.storage.attempts import Attempt
from stepsafe.storage.errors import JobFailed, Paused
from stepsafe.storage.job import Job
from stepsafe.tasks.inputs.user_code import load_function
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


def stand_still(how):
    if how == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif how == "holding the GIL":
        while True:
            ctypes.PyDLL(None).sleep(600)
    time.sleep(600 if isinstance(how, str) else how)


def steps(url, third=None, loading=None, afterwards=None):
    """Four steps of a job. Each of the others says how to stand still there: in a way, or for so many seconds."""
    stand_still(loading or 0)
    with Attempt.begin(Job(url)):
        for step in range(4):
            report(Progress(step, 4))
            stand_still((step == 2 and third) or 0)
        report(Progress(4, 4, last=True))
        stand_still(afterwards or 0)


def with_own_sigusr1(folder):
    signal.signal(signal.SIGUSR1, lambda *_: Path(folder, "heard").touch())
    Stopper().defer_signals()
    report(Progress(0, None))
    while not Path(folder, "heard").exists():
        time.sleep(0.01)
    return signalled()


def modules():
    return list(sys.modules)


def run_until_killed(folder):
    """As a recipe is run: its file may import and set what it likes."""
    load_function(f"{folder}/mine.py:work")()
    report(Progress(0, None))
    time.sleep(600)
