"""Whether a restored run may go on as its code now stands, and what its user should know if it does."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

from stepsafe.storage import CheckpointStore
from stepsafe.storage.environment import describe_environment
from stepsafe.storage.errors import BadInput, JobChanged
from stepsafe.storage.job import Job
from stepsafe.storage.wording import some, some_lines
from stepsafe.tasks.training.hyperparameters import Change, changes
from stepsafe.tasks.training.members import ModuleMember
from stepsafe.tasks.training.notes import BATCHES, RANKS, Notes
from stepsafe.tasks.training.resume import Origin
from stepsafe.tasks.training.tracked import Tracked
from stepsafe.tasks.training.untracked import untracked_state
from stepsafe.tasks.training.wrappers import regroups_gradients

_TUNED = ("optimizer", "scheduler")
_DECIDES_LOW_BITS = ("torch", "jax", "machine", "cpu", "gpu", "threads", "world size", "device", "compiled")


def require_import(job: Job, mapping: Mapping[str, str] | None) -> None:
    """A mistyped URL, or an import that was cut short, must not start from zero."""
    identity = job.identity()
    if (mapping or (identity and identity.kind == "import")) and not CheckpointStore(job).history():
        raise BadInput(
            f"{job.url} has no imported checkpoint to go on from. "
            f"Run `stepsafe import PATH {shlex.quote(job.url)}` first, or leave out the mapping to start anew."
        )


def refuse_changes(url: str, origin: Origin, now: Notes, tracked: Tracked) -> None:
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


def _defines(change: Change, origin: Origin, now: Notes, tracked: Tracked) -> bool:
    if change.owner == BATCHES:
        return True
    kind = tracked.settings.kind(change.owner)
    # A schedule writes its first rate into `lr`, and keeps the one that the user gave as `initial_lr`.
    if change.key == "lr" and "initial_lr" in {*origin.notes.settings[change.owner], *now.settings[change.owner]}:
        return False
    return kind == "optimizer" or (kind == "scheduler" and now.total_steps <= origin.notes.total_steps)


def apply_changes(origin: Origin, now: Notes, tracked: Tracked) -> list[str]:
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


def inexactness(origin: Origin, now: Notes, tracked: Tracked) -> Iterator[str]:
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
