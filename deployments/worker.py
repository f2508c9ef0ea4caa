"""`stepsafe worker`: Prefect's own worker, which also restarts crashed runs at once and notices lost machines."""

from __future__ import annotations

import asyncio
import logging
import shlex
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol
from uuid import UUID

import psutil
from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.settings import get_current_settings, temporary_settings
from prefect.states import AwaitingRetry, Crashed
from prefect.workers.base import BaseWorker
from prefect.workers.process import ProcessJobConfiguration, ProcessWorker, ProcessWorkerResult

from stepsafe.deployments.recovery import PAGE, RESTARTING, TAG, runs_in, silent_for
from stepsafe.flows.api_use import API_ERRORS, ON_CLOUD, rhythm, seconds_after
from stepsafe.flows.flow_run import restarts_without_progress
from stepsafe.flows.heartbeat import REQUEST_SECONDS, WITH_NO_RETRIES, beat_of
from stepsafe.tasks.kinds import KINDS

logger = logging.getLogger(__name__)

_MISSED_BEATS_ON_CLOUD = 4
_LONGEST_BACKOFF_SECONDS = 30


class _Configuration(ProcessJobConfiguration):
    def prepare_for_flow_run(
        self, flow_run: FlowRun, deployment: Any = None, flow: Any = None, *others: Any, **named: Any
    ) -> None:
        """A command of its own spares two interpreters: Prefect's launcher, and its search for hooks after a crash."""
        if self.command is None and deployment and (deployment.entrypoint or "").startswith("stepsafe.flows."):
            kind = deployment.entrypoint.rpartition(".")[2]
            if kind in KINDS:
                self.command = shlex.join([sys.executable, "-P", "-m", "stepsafe.deployments.launch", kind])
        super().prepare_for_flow_run(flow_run, deployment, flow, *others, **named)


class LastingWorker(BaseWorker[Any, Any, Any]):
    """What our workers share. Runs without stepsafe's tag are treated as the stock workers treat them."""

    is_leaving = False
    busy = 0
    """How many runs work in processes of this one."""

    @classmethod
    def __dispatch_key__(cls) -> str:
        return f"stepsafe-{cls.__name__}"  # else it would replace a stock worker in Prefect's registry

    async def get_and_submit_flow_runs(self) -> list[FlowRun]:
        """A stock worker exits during a long outage of the server, and takes its healthy runs with it."""
        with suppress(*API_ERRORS):
            return [] if self.is_leaving else await super().get_and_submit_flow_runs()
        return []

    async def sync_with_backend(self) -> None:
        with suppress(*API_ERRORS):
            await super().sync_with_backend()


class Worker(LastingWorker, ProcessWorker):
    job_configuration = _Configuration

    async def run(
        self, flow_run: FlowRun, configuration: ProcessJobConfiguration, task_status: Any = None
    ) -> ProcessWorkerResult:
        self.busy += 1
        try:
            result = await super().run(flow_run, configuration, task_status)
            with suppress(*API_ERRORS):
                if TAG in flow_run.tags and await self._deal_with_crash(flow_run):
                    # Any other status would be reported as a second crash, of the process that follows.
                    return ProcessWorkerResult(identifier=result.identifier, status_code=0)
            return result
        finally:
            self.busy -= 1

    async def _deal_with_crash(self, offered: FlowRun) -> bool:
        """Returns whether the run has crashed. One that never started is left to the automations, which count those."""
        run = await self.client.read_flow_run(offered.id)
        if run.state is None or not run.state.is_crashed():
            return False
        # A start after Resume is not counted. It only clears that mark.
        has_started = (
            run.run_count > offered.run_count or run.empirical_policy.resuming != offered.empirical_policy.resuming
        )
        if has_started or self.is_leaving:
            delay = 0 if self.is_leaving else min(2 ** restarts_without_progress(run) - 1, _LONGEST_BACKOFF_SECONDS)
            await _restart(self.client, run, delay)
        return True


