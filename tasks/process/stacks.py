"""Where each thread of a hung process stands, and the one line that says it."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from stepsafe.tasks.agent import stack_dumps
from stepsafe.tasks.agent.ownership import is_own

_SECONDS_FOR_ONE, _SECONDS_FOR_ALL = 1.0, 4.0
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_OURS = tuple(str(Path(__file__).parents[2] / folder) + "/" for folder in ("tasks", "storage", "flows"))


def collect(processes: Iterable[psutil.Process], file: Path) -> dict[str, str]:
    """By each process's name, faulthandler's text. They are asked one by one, since they all write to one file."""
    dumps: dict[str, str] = {}
    deadline, answered = time.monotonic() + _SECONDS_FOR_ALL, dict[int, str | None]()
    for process in processes:
        with suppress(psutil.Error, OSError):
            rank, size = process.environ().get("RANK"), file.stat().st_size
            if time.monotonic() > deadline or str(file) not in _open_files(process):
                continue
            process.send_signal(stack_dumps.SIGNAL)
            process.send_signal(signal.SIGCONT)  # a frozen process must run to answer
            if text := _written_after(size, file):
                is_rank = rank is not None and answered.get(process.ppid()) != rank
                dumps[f"rank {rank}" if is_rank else f"process {process.pid}"] = text
                answered[process.pid] = rank
    return dumps


def _open_files(process: psutil.Process) -> list[str]:
    """Asked through the process's own table, because looking at a file on a dead mount would hang."""
    table = Path(f"/proc/{process.pid}/fd")
    return (
        [str(each.readlink()) for each in table.iterdir()] if psutil.LINUX else [f.path for f in process.open_files()]
    )


def _written_after(size: int, file: Path) -> str:
    deadline, seen = time.monotonic() + _SECONDS_FOR_ONE, size
    while time.monotonic() < deadline:
        time.sleep(0.05)
        seen, before = file.stat().st_size, seen
        if size < seen == before:
            break
    return readable(file.read_bytes()[size:])


def readable(dump: bytes) -> str:
    """faulthandler writes every letter beyond ASCII as an escape."""
    return dump.decode("unicode_escape", "replace").strip()


def places(dumps: Mapping[str, str]) -> str:
    """Each main thread's innermost frame, and the user's own line that led there."""
    frames = {name: _FRAME.findall(text.rpartition("most recent call first")[2]) for name, text in dumps.items()}
    own = {name: [frame for frame in stack if _is_users(frame[0])][:1] for name, stack in frames.items()}
    said = []
    for name, stack in frames.items():
        if stack and (own[name] or name.startswith("rank") or not any(own.values())):
            shown = dict.fromkeys([*own[name], stack[0]])
            said.append(f"{name} stood at " + ", inside ".join("{}:{} in {}".format(*frame) for frame in shown))
    return "; ".join(said) or "it could not say where it stood, as happens when it waits for a driver or a mount"


def _is_users(file: str) -> bool:
    return is_own("", file) and not file.startswith(_OURS)
