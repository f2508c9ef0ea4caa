"""Loading the tracked objects from a checkpoint, and judging whether training may go on. Nothing here claims."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from stepsafe.storage import CheckpointStore
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, JobChanged, some, some_lines, titled_lines
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.manifest import Manifest, describe_environment
from stepsafe.storage.job import Job
from stepsafe.storage.ranks import Ranks, newest_together
from stepsafe.tasks.training.adopt import adopt, average_of
from stepsafe.tasks.training.hyperparameters import Change, changes
from stepsafe.tasks.training.members import DISPENSABLE, Mismatch, ModuleMember, OptimizerMember, regroups_gradients
from stepsafe.tasks.training.tracked import Tracked, untracked_state
from stepsafe.tasks.transfer.trees import is_ema

DATA = "_data"
"""The key in the state that holds the position in the data."""
RANKS = "_ranks"
"""The key in the state that holds what other ranks do not share with rank 0."""
BATCHES = "steps()"
"""The owner of batch_size and the like among the settings."""

_TUNED = ("optimizer", "scheduler")
_DECIDES_LOW_BITS = ("torch", "jax", "machine", "cpu", "gpu", "threads", "world size", "device", "compiled")


@dataclass(frozen=True)
class RunMetadata:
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


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that an attempt goes on from."""

    entry: CheckpointId
    manifest: Manifest
    notes: RunMetadata
    outline: Mapping[str, Any]
    data: Mapping[str, Any] | None = None

    @property
    def imported(self) -> bool:
        return "imported" in self.manifest.metadata


class Restorer:
    def __init__(self, checkpoints: CheckpointStore, ranks: Ranks, tracked: Tracked, mapping: Mapping[str, str] | None):
        self._checkpoints = checkpoints
        self._ranks = ranks
        self._tracked = tracked
        self._mapping = mapping
        self._chosen = False
        self._by_position: set[str] = set()
        self.origin: ResumePoint | None = None
        self.newest: CheckpointId | None = None
        """What the store listed last before `origin` was chosen. It is `origin` unless it was damaged."""

    def restore(self, names: Collection[str]) -> None:
        if not self._chosen:
            self.start_over()
        elif (origin := self.origin) and names:
            try:
                self._ranks.each(lambda: self._load(origin.entry, names))
            except CorruptCheckpoint:
                self.start_over()

    def start_over(self) -> None:
        """Choose a checkpoint, and load all that is tracked from it."""
        self._chosen = True
        self.newest = self._ranks.first(lambda: next(reversed(self._checkpoints.history()), None))
        names = list(self._tracked.members)
        newest_together(self._checkpoints, self._ranks, lambda entry: self._load(entry, names))

    def _load(self, entry: CheckpointId, names: Collection[str]) -> None:
        manifest = self._checkpoints.manifest(entry)
        outline = self._checkpoints.outline(entry).state
        origin = ResumePoint(
            entry, manifest, RunMetadata.of(manifest.metadata), outline if isinstance(outline, Mapping) else {}
        )
        if origin.imported:
            objects = {name: member.value for name, member in self._tracked.members.items()}
            adopt(self._checkpoints.read(entry), objects, self._mapping)
            self.origin = origin
            return
        for optimizer in self._tracked.leaves(OptimizerMember):
            optimizer.saved_names = origin.notes.parameters.get(optimizer.name, [])
        self._compare(origin, names)
        members = {name: self._tracked.members[name] for name in names if name in origin.outline}
        targets = {name: member.targets(origin.outline[name]) for name, member in members.items()}
        only = [key for key in (*members, DATA, RANKS) if key in origin.outline]
        state = self._checkpoints.read(entry, into=targets, only=only).state
        same_ranks = origin.notes.conditions.get("world size") == self._ranks.size
        own = state.get(RANKS, {}).get(self._ranks.rank, {}) if same_ranks else {}
        for name, member in members.items():
            member.load(own.get(name, state[name]))
        self._by_position |= {name for name in members if _has_tensor_list(state[name])}
        self._by_position |= {each.name for each in self._tracked.leaves(OptimizerMember) if not each.matched_by_name}
        self._restart_averages([name for name in names if name not in members])
        self.origin = ResumePoint(entry, manifest, origin.notes, origin.outline, state.get(DATA))

    def _compare(self, origin: ResumePoint, names: Collection[str]) -> None:
        mismatch, kinds = Mismatch(), self._tracked.kinds()
        for name in names:
            if name in origin.outline:
                self._tracked.members[name].compare(origin.outline[name], mismatch)
            elif kinds[name] not in DISPENSABLE and not origin.notes.forked:
                mismatch.missing.append(name)
                mismatch.unexpected += [key for key in self._unclaimed(origin) if key not in mismatch.unexpected]
        self._refuse(origin, mismatch)

    def _restart_averages(self, absent: list[str]) -> None:
        """As built, a moving average holds the weights from before training, not those just restored."""
        models = [each for each in self._tracked.leaves(ModuleMember) if each.path[0] not in absent]
        for average in (self._tracked.members[name] for name in absent if is_ema(name) and models):
            average.load(average_of(average, models))

    def _unclaimed(self, origin: ResumePoint) -> list[str]:
        return [name for name in origin.outline if name not in (*self._tracked.members, DATA, RANKS)]

    def check_complete(self) -> None:
        """What only shows once everything is tracked."""
        if (origin := self.origin) is None or origin.imported:
            return
        unclaimed = self._unclaimed(origin)
        mismatch = Mismatch(unexpected=[name for name in unclaimed if origin.notes.kinds.get(name) not in DISPENSABLE])
        for module in self._tracked.leaves(ModuleMember) if self._by_position else ():
            saved = origin.outline.get(module.name, {})
            keys = [key for key in module.state() if key in saved]
            if keys != [key for key in saved if key not in module.omitted]:
                lists = some(sorted(self._by_position))
                mismatch.different.append(f"the order of {module.name}'s parameters, by which {lists} is stored")
        self._refuse(origin, mismatch)

    def _refuse(self, origin: ResumePoint, mismatch: Mismatch) -> None:
        problems = {
            "Missing from the checkpoint": mismatch.missing,
            "Unexpected in the checkpoint": mismatch.unexpected,
            "Different": mismatch.different,
        }
        if lines := titled_lines(problems):
            url = self._checkpoints.job.url
            raise JobChanged(
                f"What is tracked does not match step {origin.entry.step} of {url}, which is untouched:{lines}\n"
                "Build it as before, or start a part anew under another name: "
                f"{shlex.join(['stepsafe', 'fork', url, f'{url}-2', '--reset', 'NAME'])}"
            )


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


