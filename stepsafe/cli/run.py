"""`run`, `exec` and `plan`."""

from __future__ import annotations

import os
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepsafe.cli.options import JsonFlag, Overrides, Store, Words
from stepsafe.cli.output import show, show_json, show_table, tell
from stepsafe.storage.errors import BadInput, Paused, some
from stepsafe.tasks.process.child import starting_up
from stepsafe.tasks.stopping import stopping_on_sigterm

if TYPE_CHECKING:
    from stepsafe.tasks.process.runner import Outcome
    from stepsafe.tasks.process.srun import Crew
    from stepsafe.tasks.specs.base import JobSpec

_PLAN_ROWS = 20
_STDOUT, _STDERR = 1, 2


def run(
    file: Path, /, *, store: Store = None, overrides: Overrides = (), direct: bool = False, as_json: JsonFlag = False
) -> None:
    """Run a job here, or go on with it from its last checkpoint. Ctrl-C saves and stops.

    Example: `stepsafe run examples/generate-cifar.yaml --set count=16`

    Args:
        file: The job file: YAML, TOML or JSON.
        direct: Run the same tasks without Prefect, which starts sooner.
    """
    from stepsafe.tasks.specs.job_file import load_job

    _run(load_job(file, store, overrides), direct, as_json)


def exec_(job: str, /, *command: Words, overrides: Overrides = (), as_json: JsonFlag = False) -> None:
    """Run a training program as it is. Kill it and run this again: it ends with the bytes of one undisturbed run.

    Example: `stepsafe exec runs/sft -- accelerate launch train.py --lr 1e-4`

    Args:
        job: The job's URL, STORE/NAME.
        command: After `--`, the program and its arguments.
    """
    from stepsafe.tasks.specs.job_file import command_job

    if not command:
        raise BadInput("Give the job's URL, then `--`, then the command: `stepsafe exec runs/mine -- python train.py`.")
    _run(command_job(job, command, overrides), True, as_json)


def _run(spec: JobSpec, direct: bool, as_json: bool) -> None:
    from stepsafe.tasks.process.slurm import SlurmJob
    from stepsafe.tasks.process.srun import Crew

    with stopping_on_sigterm():
        if not SlurmJob.is_around():
            _run_and_report(spec, direct, as_json)
            return
        with Crew.meeting(spec.url) as crew:
            if crew and crew.rank:
                # It exits with 0, since srun may kill rank 0, in the middle of its save, for any other status.
                with suppress(KeyboardInterrupt, Paused), SlurmJob(spec.url, spec.retries).as_current():
                    _run_directly(spec, _STDERR, crew)
                return
            with SlurmJob(spec.url, spec.retries).requeueing():
                _run_and_report(spec, direct or crew is not None or not _has_server(), as_json, crew)


def _has_server() -> bool:
    from stepsafe.deployments.api import configured_api

    return configured_api() is not None


def _run_and_report(spec: JobSpec, direct: bool, as_json: bool, crew: Crew | None = None) -> None:
    from stepsafe.cli.progress_bar import progress_bar

    # Such a program has the terminal to itself: stdout is all its own, and it draws its own progress bar.
    has_terminal = direct and spec.kind_name == "command"
    try:
        with nullcontext() if has_terminal else progress_bar(spec.name):
            outcome = _run_directly(spec, _STDERR if as_json else _STDOUT, crew) if direct else _run_on_prefect(spec)
    except (KeyboardInterrupt, Paused) as stop:
        pause = stop if isinstance(stop, Paused) else _interrupted(spec)
        if as_json:
            show_json(_status(spec))
        raise pause from None
    if as_json:
        tell(outcome.message)
        show_json({**_status(spec), "outputs_url": outcome.outputs_url})
    elif has_terminal:
        tell(outcome.message)
    else:
        show(outcome.message)
        if outcome.outputs_url not in outcome.message:
            show(f"The outputs are in {outcome.outputs_url}")
        if outcome.means:
            show_table(outcome.means[0], outcome.means[1:])


def _status(spec: JobSpec) -> dict[str, Any]:
    from stepsafe.storage.job import Job
    from stepsafe.storage.status import job_status

    job = Job(spec.url)
    return job_status(job).to_json() if job.identity() else {"url": spec.url, "state": None, "step": 0}


def _interrupted(spec: JobSpec) -> Paused:
    step = _status(spec)["step"]
    return Paused(f"Stopped with {step} steps saved. Run the same command to go on.", step, "signal")


def _run_directly(spec: JobSpec, terminal: int, crew: Crew | None) -> Outcome:
    from stepsafe.tasks.kinds import kind_of
    from stepsafe.tasks.process.runner import DirectRunner

    with DirectRunner() as runner:
        runner.terminal, runner.crew = terminal, crew
        return kind_of(spec).run(spec, runner)


def _run_on_prefect(spec: JobSpec) -> Outcome:
    from stepsafe.tasks.kinds import kind_of
    from stepsafe.tasks.process.runner import early_child

    kind = kind_of(spec)
    kind.plan(spec)  # bad input need not wait for a server
    # Prefect's account of the run goes to its UI. Here it would repeat each line, and tear the progress bar.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with ExitStack() as stack:
        if _status(spec)["state"] != "finished":
            stack.enter_context(early_child(kind.preload))
        with starting_up():
            from stepsafe.deployments.api import configured_api, connected
            from stepsafe.flows import flow_of
            from stepsafe.flows.flow_run import outcome_of

            if not configured_api():
                from stepsafe.deployments.server import local_server

                stack.enter_context(local_server(embedded=True))
        stack.enter_context(connected())
        return outcome_of(flow_of(spec.kind_name), spec)


def plan(file: Path, /, *, store: Store = None, overrides: Overrides = (), as_json: JsonFlag = False) -> None:
    """Check a job file and print what would run, without loading a model or writing anything.

    Example: `stepsafe plan examples/generate-cifar.yaml --json`

    Args:
        file: The job file: YAML, TOML or JSON.
    """
    from stepsafe.tasks.kinds import kind_of
    from stepsafe.tasks.specs.job_file import load_job

    spec = load_job(file, store, overrides)
    planned = kind_of(spec).plan(spec, thoroughly=True)
    if as_json:
        show_json(planned)
        return
    tables = {key: value for key, value in planned.items() if _is_table(value)}
    for key, value in planned.items():
        if key not in tables and (text := _in_one_line(value)):
            show(f"{key}: {text}")
    for key, rows in tables.items():
        shown = rows[:_PLAN_ROWS]
        columns = list(dict.fromkeys(name for row in shown for name, cell in row.items() if cell not in (None, {})))
        show(f"\n{key}: {len(rows)}" + (f" (the first {_PLAN_ROWS}; --json lists all)" if shown != rows else ""))
        show_table(columns, ([_in_one_line(row.get(name)) for name in columns] for row in shown))


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _in_one_line(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{key}={f'[{some(item)}]' if isinstance(item, list) else item}"
            for key, item in value.items()
            if item not in (None, {}, [])
        )
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)
