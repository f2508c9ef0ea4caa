"""What `verify` and `gc` do for a generation job, beyond its checkpoints."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from stepsafe.storage.collector import Collection, Verdict
from stepsafe.storage.errors import CorruptCheckpoint, StoreError
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.job import Job
from stepsafe.storage.status import WITHDRAWN, batch_summary, done_batches
from stepsafe.storage.store import CheckpointStore
from stepsafe.storage.verification import Verification
from stepsafe.tasks.generation.outputs import (
    AT_ONCE,
    DAMAGED,
    FOLDER,
    INDEX,
    Row,
    live_rows,
    read_sound,
    restore_copies,
)
from stepsafe.tasks.generation.plan import PLAN, Plan
from stepsafe.tasks.generation.scores import Scores
from stepsafe.tasks.generation.views import as_lines, index_rows, stored_layout, tables


def verify_outputs(job: Job, report: Verification, repair: bool) -> None:
    """A run goes by the files' sizes, so those that have only the wrong hash are noted for it."""
    report.damaged += _missing_state(job)
    lost = []
    with suppress(CorruptCheckpoint), ThreadPoolExecutor(AT_ONCE) as readers:  # a damaged plan is reported already
        made = [(stream, row) for stream, rows in _finished(job).items() for row in rows]
        report.files += len(made)
        for (stream, row), is_sound in zip(
            made, readers.map(partial(_is_sound, job), (row for _, row in made)), strict=True
        ):
            if not is_sound and repair and restore_copies(job, stream, [row]):
                report.repaired.append(f"{FOLDER}/{row['file']}")
            elif not is_sound:
                lost.append(row["file"])
    report.damaged += [f"{FOLDER}/{name} is missing or changed (the job's next run makes it again)" for name in lost]
    with suppress(StoreError):  # a store that may only be read
        if lost:
            job.records.put(DAMAGED, lost)


def expected_tables(job: Job) -> dict[str, bytes]:
    rows = [row for each in _finished(job).values() for row in each]
    with suppress(FileNotFoundError):
        if job.files.read(INDEX) == as_lines(sorted(rows, key=lambda row: row["index"])):
            return {}  # as release 0.1 left it
    return tables(index_rows(rows, stored_layout(job), Scores.stored(job)))


def free_copies(job: Job, collection: Collection, dry_run: bool) -> None:
    """Free the second copies of outputs that release 0.1 kept, and the latents of batches that an edit took out."""
    for stream, rows in _finished(job).items():
        checkpoints = CheckpointStore(job, stream=stream)
        for final in checkpoints.history()[-1:]:
            if final.final and checkpoints.manifest(final).views:
                lost = [row for row in rows if not _is_sound(job, row)]
                if dry_run or not lost or restore_copies(job, stream, lost):
                    _replace(checkpoints, final, collection, dry_run, keep_state=True)
    for stream in job.records.get_or_ignore(WITHDRAWN) or ():
        checkpoints = CheckpointStore(job, stream=stream)
        for last in checkpoints.history()[-1:]:
            if checkpoints.manifest(last).contents.files:
                _replace(checkpoints, last, collection, dry_run, keep_state=False)


def _replace(
    checkpoints: CheckpointStore, last: CheckpointId, collection: Collection, dry_run: bool, keep_state: bool
) -> None:
    """A committed checkpoint never changes, so a lighter one takes its place, whose writer then collects it."""
    stream = checkpoints.stream()
    why = "it holds second copies of outputs" if keep_state else "its rows were changed or dropped"
    collection.kept = [each for each in collection.kept if (each.stream, each.manifest) != (stream.name, last.name)]
    collection.removed.append(Verdict(stream.name, last.step, last.name, why))
    collection.files += [f"{stream.data}/{name}" for name in stream.manifest(last).contents.files]
    if dry_run:
        return
    checkpoint = checkpoints.read(last)
    with checkpoints.writer() as writer:
        writer.continue_from(next(reversed(writer.history[:-1]), None) if keep_state else None)
        state = {**checkpoint.state, "calls": []} if keep_state else {}
        writer.save(last.step, state, metadata=checkpoint.metadata if keep_state else None, final=True)


def _finished(job: Job) -> dict[str, list[Row]]:
    done, batches = done_batches(job), Plan.stored(job).batches.values()
    return {
        batch.stream: live_rows(batch, batch_summary(job, batch.stream, done[batch.stream]))
        for batch in batches
        if batch.stream in done
    }


def _is_sound(job: Job, row: Row) -> bool:
    return read_sound(job, row) is not None


def _missing_state(job: Job) -> Iterator[str]:
    """The records that are written before the first batch starts, and the last checkpoint of each stream."""
    done, streams = done_batches(job), job.streams()
    plan = [f"{PLAN}/{number:06d}" for number in range(len(job.records.list(PLAN)) or 1)]
    for name in (*plan, "dtype", "fingerprint") if done or streams else ():
        with suppress(CorruptCheckpoint):  # `verify_job` reports damage
            if job.records.get(name) is None:
                yield f"{job.files.locate(job.require().folder)}/records/{name}.json is missing"
    for checkpoints in (CheckpointStore(job, stream=name) for name in streams if name in done):
        if not any(entry.final for entry in checkpoints.history()):
            yield f"{checkpoints.stream().label} is done, but its final checkpoint is missing"
