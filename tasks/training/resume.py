"""Loading the tracked objects from a checkpoint, and judging whether training may go on. Nothing here claims."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from stepsafe.storage import CheckpointStore
from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, JobChanged, some, some_lines, titled_lines
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.manifest import Manifest, describe_environment, kernel_switches
from stepsafe.storage.job import Job
from stepsafe.storage.ranks import Ranks
from stepsafe.tasks.agent.packing import unpack, unpack_shapes
from stepsafe.tasks.agent.tensors import PLAIN_TENSORS, is_dense, is_sharded
from stepsafe.tasks.training.adopt import adopt, average_of
from stepsafe.tasks.training.extras import EXTRAS, extras_of
from stepsafe.tasks.training.hyperparameters import Change, changes
from stepsafe.tasks.training.members import (
    DISPENSABLE,
    Mismatch,
    ModuleMember,
    OptimizerMember,
    is_compiled,
    regroups_gradients,
)
from stepsafe.tasks.training.rank_state import RANK, own_names, patched
from stepsafe.tasks.training.tracked import Tracked, untracked_state
from stepsafe.tasks.transfer.trees import is_ema

logger = logging.getLogger(__name__)

DATA = "_data"
"""The key in the state that holds the position in the data."""
RANKS = "_ranks"
"""The key in the state that holds, in format 1, the small objects in which other ranks differ from rank 0."""
PARAMETERS = "_parameters"
"""In a rank's patch, the names of its optimizers' parameters, if they are not rank 0's."""
BATCHES = "steps()"
"""The owner of batch_size and the like among the settings."""

_TUNED = ("optimizer", "scheduler")
_DECIDES_LOW_BITS = ("torch", "jax", "machine", "cpu", "gpu", "threads", "world size", "device", "compiled")


