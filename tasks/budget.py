"""A budget belongs to one run. Its start is kept in the store, so a restart goes on with what is left."""

from __future__ import annotations

import datetime
import time

from stepsafe.storage.job import Job
from stepsafe.storage.status import committed_steps
from stepsafe.tasks.specs.base import BudgetSpec
from stepsafe.tasks.specs.values import time_zone
from stepsafe.tasks.stopping import Limits


def limits_for(job: Job, budget: BudgetSpec, run_id: str) -> Limits:
    """What is left of the budget now. The job must exist; call this again for each try."""
    if budget == BudgetSpec():
        return Limits()
    name = f"budgets/{run_id}"
    steps = committed_steps(job)
    if (start := job.records.get(name)) is None:
        job.records.create(name, {"time": time.time(), "step": steps})
        start = job.records.get(name)
    deadlines = []
    if budget.max_time is not None:
        deadlines.append(start["time"] + budget.max_time)
    if budget.stop_at is not None:
        deadlines.append(next_time_of_day(budget.stop_at, after=start["time"]))
    steps_left = None if budget.max_steps is None else max(0, start["step"] + budget.max_steps - steps)
    return Limits(steps_left, min(deadlines, default=None))


def next_time_of_day(stop_at: str, after: float) -> float:
    """The first moment later than `after` at which the clock shows this time: in its zone, else in this machine's."""
    clock, _, zone = stop_at.partition(" ")
    start = datetime.datetime.fromtimestamp(after, time_zone(zone) if zone else None)
    today = datetime.datetime.combine(start.date(), datetime.time.fromisoformat(clock), start.tzinfo)
    return (today if today.timestamp() > after else today + datetime.timedelta(days=1)).timestamp()
