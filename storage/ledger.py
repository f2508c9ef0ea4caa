"""What each attempt records of itself, and from that, where a job's time went."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepsafe.storage.processes import known_dead

SILENT_AFTER_SECONDS = 30.0

_ON_PURPOSE = ("finished", "paused")
_WITH_ITS_WORK_SAVED = (*_ON_PURPOSE, "stopped")


@dataclass
class AttemptRecord:
    """`ended` is finished, paused, stopped (by a signal), failed, superseded, killed or stalled; None while it runs.

    Its Unix times come in this order: `launched`, `started`, `stepping_from`, `stepped` and `heard`.
    """

    number: int
    resumed_from: int
    started: float
    heard: float
    process: dict[str, Any]
    lane: list[int]
    details: dict[str, Any] = field(default_factory=dict)
    steps_computed: int = 0
    saving_seconds: float = 0.0
    ended: str | None = None
    error: str | None = None
    run: str | None = None
    launched: float | None = None
    """When its process was given the work."""
    stepping_from: float | None = None
    stepped: float | None = None
    """When its last step ended."""
    flushing_seconds: float = 0.0
    """Spent after a loop's last step, waiting for its last save."""
    then_paused: bool = False
    """A person or a budget ended it from outside, so it is no preemption."""
    team: str | None = None
    """The run that has spread a generation job over workers, of which this attempt's is number `worker`."""
    worker: int = 0

    @property
    def outcome(self) -> str | None:
        """What its ending means for the job."""
        return "paused" if self.then_paused else self.ended

    @property
    def running(self) -> bool:
        recent = time.time() - self.heard < SILENT_AFTER_SECONDS
        return self.ended is None and recent and not known_dead(self.process)

    def overlaps(self, other: AttemptRecord) -> bool:
        """Whether the later of the two takes the other's place."""
        is_another_lane = self.team == other.team and self.lane != other.lane and self.lane[1] == other.lane[1]
        return not (is_another_lane or self.is_teammate_of(other))

    def is_teammate_of(self, other: AttemptRecord) -> bool:
        return self.team is not None and self.team == other.team and self.worker != other.worker


class Ledger:
    """Each second from an attempt's launch to the next one's is counted once, unless the job was paused in it.

    Several lanes each count their own seconds. `steps_lost` is the status's, and `step` the job's committed steps.
    """

    def __init__(
        self, attempts: Sequence[AttemptRecord], steps_lost: Callable[[AttemptRecord], int], step: int
    ) -> None:
        self.seconds = dict.fromkeys(("useful", "redone", "saving", "starting", "waiting"), 0.0)
        self.seconds_per_step: float | None = None
        """Of the newest attempt that has made steps, with its saves, and with all its lanes at work."""
        self._step_seconds = 0.0
        for index, attempt in enumerate(attempts):
            successor = next((later for later in attempts[index + 1 :] if attempt.overlaps(later)), None)
            kept = (successor.resumed_from if successor else step) - attempt.resumed_from
            unrecorded = kept - attempt.steps_computed if attempt.ended in (None, "killed") else 0
            self._add(attempt, successor, steps_lost(attempt), unrecorded if attempt.lane[1] == 1 else 0)

    @property
    def goodput(self) -> float | None:
        total = sum(self.seconds.values())
        return self.seconds["useful"] / total if total else None

    def _add(self, attempt: AttemptRecord, successor: AttemptRecord | None, lost: int, unrecorded: int) -> None:
        """`unrecorded` steps were committed after the attempt's last heartbeat."""
        launched, next_launch = _launch_of(attempt), _launch_of(successor) if successor else math.inf
        # An attempt of release 0.1 has only `started` and `heard`.
        first = attempt.stepping_from or (attempt.started if attempt.steps_computed else attempt.heard)
        last = attempt.stepped or (first if attempt.launched else attempt.heard)
        end = last if attempt.ended == "stalled" and attempt.stepping_from else attempt.heard
        is_tidy = attempt.ended in _WITH_ITS_WORK_SAVED
        last = end if is_tidy else last
        end, first, last = (max(launched, min(moment, next_launch)) for moment in (end, first, last))
        saving = min(attempt.saving_seconds + attempt.flushing_seconds, end - first)
        stepping = max(0.0, last - first - saving)
        unfinished = end - first - saving - stepping
        if attempt.steps_computed:
            self._step_seconds = stepping / attempt.steps_computed
            self.seconds_per_step = (stepping + attempt.saving_seconds) / attempt.steps_computed / attempt.lane[1]
        gap = next_launch - end if successor and attempt.outcome not in _ON_PURPOSE else 0.0
        late = min(max(0, unrecorded) * self._step_seconds, gap)
        self.seconds["starting"] += first - launched
        self.seconds["saving"] += saving
        self.seconds["useful"] += stepping - lost * self._step_seconds + late
        self.seconds["redone"] += lost * self._step_seconds + (0.0 if attempt.running else unfinished)
        self.seconds["waiting"] += gap - late


def _launch_of(attempt: AttemptRecord) -> float:
    return attempt.launched or attempt.started
