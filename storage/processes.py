"""Naming a process so that, on its own machine, anyone can tell that it has died."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

import psutil


def this_process() -> dict[str, Any]:
    process = {"host": socket.gethostname(), "pid": os.getpid(), "born": psutil.Process().create_time()}
    return {**process, "namespace": _pid_namespace()}


def is_on_this_machine(process: dict[str, Any]) -> bool:
    return bool((process["host"], process["namespace"]) == (socket.gethostname(), _pid_namespace()))


def known_dead(process: dict[str, Any]) -> bool:
    if not is_on_this_machine(process):
        return False
    try:
        found = psutil.Process(process["pid"])
        # The clock can be set a little between two looks at a start time.
        return found.status() == psutil.STATUS_ZOMBIE or bool(abs(found.create_time() - process["born"]) > 5)
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False


def _pid_namespace() -> str | None:
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None
