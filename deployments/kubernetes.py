"""Prefect's Kubernetes worker, which also keeps a run to one Job, and fails a run whose pod can never start."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from uuid import UUID

import aiohttp
from kubernetes_asyncio import client as kubernetes
from kubernetes_asyncio import config
from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.states import Crashed, Failed
from prefect_kubernetes.worker import KubernetesWorker as StockWorker

from stepsafe.deployments.recovery import RESCUE_TAG, TAG
from stepsafe.deployments.worker import LastingWorker, read_runs
from stepsafe.flows.api_use import API_ERRORS, rhythm
from stepsafe.storage.errors import BadInput

logger = logging.getLogger(__name__)

_CLUSTER_ERRORS = (kubernetes.ApiException, aiohttp.ClientError, TimeoutError)
# A kubelet tries these for ever, and the Job never fails.
_CANNOT_START = {
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
}


@asynccontextmanager
async def _cluster() -> AsyncIterator[Any]:
    """The same cluster that Prefect's worker watches: the one it runs in, or else that of the kubeconfig."""
    try:
        config.load_incluster_config()
        cluster = kubernetes.ApiClient()
    except config.ConfigException:
        cluster = await config.new_client_from_config()
    async with cluster:
        yield cluster


def require_cluster() -> None:
    async def ask() -> None:
        async with _cluster() as cluster:
            await kubernetes.VersionApi(cluster).get_code()

    try:
        asyncio.run(ask())
    except (config.ConfigException, *_CLUSTER_ERRORS) as error:
        raise BadInput(
            f"No Kubernetes cluster answers ({error}). Start the worker in a pod, or set KUBECONFIG."
        ) from None


def _of(run: FlowRun) -> dict[str, str]:
    return {"label_selector": f"prefect.io/flow-run-id={run.id}"}


async def _unfailed_jobs(cluster: Any, namespace: str, run: FlowRun) -> list[str]:
    jobs = await kubernetes.BatchV1Api(cluster).list_namespaced_job(namespace, **_of(run))
    return [job.metadata.name for job in jobs.items if not job.status.failed]


async def _delete_jobs(cluster: Any, namespace: str, run: FlowRun) -> None:
    """A failed Job stays, for its log. One that has succeeded would make Prefect overlook the next one's failure."""
    for name in await _unfailed_jobs(cluster, namespace, run):
        # In the background, since a pod on a lost node may never be seen to end.
        await kubernetes.BatchV1Api(cluster).delete_namespaced_job(name, namespace, propagation_policy="Background")


class KubernetesWorker(LastingWorker, StockWorker):  # type: ignore[misc]
    async def run(self, flow_run: FlowRun, configuration: Any, task_status: Any = None) -> Any:
        if TAG in flow_run.tags:
            async with self._get_configured_kubernetes_client(configuration) as cluster:
                await _delete_jobs(cluster, configuration.namespace, flow_run)
        return await StockWorker.run(self, flow_run, configuration, task_status)


class StuckRuns:
    """Finds a pool's Pending runs that will never start. A wait for a node, a GPU or a quota is no such case."""

    def __init__(self, pool: str, stuck_after: float) -> None:
        self._pool, self._stuck_after = pool, stuck_after
        self._since: dict[UUID | None, float] = {}

    async def watch(self) -> None:
        async with get_client() as client:
            while True:
                await asyncio.sleep(max(rhythm().look, self._stuck_after / 10))
                try:
                    await self._look(client)
                except _CLUSTER_ERRORS as error:
                    logger.warning("The pods of the pool %s could not be checked: %s", self._pool, error)
                except API_ERRORS as error:
                    logger.debug("The pool's runs could not be read: %r", error)

    async def _look(self, client: PrefectClient) -> None:
        runs = await read_runs(client, self._pool, StateType.PENDING, [TAG, RESCUE_TAG])
        since, now = {}, time.monotonic()
        async with _cluster() as cluster:
            for run in runs:
                namespace = (run.infrastructure_pid or "").partition(":")[0]
                if namespace and (ending := await _ending(cluster, namespace, run)):
                    since[run.state_id] = self._since.get(run.state_id, now)
                    is_due = now - since[run.state_id] >= self._stuck_after
                    if is_due and (await client.read_flow_run(run.id)).state_id == run.state_id:
                        # The state goes first. Prefect would take the Job's deletion for a crash, to be restarted.
                        await client.set_flow_run_state(run.id, ending)
                        await _delete_jobs(cluster, namespace, run)
        self._since = since


async def _ending(cluster: Any, namespace: str, run: FlowRun) -> State[Any] | None:
    """The state that the run deserves if it stays as it is."""
    if not await _unfailed_jobs(cluster, namespace, run):
        return Crashed(message="Its Kubernetes Job is gone.")
    for pod in (await kubernetes.CoreV1Api(cluster).list_namespaced_pod(namespace, **_of(run))).items:
        containers = [*(pod.status.init_container_statuses or ()), *(pod.status.container_statuses or ())]
        for container in [] if pod.metadata.deletion_timestamp else containers:
            if (waiting := container.state.waiting) and waiting.reason in _CANNOT_START:
                return Failed(
                    message=f"Its pod cannot start with the image {container.image}: {waiting.reason}, "
                    f"{waiting.message}. The Job is deleted. Mend the cause, deploy again, and press Retry."
                )
    return None
