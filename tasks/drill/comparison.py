"""Whether two jobs ended the same: checkpoints, metric history and files."""

from __future__ import annotations

import itertools
from typing import Any

from stepsafe.storage.backends.files import is_temporary
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.job import Job
from stepsafe.storage.status import step_streams
from stepsafe.storage.store import CheckpointStore
from stepsafe.storage.tensors.difference import Difference, differences

_FOLDERS_OF_RESULTS = ("outputs", "samples")


def compare(expected: Job, actual: Job) -> list[Difference]:
    found: list[Difference] = []
    for name in sorted({*step_streams(expected), *step_streams(actual)}):
        first, second = CheckpointStore(expected, stream=name), CheckpointStore(actual, stream=name)
        found += differences(_result(first), _result(second), "" if expected.require().kind == "train" else name)
        for row, other in itertools.zip_longest(first.log(), second.log()):
            if changed := list(differences(row, other, f"metrics at step {(row or other)['step']}")):
                found += changed
                break
    return [*found, *differences(_files(expected), _files(actual))]


def first_differing_latents(expected: Job, actual: Job) -> tuple[int, list[str]] | None:
    """The first step, counted over the batches, at which two generation jobs that kept their steps part ways."""
    before = 0
    for name in step_streams(expected):
        first, second = CheckpointStore(expected, stream=name), CheckpointStore(actual, stream=name)
        for step in sorted(set(first.steps()) & set(second.steps())):
            if changed := list(differences(_result(first, step), _result(second, step), name)):
                return before + step, [each.name for each in changed]
        before += max(first.steps(), default=0)
    return None


def _result(checkpoints: CheckpointStore, step: int | None = None) -> Any:
    """The part of a checkpoint that two equal jobs have in common.

    Left out are a module's attributes, which may hold a time, and all of a journal but its latents.
    """
    if (checkpoint := checkpoints.load(step)) is None:
        return None
    if checkpoints.job.require().kind == "train":
        return _without_attributes(checkpoint.state)
    return {key: value for key, value in checkpoint.state.items() if key.endswith("latents")}


def _without_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """An attribute that matters shows in the weights. Of the extras, only weights and gradients are compared."""
    kept = {key: value for key, value in state.items() if key != "_extras"}
    for key in kept:
        if key.removeprefix("_rank").isdigit():
            kept[key] = [change for change in kept[key] if change[0][0] != "_extras"]
    extras = state.get("_extras", {})
    kept = {key: value for key, value in kept.items() if not (key.startswith("_rank") and value == [])}
    return kept | {"_extras": {section: extras.get(section, {}) for section in ("weights", "gradients")}}


def _files(job: Job) -> dict[str, str]:
    paths = [f"{folder}/{name}" for folder in _FOLDERS_OF_RESULTS for name in sorted(job.files.walk(folder))]
    return {path: digest(job.files.read(path)) for path in paths if not is_temporary(path)}
