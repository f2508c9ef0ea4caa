"""Which Prefect API to talk to, and one clear message when it does not answer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import get_current_settings, temporary_settings

from stepsafe.storage.errors import BadInput, StepsafeError


def stack_address_file() -> Path:
    """`stepsafe up` keeps its address here while it runs."""
    return get_current_settings().home / "stepsafe-up.address"


def configured_api() -> str | None:
    return get_current_settings().api.url


@contextmanager
def connected() -> Iterator[SyncPrefectClient]:
    """A client of the configured API, or else of the server that `stepsafe up` runs on this machine."""
    url = configured_api()
    if url is None and stack_address_file().exists():
        url = f"{stack_address_file().read_text()}/api"
    if url is None:
        raise BadInput("No Prefect server is configured. Start one with `stepsafe up`, or set PREFECT_API_URL.")
    with temporary_settings({"api.url": url}), get_client(sync_client=True) as client:
        shown = httpx.URL(url).copy_with(userinfo=b"")
        try:
            client.hello().raise_for_status()
            yield client
        except httpx.HTTPStatusError as error:
            raise StepsafeError(
                f"The Prefect API at {shown} answered {error.response.status_code}: {error.response.text[:500]}"
            ) from None
        except httpx.TransportError as error:
            raise StepsafeError(
                f"The Prefect API at {shown} does not answer ({error}). Start it, or correct PREFECT_API_URL."
            ) from None


def page_address(client: SyncPrefectClient, path: str) -> str:
    """The address of a page in the UI. Where a server has two UIs, it is that of V2."""
    server = str(client.api_url).removesuffix("/api/")
    ui = get_current_settings().ui_url or server
    if ui == server:
        with suppress(httpx.HTTPError, ValueError):
            if base := client.request("GET", f"{server}/ui-settings").json().get("v2_base_url"):  # type: ignore[arg-type]
                ui = str(httpx.URL(server).join(base))
    return f"{ui.rstrip('/')}/{path}"