def refuse_changes(url: str, origin: ResumePoint, now: RunMetadata, tracked: Tracked) -> None:
    before, step = origin.notes, origin.entry.step
    if now.total_steps < step:
        raise JobChanged(
            f"{url} is at step {step}, past total_steps={now.total_steps}. "
            f"Raise that, or fork an earlier step: `stepsafe fork {shlex.quote(url)}@STEP NEW_JOB`."
        )
    if before.forked:
        return
    refused = [
        str(change) for change in changes(before.settings, now.settings) if _defines(change, origin, now, tracked)
    ]
    if now.total_steps < before.total_steps:
        refused.append(f"total_steps: was {before.total_steps}, now {now.total_steps}")
    if refused:
        raise JobChanged(
            f"{url} was started with other settings, and is untouched:{some_lines(refused)}\n"
            "Undo the change, or go on from its checkpoint under a new name, where the new settings apply:\n"
            f"  {shlex.join(['stepsafe', 'fork', url, f'{url}-2'])}"
        )


def _defines(change: Change, origin: ResumePoint, now: RunMetadata, tracked: Tracked) -> bool:
    if change.owner == BATCHES:
        return True
    kind = tracked.settings.kind(change.owner)
    # A schedule writes its first rate into `lr`, and keeps the one that the user gave as `initial_lr`.
    if change.key == "lr" and "initial_lr" in {*origin.notes.settings[change.owner], *now.settings[change.owner]}:
        return False
    return kind == "optimizer" or (kind == "scheduler" and now.total_steps <= origin.notes.total_steps)


def apply_changes(origin: ResumePoint, now: RunMetadata, tracked: Tracked) -> list[str]:
    """On a fork or an extension, let the settings as built take effect. Returns warnings."""
    before = origin.notes
    changed = [change for change in changes(before.settings, now.settings) if change.owner != BATCHES]
    # Any other object's number may as well be a start time, so only a fork takes the new one.
    kept = [each for each in changed if not before.forked and tracked.settings.kind(each.owner) not in _TUNED]
    warnings = [f"The checkpoint's value stays, and a fork would apply the new one: {change}." for change in kept]
    for change in kept:
        now.settings[change.owner][change.key] = change.old  # record what is in effect
    if origin.imported or not (before.forked or now.total_steps > before.total_steps):
        return warnings
    old = tracked.settings.learning_rates()
    tracked.settings.apply([change for change in changed if change not in kept], origin.entry.step)
    moved = next(((a, b) for a, b in zip(old, tracked.settings.learning_rates(), strict=True) if a != b), None)
    if moved and not before.forked:
        warnings.append(
            f"Raising total_steps from {before.total_steps} to {now.total_steps} moves the learning rate "
            f"from {moved[0]:.3g} to {moved[1]:.3g}."
        )
    return warnings


def inexactness(origin: ResumePoint, now: RunMetadata, tracked: Tracked) -> Iterator[str]:
    """Each reason why the result may differ from an undisturbed run's."""
    if origin.imported:
        return
    before = origin.notes
    old, new = origin.manifest.environment | before.conditions, describe_environment() | now.conditions
    moved = [key for key in _DECIDES_LOW_BITS if key in old and key in new and old[key] != new[key]]
    if moved:
        listed = ", ".join(f"{key} changed from {old[key]} to {new[key]}" for key in moved)
        yield f"Since step {origin.entry.step}, {listed}. Training goes on, and the low bits may differ from here."
    if "world size" in moved and (own := {name for each in origin.outline.get(RANKS, {}).values() for name in each}):
        yield f"Each rank had its own {some(sorted(own))}. All now get rank 0's."
    if new["world size"] > 2 and any(regroups_gradients(each.value) for each in tracked.leaves(ModuleMember)):
        yield (
            "DDP sums in another order on each attempt's first step, so the low bits may differ from here. "
            "Give it find_unused_parameters=True, as run.parallelize does."
        )
    if fresh := [name for name in now.kinds if name not in origin.outline and name not in before.reset]:
        yield f"The checkpoint has no {some(fresh)}, which starts as built, so this resume is not exact."
    left_out = [name for name in before.kinds if name in origin.outline and name not in now.kinds]
    left_out = left_out or sorted({type(value).__name__ for value in untracked_state(tracked.objects())})
    modules = tracked.leaves(ModuleMember)
    trained = tracked.trained() if any(module.omitted for module in modules) else {}
    left_out += [
        f"{each.name}.{key}" for each in modules for key in sorted(each.omitted) if (*each.path, key) in trained
    ]
    if left_out:
        yield f"Not tracked, and so not restored: {some(left_out)}. This resume is not exact."
