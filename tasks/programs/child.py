"""What a command job runs in its child process: the program, and beside it the keeper."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING, Any

from stepsafe.storage.attempts import record_early_failure
from stepsafe.storage.errors import paused
from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps
from stepsafe.tasks.process.child import importing
from stepsafe.tasks.programs.identity import HOW_TO_ALLOW, NamedFiles, identify
from stepsafe.tasks.programs.program import Program, failure
from stepsafe.tasks.programs.server import Server
from stepsafe.tasks.specs.command import CommandJob
from stepsafe.tasks.specs.job_file import validate
from stepsafe.tasks.stopping import limits_for, signalled, stopped_by_signal

if TYPE_CHECKING:
    from stepsafe.tasks.programs.keeper import Keeper

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SECONDS_FOR_PYTHON = 20
_SECONDS_FOR_A_STEP = 600


def run(document: dict[str, Any], budget_id: str) -> None:
    """One attempt. Returns once the program has exited with status 0 and the final checkpoint is durable."""
    spec = validate(CommandJob, document)
    job = Job(spec.url)
    identity = identify(job, spec)
    limits, files = limits_for(job, spec.budget.options(), budget_id), NamedFiles(job, spec)
    if limits.reached(0):
        raise paused(job.url, committed_steps(job), "budget")
    with Server(identity.id) as server, Program.protected(spec, server.address, identity.id) as program:
        with importing():  # torch takes seconds, which the program meanwhile spends on its own imports
            import torch

            from stepsafe.tasks.programs.exactness import ReadAgain
            from stepsafe.tasks.programs.keeper import Keeper, Options

        torch.set_num_threads(1)  # the cores are the program's
        options = Options(
            spec.checkpoint.options(), limits, spec.trackers, None if spec.allow_inexact else HOW_TO_ALLOW
        )
        try:
            keeper = Keeper(job, options, files)
        except Exception as error:
            record_early_failure(job, error)
            raise
        with keeper:
            server.keeper.set_result(keeper)
            try:
                _supervise(program, keeper, server, files)
            except ReadAgain as reason:
                logger.warning("%s", reason)
                server.start_over()
                keeper.start_over()
                _supervise(Program.protected(spec, server.address, identity.id), keeper, server, files)
            server.release_processes()
            keeper.finish()


def _supervise(program: Program, keeper: Keeper, server: Server, files: NamedFiles) -> None:
    """Until the program has ended well. If anything else happens, it is killed, and the reason is raised."""
    began, said = time.monotonic(), set[str]()
    with program:
        while (status := program.wait(_POLL_SECONDS)) is None and keeper.ending is None:
            if signalled() and not keeper.is_training:
                raise stopped_by_signal()  # there is nothing to save
            files.notice_writes()
            if (silence := _silence(time.monotonic() - began, keeper, server)) and silence not in said:
                said.add(silence)
                logger.warning("%s", silence)
    files.notice_writes()
    if keeper.ending is not None:
        raise keeper.ending
    if status:
        raise stopped_by_signal() if signalled() else failure(status, keeper.has_trained)


def _silence(seconds: float, keeper: Keeper, server: Server) -> str | None:
    if seconds > _SECONDS_FOR_PYTHON and not server.has_met_python:
        return (
            "Nothing is protected yet: the command has started no Python that stepsafe can reach. That takes Python "
            "3.10 or later, on this machine and outside any container that the command starts, with PYTHONPATH kept."
        )
    if seconds > _SECONDS_FOR_A_STEP and not keeper.has_trained:
        return "Nothing is protected yet: the program has made no step of a torch optimizer in ten minutes."
    return None
