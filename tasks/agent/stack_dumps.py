"""How a supervisor learns where a hung process stands. It works while the process holds the GIL."""

from __future__ import annotations

import faulthandler
import os
import signal
from contextlib import suppress

FILE = "STEPSAFE_STACKS"
"""The environment variable that names the file to which stacks are appended."""
SIGNAL = signal.SIGVTALRM
"""Hardly any program uses it. It ends the process once the stacks are written, so nothing runs on after them."""


def dump_on_request() -> None:
    with suppress(KeyError, OSError):
        faulthandler.register(SIGNAL, os.open(os.environ[FILE], os.O_WRONLY | os.O_APPEND), chain=True)
