"""`up`, `worker` and `deploy`."""

from __future__ import annotations

import importlib.util
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepsafe.cli.options import JsonFlag, Overrides, Repeated, Store
from stepsafe.cli.output import show, show_json, tell
from stepsafe.storage.errors import BadInput
from stepsafe.tasks.options import parse_duration
from stepsafe.tasks.stopping import stopping_on_sigterm

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient

logger = logging.getLogger(__name__)

_LOST_AFTER_SECONDS, _LEAST_WINDOW_SECONDS = 30, 10


def up(*, port: int = 4200, database: str | None = None) -> None:
    """Start a Prefect server, the work pool "stepsafe" and a pool worker on this machine, until Ctrl-C.

    Example: `stepsafe up --database postgresql://me@localhost/prefect`

    Args:
        port: The port of the UI and the API, on loopback.
        database: A Postgres URL. Default: SQLite in Prefect's home folder.
    """
    from stepsafe.deployments.stack import serve

    def announce(address: str) -> None:
        show(f"The Prefect UI is at {address}/v2")
        show("In another terminal: stepsafe deploy FILE --run")
        show(f"For Prefect's own commands: export PREFECT_API_URL={address}/api")

    with stopping_on_sigterm():
        serve(port, database, _LOST_AFTER_SECONDS, announce)
    tell("Stopped. Jobs that were running go on at the next `stepsafe up`.")


def worker(
    *,
    pool: str = "stepsafe",
    name: str | None = None,
    limit: int | None = None,
    lost_after: str = f"{_LOST_AFTER_SECONDS}s",
    stuck_after: str = "5m",
) -> None:
    """Start a work pool's runs, until Ctrl-C. A run that crashes or loses its machine restarts at once.

    Example: `stepsafe worker --pool gpus --limit 1`

    Args:
        pool: A process or Kubernetes pool on the configured Prefect server. If missing, a process pool is created.
        name: The pool worker's name in the UI.
        limit: The most runs to do at one time.
        lost_after: Restart any run of the pool that has had no heartbeat for this long.
        stuck_after: On Kubernetes, fail a run whose pod has been unable to start for this long, as with a wrong image.
    """
    lost, stuck = _seconds("--lost-after", lost_after), _seconds("--stuck-after", stuck_after)
    if limit is not None and limit < 1:
        raise BadInput("--limit must be at least 1. Leave it out for no limit.")

    from stepsafe.deployments.api import connected
    from stepsafe.deployments.pools import type_to_work_for
    from stepsafe.deployments.worker import LastingWorker, LostRuns, Watcher, Worker, work

    kind: type[LastingWorker] = Worker
    watchers: list[Watcher] = [LostRuns(pool, lost)]
    with stopping_on_sigterm(), connected() as client:
        if on_kubernetes := type_to_work_for(client, pool) == "kubernetes":
            if not importlib.util.find_spec("prefect_kubernetes"):
                raise BadInput(f'"{pool}" is a Kubernetes pool. Install stepsafe\'s `kubernetes` extra.')
            from stepsafe.deployments.kubernetes import KubernetesWorker, StuckRuns, require_cluster

            require_cluster()
            kind, watchers = KubernetesWorker, [*watchers, StuckRuns(pool, stuck)]
        work(lambda: kind(pool, name=name, limit=limit), watchers, lambda: show(f'Working for the pool "{pool}".'))
    tell(
        f"Stopped. Runs that were at work here go on {'in their pods' if on_kubernetes else 'at the next pool worker'}."
    )


def _seconds(option: str, duration: str) -> float:
    try:
        seconds: float = parse_duration(duration)
    except ValueError as error:
        raise BadInput(f"{option}: {error}.") from None
    if seconds < _LEAST_WINDOW_SECONDS:
        raise BadInput(f"{option} must be at least {_LEAST_WINDOW_SECONDS}s, or healthy runs would look lost.")
    return seconds


def deploy(
    file: Path,
    /,
    *,
    pool: str = "stepsafe",
    cron: str | None = None,
    timezone: str | None = None,
    run: bool = False,
    store: Store = None,
    overrides: Overrides = (),
    notify: str | None = None,
    credentials: str | None = None,
    secret: Repeated = (),
    image: str | None = None,
    job_variable: Repeated = (),
    as_json: JsonFlag = False,
) -> None:
    """Create or update the Prefect deployment KIND/NAME, whose runs come back by themselves.

    Example: `stepsafe deploy train.yaml --cron "0 22 * * *" --timezone Europe/Paris`

    Args:
        file: The job file.
        pool: The work pool.
        cron: Run on this schedule, one run at a time.
        timezone: The zone of the schedule (default: UTC), and of a `budget.stop_at` that names none.
        run: Also start a run now.
        notify: A notification block, told when a run has failed for good.
        credentials: A block with the store's credentials. Default: the pool worker's environment.
        secret: VARIABLE=BLOCK: give a Secret block's value to the process that does the work.
        image: The container image, on a Docker or Kubernetes pool.
        job_variable: NAME=VALUE: set a variable of the pool's template. `env.NAME=VALUE` sets an environment variable.
    """
    from stepsafe.tasks.specs.job_file import load_job

    spec = load_job(file, store, overrides)
    secrets = _pairs(secret, "--secret", "HF_TOKEN=my-block")
    variables = _job_variables(job_variable) | ({"image": image} if image else {})

    from stepsafe.deployments.api import connected, page_address
    from stepsafe.deployments.deploy import Options, deploy_job

    with connected() as client:
        options = Options(pool, cron, timezone, notify, credentials, secrets, variables)
        deployed = deploy_job(client, spec, options)
        run_id = client.create_flow_run_from_deployment(deployed.id).id if run else None
        _warn_of_no_worker(client, pool)
        page = page_address(client, f"runs/flow-run/{run_id}" if run else f"deployments/deployment/{deployed.id}")
    if as_json:
        summary = {"deployment": deployed.name, "id": str(deployed.id), "changed": deployed.changed, "job": spec.url}
        show_json({**summary, "flow_run_id": run_id and str(run_id), "page": page})
        return
    show(f"Deployed {deployed.name} to the pool {pool}." if deployed.changed else f"{deployed.name} is up to date.")
    show(f"Started a run: {page}" if run else page)


def _pairs(arguments: Sequence[str], option: str, example: str) -> dict[str, str]:
    matches = [re.fullmatch(r"([A-Za-z_][\w.]*)=(.+)", argument, re.DOTALL) for argument in arguments]
    if not all(matches):
        raise BadInput(f"{option} takes NAME=VALUE, such as {option} {example}.")
    return {match[1]: match[2] for match in matches if match}


def _job_variables(arguments: Sequence[str]) -> dict[str, Any]:
    """Values are JSON where they can be, as with `prefect deploy`. The environment holds only text."""
    variables: dict[str, Any] = {}
    environment = {}
    for name, text in _pairs(arguments, "--job-variable", "gpus=2").items():
        if name.startswith("env."):
            environment[name.removeprefix("env.")] = text
            continue
        try:
            variables[name] = json.loads(text)
        except ValueError:
            variables[name] = text
    if not isinstance(variables.setdefault("env", {}), dict):
        raise BadInput("Set an environment variable as --job-variable env.NAME=VALUE.")
    variables["env"].update(environment)
    return variables


def _warn_of_no_worker(client: SyncPrefectClient, pool: str) -> None:
    if not any(worker.status.value == "ONLINE" for worker in client.read_workers_for_work_pool(pool)):
        logger.warning('No worker of the pool "%s" is online. Runs wait for `stepsafe worker`.', pool)
