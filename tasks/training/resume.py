"""Loading the tracked objects from the newest checkpoint that verifies on every rank. Nothing here claims the job."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from stepsafe.storage import CheckpointStore
from stepsafe.storage.errors import CorruptCheckpoint, JobChanged
from stepsafe.storage.format.history import Entry
from stepsafe.storage.format.manifest import Manifest
from stepsafe.storage.ranks import Ranks, newest_together
from stepsafe.storage.wording import some, titled_lines
from stepsafe.tasks.training.adopt import adopt, average_of
from stepsafe.tasks.training.members import DISPENSABLE, Mismatch, ModuleMember
from stepsafe.tasks.training.notes import DATA, RANKS, Notes
from stepsafe.tasks.training.optimizers import OptimizerMember
from stepsafe.tasks.training.tracked import Tracked
from stepsafe.tasks.transfer.trees import is_ema


@dataclass(frozen=True)
class Origin:
    """The checkpoint that an attempt goes on from."""

    entry: Entry
    manifest: Manifest
    notes: Notes
    outline: Mapping[str, Any]
    data: Mapping[str, Any] | None = None

    @property
    def imported(self) -> bool:
        return "imported" in self.manifest.metadata


class Restorer:
    def __init__(self, store: CheckpointStore, ranks: Ranks, tracked: Tracked, mapping: Mapping[str, str] | None):
        self._store = store
        self._ranks = ranks
        self._tracked = tracked
        self._mapping = mapping
        self._chosen = False
        self._by_position: set[str] = set()
        self.origin: Origin | None = None
        self.newest: Entry | None = None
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
        self.newest = self._ranks.first(lambda: next(reversed(self._store.history()), None))
        names = list(self._tracked.members)
        newest_together(self._store, self._ranks, lambda entry: self._load(entry, names))

    def _load(self, entry: Entry, names: Collection[str]) -> None:
        manifest = self._store.manifest(entry)
        outline = self._store.outline(entry).state
        origin = Origin(entry, manifest, Notes.of(manifest.metadata), outline if isinstance(outline, Mapping) else {})
        if origin.imported:
            objects = {name: member.value for name, member in self._tracked.members.items()}
            adopt(self._store.read(entry), objects, self._mapping)
            self.origin = origin
            return
        for optimizer in self._tracked.leaves(OptimizerMember):
            optimizer.saved_names = origin.notes.parameters.get(optimizer.name, [])
        self._compare(origin, names)
        members = {name: self._tracked.members[name] for name in names if name in origin.outline}
        targets = {name: member.targets(origin.outline[name]) for name, member in members.items()}
        only = [key for key in (*members, DATA, RANKS) if key in origin.outline]
        state = self._store.read(entry, into=targets, only=only).state
        same_ranks = origin.notes.conditions.get("world size") == self._ranks.size
        own = state.get(RANKS, {}).get(self._ranks.rank, {}) if same_ranks else {}
        for name, member in members.items():
            member.load(own.get(name, state[name]))
        self._by_position |= {name for name in members if _has_tensor_list(state[name])}
        self._by_position |= {each.name for each in self._tracked.leaves(OptimizerMember) if not each.matched_by_name}
        self._restart_averages([name for name in names if name not in members])
        self.origin = Origin(entry, manifest, origin.notes, origin.outline, state.get(DATA))

    def _compare(self, origin: Origin, names: Collection[str]) -> None:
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

    def _unclaimed(self, origin: Origin) -> list[str]:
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

    def _refuse(self, origin: Origin, mismatch: Mismatch) -> None:
        problems = {
            "Missing from the checkpoint": mismatch.missing,
            "Unexpected in the checkpoint": mismatch.unexpected,
            "Different": mismatch.different,
        }
        if lines := titled_lines(problems):
            url = self._store.job.url
            raise JobChanged(
                f"What is tracked does not match step {origin.entry.step} of {url}, which is untouched:{lines}\n"
                "Build it as before, or start a part anew under another name: "
                f"{shlex.join(['stepsafe', 'fork', url, f'{url}-2', '--reset', 'NAME'])}"
            )


def _has_tensor_list(state: Any) -> bool:
    if isinstance(state, Mapping):
        return any(map(_has_tensor_list, state.values()))
    return isinstance(state, list | tuple) and sum(getattr(item, "ndim", 0) > 0 for item in state) > 1
