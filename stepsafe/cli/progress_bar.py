"""One bar for the whole job. In a log file, where nothing can be redrawn, a line now and then."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress

from stepsafe.cli.output import stderr, tell
from stepsafe.tasks.progress import Pace, Progress, listening

_LINE_SECONDS = 10


@contextmanager
def progress_bar(name: str) -> Iterator[None]:
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("steps, ETA"),
        rich.progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=300,
        disable=not stderr.is_terminal,
    )
    task = bar.add_task(name, total=None)
    pace, told = Pace(), time.monotonic()

    def advance(progress: Progress) -> None:
        nonlocal told
        if pace.newest is None:  # the steps of earlier runs say nothing about this one's speed
            bar.reset(task, total=progress.total, completed=progress.step)
            told = time.monotonic()
        pace.note(progress)
        bar.update(task, total=progress.total, completed=progress.step)
        if not stderr.is_terminal and time.monotonic() > told + _LINE_SECONDS:
            told = time.monotonic()
            tell(f"{name}: {pace.line()}")

    with bar, listening(advance):
        yield
