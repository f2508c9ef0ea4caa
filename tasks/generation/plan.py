"""A job's items and their batches. A batch's size affects the low bits of its outputs, so batches are fixed."""

from __future__ import annotations

import json
import logging
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from stepsafe.storage.errors import BadInput, JobChanged, some, some_lines
from stepsafe.storage.job import Job
from stepsafe.storage.status import batch_stream, done_batches
from stepsafe.tasks.inputs.text import as_western
from stepsafe.tasks.specs.base import GOES_ON_AS_BEGUN
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.specs.rows import read_prompts
from stepsafe.tasks.stopping import Limits

logger = logging.getLogger(__name__)

Item = dict[str, Any]
"""index, prompt and seed; then negative_prompt, steps and arguments where its row gives them."""

FAILURES = "failed"
NOTE_COLUMNS = "note_columns"
MOST_CHARACTERS = 500_000_000
_PLAN = "plan"
_RECORD_BYTES = 4 << 20


@dataclass(frozen=True)
class Batch:
    number: int
    items: list[Item]

    @property
    def stream(self) -> str:
        return batch_stream(self.number)

    @property
    def item_numbers(self) -> str:
        return f"item{'s' * (len(self.items) > 1)} {', '.join(str(item['index']) for item in self.items)}"

    def steps_asked(self, spec: GenerateJob, job: Job) -> int:
        """Returns 1 if only the loaded pipeline knows the number. Its first step then corrects the job's total."""
        return int(self.items[0].get("steps") or spec.steps or job.require().resolved.get("steps") or 1)


def items_of(spec: GenerateJob, plan: Plan | None = None) -> list[Item]:
    """Returns the items that the spec asks for. One that `plan` holds as release 0.1 misread it stays as planned."""
    plan = plan or Plan()
    planned = {item["index"]: item for batch in plan.batches.values() for item in batch.items}

    def is_planned(index: int, prompt: str) -> bool:
        return index in planned and planned[index]["prompt"] in (prompt, as_western(prompt))

    rows: Iterable[str | dict[str, Any]]
    if isinstance(spec.prompts, str):
        rows = read_prompts(spec.prompts, plan.note_columns, is_planned)
    else:
        rows = spec.prompts or [{}] * (spec.count or 0)
    items, garbled = [], []
    for index, row in enumerate(rows):
        row = {"prompt": row} if isinstance(row, str) else row
        item = _item(spec, index, dict(row))
        if planned.get(index, item) != item and planned[index] == _item(spec, index, _garbled(spec, row)):
            item = planned[index]
            garbled.append(index)
        items.append(item)
    if garbled:
        logger.warning(
            f"The prompts now read differently. These items were planned with Cyrillic text garbled as Windows-1252: "
            f"{some(garbled)}. {GOES_ON_AS_BEGUN}"
        )
    _check_size(item for item in items if item["index"] not in planned)
    return items


def _garbled(spec: GenerateJob, row: dict[str, Any]) -> dict[str, Any]:
    """The folder of a prompt file starts each relative path in it, but was not read from it, so it is left alone."""
    folder = spec.prompts.rpartition("/")[0] + "/" if isinstance(spec.prompts, str) else ""
    text = as_western(json.dumps(row, ensure_ascii=False)).replace(f'"{as_western(folder)}', f'"{folder}')
    try:
        return dict(json.loads(text))
    except ValueError:  # a character that Windows-1251 does not have
        return row


def _check_size(items: Iterable[Item]) -> None:
    """Each item stores its own copy of the job's prompts, so a long one with a high count would fill the memory."""
    if sum(len(item["prompt"] or "") + len(item.get("negative_prompt", "")) for item in items) > MOST_CHARACTERS:
        raise BadInput(
            f"The prompts of all items together may have {MOST_CHARACTERS:,} characters. "
            "Shorten them, or split the job."
        )


def _item(spec: GenerateJob, index: int, row: dict[str, Any]) -> Item:
    item = {
        "index": index,
        "prompt": row.pop("prompt", spec.arguments.get("prompt")),
        "seed": row.pop("seed", spec.seed + index),
    }
    if (negative := row.pop("negative_prompt", spec.arguments.get("negative_prompt"))) is not None:
        item["negative_prompt"] = negative
    if "steps" in row:
        item["steps"] = row.pop("steps")
    return {**item, "arguments": row} if row else item


def into_batches(items: Iterable[Item], size: int, first_number: int = 0) -> list[Batch]:
    """Groups items that one pipeline call can make. No negative prompt is not the same as an empty one."""
    batches: list[Batch] = []
    filling: dict[Any, Batch] = {}
    for item in items:
        arguments = json.dumps(item["arguments"], sort_keys=True) if "arguments" in item else ""
        kind = (arguments, item.get("steps"), item["prompt"] is None, "negative_prompt" in item)
        if kind not in filling or len(filling[kind].items) == size:
            filling[kind] = Batch(first_number + len(batches), [])
            batches.append(filling[kind])
        filling[kind].items.append(item)
    return batches


