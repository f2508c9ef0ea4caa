"""A foreign checkpoint as the first checkpoint of a new job."""

from __future__ import annotations

import logging
import tempfile
from pathlib import Path
from typing import Any

from stepsafe.storage import CheckpointStore
from stepsafe.storage.attempts import set_goal
from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import JOB_FILE, Job
from stepsafe.storage.status import publish_latest
from stepsafe.tasks.inputs.fetch import open_source
from stepsafe.tasks.transfer import trees
from stepsafe.tasks.transfer.foreign import Incomplete, read_json
from stepsafe.tasks.transfer.layouts import Foreign, find_checkpoint

logger = logging.getLogger(__name__)

# Run and the recipes give these keys of the metadata a meaning.
_RESERVED = ("run", "trainable", "pipeline", "lora")
_STAGING_BYTES = 256 << 20
_NO_JOURNAL = "a journal of the denoiser's outputs, so it can be shown and exported but not resumed"


def import_checkpoint(path: str, url: str, step: int | None = None) -> dict[str, Any]:
    """Returns what was imported, as the checkpoint's metadata holds it under "imported"."""
    job = Job(url)
    _refuse_used(job)
    with tempfile.TemporaryDirectory(prefix="stepsafe-import-") as downloads:
        found = find_checkpoint(open_source(path, Path(downloads)), step)
        if f"{job.url}/".startswith(f"{found.source}/"):
            raise BadInput(
                f"{job.url} is inside the checkpoint to import, which must stay as it is. Choose another job."
            )
        state = trees.without_wrappers(found.state)
        tensors = sum(trees.is_array(value) for _, value in trees.leaves(state))
        if not tensors:
            raise BadInput(f"{found.source} holds no tensors or arrays, so there is nothing to import.")
        rows = trees.metric_rows(state, _metrics_beside(found), found.step)
        summary = _summary(found, state) | {"tensors": tensors, "metric_rows": len(rows)}
        _commit(job, found.step, state, _as_json(found.metadata) | {"imported": summary}, rows)
    set_goal(job, summary["total_steps"])
    publish_latest(job)
    return summary


def _commit(job: Job, step: int, state: Any, metadata: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    identity = job.identify("import", {})
    newest = {name: value for row in rows[-1:] for name, value in row.items() if name != "step"}
    try:
        with CheckpointStore(job).writer(max_staging_bytes=_STAGING_BYTES) as writer:
            writer.save(step, state, metrics=newest, metadata=metadata, log=rows)
    except BadInput:  # the tree holds something that cannot be stored
        job.files.delete(JOB_FILE)
        job.files.delete_tree(identity.folder)
        raise


def _refuse_used(job: Job) -> None:
    """An import that was killed before its commit may be repeated."""
    identity = job.identity()
    if identity is not None and (identity.kind != "import" or CheckpointStore(job).history()):
        raise BadInput(f"{job.url} is a job already. Import under a new name, or remove it first with `stepsafe rm`.")


def _summary(found: Foreign, state: dict[Any, Any]) -> dict[str, Any]:
    total = state.get("total_steps", trees.lookup(state, "trainer_state.max_steps"))
    return {
        "source": str(found.source),
        "layout": found.layout,
        "step": found.step,
        "total_steps": total if isinstance(total, int) and total >= found.step else None,
        "keys": [str(key) for key in state],
        "preemptions": trees.earlier_preemptions(state),
        "lacks": [_NO_JOURNAL] if found.layout == "denoise-steps" else trees.lacking(state),
    }


def _metrics_beside(found: Foreign) -> Any:
    if not found.source.is_folder and found.layout == "safetensors":
        return None
    file = found.source.parent.children.get("metrics.json") if found.step else None
    try:
        metrics = None if file is None else read_json(file)
    except Incomplete as error:
        logger.warning("The metrics were left out: %s.", error)
        return None
    if metrics and not trees.metric_rows({}, metrics, found.step):
        logger.warning('The metrics were left out: %s has no row with a "step" up to %d.', file, found.step)
    return metrics


def _as_json(metadata: Any) -> dict[str, Any]:
    """What JSON cannot hold is still in the tree."""
    items = [item for item in metadata.items() if item[0] not in _RESERVED] if isinstance(metadata, dict) else []
    plain = (str, int, float, type(None))
    return {str(key): part for key, part in items if all(isinstance(leaf, plain) for _, leaf in trees.leaves(part))}
