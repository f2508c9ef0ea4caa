"""`drill`."""

from __future__ import annotations

from pathlib import Path

from stepsafe.cli.options import JsonFlag, Overrides
from stepsafe.cli.output import show, show_json
from stepsafe.tasks.stopping import stopping_on_sigterm


def drill(
    file: Path,
    /,
    *,
    kills: int = 5,
    seed: int = 0,
    steps: int | None = None,
    store: str | None = None,
    overrides: Overrides = (),
    as_json: JsonFlag = False,
) -> int:
    """Kill a scratch copy of a job at random instants, and compare it with an undisturbed one. Exits 1 if they differ.

    Example: `stepsafe drill examples/own-loop.yaml --steps 100`

    Args:
        file: The job file. The job's own store is not touched.
        kills: How many faults. Five make one of each kind.
        seed: Decides which fault strikes when.
        steps: Stop every run after this many steps, without changing the job's schedule.
        store: A folder or URL to hold the scratch jobs, in place of a temporary folder.
    """
    from stepsafe.tasks.drill import drill as flow

    with stopping_on_sigterm():
        report = flow.drill(file, kills=kills, seed=seed, steps=steps, store=store, overrides=overrides)
    if as_json:
        show_json(report.to_json())
    else:
        show(report)
    return 0 if report.identical else 1
