"""The clouds' warnings of a preemption. Nothing here runs unless a job's `notices` asks for it."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx

from stepsafe.storage.errors import BadInput

logger = logging.getLogger(__name__)

OTHER_HOST = "STEPSAFE_NOTICE_URL"

_POLL_SECONDS = 1.0
_TIMEOUT_SECONDS = 5.0
# Azure turns its service on at the first request, and may take two minutes to answer that.
_SECONDS_UNTIL_A_WARNING = {"azure": 150.0}


def _aws(client: httpx.Client) -> str | None:
    token = client.put("/latest/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"})
    headers = {"X-aws-ec2-metadata-token": token.text} if token.is_success else {}
    reply = client.get("/latest/meta-data/spot/instance-action", headers=headers)
    if reply.status_code == httpx.codes.NOT_FOUND:
        return None
    action = reply.raise_for_status().json()
    return f"AWS will {action['action']} this machine at {action['time']}"


def _gcp(client: httpx.Client) -> str | None:
    reply = client.get("/computeMetadata/v1/instance/preempted", headers={"Metadata-Flavor": "Google"})
    return "Google Cloud is preempting this machine" if reply.raise_for_status().text.strip() == "TRUE" else None


def _azure(client: httpx.Client) -> str | None:
    """Its events cover a whole scale set, and a Freeze is only a pause."""
    headers = {"Metadata": "true"}
    reply = client.get("/metadata/scheduledevents?api-version=2020-07-01", headers=headers)
    if not (events := [each for each in reply.raise_for_status().json()["Events"] if each["EventType"] != "Freeze"]):
        return None
    name = client.get("/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers=headers)
    # If the machine cannot learn its name, a needless save is the smaller harm.
    ours = [each for each in events if not name.is_success or name.text.strip() in each["Resources"]]
    return f"Azure has scheduled a {ours[0]['EventType']} of this machine" if ours else None


_CLOUDS = {
    "aws": ("http://169.254.169.254", _aws),
    "gcp": ("http://metadata.google.internal", _gcp),
    "azure": ("http://169.254.169.254", _azure),
}


@contextmanager
def watching(cloud: str, on_notice: Callable[[], None]) -> Iterator[None]:
    """A thread calls `on_notice` once, if the cloud warns."""
    host, ask = _CLOUDS[cloud]
    host = os.environ.get(OTHER_HOST) or host
    ended = threading.Event()
    try:
        client = httpx.Client(
            base_url=host if "://" in host else f"http://{host}", timeout=_TIMEOUT_SECONDS, trust_env=False
        )
    except httpx.InvalidURL:
        raise BadInput(f"{OTHER_HOST} is not a URL. Write it like http://127.0.0.1:8080, or unset it.") from None

    def watch() -> None:
        warn_at, notice = time.monotonic() + _SECONDS_UNTIL_A_WARNING.get(cloud, 0.0), None
        with client:
            while not (notice or ended.is_set()):
                try:
                    notice = ask(client)
                except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
                    if time.monotonic() >= warn_at and not ended.is_set():
                        warn_at = float("inf")
                        logger.warning("notices: %s does not answer as %s does (%r). Still asking.", host, cloud, error)
                ended.wait(0 if notice else _POLL_SECONDS)
        if not ended.is_set():
            logger.warning("%s. Saving and stopping.", notice)
            on_notice()

    threading.Thread(target=watch, name="stepsafe-notices", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
