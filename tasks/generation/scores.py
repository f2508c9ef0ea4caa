"""The numbers that the user's function gives each output. One holds for that file, that row and that code."""

from __future__ import annotations

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import Job
from stepsafe.tasks.generation.outputs import Row
from stepsafe.tasks.specs.grid import title_of

Numbers = dict[str, float | None]
"""None stands for a score that is not finite."""

_SCORES, _CODE = "scores", "scoring"


class Scores:
    def __init__(self, job: Job, code: str | None) -> None:
        """`code` is the hash of the function's source, or None if the job has none."""
        self.code, self._job = code, job
        self._known: dict[str, Numbers] = {}

    @classmethod
    def stored(cls, job: Job) -> Scores:
        (scores := cls(job, job.records.get_or_ignore(_CODE))).refresh()
        return scores

    def adopt(self) -> None:
        """Make this code the job's, and read what it has scored so far."""
        if self._job.records.update(_CODE, self.code):
            self._job.records.clear(_SCORES)
        self.refresh()

    def refresh(self) -> None:
        for _, document in self._job.records.bundled(_SCORES).read().documents if self.code else ():
            self._known |= document["value"]

    def key(self, row: Row) -> str:
        return json_digest([self.code, {key: row[key] for key in row.keys() - {"index", "batch", "scores"}}])

    def of(self, row: Row) -> Numbers | None:
        return self._known.get(self.key(row)) if self._known else None

    def save(self, by_key: Mapping[str, Numbers]) -> None:
        self._job.records.put(f"{_SCORES}/{time.time_ns()}-{os.urandom(4).hex()}", by_key)
        self._job.records.bundled(_SCORES).merge(lambda _: True)


def means(rows: Sequence[Row]) -> list[list[str]]:
    """A table, heading first, of each score's mean in each cell of the grid. Empty if nothing has a score."""
    cells: dict[str, list[Numbers]] = defaultdict(list)
    for row in rows:
        cells[title_of(row.get("grid", {})) or "all"].append(row["scores"])
    names = sorted({name for row in rows for name in row["scores"]})

    def mean(scores: Sequence[Numbers], name: str) -> str:
        values = [value for each in scores if (value := each.get(name)) is not None]
        return f"{statistics.mean(values):.6g}" if values else "none"

    table = [[title, str(len(scores)), *(mean(scores, name) for name in names)] for title, scores in cells.items()]
    return [["cell", "items", *names], *table] if names else []
