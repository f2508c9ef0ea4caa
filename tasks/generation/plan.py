"""The stored list of a job's batches, and how an edit of its rows changes it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stepsafe.storage.errors import CorruptCheckpoint, JobChanged, some_lines
from stepsafe.storage.job import RESTORE_OR_REMOVE, Job
from stepsafe.storage.status import done_batches
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks.generation.batches import Batch, into_batches, label_of
from stepsafe.tasks.generation.items import Item, id_of
from stepsafe.tasks.specs.generate import GenerateJob

FAILURES = "failed"
NOTE_COLUMNS = "note_columns"
PLAN = "plan"
MIXES_PICTURES = "mixes_pictures"
"""A key of `resolved`. Release 0.1 gave each input picture its own batch, and its jobs keep to that."""

_RECORD_BYTES = 4 << 20


@dataclass
class Amendment:
    withdrawn: list[int] = field(default_factory=list)
    """Batches that leave the plan."""
    retired: list[tuple[int, list[str]]] = field(default_factory=list)
    """Items that leave a batch which stays."""
    batches: list[Batch] = field(default_factory=list)
    changes: dict[str, list[str]] = field(default_factory=lambda: {"added": [], "changed": [], "dropped": []})

    def __bool__(self) -> bool:
        return bool(self.withdrawn or self.retired or self.batches)

    def records(self) -> list[dict[str, list[Any]]]:
        entries = {
            "withdrawn": self.withdrawn,
            "retired": self.retired,
            "batches": [each.items for each in self.batches],
        }
        pairs = ((key, entry) for key, each in entries.items() for entry in each)  # type: ignore[attr-defined]
        return [{key: [entry for at, entry in part if at == key] for key in entries} for part in in_parts(pairs)]


@dataclass
class Plan:
    """Its records are only ever added to. Each takes batches or single items out, and adds new batches."""

    batches: dict[int, Batch] = field(default_factory=dict)
    records: int = 0
    next_number: int = 0
    note_columns: list[str] = field(default_factory=list)
    """Columns of the prompt file that are no arguments of the pipeline, and so are left out of the items."""
    removed: dict[str, int] = field(default_factory=dict)
    """For each id that was taken out, the number of the last record that did so."""

    @classmethod
    def stored(cls, job: Job) -> Plan:
        plan = cls(note_columns=job.records.get(NOTE_COLUMNS) or [])
        for name in job.records.list(PLAN):
            if name != f"{plan.records:06d}":
                raise CorruptCheckpoint(f"Part {plan.records} of the plan of {job.url} is missing. {RESTORE_OR_REMOVE}")
            plan._apply(job.records.get(f"{PLAN}/{name}"))
        return plan

    @property
    def items(self) -> dict[str, Item]:
        return {id_of(item): item for batch in self.batches.values() for item in batch.live}

    def amendment(self, job: Job, spec: GenerateJob, items: Sequence[Item]) -> Amendment:
        """What makes the plan hold just these items. Raises JobChanged if `on_change` forbids it."""
        wanted, amendment, begun = {id_of(item): item for item in items}, Amendment(), []
        stale = {number: [old for old in batch.live if _differs(old, wanted)] for number, batch in self.batches.items()}
        edited = [batch for batch in self.batches.values() if stale[batch.number] or batch.retired]
        for batch, has_work in zip(edited, _have_work_to_keep(job, edited), strict=True):
            begun += stale[batch.number] * has_work
            if not has_work or len(stale[batch.number]) == len(batch.live):
                amendment.withdrawn.append(batch.number)
            elif stale[batch.number]:
                amendment.retired.append((batch.number, list(map(id_of, stale[batch.number]))))
        if begun and spec.on_change == "refuse":
            raise JobChanged(_refusal(job.url, begun, wanted))
        before, kept = self.items, self.after(amendment).items
        for old in (old for each in stale.values() for old in each):
            amendment.changes["changed" if id_of(old) in wanted else "dropped"].append(id_of(old))
        amendment.changes["added"] = [name for name in wanted if name not in before]
        new = [item for name, item in wanted.items() if name not in kept]
        mixes = not self.records or MIXES_PICTURES in job.require().resolved
        amendment.batches = into_batches(new, spec.batch_size, self.next_number, mixes)
        return amendment

    def after(self, amendment: Amendment) -> Plan:
        plan = replace(self, batches=dict(self.batches), removed=dict(self.removed))
        added = [batch.items for batch in amendment.batches]
        plan._apply({"withdrawn": amendment.withdrawn, "retired": amendment.retired, "batches": added})
        return plan

    def amend(self, job: Job, amendment: Amendment) -> bool:
        """Returns False if another run added a record first. A kill between two records leaves a valid plan."""
        for record in amendment.records():
            if not job.records.create(f"{PLAN}/{self.records:06d}", record):
                return False
            self._apply(record)
        return True

    def _apply(self, record: Mapping[str, Any]) -> None:
        for number in record["withdrawn"]:
            self.removed |= dict.fromkeys(map(id_of, self.batches.pop(number).live), self.records)
        for number, names in record.get("retired", ()):
            self.batches[number] = replace(batch := self.batches[number], retired=[*batch.retired, *names])
            self.removed |= dict.fromkeys(names, self.records)
        for items in record["batches"]:
            self.batches[self.next_number] = Batch(self.next_number, items)
            self.next_number += 1
        self.records += 1


def goal_batches(plan: Plan, spec: GenerateJob) -> int:
    """Scoring counts as one more, so that a job does not pass for finished before it."""
    return len(plan.batches) + (spec.score is not None)


def in_parts(entries: Iterable[Any]) -> Iterator[list[Any]]:
    """Each part is small enough for one record."""
    part, size = [], 0
    for entry in entries:
        part.append(entry)
        if (size := size + len(json.dumps(entry))) > _RECORD_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part


def _have_work_to_keep(job: Job, batches: Sequence[Batch]) -> list[bool]:
    """A batch that has failed has none: its rows are there to be corrected."""
    if not batches:
        return []
    done, begun = done_batches(job), set(job.streams()) - set(job.records.list(FAILURES))
    return [
        batch.stream in done or (batch.stream in begun and bool(CheckpointStore(job, stream=batch.stream).history()))
        for batch in batches
    ]


def _differs(old: Item, wanted: Mapping[str, Item]) -> bool:
    new = wanted.get(id_of(old))
    return new is None or (old != new and bool(_differing_keys(old, new)))


def _differing_keys(old: Item, new: Item) -> list[str]:
    return [key for key in old | new if key not in ("index", "id") and old.get(key) != new.get(key)]


def _refusal(url: str, begun: Sequence[Item], wanted: Mapping[str, Item]) -> str:
    def shown(item: Item, key: str) -> str:
        return json.dumps(item[key], ensure_ascii=False)[:200] if key in item else "not set"

    lines = []
    for old in sorted(begun, key=lambda old: old["index"]):
        if (new := wanted.get(id_of(old))) is None:
            lines.append(f"item {label_of(old)}: dropped")
        else:
            keys = _differing_keys(old, new)
            lines += [f"item {label_of(old)}, {key}: was {shown(old, key)}, now {shown(new, key)}" for key in keys]
    if cut := [old["index"] for old in begun if "id" not in old and id_of(old) not in wanted]:
        lines.insert(0, f"count of items: was {max(cut) + 1}, now {len(wanted)}")
    advice = (
        "To make the changed items again and delete the dropped ones, set `on_change: update`. Or undo the change, "
        f"give the job a new name, or remove the old one with `stepsafe rm {shlex.quote(url)}`."
    )
    return f"{url} was started with other items, and is untouched:{some_lines(lines)}\n{advice}"
