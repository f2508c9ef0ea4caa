"""`stepsafe deploy`: a job becomes the deployment KIND/NAME, with all that brings its runs back."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import ConcurrencyLimitStrategy, ConcurrencyOptions, WorkPool
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.exceptions import ObjectNotFound
from pydantic import ValidationError

from stepsafe.deployments import pools, recovery, rescue
from stepsafe.deployments.form import form_schema
from stepsafe.flows import flow_of, supplies
from stepsafe.flows.supplies import read_block, ship
from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import BadInput, JobChanged, StoreError
from stepsafe.tasks.kinds import kind_of
from stepsafe.tasks.options import time_zone
from stepsafe.tasks.specs.base import JobSpec

logger = logging.getLogger(__name__)

Schedule = CronSchedule | IntervalSchedule

# A process starts in seconds. A container may wait long for a node and an image, and a second one would not help.
_PENDING_SECONDS = {"process": 300}
_PENDING_SECONDS_ELSEWHERE = 3600


@dataclass(frozen=True)
class Options:
    pool: str = pools.DEFAULT_POOL
    cron: str | None = None
    timezone: str | None = None
    notify: str | None = None
    credentials: str | None = None
    secrets: Mapping[str, str] = field(default_factory=dict)
    job_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Deployed:
    id: UUID
    name: str
    changed: bool


def deploy_job(client: SyncPrefectClient, spec: JobSpec, options: Options) -> Deployed:
    """Everything is checked before anything is created, and what is already right is left alone."""
    windows, schedule = recovery.Windows.from_environment(), _schedule(options)
    notified = _notification_block(client, options.notify) if options.notify else None
    given = supplies.DeploymentInputs(secrets=dict(options.secrets), credentials=options.credentials)
    given.child_environment(client)
    given.unlock_store(client)
    pool = pools.find_pool(client, options.pool)
    pools.check_variables(pool, options.job_variables)
    parameters = {"job": _job_parameter(spec, options.timezone)}
    _check_job(spec, remote=pools.is_remote(client, pool))
    _warn(client, pool, spec, parameters["job"])
    given.code = {name: ship(file, spec.store) for name, (file, _) in supplies.code_files(spec).items()}

    flow = flow_of(spec.kind_name)
    name = f"{flow.name}/{spec.name}"
    variables = _with_environment(
        options.job_variables,
        {
            "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(recovery.HEARTBEAT_SECONDS),
            supplies.VARIABLE: given.model_dump_json(exclude_defaults=True),
        },
    )
    changes = [recovery.install(client, automation) for automation in recovery.recovery_automations(windows)]
    changes.append(_apply_rescue(client, pool, options, windows).changed)
    common: dict[str, Any] = {"pool": pool, "parameters": parameters, "tags": [recovery.TAG]}
    if parameters["job"].get("resources", {}).get("workers", 1) > 1:
        workers = _apply(client, flow, f"{spec.name}.workers", variables=variables, schedule=None, **common)
        changes.append(workers.changed)
        variables = _without_gpu(pool, _with_environment(variables, {"STEPSAFE_WORKER_DEPLOYMENT": workers.name}))
    main = _apply(client, flow, spec.name, variables=variables, schedule=schedule, **common)
    changes += [main.changed, recovery.set_notification(client, name, main.id, notified)]
    return Deployed(main.id, name, any(changes))


def _schedule(options: Options) -> CronSchedule | None:
    try:
        if options.timezone is not None:
            time_zone(options.timezone)
        return None if options.cron is None else CronSchedule(cron=options.cron, timezone=options.timezone or "UTC")
    except ValidationError:
        raise BadInput(f'--cron: "{options.cron}" is not a cron line. Each night at ten is "0 22 * * *".') from None
    except ValueError as error:
        raise BadInput(f"--timezone: {error}.") from None


def _notification_block(client: SyncPrefectClient, reference: str) -> UUID:
    if "/" not in reference:
        named = [block for block in client.read_block_documents(include_secrets=False) if block.name == reference]
        slugs = [block.block_type.slug for block in named if block.block_type and _notifies(block.block_schema)]
        reference = f"{slugs[0]}/{reference}" if len(slugs) == 1 else reference
    block = read_block(client, reference, "--notify")
    if not _notifies(block.block_schema):
        raise BadInput(f'--notify: "{reference}" is not a notification block, such as a Slack or custom webhook.')
    return block.id


def _notifies(schema: Any) -> bool:
    return schema is not None and "notify" in schema.capabilities


def _job_parameter(spec: JobSpec, timezone: str | None) -> dict[str, Any]:
    """The job as it must read on a machine with another working folder, environment and clock."""
    parameter = spec.model_dump(mode="json", by_alias=True, exclude_unset=True)
    parameter["store"] = spec.store
    if timezone and spec.budget.stop_at and " " not in spec.budget.stop_at:
        parameter["budget"]["stop_at"] += f" {timezone}"
    return parameter


def _check_job(spec: JobSpec, remote: bool) -> None:
    """Refuse now what the run would refuse later. Files that a remote pool may still reach only get a warning."""
    try:
        kind_of(spec).plan(spec)
    except (BadInput, StoreError) as error:
        if isinstance(error, JobChanged) or (isinstance(error, BadInput) and not remote):
            raise
        logger.warning("The job could not be checked from this machine: %s", error)


def _warn(client: SyncPrefectClient, pool: WorkPool, spec: JobSpec, parameter: dict[str, Any]) -> None:
    with suppress(BadInput, StoreError):  # only the pool may be able to open the store
        if cost := open_files(spec.store).why_deleted_files_cost():
            logger.warning("%s", cost)
    if not pools.is_remote(client, pool):
        return
    if "://" not in spec.store or spec.store.startswith("file://"):
        logger.warning(
            'The store %s is a folder on this machine, but jobs of the pool "%s" may run elsewhere. Unless every '
            "pool worker mounts it, a job that moves starts from zero. Use --store s3://...",
            spec.store,
            pool.name,
        )
    inputs = {key: value for key, value in parameter.items() if key != "store" and key not in supplies.code_files(spec)}
    for path in sorted(set(_local_paths(inputs))):
        logger.warning("%s is on this machine. Put it at the same path on each pool worker, or name a URL.", path)


def _local_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _local_paths(item)
    elif isinstance(value, str) and os.path.isabs(value) and os.path.exists(value):
        yield value


def _with_environment(variables: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    return {**variables, "env": {**variables.get("env", {}), **environment}}


def _without_gpu(pool: WorkPool, variables: Mapping[str, Any]) -> dict[str, Any]:
    """`gpus` is the variable of our Kubernetes template."""
    return {**variables, **({"gpus": 0} if "gpus" in pools.variables_of(pool) else {})}


def _apply_rescue(client: SyncPrefectClient, pool: WorkPool, options: Options, windows: recovery.Windows) -> Deployed:
    """Deploy the pool's rescue flow. It needs an image with stepsafe, and uses that of the last job that named one."""
    found = _read(client, f"{rescue.rescue.name}/{pool.name}")
    kept = (found.job_variables or {}) if found else {}
    offered = {name: value for name, value in options.job_variables.items() if name.startswith(("image", "namespace"))}
    parameters = {
        "pool": pool.name,
        "overdue_seconds": 2 * max(windows.silence, windows.restart),
        "pending_seconds": _PENDING_SECONDS.get(pool.type, _PENDING_SECONDS_ELSEWHERE),
    }
    schedule = IntervalSchedule(interval=rescue.EVERY, timezone="UTC")
    variables = _without_gpu(pool, {**kept, **offered})
    return _apply(
        client,
        rescue.rescue,
        pool.name,
        pool=pool,
        parameters=parameters,
        variables=variables,
        schedule=schedule,
        tags=[recovery.RESCUE_TAG],
    )


