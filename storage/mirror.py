"""Mirrors: a copy of a job on a second store or the Hub, kept up to date, from which a lost job comes back."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from types import TracebackType
from typing import Self

from stepsafe.storage.backends.files import Bytes
from stepsafe.storage.backends.hub import HubUpload, on_hub
from stepsafe.storage.claim import Claim
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, Paused, StepsafeError, StoreError
from stepsafe.storage.format.history import Listing
from stepsafe.storage.job import JOB_FILE, Job
from stepsafe.storage.pins import release_holds
from stepsafe.storage.stream import Stream
from stepsafe.tasks.transfer.replica import Copied, Memory, Update

logger = logging.getLogger(__name__)

HUB_INTERVAL_SECONDS = 300.0
RETRY_SECONDS = 30.0
GRACE_SECONDS = 10.0
# The lost store may have had attempts that never reached the mirror, and one of them may still be running.
_UNSEEN_ATTEMPTS = 1000


def _hub_upload(url: str, public: bool = False) -> HubUpload | None:
    return HubUpload(url, public) if on_hub(url) else None


def _target(job: Job, destination: str) -> Job:
    target = Job(destination)
    first, second = sorted(f"{url if '://' in url else os.path.realpath(url)}/" for url in (job.url, target.url))
    if second.startswith(first):
        raise BadInput(f"{target.url} cannot mirror {job.url}, since one is inside the other. Choose another place.")
    return target


def _update(job: Job, target: Job, memory: Memory | None = None, public: bool = False) -> Copied:
    upload = _hub_upload(target.url, public)
    copied = Update(job, target, upload or target.files, memory).run()
    if upload:
        upload.commit(f"Mirror {job.name}")
    for step, problem in copied.damaged.items():
        raise CorruptCheckpoint(f"All that verifies was copied to {target.url}, but not step {step}: {problem}.")
    return copied


def mirror_job(job: Job, destination: str, public: bool = False) -> Copied:
    """Make `destination` a copy of the job, sending only what it lacks."""
    return _update(job, _target(job, destination), public=public)


def mirror_quietly(job: Job, destination: str) -> None:
    try:
        mirror_job(job, destination)
    except StepsafeError as error:
        _warn(destination, error)


def _warn(destination: str, error: Exception) -> None:
    logger.warning("The mirror %s is behind, and will catch up when it can. %s", destination, error)


def restore_if_lost(job: Job, destination: str) -> None:
    """Copy the job back from its mirror if its own store answers and does not have it."""
    copy = _target(job, destination)
    if job.identity() is not None or not _holds_job(copy, job):
        return
    logger.warning("%s is not in its store, so it is restored from the mirror %s.", job.url, copy.url)
    identity = copy.require()
    streams = [Stream(job, identity, name) for name in copy.streams()]
    if JOB_FILE not in job.files.list(identity.folder):
        for stream in streams:
            _discard_strays(stream, copy)
    for step, problem in Update(copy, job, _Restoring(job, streams)).run().damaged.items():
        logger.warning("Step %d could not be restored: %s.", step, problem)


def _holds_job(copy: Job, job: Job) -> bool:
    try:
        _hub_upload(copy.url)  # to a reader without the right token, a private repository looks like none at all
        return copy.identity() is not None
    except StoreError as error:
        raise type(error)(
            f"There is no job at {job.url}, and its mirror cannot say whether there was one. {error} "
            "If the job is new, you can also start it without the mirror and add that later."
        ) from error


def _discard_strays(stream: Stream, copy: Job) -> None:
    """A writer that was running when the store vanished commits once more, on top of nothing, before it notices."""
    mirrored = Listing.parse(copy.files.list(stream.manifests)).entries
    stream.files.delete_all(stream.manifest_path(entry) for entry in stream.listing().entries if entry not in mirrored)


class _Restoring:
    """Writes to the lost store, and shuts out every earlier attempt just before the job exists again."""

    def __init__(self, job: Job, streams: list[Stream]) -> None:
        self._files = job.files
        self._streams = streams

    def publish(self, path: str, data: Bytes) -> None:
        if path == JOB_FILE:
            for stream in self._streams:
                Claim.take(stream, skipping=_UNSEEN_ATTEMPTS)
        self._files.publish(path, data)

    def delete(self, path: str) -> None:
        """Restoring only adds."""


class Mirror:
    """Keeps a running job's mirror up to date from a thread. No failure of it reaches the job."""

    def __init__(self, job: Job, destination: str) -> None:
        self._job = job
        self._target = _target(job, destination)
        self._memory = Memory()
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="stepsafe-mirror", daemon=True)
        self._problem: str | None = None

    def __enter__(self) -> Self:
        self.poke()
        self._thread.start()
        return self

    def poke(self) -> None:
        """Say that there is something new to copy."""
        self._wanted.set()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Catch up. A job that was signalled or has failed cannot wait long for that."""
        self._closing.set()
        self.poke()
        at_leisure = error is None or (isinstance(error, Paused) and error.reason != "signal")
        self._thread.join(None if at_leisure else GRACE_SECONDS)

    def _work(self) -> None:
        not_before, last = -math.inf, False
        while not last:
            self._wanted.wait()
            self._closing.wait(max(0.0, not_before - time.monotonic()))
            self._wanted.clear()
            last = self._closing.is_set()
            if self._try_update():
                not_before = time.monotonic() + (HUB_INTERVAL_SECONDS if on_hub(self._target.url) else 0)
            else:
                not_before = time.monotonic() + RETRY_SECONDS
                self.poke()

    def _try_update(self) -> bool:
        try:
            # An attempt that was killed while copying leaves its pin, which would keep that checkpoint for ever.
            release_holds(Stream(self._job, self._job.require()), "mirror")
            _update(self._job, self._target, self._memory)
        except Exception as error:
            self._memory = Memory()  # what was sent may not have arrived
            if self._problem != type(error).__name__:
                _warn(self._target.url, error)
            self._problem = type(error).__name__
            return False
        if self._problem is not None:
            logger.info("The mirror %s has caught up.", self._target.url)
        self._problem = None
        return True
