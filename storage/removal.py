"""Deleting a job, and nothing that is not one."""

from __future__ import annotations

from stepsafe.storage.errors import BadInput, CorruptCheckpoint
from stepsafe.storage.format.manifest import VIEW_FILES, VIEW_FOLDERS
from stepsafe.storage.job import JOB_FILE, Job


def ensure_removable(job: Job) -> None:
    """Raise unless this is a job. A state folder is proof enough, as in a damaged job or after a killed `rm`."""
    try:
        is_job = job.identity() is not None
    except CorruptCheckpoint:
        is_job = False
    if not is_job and not job.state_folders():
        raise BadInput(f"{job.url} is not a stepsafe job, so nothing was removed. `stepsafe ls` lists the jobs.")


def remove_job(job: Job) -> list[str]:
    """Return the names in its folder that are not the job's, and were left."""
    ensure_removable(job)
    files = job.files
    # First, so that a live writer stops at its next commit.
    files.delete(JOB_FILE)
    files.delete_all(VIEW_FILES)
    for folder in set(files.folders()) & set(VIEW_FOLDERS):
        if not any(path.rpartition("/")[2] == JOB_FILE for path in files.walk(folder)):
            files.delete_tree(folder)
    files.discard_unfinished()
    for folder in job.state_folders():
        files.delete(f"{folder}/{JOB_FILE}")
        files.delete_tree(folder)
    left = sorted([*files.list(), *(folder for folder in files.folders() if files.walk(folder))])
    files.delete_if_empty()
    return left
