"""Work pools, and the job variables that their templates accept."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import WorkPool
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from stepsafe.storage.errors import BadInput, suggestion

DEFAULT_POOL = "stepsafe"

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def type_to_work_for(client: SyncPrefectClient, name: str) -> str:
    """Returns process or kubernetes. A missing pool is created, as a process pool."""
    try:
        ensure_process_pool(client, name)
    except ValidationError:
        raise BadInput(f'"{name[:100]}" cannot name a work pool. Use letters, digits and "-".') from None
    if (kind := client.read_work_pool(name).type) not in ("process", "kubernetes"):
        raise BadInput(
            f'"{name}" is a {kind} pool, and this worker starts processes or Kubernetes Jobs. '
            "Use `prefect worker start`."
        )
    return kind


def ensure_process_pool(client: SyncPrefectClient, name: str) -> None:
    template = ProcessWorker.get_default_base_job_template()
    with suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=name, type="process", base_job_template=template))


def find_pool(client: SyncPrefectClient, name: str) -> WorkPool:
    """Only the default pool is created when missing. Any other missing name is more likely a slip."""
    with suppress(ObjectNotFound):
        return client.read_work_pool(name)
    if name == DEFAULT_POOL:
        ensure_process_pool(client, name)
        return client.read_work_pool(name)
    known = [pool.name for pool in client.read_work_pools()]
    raise BadInput(
        f'The server has no work pool "{name}".{suggestion(name, known)} `prefect work-pool create` makes one.'
    )


def variables_of(pool: WorkPool) -> set[str]:
    return set(pool.base_job_template.get("variables", {}).get("properties", {}))


def check_variables(pool: WorkPool, names: Iterable[str]) -> None:
    """Prefect ignores a variable that the template lacks, so a job would run without its image or its GPU."""
    known = variables_of(pool)
    for name in names:
        if name not in known:
            raise BadInput(
                f'The {pool.type} pool "{pool.name}" has no job variable "{name}".'
                f"{suggestion(name, known)} It has: {', '.join(sorted(known))}."
            )


def is_remote(client: SyncPrefectClient, pool: WorkPool) -> bool:
    """Whether its jobs may not see this machine's disk."""
    return pool.type != "process" or client.api_url.host not in _LOOPBACK