def _read(client: SyncPrefectClient, name: str) -> Any:
    try:
        return client.read_deployment_by_name(name)
    except ObjectNotFound:
        return None


def _apply(
    client: SyncPrefectClient,
    flow: Flow[..., Any],
    name: str,
    *,
    pool: WorkPool,
    parameters: dict[str, Any],
    variables: dict[str, Any],
    schedule: Schedule | None,
    tags: list[str],
) -> Deployed:
    wanted: dict[str, Any] = {
        "entrypoint": f"{flow.fn.__module__}.{flow.fn.__name__}",
        "description": flow.description,
        "work_pool_name": pool.name,
        "parameters": parameters,
        "parameter_openapi_schema": form_schema(flow, parameters),
        "job_variables": variables,
        "tags": tags,
    }
    full_name = f"{flow.name}/{name}"
    found = _read(client, full_name)
    if found and all(getattr(found, key) == value for key, value in wanted.items()) and _is_scheduled(found, schedule):
        return Deployed(found.id, full_name, changed=False)
    if schedule is not None:
        wanted["schedules"] = [DeploymentScheduleCreate(schedule=schedule)]
        wanted["concurrency_limit"] = 1
        wanted["concurrency_options"] = ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    deployment_id = client.create_deployment(client.create_flow_from_name(flow.name), name, **wanted)
    return Deployed(deployment_id, full_name, changed=True)


def _is_scheduled(deployment: Any, schedule: Schedule | None) -> bool:
    limit = deployment.global_concurrency_limit
    if schedule is None:
        return not deployment.schedules and limit is None
    found = [entry.schedule.model_dump(exclude={"anchor_date"}) for entry in deployment.schedules]
    return found == [schedule.model_dump(exclude={"anchor_date"})] and limit is not None and limit.limit == 1