@dataclass(frozen=True)
class RunMetadata:
    """What a Run writes about itself in each manifest, under `metadata["run"]`. The fields are stored by name."""

    total_steps: int = 0
    kinds: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, list[str | None]] = field(default_factory=dict)
    """The names of each optimizer's parameters, in the order in which its state numbers them."""
    settings: dict[str, dict[str, str]] = field(default_factory=dict)
    conditions: dict[str, Any] = field(default_factory=dict)
    """What the low bits depend on, beyond the manifest's environment."""
    forked: bool = False
    """The first checkpoint of a fork, over which changed settings are applied."""
    reset: list[str] = field(default_factory=list)

    @staticmethod
    def of(metadata: Mapping[str, Any]) -> RunMetadata:
        stored = metadata.get("run")
        known = {each.name for each in fields(RunMetadata)}
        return (
            RunMetadata(**{key: stored[key] for key in known & set(stored)})
            if isinstance(stored, dict)
            else RunMetadata()
        )

    @staticmethod
    def describing(
        tracked: Tracked, total_steps: int, batching: dict[str, str] | None, ranks: Ranks, device: torch.device
    ) -> RunMetadata:
        compiled = any(is_compiled(module.value) for module in tracked.leaves(ModuleMember))
        return RunMetadata(
            total_steps=total_steps,
            kinds=tracked.kinds(),
            parameters={optimizer.name: optimizer.names for optimizer in tracked.leaves(OptimizerMember)},
            settings=tracked.settings.recorded() | ({BATCHES: batching} if batching else {}),
            conditions={"world size": ranks.size, "device": device.type, "compiled": compiled},
        )


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that an attempt goes on from."""

    entry: CheckpointId
    manifest: Manifest
    described: RunMetadata
    outline: Mapping[str, Any]
    data: Mapping[str, Any] | None = None

    @property
    def imported(self) -> bool:
        return "imported" in self.manifest.metadata


class Restorer:
    def __init__(
        self, checkpointer: Checkpointer, ranks: Ranks, tracked: Tracked, mapping: Mapping[str, str] | None
    ) -> None:
        self._checkpointer, self._checkpoints = checkpointer, checkpointer.checkpoints
        self._ranks = ranks
        self._tracked = tracked
        self._extras = tracked.extras
        self._mapping = mapping
        self._chosen = False
        self._by_position: set[str] = set()
        self.point: ResumePoint | None = None

    def restore(self, names: Collection[str]) -> None:
        """Load these newly tracked objects. If the checkpoint turns out to be damaged, load all from an earlier one."""
        if self._chosen:
            with suppress(CorruptCheckpoint):
                if point := self.point:
                    self._ranks.each(lambda: self._load(point.entry, names))
                return
        self._chosen = True
        self._checkpointer.restore(self._load_all)

    def _load_all(self, entry: CheckpointId) -> None:
        self._extras.undo()
        self._load(entry, list(self._tracked.members))

    def has_steps_left(self, now: RunMetadata) -> bool:
        """False for a finished job. Raises if the code, as it now stands, may not go on from the checkpoint."""
        job, point = self._checkpoints.job, self.point
        if point is None:
            if parent := job.require().resolved.get("forked_from"):
                raise BadInput(f"The fork from {parent['job']} to {job.url} was cut short. Run `stepsafe fork` again.")
            return True
        self._check_complete()
        _refuse_changes(job.url, point, now, self._tracked)
        return not point.entry.final or now.total_steps > point.described.total_steps

    def go_on(self, now: RunMetadata) -> None:
        """Call before the first step. Applies a fork's or an extension's settings, and warns if a resume is inexact."""
        point = self.point
        warnings = _apply_changes(point, now, self._tracked) if point else []
        resumed, forked = bool(point and not point.imported), bool(point and point.described.forked)
        lost = self._ranks.each(lambda: self._extras.begin(resumed, forked))
        if point is None:
            return
        if reasons := {f"{name} {reason}": None for each in lost for name, reason in each.items()}:
            warnings.append(f"These were not restored, so this resume is not exact:{some_lines(list(reasons))}")
        if self._ranks.rank == 0:
            logger.info("Resuming %s from step %d of %d.", self._checkpoints.url, point.entry.step, now.total_steps)
            for warning in (*warnings, *_inexactness(point, now, self._tracked)):
                logger.warning("%s", warning)

    def _load(self, entry: CheckpointId, names: Collection[str]) -> None:
        manifest = self._checkpoints.manifest(entry)
        outline = self._checkpoints.outline(entry).state
        point = ResumePoint(
            entry, manifest, RunMetadata.of(manifest.metadata), outline if isinstance(outline, Mapping) else {}
        )
        if point.imported:
            objects = {name: member.value for name, member in self._tracked.members.items()}
            adopt(self._checkpoints.read(entry), objects, self._mapping)
            self.point = point
            return
        members = {name: self._tracked.members[name] for name in names if name in point.outline}
        # On another number of ranks, all get rank 0's state.
        same_ranks = point.described.conditions.get("world size") == self._ranks.size
        own = f"{RANK}{self._ranks.rank if same_ranks else 0}"
        patch = point.outline.get(own, [])
        shapes = unpack_shapes(patched(point.outline, patch))
        saved_names = dict(shapes.get(PARAMETERS, point.described.parameters))
        for optimizer in self._tracked.leaves(OptimizerMember):
            optimizer.saved_names = saved_names.get(optimizer.name, [])
        self._compare(point, names, shapes)
        targets = {name: member.targets(shapes[name]) for name, member in members.items()}
        targets[EXTRAS] = self._extras.targets(extras_of(shapes, members))
        unpatched = patched(point.outline, [(path, None) for path, *_ in patch])
        only = [key for key in (*members, DATA, EXTRAS, RANKS, own) if key in point.outline]
        state = self._checkpoints.read(entry, into=_where_dense(targets, unpatched), only=only).state
        state = unpack(patched(state, state.get(own, [])))
        state |= state.get(RANKS, {}).get(self._ranks.rank, {}) if same_ranks else {}
        for name, member in members.items():
            member.load(state[name])
        self._extras.load(extras_of(state, members))
        self._by_position |= {name for name in members if _has_tensor_list(state[name])}
        self._by_position |= {each.name for each in self._tracked.leaves(OptimizerMember) if not each.matched_by_name}
        self._restart_averages([name for name in names if name not in members])
        self.point = ResumePoint(entry, manifest, point.described, shapes, state.get(DATA))

    def _compare(self, point: ResumePoint, names: Collection[str], shapes: Mapping[str, Any]) -> None:
        """Refuse objects that do not fit, once they have been given the shapes that they took on in training."""
        mismatch, kinds = Mismatch(), self._tracked.kinds()
        self._extras.reshape(extras_of(shapes, [name for name in names if name in point.outline]), mismatch)
        self._tracked.name_parameters()
        ranks = point.described.conditions.get("world size", self._ranks.size)
        for optimizer in self._tracked.leaves(OptimizerMember) if ranks != self._ranks.size else ():
            if optimizer.path[0] in shapes and any(hasattr(each, "_fsdp_flattened") for each in optimizer.parameters()):
                mismatch.different.append(f"{optimizer.name} (its FSDP1 shards fit only {ranks} ranks)")
        for name in names:
            if name in point.outline:
                self._tracked.members[name].compare(shapes[name], mismatch)
            elif kinds[name] not in DISPENSABLE and not point.described.forked:
                mismatch.missing.append(name)
                mismatch.unexpected += [key for key in self._unclaimed(point) if key not in mismatch.unexpected]
        self._refuse(point, mismatch)

    def _restart_averages(self, absent: list[str]) -> None:
        """Start each moving average that the checkpoint lacks from the restored weights, not from the built ones."""
        models = [each for each in self._tracked.leaves(ModuleMember) if each.path[0] not in absent]
        for average in (self._tracked.members[name] for name in absent if is_ema(name) and models):
            average.load(average_of(average, models))

    def _unclaimed(self, point: ResumePoint) -> list[str]:
        return [name for name in point.outline if name not in self._tracked.members and not name.startswith("_")]

    def _check_complete(self) -> None:
        """Refuse the mismatches that show only once everything is tracked."""
        if (point := self.point) is None or point.imported:
            return
        unclaimed = self._unclaimed(point)
        mismatch = Mismatch(
            unexpected=[name for name in unclaimed if point.described.kinds.get(name) not in DISPENSABLE]
        )
        for module in self._tracked.leaves(ModuleMember) if self._by_position else ():
            saved = point.outline.get(module.name, {})
            keys = [key for key in module.state() if key in saved]
            if keys != [key for key in saved if key not in module.omitted]:
                lists = some(sorted(self._by_position))
                mismatch.different.append(f"the order of {module.name}'s parameters, by which {lists} is stored")
        self._refuse(point, mismatch)

    def _refuse(self, point: ResumePoint, mismatch: Mismatch) -> None:
        problems = {
            "Missing from the checkpoint": mismatch.missing,
            "Unexpected in the checkpoint": mismatch.unexpected,
            "Different": mismatch.different,
        }
        if lines := titled_lines(problems):
            url = self._checkpoints.job.url
            raise JobChanged(
                f"What is tracked does not match step {point.entry.step} of {url}, which is untouched:{lines}\n"
                "Build it as before, or start a part anew under another name: "
                f"{shlex.join(['stepsafe', 'fork', url, f'{url}-2', '--reset', 'NAME'])}"
            )


def _where_dense(targets: Any, stored: Any) -> Any:
    """The targets that a dense tensor is stored for. Any other value is read into new memory, and loaded from there."""
    if isinstance(targets, torch.Tensor):
        plain = is_sharded(targets) or (type(targets) in PLAIN_TENSORS and is_dense(targets)) or targets.is_meta
        return targets if plain and isinstance(stored, torch.Tensor) else None
    if isinstance(targets, Mapping) and isinstance(stored, Mapping):
        return {key: _where_dense(target, stored.get(key)) for key, target in targets.items()}
    if isinstance(targets, list) and isinstance(stored, list | tuple):
        return list(map(_where_dense, targets, stored))
    return None


def _has_tensor_list(state: Any) -> bool:
    if isinstance(state, Mapping):
        return any(map(_has_tensor_list, state.values()))
    return isinstance(state, list | tuple) and sum(getattr(item, "ndim", 0) > 0 for item in state) > 1


def require_import(job: Job, mapping: Mapping[str, str] | None) -> None:
    """A mistyped URL, or an import that was cut short, must not start from zero."""
    identity = job.identity()
    if (mapping or (identity and identity.kind == "import")) and not CheckpointStore(job).history():
        raise BadInput(
            f"{job.url} has no imported checkpoint to go on from. "
            f"Run `stepsafe import PATH {shlex.quote(job.url)}` first, or leave out the mapping to start anew."
        )


def _refuse_changes(url: str, point: ResumePoint, now: RunMetadata, tracked: Tracked) -> None:
    before, step = point.described, point.entry.step
    if now.total_steps < step:
        raise JobChanged(
            f"{url} is at step {step}, past total_steps={now.total_steps}. "
            f"Raise that, or fork an earlier step: `stepsafe fork {shlex.quote(url)}@STEP NEW_JOB`."
        )
    if before.forked:
        return
    refused = [
        str(change) for change in changes(before.settings, now.settings) if _defines(change, point, now, tracked)
    ]
    if now.total_steps < before.total_steps:
        refused.append(f"total_steps: was {before.total_steps}, now {now.total_steps}")
    if refused:
        raise JobChanged(
            f"{url} was started with other settings, and is untouched:{some_lines(refused)}\n"
            "Undo the change, or go on from its checkpoint under a new name, where the new settings apply:\n"
            f"  {shlex.join(['stepsafe', 'fork', url, f'{url}-2'])}"
        )


def _defines(change: Change, point: ResumePoint, now: RunMetadata, tracked: Tracked) -> bool:
    if change.owner == BATCHES:
        return True
    kind = tracked.settings.kind(change.owner)
    # A schedule writes its first rate into `lr`, and keeps the one that the user gave as `initial_lr`.
    if change.key == "lr" and "initial_lr" in {*point.described.settings[change.owner], *now.settings[change.owner]}:
        return False
    return kind == "optimizer" or (kind == "scheduler" and now.total_steps <= point.described.total_steps)


def _apply_changes(point: ResumePoint, now: RunMetadata, tracked: Tracked) -> list[str]:
    """On a fork or an extension, let the settings as built take effect. Returns warnings."""
    before = point.described
    changed = [change for change in changes(before.settings, now.settings) if change.owner != BATCHES]
    # Any other object's number may as well be a start time, so only a fork takes the new one.
    kept = [each for each in changed if not before.forked and tracked.settings.kind(each.owner) not in _TUNED]
    warnings = [f"The checkpoint's value stays, and a fork would apply the new one: {change}." for change in kept]
    for change in kept:
        now.settings[change.owner][change.key] = change.old  # record what is in effect
    if point.imported or not (before.forked or now.total_steps > before.total_steps):
        return warnings
    old = tracked.settings.learning_rates()
    tracked.settings.apply([change for change in changed if change not in kept], point.entry.step, bool(before.reset))
    moved = next(((a, b) for a, b in zip(old, tracked.settings.learning_rates(), strict=True) if a != b), None)
    if moved and not before.forked:
        warnings.append(
            f"Raising total_steps from {before.total_steps} to {now.total_steps} moves the learning rate "
            f"from {moved[0]:.3g} to {moved[1]:.3g}."
        )
    return warnings


def _inexactness(point: ResumePoint, now: RunMetadata, tracked: Tracked) -> Iterator[str]:
    """Each reason why the result may differ from an undisturbed run's."""
    if point.imported:
        return
    before = point.described
    old, new = point.manifest.environment | before.conditions, describe_environment() | now.conditions
    moved = [
        key for key in (*_DECIDES_LOW_BITS, *kernel_switches()) if key in old and key in new and old[key] != new[key]
    ]
    if moved:
        listed = ", ".join(f"{key} changed from {old[key]} to {new[key]}" for key in moved)
        yield f"Since step {point.entry.step}, {listed}. Training goes on, and the low bits may differ from here."
    own = own_names(point.outline) or sorted({name for each in point.outline.get(RANKS, {}).values() for name in each})
    if "world size" in moved and own:
        yield f"Each rank had its own {some(own)}. All now get rank 0's."
    if new["world size"] > 2 and any(regroups_gradients(each.value) for each in tracked.leaves(ModuleMember)):
        yield (
            "DDP sums in another order on each attempt's first step, so the low bits may differ from here. "
            "Give it find_unused_parameters=True, as run.parallelize does."
        )
    if fresh := [name for name in now.kinds if name not in point.outline and name not in before.reset]:
        yield f"The checkpoint has no {some(fresh)}, which starts as built, so this resume is not exact."
    left_out = [name for name in before.kinds if name in point.outline and name not in now.kinds]
    left_out = left_out or sorted({type(value).__name__ for value in untracked_state(tracked.objects())})
    modules = tracked.leaves(ModuleMember)
    trained = tracked.trained() if any(module.omitted for module in modules) else {}
    left_out += [
        f"{each.name}.{key}" for each in modules for key in sorted(each.omitted) if (*each.path, key) in trained
    ]
    if left_out:
        yield f"Not tracked, and so not restored: {some(left_out)}. This resume is not exact."
