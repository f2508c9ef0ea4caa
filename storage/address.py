"""From what a person typed, `JOB` or `JOB@STEP`, to one checkpoint."""

from __future__ import annotations

import re

from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.job import Job
from stepsafe.storage.status import batch_stream, progress_of, step_streams
from stepsafe.storage.store import CheckpointStore
from stepsafe.storage.stream import MAIN

_WITH_STEP = re.compile(r"(.+)@([0-9]{1,18})", re.DOTALL)


def parse_address(address: str) -> tuple[str, int | None]:
    """The job's URL, and the step if there is one. Any other "@" belongs to the URL."""
    match = _WITH_STEP.fullmatch(address)
    return (match[1], int(match[2])) if match else (address, None)


def select_stream(job: Job, batch: int | None = None) -> CheckpointStore:
    """A generation job has a stream for each batch. By default it is the one in progress, or else the last."""
    streams = step_streams(job)
    if batch is not None:
        if (name := batch_stream(batch)) not in streams:
            raise BadInput(f"{job.url} has no checkpoints of batch {batch}. Batches count from 0.")
    elif not streams or MAIN in streams:
        name = MAIN
    else:
        name = newest[0].name if (newest := progress_of(job).newest) else streams[-1]
    return CheckpointStore(job, stream=name)


def select_checkpoint(address: str, batch: int | None = None) -> tuple[CheckpointStore, CheckpointId]:
    """`JOB@STEP`, or the newest checkpoint of `JOB` whose manifest verifies. No tensor is read."""
    url, step = parse_address(address)
    checkpoints = select_stream(Job(url), batch)
    stream = checkpoints.stream()
    found = stream.newest(lambda entry: (entry, stream.manifest(entry)), step)
    if found is None:
        raise BadInput(f"{checkpoints.url} has no checkpoint yet. `stepsafe status` shows how far it is.")
    return checkpoints, found[0]
