"""A training job as the model of a generation job."""

from __future__ import annotations

import contextlib
import json
import logging
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from stepsafe.storage import CheckpointStore, pins
from stepsafe.storage.address import parse_address
from stepsafe.storage.backends.hub import on_hub
from stepsafe.storage.errors import BadInput, StoreError
from stepsafe.storage.format.history import Entry, position_of
from stepsafe.storage.job import JOB_FILE, Job

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    model: str
    """A local folder, or the base model of a LoRA."""
    revision: str | None
    lora: str | None
    pin: str
    """Names the checkpoint, which stays the same while training goes on."""


def trained_model(text: str, pinned: str | None = None) -> TrainedModel | None:
    """None unless the text is a job, or JOB@STEP."""
    url, step = parse_address(text)
    job = Job(url)
    if JOB_FILE not in _names_in(job):
        return None
    store = CheckpointStore(job)
    identity, entry = json.loads(pinned) if pinned else (job.require().id, _choose(store, step))
    entry = Entry(*entry)
    if identity != job.require().id or entry not in store.stream().listing().entries:
        raise BadInput(f"Step {entry.step} of {job.url}, which this job started with, is gone. Start a new job.")
    folder = cached_assets_path("stepsafe", "trained") / f"{identity}-{entry.position.name}"
    lora = _exported(store, entry, folder).get("lora")
    pin = json.dumps([identity, entry])
    if lora is None:
        return TrainedModel(str(folder), None, None, pin)
    from stepsafe.tasks.recipes.base_model import BaseModel

    return TrainedModel(BaseModel.at(lora["base"]).source, lora["base"]["commit"], str(folder), pin)


def _names_in(job: Job) -> dict[str, int]:
    return {} if "://" not in job.url and not Path(job.url).is_dir() else job.files.list()


def _choose(store: CheckpointStore, step: int | None) -> Entry:
    stream = store.stream()
    found = stream.newest(lambda entry: (entry, stream.verify(entry)), step)
    if found is None or not found[1].metadata.keys() & {"pipeline", "lora"}:
        raise BadInput(
            f"{store.url} has no checkpoint of the diffusion or lora recipe, so it cannot be a `model`. "
            "Train it first, or load your own recipe's weights with pipeline: file.py:function."
        )
    entry = found[0]
    with contextlib.suppress(StoreError):  # a store that may only be read
        if not on_hub(store.url) and entry.position not in map(position_of, pins.lasting_pins(stream)):
            pins.pin(stream, entry)
            logger.info(
                "Pinned %s, so that it is kept while training goes on.", shlex.quote(f"{store.url}@{entry.step}")
            )
    return entry


def _exported(store: CheckpointStore, entry: Entry, folder: Path) -> dict[str, Any]:
    """Returns the checkpoint's metadata. Files appear whole, and the last one says that the folder is."""
    from stepsafe.tasks.transfer.export import write_export
    from stepsafe.tasks.transfer.packaging import LORA_FILE
    from stepsafe.tasks.transfer.selection import Choice, weights_at

    if not any((folder / name).exists() for name in ("model_index.json", LORA_FILE)):
        write_export(weights_at(store, entry, Choice()), str(folder), {"format": "pt"})
    return store.manifest(entry).metadata
