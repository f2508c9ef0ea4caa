"""`stepsafe up`: a server, a work pool and a pool worker, all in this process."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from functools import partial

import asyncpg
from prefect import get_client

from stepsafe.deployments.api import stack_address_file
from stepsafe.deployments.pools import DEFAULT_POOL, ensure_process_pool
from stepsafe.deployments.server import local_server
from stepsafe.deployments.worker import LostRuns, Worker, work
from stepsafe.storage.errors import BadInput, StepsafeError

_POSTGRES = re.compile(r"postgres(ql)?(\+asyncpg)?://")


def serve(port: int, database: str | None, lost_after: float, on_ready: Callable[[str], None]) -> None:
    """Run until SIGINT or SIGTERM. Jobs then save, and go on by themselves when the stack is up again."""
    with local_server(embedded=False, port=port, database=_checked_postgres(database) if database else None) as address:
        with get_client(sync_client=True) as client:
            ensure_process_pool(client, DEFAULT_POOL)
        stack_address_file().write_text(address)
        try:
            work(partial(Worker, DEFAULT_POOL), [LostRuns(DEFAULT_POOL, lost_after)], lambda: on_ready(address))
        finally:
            stack_address_file().unlink(missing_ok=True)


def _checked_postgres(url: str) -> str:
    """The URL as SQLAlchemy wants it. No message repeats it, since it may hold a password."""
    if not _POSTGRES.match(url):
        raise BadInput("--database takes a Postgres URL, such as postgresql://user@localhost/prefect.")

    async def connect() -> None:
        await (await asyncpg.connect(_POSTGRES.sub("postgresql://", url, count=1), timeout=20)).close()

    try:
        asyncio.run(connect())
    except ValueError:
        raise BadInput("--database: this URL is malformed. Percent-encode special characters in it.") from None
    except (OSError, asyncpg.PostgresError) as error:
        raise StepsafeError(f"--database: Postgres cannot be reached ({error or 'timed out'}).") from None
    return _POSTGRES.sub("postgresql+asyncpg://", url, count=1).replace("sslmode=", "ssl=")