@dataclass
class Plan:
    """The stored plan is a list of records that only grows. Each adds batches, and may withdraw failed ones."""

    batches: dict[int, Batch] = field(default_factory=dict)
    records: int = 0
    next_number: int = 0
    note_columns: list[str] = field(default_factory=list)
    """Columns of the prompt file that are no arguments of the pipeline, and so are left out of the items."""

    @classmethod
    def stored(cls, job: Job) -> Plan:
        plan = cls(note_columns=job.records.get(NOTE_COLUMNS) or [])
        for name in job.records.list(_PLAN):
            plan._apply(job.records.get(f"{_PLAN}/{name}"))
        return plan

    def amendment(self, job: Job, items: Sequence[Item], size: int) -> Amendment:
        """Returns the batches to withdraw and to add. Raises JobChanged if a row changed whose batch has not failed."""
        changed = [batch for batch in self.batches.values() if any(_differs(old, items) for old in batch.items)]
        if changed:
            mendable = set(job.records.list(FAILURES)) - set(done_batches(job))
            if refused := [batch for batch in changed if batch.stream not in mendable]:
                raise JobChanged(_refusal(job.url, [old for batch in refused for old in batch.items], items))
        withdrawn = {batch.number for batch in changed}
        kept = (batch for batch in self.batches.values() if batch.number not in withdrawn)
        planned = {item["index"] for batch in kept for item in batch.items}
        added = into_batches((item for item in items if item["index"] not in planned), size, self.next_number)
        return Amendment(withdrawn, added)

    def amended_batches(self, amendment: Amendment) -> list[Batch]:
        return [
            *(batch for batch in self.batches.values() if batch.number not in amendment.withdrawn),
            *amendment.added,
        ]

    def amend(self, job: Job, amendment: Amendment) -> bool:
        """Returns False if another run added a record first. A kill between two records leaves a valid plan."""
        for number, batches in enumerate(_in_records(amendment.added)):
            record = {"withdrawn": [] if number else sorted(amendment.withdrawn), "batches": batches}
            if not job.records.create(f"{_PLAN}/{self.records:06d}", record):
                return False
            self._apply(record)
        return True

    def _apply(self, record: dict[str, Any]) -> None:
        for number in record["withdrawn"]:
            del self.batches[number]
        for items in record["batches"]:
            self.batches[self.next_number] = Batch(self.next_number, items)
            self.next_number += 1
        self.records += 1


@dataclass(frozen=True)
class Amendment:
    withdrawn: Collection[int]
    added: list[Batch]

    def __bool__(self) -> bool:
        return bool(self.withdrawn or self.added)


def _in_records(batches: Iterable[Batch]) -> list[list[list[Item]]]:
    records: list[list[list[Item]]] = [[]]
    size = 0
    for batch in batches:
        if size > _RECORD_BYTES:
            records.append([])
            size = 0
        records[-1].append(batch.items)
        size += len(json.dumps(batch.items))
    return records


def _differs(old: Item, items: Sequence[Item]) -> bool:
    return old["index"] >= len(items) or old != items[old["index"]]


def _refusal(url: str, planned: list[Item], items: Sequence[Item]) -> str:
    def shown(item: Item, key: str) -> str:
        return json.dumps(item[key], ensure_ascii=False)[:200] if key in item else "not set"

    changed = sorted((old for old in planned if _differs(old, items)), key=lambda old: old["index"])
    still_there = [old for old in changed if old["index"] < len(items)]
    lines = [
        f"item {old['index']}, {key}: was {shown(old, key)}, now {shown(new, key)}"
        for old in still_there
        for new in [items[old["index"]]]
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]
    if len(still_there) < len(changed):
        lines.insert(0, f"count of items: was {changed[-1]['index'] + 1}, now {len(items)}")
    advice = (
        "Items can only be added at the end. Undo the change, give the job a new name, "
        f"or remove the old one with `stepsafe rm {shlex.quote(url)}`."
    )
    return f"{url} was started with other items, and is untouched:{some_lines(lines)}\n{advice}"


@dataclass(frozen=True)
class Assignment:
    batch: Batch
    label: str
    steps_asked: int
    """Steps that this batch asks for."""
    batches: int
    steps_done: int
    """Steps in the job's finished batches."""
    steps_before: int
    """Steps in the batches that had finished before this run began."""
    steps_planned: int
    """Steps that the remaining batches ask for."""
    limits: Limits

    def goal_if(self, steps_taken: int | None) -> int:
        """Returns the job's total steps if every batch takes as many more or fewer than asked as this one does."""
        return self.steps_before + round(self.steps_planned * (steps_taken or self.steps_asked) / self.steps_asked)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Assignment:
        return cls(**{**fields, "batch": Batch(**fields["batch"]), "limits": Limits(**fields["limits"])})
