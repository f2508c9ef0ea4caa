"""A Prefect server on a thread of this process, so that no kill can leave it behind."""

from __future__ import annotations

import asyncio
import contextvars
import os
import shutil
import socket
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from filelock import FileLock
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.server.api.server import create_app
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import provide_database_interface, temporary_database_config
from prefect.settings import get_current_settings, temporary_settings

from stepsafe.storage.errors import BadInput, StepsafeError

Settings = dict[Any, Any]

HOST = "127.0.0.1"

_SQLITE = "sqlite+aiosqlite:///"
_STOP_SECONDS = 15
_ALWAYS: Settings = {
    "server.analytics_enabled": False,
    "server.ui.show_promotional_content": False,
    # Leases in memory are lost in a restart, and with them the slots of healthy runs.
    "server.concurrency.lease_storage": "prefect.server.concurrency.lease_storage.filesystem",
}
# An embedded server only records one run. It must not fire the automations that `stepsafe up` keeps in its database.
_EMBEDDED: Settings = {"server.services.triggers.enabled": False, "server.register_blocks_on_start": False}


class _WritersTakeTurns(AioSqliteConfiguration):
    """Prefect begins most transactions as a reader. If one then writes after another has, SQLite refuses at once, and
    the API answers 503. A transaction that begins as a writer waits for its turn instead."""

    def begin_transaction(self, session: Any, with_for_update: bool = False) -> Any:
        return super().begin_transaction(session, with_for_update=True)


@contextmanager
def local_server(*, embedded: bool, port: int = 0, database: str | None = None) -> Iterator[str]:
    """Serve on loopback, point this process's Prefect clients at it, and yield its address.

    An embedded server has no UI and no scheduler.
    """
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise BadInput(f"Port {port} cannot be used ({error}). Choose another with --port.") from None
    address = f"http://{HOST}:{listener.getsockname()[1]}"
    own: Settings = _ALWAYS | (_EMBEDDED if embedded else {"server.ui.api_url": f"{address}/api"})
    if database is not None:
        own["server.database.connection_url"] = database
    with listener, temporary_settings({"api.url": f"{address}/api", "ui_url": f"{address}/v2"}), ExitStack() as opened:
        with temporary_settings(own):
            secret = get_current_settings().server.database.connection_url
            if (url := secret.get_secret_value() if secret else "").startswith(_SQLITE):
                _create_database(url)
                opened.enter_context(temporary_database_config(_WritersTakeTurns(connection_url=url)))
            app = create_app(ephemeral=embedded, final=True)
            server = uvicorn.Server(uvicorn.Config(app, lifespan="on", log_config=None, timeout_graceful_shutdown=2))
            thread = threading.Thread(target=contextvars.copy_context().run, args=(server.run, [listener]), daemon=True)
        thread.start()
        try:
            while not server.started:
                thread.join(0.02)
                if not thread.is_alive():
                    raise StepsafeError(
                        "The Prefect server did not start. Check its database (`prefect config view --show-defaults`), "
                        "or use `stepsafe run --direct`, which needs none."
                    )
            yield address
        finally:
            if server.started:
                EventsWorker.drain_all(timeout=_STOP_SECONDS)
                APILogWorker.drain_all(timeout=_STOP_SECONDS)
            server.should_exit = True
            thread.join(_STOP_SECONDS)


def _create_database(url: str) -> None:
    """Migrate a new SQLite database aside, then move it in. One killed in mid-migration would never open again."""
    database = Path(url.removeprefix(_SQLITE))
    if "memory" in database.name or "?" in url or database.exists():
        return
    scratch = database.with_name(f".{database.name}.new")
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{scratch}.lock"):
        if database.exists():
            return
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        with temporary_database_config(AioSqliteConfiguration(connection_url=f"{_SQLITE}{scratch}/migrated")):
            asyncio.run(_migrate())
        with closing(sqlite3.connect(scratch / "migrated")) as connection:
            connection.execute("VACUUM INTO ?", [str(scratch / "whole")])  # one file, with no write-ahead log beside it
        with open(scratch / "whole", "rb") as file:
            os.fsync(file.fileno())
        os.rename(scratch / "whole", database)
        shutil.rmtree(scratch)


async def _migrate() -> None:
    database = provide_database_interface()
    try:
        await database.create_db()
    finally:
        await (await database.engine()).dispose()
