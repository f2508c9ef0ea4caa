"""`fork`, `rewind` and `stop`."""

from __future__ import annotations

import shlex
from typing import Annotated, Any

from cyclopts import Parameter

from stepsafe.cli.options import JsonFlag, Repeated
from stepsafe.cli.output import show, show_json
from stepsafe.storage.address import parse_address
from stepsafe.storage.attempts import request_stop
from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job


def fork(
    job: str,
    new_job: str,
    /,
    *,
    overrides: Annotated[Repeated, Parameter(name="--set")] = (),
    reset: Repeated = (),
    as_json: JsonFlag = False,
) -> None:
    """Branch a training job from one of its checkpoints. The new job does not depend on the old one.

    Example: `stepsafe fork runs/digits@300 runs/digits-slow --set parameters.learning_rate=5e-4`

    Args:
        job: JOB, or JOB@STEP for a step other than the newest.
        new_job: The URL of the new job.
        overrides: KEY=VALUE: change seed, parameters.NAME or config.NAME.
        reset: A tracked name, such as optimizer, that starts anew.
    """
    from stepsafe.tasks.training import branching

    url, step = parse_address(job)
    forked = branching.fork(Job(url), step, Job(new_job), list(overrides), list(reset))
    if as_json:
        show_json({"url": forked.job.url, "step": forked.step, "definition": forked.definition})
        return
    show(f"Forked step {forked.step} to {forked.job.url}.")
    if "recipe" not in forked.definition:
        show("To train it, run your script on that URL. Its optimizer's and scheduler's settings will apply.")
        return
    store, _, name = forked.job.url.rpartition("/")
    changes = [f"name={name}", *(_as_applied(override, forked.definition) for override in overrides)]
    settings = [word for change in changes for word in ("--set", change)]
    show(f"To train it: {shlex.join(['stepsafe', 'run', 'FILE', '--store', store, *settings])}")


def _as_applied(override: str, definition: Any) -> str:
    """A relative path starts at the working folder here, and would start at the job file in `run`."""
    name = override.partition("=")[0]
    for key in name.split("."):
        definition = definition.get(key.strip()) if isinstance(definition, dict) else None
    return f"{name}={definition}" if isinstance(definition, str) and definition.startswith("/") else override


def rewind(job: str, /, *, as_json: JsonFlag = False) -> None:
    """Make a training job go on from an earlier step. Later checkpoints and metrics are dropped: to keep them, fork.

    Example: `stepsafe rewind runs/digits@300`

    Args:
        job: JOB@STEP. If the job is running, it stops.
    """
    from stepsafe.tasks.training import branching

    url, step = parse_address(job)
    if step is None:
        raise BadInput(f"Say which step to go back to: `stepsafe rewind {shlex.quote(url)}@STEP`.")
    branching.rewind(rewound := Job(url), step)
    if as_json:
        show_json({"url": rewound.url, "step": step})
    else:
        show(f"{rewound.url} is back at step {step}. Run it again to go on from there.")


def stop(job: str, /, *, as_json: JsonFlag = False) -> None:
    """Have a job save and pause after its current step, wherever it runs. Running it again goes on from there.

    Example: `stepsafe stop s3://bucket/runs/digits`

    Args:
        job: The job's URL.
    """
    found = Job(job)
    found.require()
    asked = request_stop(found)
    if as_json:
        show_json({"url": found.url, "asked": asked})
    elif asked:
        show(f"{found.url} will save and pause in a few seconds.")
    else:
        show(f"{found.url} is not running. If a process of it hangs, that is now ended.")
