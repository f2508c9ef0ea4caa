"""The faults of a drill, when each strikes, and the trace of what a child did meanwhile."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepsafe.storage.address import select_stream
from stepsafe.storage.job import Job

MID_STEP, MID_SAVE = "SIGKILL in mid-step", "SIGKILL in mid-save"
SIGTERM, DAMAGE, FREEZE = "SIGTERM", "damaged checkpoint", "frozen writer"
HANG, OUTAGE = "hung process", "store down"
KINDS = (MID_STEP, MID_SAVE, SIGTERM, DAMAGE, FREEZE, HANG, OUTAGE)


@dataclass(frozen=True)
class Fault:
    """It strikes at the first chance from `step` on. `instant`, from 0 to 1, is how far into that step or save."""

    kind: str
    step: int
    instant: float


def plan_faults(count: int, seed: int, interval: int, total: int) -> list[Fault]:
    """Every kind in turn, in a seeded order. All come after the first save, or no resume would be put to the test."""
    dice = random.Random(seed)
    kinds = [kind for _ in range(0, count, len(KINDS)) for kind in dice.sample(KINDS, len(KINDS))][:count]
    # Each fault may use up a step and a save, so room is left for the later ones.
    candidates = range(interval + 1, max(interval + 2, total - max(interval, count // 2)))
    steps = dice.sample(candidates, count) if count <= len(candidates) else dice.choices(candidates, k=count)
    return [Fault(kind, step, dice.random()) for kind, step in zip(kinds, sorted(steps), strict=True)]


def damage_newest(job: Job, instant: float) -> int:
    """Flip one bit that only the newest checkpoint needs. Returns the steps that this costs: 0 if it was not done."""
    checkpoints = select_stream(job)
    stream, history = checkpoints.stream(), checkpoints.history()
    if not history or history[-1].final or (len(history) == 1 and job.require().kind != "generate"):
        return 0
    newest = history[-1]
    own = [name for name in stream.manifest(newest).contents.files if name.startswith(newest.position.name)]
    path = f"{stream.data}/{own[0]}" if own else stream.manifest_path(newest)
    data = bytearray(job.files.read(path))
    data[int(instant * len(data))] ^= 1
    job.files.publish(path, data)
    return newest.step - (history[-2].step if len(history) > 1 else 0)


class Trace:
    def __init__(self, path: Path) -> None:
        self.path = path

    def events(self, kind: str) -> Iterator[dict[str, Any]]:
        if not self.path.exists():
            return
        with self.path.open() as lines:
            # A kill may have cut the last line short.
            yield from (
                json.loads(line) for line in lines if line.startswith(f'{{"event": "{kind}"') and line[-1] == "\n"
            )

    def first(self, kind: str) -> dict[str, Any] | None:
        return next(self.events(kind), None)

    def states(self) -> Iterator[tuple[int, dict[str, str]]]:
        names: list[str] = []
        for event in self.events("step"):
            names = event.get("names", names)
            yield event["step"], dict(zip(names, event.get("hashes", "").split(), strict=True))

    def first_difference(self, reference: Trace) -> tuple[int, list[str]] | None:
        """The first step whose state differs from the reference's, and the names that do."""
        expected = reference.states()
        for step, state in self.states():
            wanted = next((each for at, each in expected if at == step), None)
            if wanted is not None and wanted != state:
                return step, [name for name in {**wanted, **state} if wanted.get(name) != state.get(name)]
        return None