async def _restart(client: PrefectClient, run: FlowRun, delay: float = 0) -> None:
    await client.set_flow_run_state(
        run.id, AwaitingRetry(scheduled_time=datetime.now(UTC) + timedelta(seconds=delay), message=RESTARTING)
    )


async def read_runs(client: PrefectClient, pool: str, state: StateType, tags: Sequence[str] = (TAG,)) -> list[FlowRun]:
    runs: list[FlowRun] = []
    while len(runs) % PAGE == 0 and (page := await client.read_flow_runs(**runs_in(pool, [state], len(runs), tags))):
        runs += page
    return runs


class Watcher(Protocol):
    async def watch(self) -> None: ...


class LostRuns:
    """Finds a pool's runs whose heartbeat has stopped.

    Silence counts only while the server answers us, so its restart makes no run look lost. An automation could not
    tell the two apart.
    """

    def __init__(self, pool: str, lost_after: float) -> None:
        least = _MISSED_BEATS_ON_CLOUD * ON_CLOUD.heartbeat if rhythm() == ON_CLOUD else 0
        self._pool, self._lost_after = pool, max(lost_after, least)
        self._unchanged: dict[UUID, tuple[str, float]] = {}

    async def watch(self) -> None:
        with temporary_settings(WITH_NO_RETRIES):
            async with get_client(httpx_settings={"timeout": REQUEST_SECONDS}) as client:
                wait = usual = rhythm().look
                while True:
                    due = time.monotonic() + wait
                    await asyncio.sleep(wait)
                    try:
                        await self._look(client, due)
                        wait = usual
                    except API_ERRORS as error:
                        self._unchanged, wait = {}, seconds_after(error, wait, usual)

    async def _look(self, client: PrefectClient, due: float) -> None:
        runs = await read_runs(client, self._pool, StateType.RUNNING)
        now = time.monotonic()
        # A slow answer means that the server, or this machine, has stood still.
        before, self._unchanged = self._unchanged if now - due < REQUEST_SECONDS else {}, {}
        for run in runs:
            if beat := beat_of(run):
                seen, since = before.get(run.id, (None, now))
                self._unchanged[run.id] = beat, since if seen == beat else now
                if seen == beat and now - since >= self._lost_after:
                    await self._give_up(client, run)

    async def _give_up(self, client: PrefectClient, listed: FlowRun) -> None:
        run = await client.read_flow_run(listed.id)  # another pool worker may have got there first
        if run.state_id == listed.state_id and beat_of(run) == beat_of(listed):
            logger.info("%s has fallen silent, and is restarted.", run.name)
            crashed: State[Any] = Crashed(message=silent_for(self._lost_after))
            if (state := (await client.set_flow_run_state(run.id, crashed)).state) and state.is_crashed():
                await _restart(client, run)


def work(make_worker: Callable[[], LastingWorker], watchers: Sequence[Watcher], on_ready: Callable[[], None]) -> None:
    """Until SIGINT, SIGTERM or SIGUSR1. Runs on this machine then save, and are offered to the pool's other workers."""
    is_set = "query_seconds" in get_current_settings().worker.model_fields_set
    with temporary_settings({} if is_set else {"worker.query_seconds": rhythm().poll}):
        asyncio.run(_work(make_worker(), watchers, on_ready))


async def _work(worker: LastingWorker, watchers: Sequence[Watcher], on_ready: Callable[[], None]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    tasks = [asyncio.create_task(worker.start(printer=lambda *_: None))]
    tasks += [asyncio.create_task(each.watch()) for each in watchers]
    for task in tasks:
        task.add_done_callback(lambda _: stop.set())
    on_ready()
    await stop.wait()
    worker.is_leaving = True
    stop.clear()
    signalled: set[psutil.Process] = set()
    # Each flow kills its child after its own grace. A second signal does not wait for that.
    while worker.busy and not stop.is_set():
        for flow in set(psutil.Process().children()) - signalled:
            signalled.add(flow)
            with suppress(psutil.Error):
                flow.terminate()
        await asyncio.sleep(0.1)
    for task in tasks:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
