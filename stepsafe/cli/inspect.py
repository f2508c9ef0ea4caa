"""The commands that only look at what is stored: ls, show and diff."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from stepsafe.cli import output
from stepsafe.cli.options import JsonFlag
from stepsafe.storage.address import parse_address, select_checkpoint
from stepsafe.storage.backends import default_store, open_files
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, NewerFormat, suggestion
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status, step_streams
from stepsafe.storage.store import CheckpointStore

if TYPE_CHECKING:
    from stepsafe.storage.tensors.difference import Difference


_READERS = 8
_MOST_ROWS = 40


def ls(store: str | None = None, /, *, as_json: JsonFlag = False) -> None:
    """List the jobs in a store.

    Example: `stepsafe ls s3://bucket/runs`

    Args:
        store: A folder or URL. By default STEPSAFE_STORE, or else ./runs.
    """
    store = store or default_store()
    files = open_files(store)
    with ThreadPoolExecutor(_READERS) as readers:
        summaries = readers.map(_summary, [f"{store.rstrip('/')}/{name}" for name in files.folders()])
        jobs = [summary for summary in summaries if summary]
    if as_json:
        output.show_json(jobs)
    elif jobs:
        rows = [[job["name"], job["kind"], job["state"], job.get("error") or _progress(job)] for job in jobs]
        output.show_table(["name", "kind", "state", "progress"], rows)
    else:
        output.tell(f"There are no jobs in {files.url}.")


def show(checkpoint: str, /, *, batch: int | None = None, tensor: str | None = None, as_json: JsonFlag = False) -> None:
    """Show what one checkpoint holds.

    Example: `stepsafe show runs/digits@500`

    Args:
        checkpoint: JOB for the newest, or JOB@STEP.
        batch: Which batch of a generation job, from 0. By default the one in progress, or the last.
        tensor: Print the values of the tensor with this name.
    """
    checkpoints, entry = select_checkpoint(checkpoint, batch)
    if tensor is not None:
        _show_tensor(checkpoints, entry, tensor, as_json)
        return
    manifest = checkpoints.manifest(entry)
    contents = manifest.contents
    tensors = [{"name": t.name, "dtype": t.dtype, "shape": list(t.shape), "bytes": t.size} for t in contents.tensors]
    size = sum(file.size for file in contents.files.values())
    if as_json:
        described = {key: getattr(manifest, key) for key in ("step", "created", "metrics", "metadata", "environment")}
        where = {"url": checkpoints.url, "manifest": checkpoints.stream().manifest_path(entry), "final": entry.final}
        output.show_json({**where, **described, "bytes": size, "tensors": tensors, "tree": contents.tree})
        return
    output.show(f"{checkpoints.stream().label} at step {entry.step}, saved {manifest.created[:19]}Z", style="bold")
    output.show(f"{len(tensors)} tensors, {decimal(size)} in {len(contents.files)} files")
    if manifest.metrics:
        output.show(output.metrics_line(manifest.metrics))
    for title, values in [("metadata", manifest.metadata), ("environment", manifest.environment)]:
        if values:
            output.show(f"{title}: " + ", ".join(f"{key} {str(value)[:80]}" for key, value in values.items()))
    output.show()
    output.show_table(["tensor", "dtype", "shape", "bytes"], [list(each.values()) for each in tensors[:_MOST_ROWS]])
    if len(tensors) > _MOST_ROWS:
        output.show(f"and {len(tensors) - _MOST_ROWS} more; --json lists them all")


def diff(first: str, second: str, /, *, as_json: JsonFlag = False) -> int:
    """Name the tensors that differ between two checkpoints, and by how much. Exits 1 if any do.

    Example: `stepsafe diff runs/digits@400 runs/digits-2`

    Args:
        first: JOB for the newest, or JOB@STEP. Generation jobs are compared batch by batch.
        second: The same, for the other side.
    """
    found = _differences(first, second)
    if as_json:
        output.show_json({"identical": not found, "differences": [asdict(each) for each in found]})
    elif found:
        output.show_table(["name", "difference"], [[each.name, each.how] for each in found])
    else:
        output.show("identical")
    return 1 if found else 0


def _differences(first: str, second: str) -> list[Difference]:
    from stepsafe.storage.tensors.difference import differences

    def states(address: str) -> Any:
        url, step = parse_address(address)
        if step is None and len(step_streams(Job(url))) > 1:
            return _newest_states(Job(url))
        checkpoints, _ = select_checkpoint(address)
        checkpoint = checkpoints.load(step)
        return checkpoint and checkpoint.state

    return list(differences(states(first), states(second)))


def _show_tensor(checkpoints: CheckpointStore, entry: CheckpointId, name: str, as_json: bool) -> None:
    from stepsafe.storage.tensors.loading import load_tensors

    contents = checkpoints.manifest(entry).contents
    names = [each.name for each in contents.tensors]
    if name not in names:
        raise BadInput(f'Step {entry.step} of {checkpoints.url} has no tensor "{name}".{suggestion(name, names)}')
    (values,) = load_tensors(checkpoints.stream(), contents, [names.index(name)]).values()
    if as_json:
        output.show_json(values.tolist())
    else:
        output.show(values)


def _summary(url: str) -> dict[str, Any] | None:
    job = Job(url)
    try:
        return job_status(job, with_outputs=False).to_json() if job.identity() else None
    except (CorruptCheckpoint, NewerFormat) as error:
        return {"url": job.url, "name": job.name, "kind": None, "state": "unreadable", "error": str(error)}


def _progress(status: dict[str, Any]) -> str:
    return f"step {status['step']}" + ("" if status["total_steps"] is None else f" of {status['total_steps']}")


def _newest_states(job: Job) -> dict[str, Any]:
    """Each stream's newest state, and the hashes of the files that it published."""
    states = {}
    for name in step_streams(job):
        checkpoints = CheckpointStore(job, stream=name)
        if (checkpoint := checkpoints.load()) is not None:
            states[name] = checkpoint.state
            if job.require().kind == "generate":
                states |= {f"outputs/{row['file']}": row["hash"] for row in checkpoint.metadata.get("outputs", ())}
            else:
                states.update(checkpoints.manifest(checkpoint.entry).views)
    return states
