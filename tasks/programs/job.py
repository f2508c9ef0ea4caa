"""The one task of a command job. Nothing here imports torch."""

from __future__ import annotations

import functools
import os
import re
import shutil
from typing import Any

from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job
from stepsafe.storage.mirror import mirror_quietly, restore_if_lost
from stepsafe.storage.status import committed_steps, job_status
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks.process.runner import Outcome, Runner
from stepsafe.tasks.programs import identity
from stepsafe.tasks.specs.command import CommandJob


def plan_command(spec: CommandJob) -> dict[str, Any]:
    job = Job(spec.url)
    exists = identity.check(job, spec) is not None
    if not (exists and _is_finished(job)):
        check_command(spec)
    shown = {"command", "directory", "checkpoint", "budget"}
    return {
        "kind": identity.KIND,
        "url": spec.url,
        "step": committed_steps(job) if exists else 0,
        **spec.model_dump(mode="json", include=shown),
    }


def run_command(spec: CommandJob, runner: Runner) -> Outcome:
    runner.look_after(spec.url, spec.liveness(), spec.budget.options())
    job, mirror = Job(spec.url), spec.checkpoint.mirror
    if runner.crew:
        raise BadInput(
            f"srun has started {runner.crew.size} copies of stepsafe, and a program needs one for all its ranks. "
            "Put srun inside: `stepsafe exec JOB -- srun python train.py`."
        )
    if mirror:
        restore_if_lost(job, mirror)
    already = identity.check(job, spec) is not None and _is_finished(job)
    if not already:
        check_command(spec)
        job.probe()
        child = runner.supervisor()
        child.output = runner.terminal
        child.spare.is_wanted = False  # a new keeper does its imports while the program does its own
        arguments = {"document": spec.model_dump(mode="json"), "budget_id": runner.budget_id}
        work = functools.partial(child.call, "stepsafe.tasks.programs.child:run", **arguments)
        runner.run_task(f"command {spec.name}", work, job=Job(spec.url), retries=spec.retries)
    job = Job(spec.url)
    if mirror:
        mirror_quietly(job, mirror)
    status = job_status(job, with_outputs=False)
    message = f"{spec.url} {'had already ' if already else ''}finished at step {status.step}."
    return Outcome(spec.url, spec.url, message + " It was not resumed exactly." * bool(status.inexact))


def _is_finished(job: Job) -> bool:
    return any(entry.final for entry in CheckpointStore(job.url).history()[-1:])


def check_command(spec: CommandJob) -> None:
    program = spec.command[0]
    if not os.path.isdir(spec.directory):
        raise BadInput(f"directory: there is no folder {spec.directory}.")
    located = os.path.join(spec.directory, program) if os.sep in program else program
    if shutil.which(located, path=spec.environment.get("PATH")) is None:
        raise BadInput(f'"{program[:200]}" is not a program that can be run here. {_advice(spec)}')
    options = re.match(r"(-[A-Za-z]+\0)*", "\0".join(spec.command[1:]) + "\0")
    if os.path.basename(program).startswith("python") and options and re.search(r"-[^\0mcWX]*[IES]", options[0]):
        raise BadInput(
            "With -I, -E or -S, Python loads nothing from outside, so stepsafe could not protect the program. "
            "Leave that option out."
        )


def _advice(spec: CommandJob) -> str:
    program = spec.command[0]
    if re.match(r"\w+=", program):
        return f"No shell runs the command, so set a variable with `--set environment.{program.partition('=')[0]}=...`."
    if " " in program:
        return "Give the program and each argument as a word of its own, with no quotes around them all."
    if program.endswith(".py"):
        return f"Start it with `python {program}`."
    return "Check its name, and that its environment is activated."
