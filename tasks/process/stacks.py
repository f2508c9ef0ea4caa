"""Where each thread of a hung process stands, and the one line that says it."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from stepsafe.tasks.agent import stack_dumps
from stepsafe.tasks.process.blame import is_users

_SECONDS_FOR_ONE, _SECONDS_FOR_ALL = 1.0, 4.0
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def kill_and_collect(family: Sequence[psutil.Process], file: Path) -> dict[str, str]:
    """By each process's name, faulthandler's text. `family` has each process after its parent.

    All are frozen first, so that they show one instant. Then they are asked one by one, since they write to one file.
    """
    for process in family:
        with suppress(psutil.Error):
            process.suspend()
    dumps, deadline = dict[str, str](), time.monotonic() + _SECONDS_FOR_ALL
    with suppress(OSError), file.open("rb") as written:
        for process in reversed(family):
            with suppress(psutil.Error, OSError):
                if time.monotonic() < deadline and str(file) in _open_files(process):
                    name = _name_of(process)
                    _ask(process)
                    dumps[name] = readable(written.read())
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    return {name: text for name, text in reversed(dumps.items()) if text}


def _name_of(process: psutil.Process) -> str:
    """A loader worker has its rank's environment."""
    rank = process.environ().get("RANK")
    is_rank = rank is not None and psutil.Process(process.ppid()).environ().get("RANK") != rank
    return f"rank {rank}" if is_rank else f"process {process.pid}"


def _open_files(process: psutil.Process) -> list[str]:
    """Asked through the process's own table, because looking at a file on a dead mount would hang."""
    table = Path(f"/proc/{process.pid}/fd")
    return (
        [str(each.readlink()) for each in table.iterdir()] if psutil.LINUX else [f.path for f in process.open_files()]
    )


def _ask(process: psutil.Process) -> None:
    process.send_signal(stack_dumps.SIGNAL)
    process.resume()
    deadline = time.monotonic() + _SECONDS_FOR_ONE
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.01)


def readable(dump: bytes) -> str:
    """faulthandler writes every letter beyond ASCII as an escape."""
    return dump.decode("unicode_escape", "replace").strip()


def places(dumps: Mapping[str, str]) -> str:
    """Each main thread's innermost frame, and the user's own line that led there."""
    frames = {name: _FRAME.findall(text.rpartition("most recent call first")[2]) for name, text in dumps.items()}
    own = {name: [frame for frame in stack if is_users(frame[0])][:1] for name, stack in frames.items()}
    said = []
    for name, stack in frames.items():
        if stack and (own[name] or name.startswith("rank") or not any(own.values())):
            shown = dict.fromkeys([*own[name], stack[0]])
            said.append(f"{name} stood at " + ", inside ".join("{}:{} in {}".format(*frame) for frame in shown))
    return "; ".join(said) or "it could not say where it stood, as happens when it waits for a driver or a mount"
