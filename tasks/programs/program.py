"""The program's processes."""

from __future__ import annotations

import os
import signal
import subprocess
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from stepsafe.storage.errors import AttemptFailed, BadInput, StepsafeError
from stepsafe.tasks import agent
from stepsafe.tasks.agent.wire import ADDRESS
from stepsafe.tasks.specs.command import CommandJob
from stepsafe.tasks.stopping import stopped_by_signal

_SITE = str(Path(agent.__file__).with_name("site"))
_USAGE_ERROR = 2
_GPUS = "CUDA_VISIBLE_DEVICES"


def environment_of(spec: CommandJob, ours: dict[str, str]) -> dict[str, str]:
    """With the one folder on PYTHONPATH from which Python loads the agent."""
    environment = {**os.environ, **spec.environment, **ours}
    kind, _, index = spec.resources.device.partition(":")
    if kind == "cpu":
        environment[_GPUS] = ""
    elif index:
        visible = environment[_GPUS].split(",") if _GPUS in environment else None
        environment[_GPUS] = index if visible is None else "".join(visible[int(index) :][:1])
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_SITE, environment.get("PYTHONPATH")]))
    return environment | {"PWD": spec.directory}


class Program:
    """It has a session of its own, so that Ctrl-C reaches only stepsafe, which stops it between two steps."""

    def __init__(self, spec: CommandJob, environment: dict[str, str], output: int | None = None) -> None:
        try:
            self._process = subprocess.Popen(
                spec.command, cwd=spec.directory, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise BadInput(f'"{spec.command[0][:200]}" cannot be run: {error.strerror}.') from None

    @staticmethod
    def protected(spec: CommandJob, address: str, job_id: str) -> Program:
        environment = environment_of(spec, {ADDRESS: address})
        # The order of a set of texts is arbitrary too, and must be the same in every attempt.
        environment.setdefault("PYTHONHASHSEED", str(zlib.crc32(job_id.encode())))
        if not os.isatty(1):
            environment.setdefault("PYTHONUNBUFFERED", "1")  # or a kill would take its last lines with it
        return Program(spec, environment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        if self._process.poll() != 0:
            self._kill()

    def wait(self, seconds: float | None = None) -> int | None:
        """The exit status, which is negative for a signal. None if it still runs."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def _kill(self) -> None:
        """A launcher's ranks have sessions of their own. It goes first, so that it does not report their end."""
        descendants = []
        with suppress(psutil.Error):
            descendants = (
                psutil.Process(self._process.pid).children(recursive=True) if self._process.returncode is None else []
            )
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        self._process.wait()


def failure(status: int, has_trained: bool) -> StepsafeError:
    """The error for a program that has ended by itself. `stepsafe` exits with the program's status."""
    if status in (-signal.SIGTERM, -signal.SIGINT, -signal.SIGUSR1):
        return stopped_by_signal()
    error: StepsafeError
    if status == -signal.SIGKILL:
        error = AttemptFailed("the program was killed (SIGKILL), by a person or for lack of memory")
        error.was_killed = True
    elif status < 0:
        error = AttemptFailed(f"the program died: {signal.strsignal(-status)}")
    elif status == _USAGE_ERROR and not has_trained:
        error = BadInput("The program exited with status 2 before it trained. Its own output says why.")
    else:
        error = AttemptFailed(f"the program exited with status {status}")
    error.exit_status = status if status > 0 else 128 - status
    return error
