"""`drill`."""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING

from stepsafe.cli.options import JsonFlag, Overrides, Words
from stepsafe.cli.output import show, show_json
from stepsafe.storage.errors import BadInput
from stepsafe.tasks.stopping import stopping_on_sigterm

if TYPE_CHECKING:
    from stepsafe.tasks.specs.base import JobSpec

_JOB_FILES = (".yaml", ".yml", ".toml", ".json")


def drill(
    *file: Words,
    kills: int = 7,
    seed: int = 0,
    steps: int | None = None,
    store: str | None = None,
    overrides: Overrides = (),
    as_json: JsonFlag = False,
) -> int:
    """Kill a scratch copy of a job at random instants, and compare it with an undisturbed one. Exits 1 if they differ.

    Example: `stepsafe drill examples/own-loop.yaml --steps 100`, or `stepsafe drill -- python train.py`

    Args:
        file: The job file, whose own store is not touched. Or after `--`, a command to compare with its bare run.
        kills: How many faults. Seven make one of each kind.
        seed: Decides which fault strikes when.
        steps: Stop every run after this many steps, without changing the job's schedule.
        store: A folder or URL to hold the scratch jobs, in place of a temporary folder.
    """
    from stepsafe.tasks.drill.drill import drill_job
    from stepsafe.tasks.specs.job_file import command_job, load_job

    def load(scratch: str) -> JobSpec:
        if not file:
            raise BadInput("Name a job file, or give `--` and a command: `stepsafe drill -- python train.py`.")
        is_command = len(file) > 1 or (shutil.which(file[0]) and not file[0].lower().endswith(_JOB_FILES))
        return (
            command_job(f"{scratch}/program", file, overrides) if is_command else load_job(file[0], scratch, overrides)
        )

    with stopping_on_sigterm():
        report = drill_job(load, kills, seed, steps, store)
    if as_json:
        show_json(report.to_json())
    else:
        show(report)
    return 0 if report.identical else 1
