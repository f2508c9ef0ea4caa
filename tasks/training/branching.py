"""Going on from an earlier checkpoint: under a new name (fork), or in place (rewind)."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from stepsafe.storage import CheckpointStore
from stepsafe.storage.attempts import Attempt, set_goal
from stepsafe.storage.collector import pinned
from stepsafe.storage.copying import without
from stepsafe.storage.errors import BadInput, Paused, suggestion
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.manifest import Manifest
from stepsafe.storage.job import Identity, Job
from stepsafe.storage.metric_log import Row
from stepsafe.storage.status import CHECKSUMS, committed_steps, read_attempts
from stepsafe.tasks.specs.job_file import apply_override, validate
from stepsafe.tasks.specs.train import BUILT_IN, TrainJob
from stepsafe.tasks.training.metrics import Trackers
from stepsafe.tasks.training.resume import RANKS, RunMetadata


class Fork(NamedTuple):
    job: Job
    step: int
    definition: dict[str, Any]


def fork(source: Job, step: int | None, target: Job, overrides: Sequence[str] = (), reset: Sequence[str] = ()) -> Fork:
    """The new job gets its own copy of the checkpoint and the metrics, so it outlives its parent."""
    identity, checkpoints = _training_job(source), CheckpointStore(source)
    definition = _overridden(identity.definition, overrides)
    request = {"job": source.url, "id": identity.id, "set": list(overrides), "reset": list(reset)}
    if (earlier := target.identity()) is not None:
        if committed := _committed_fork(target, request, step, source):
            with Attempt.begin(target, details={"forked_at": committed.step}) as attempt:
                _conclude(target, attempt, committed.step, CheckpointStore(target).log())
            return Fork(target, committed.step, definition)
        if "forked_from" not in earlier.resolved or target.has_saved(earlier):
            raise BadInput(
                f"There is a job at {target.url} already. Choose another name, or remove it with `stepsafe rm`."
            )
    with _verified(checkpoints, step) as (_, manifest, rows):
        manifest = _as_forked(manifest, reset, source)
        if earlier is not None:  # a fork that was killed before its commit
            target.discard(earlier)
        lineage = request | {"step": manifest.step}
        target.identify("train", definition, lambda: identity.resolved | {"forked_from": lineage})
        with Attempt.begin(target, details={"forked_at": manifest.step}) as attempt:
            with CheckpointStore(target).writer() as writer:
                writer.continue_from(None)
                writer.save_copy(checkpoints.stream(), manifest, rows)
            _conclude(target, attempt, manifest.step, rows)
    return Fork(target, manifest.step, definition)


def rewind(job: Job, step: int) -> None:
    """Commit that step again as the newest. Later checkpoints and their metrics leave the history."""
    if job.require().kind != "command":
        _training_job(job)
    checkpoints = CheckpointStore(job)
    with _verified(checkpoints, step) as (entry, manifest, rows):
        job.records.delete(CHECKSUMS)  # what follows may now be meant to differ
        with Attempt.begin(job, details={"rewound_to": step}) as attempt:
            with checkpoints.writer() as writer:
                writer.continue_from(entry)
                writer.save_copy(checkpoints.stream(), replace(manifest, contents=without(manifest.contents, ())))
            _conclude(job, attempt, step, rows)


def _as_forked(manifest: Manifest, reset: Sequence[str], source: Job) -> Manifest:
    described = RunMetadata.of(manifest.metadata)
    for name in reset:
        if name not in described.kinds:
            known = ", ".join(described.kinds)
            raise BadInput(
                f'--reset: {source.url} tracks no "{name}".{suggestion(name, described.kinds)} It has: {known}.'
            )
    holders = [(), *((RANKS, rank) for rank in range(described.conditions.get("world size", 1)))]
    contents = without(manifest.contents, [(*holder, name) for holder in holders for name in reset])
    described = replace(described, forked=True, reset=sorted({*described.reset, *reset}))
    return replace(manifest, contents=contents, metadata=manifest.metadata | {"run": asdict(described)})


def _training_job(job: Job) -> Identity:
    identity = job.require()
    if identity.kind != "train":
        if identity.kind == "command":
            raise BadInput(
                f"{job.url} runs a program, whose checkpoints fit no other command. It can be rewound, but not forked."
            )
        advice = " Train it for a step first." if identity.kind == "import" else ""
        raise BadInput(f'{job.url} is a job of kind "{identity.kind}". Only training can be forked or rewound.{advice}')
    return identity


def _committed_fork(target: Job, request: dict[str, Any], step: int | None, parent: Job) -> CheckpointId | None:
    """The checkpoint that this same command has committed before, if nothing has been done with it since."""
    history = CheckpointStore(target).history()
    if len(history) != 1 or target.require().resolved.get("forked_from") != request | {"step": history[0].step}:
        return None
    attempts = read_attempts(target)
    if any("forked_at" not in attempt.details for attempt in attempts):
        return None
    # With no step given, a fork that was cut short keeps the step that it had, even if its parent has gone on.
    if step is None and any(attempt.ended == "paused" for attempt in attempts):
        step = committed_steps(parent)
    return history[0] if step in (None, history[0].step) else None


@contextmanager
def _verified(checkpoints: CheckpointStore, step: int | None) -> Iterator[tuple[CheckpointId, Manifest, list[Row]]]:
    """That step, or the newest that is whole, with its metrics. It stays pinned inside the block."""
    stream = checkpoints.stream()
    with ExitStack() as pins:

        def read(entry: CheckpointId) -> tuple[CheckpointId, Manifest, list[Row]]:
            pins.enter_context(pinned(stream, entry))
            return entry, stream.verify(entry), checkpoints.log(entry)

        if (found := stream.newest(read, step)) is None:
            raise BadInput(f"{checkpoints.url} has no checkpoint yet.")
        yield found


def _conclude(job: Job, attempt: Attempt, step: int, rows: list[Row]) -> None:
    """Bring the goal and the views level with the checkpoint just committed, and leave the job paused."""
    checkpoints = CheckpointStore(job)
    metadata = checkpoints.manifest(checkpoints.history()[-1]).metadata
    set_goal(job, RunMetadata.of(metadata).total_steps or metadata.get("program", {}).get("total_steps"))
    Trackers(job, rows).close()
    attempt.end(Paused("", step, "stop"))


def _overridden(definition: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    changed = copy.deepcopy(definition)
    for override in overrides:
        key = apply_override(changed, override)[0]
        if key not in definition:
            inner = next((name for name in ("parameters", "config") if name in definition), "")
            raise BadInput(
                f'--set: "{key}" is not part of what defines this job, which is: {", ".join(definition)}. '
                f"For a parameter, write --set {inner}.{override}."
            )
    if "recipe" not in changed:
        return changed
    spec = validate(TrainJob, changed | {"name": "fork"}, folder=os.getcwd(), place=lambda _: "--set")
    if definition["recipe"] in BUILT_IN:
        for name in ("model", "revision"):
            if spec.recipe != definition["recipe"] or spec.parameters[name] != definition["parameters"][name]:
                raise BadInput("A fork keeps its parent's weights, so it cannot take another recipe or base model.")
    return spec.definition()
