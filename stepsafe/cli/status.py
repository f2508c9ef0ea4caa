"""`status`: where a job stands, once or as it goes on."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from rich.console import Group, RenderableType
from rich.live import Live

from stepsafe.cli import output
from stepsafe.cli.options import JsonFlag
from stepsafe.storage.errors import BadInput, StoreUnavailable, in_words
from stepsafe.storage.job import Job
from stepsafe.storage.status import JobStatus, job_status
from stepsafe.storage.watch import Curve, Look, Watch

_MOST_ATTEMPTS, _MOST_ATTEMPTS_WATCHED = 40, 5
_LOOK_SECONDS = 2
_RESTART_SECONDS = 180
"""Longer than any recovery window, so a job that is silent for this long is not coming back by itself."""
_BARS, _CURVE_WIDTH = "▁▂▃▄▅▆▇█", 50


def status(job: str, /, *, watch: bool = False, as_json: JsonFlag = False) -> None:
    """Show a job's progress and its attempts.

    Example: `stepsafe status runs/cifar --watch`

    Args:
        job: The job's URL, STORE/NAME.
        watch: Keep it current, with the loss curve and the newest samples, until the job ends or Ctrl-C.
    """
    if watch and as_json:
        raise BadInput("--watch draws for a person, and --json prints once. Leave one of them out.")
    if watch:
        _watch(job)
    elif as_json:
        output.show_json(job_status(Job(job)).to_json())
    else:
        found = job_status(Job(job))
        for line in _summary(found):
            output.stdout.print(line, soft_wrap=True)
        if found.attempts:
            output.show()
            output.show_table(*_attempts(found, _MOST_ATTEMPTS))
        if found.attempts and found.attempts[-1].error:
            output.show(f"\n{found.attempts[-1].error}", style="red")


def _watch(url: str) -> None:
    """In a pipe, it prints a line for each change, and the whole at the end."""
    watch, told, heard = Watch(url), "", time.monotonic()
    look = watch.look()
    with suppress(KeyboardInterrupt), Live(_screen(look), console=output.stdout, auto_refresh=False) as live:
        while _may_go_on(look.status) and time.monotonic() < heard + _RESTART_SECONDS:
            if not output.stdout.is_terminal and told != (told := _headline(look.status)):
                output.show(told)
            time.sleep(_LOOK_SECONDS)
            with suppress(StoreUnavailable):
                look = watch.look()
            heard = time.monotonic() if look.status.state == "running" else heard
            live.update(_screen(look), refresh=True)


def _may_go_on(found: JobStatus) -> bool:
    """A job that failed may be retried in a moment, and one that got a signal may be restarted."""
    return found.state != "finished" and not (
        found.attempts and found.attempts[-1].outcome == "paused" and found.state == "paused"
    )


def _screen(look: Look) -> RenderableType:
    found = look.status
    lines: list[RenderableType] = [*_summary(found)]
    if look.curve and len(look.curve.points) > 1:
        lines.append(output.plain(_sparkline(look.curve)))
    lines += [output.plain(f"newest: {found.url}/{path}") for path in look.samples]
    if found.attempts:
        lines += ["", output.table(*_attempts(found, _MOST_ATTEMPTS_WATCHED))]
    if found.attempts and found.attempts[-1].error:
        lines.append(output.plain(found.attempts[-1].error, "red"))
    return Group(*lines)


def _headline(found: JobStatus) -> str:
    total = "" if found.total_steps is None else f" of {found.total_steps}"
    return f"{found.url} ({found.kind}): {found.state}, step {found.step}{total}"


def _summary(found: JobStatus) -> Iterator[RenderableType]:
    yield output.plain(_headline(found), "bold")
    yield from (output.plain(note, "yellow") for note in found.inexact)
    if found.metrics:
        yield output.plain(output.metrics_line(found.metrics))
    if found.outputs:
        yield output.plain(f"outputs: {len(found.outputs)} in {found.url}/outputs")
    if not found.attempts:
        return
    lost, saving = sum(map(found.steps_lost, found.attempts)), sum(each.saving_seconds for each in found.attempts)
    yield f"preemptions: {found.preemptions}, steps lost: {lost}, time spent saving: {saving:.2f} s"
    if (ledger := found.ledger).goodput is not None:
        spent = ", ".join(f"{name} {in_words(seconds)}" for name, seconds in ledger.seconds.items())
        yield f"goodput: {ledger.goodput:.0%} ({spent})"
    if found.seconds_left:
        yield f"time left: about {in_words(found.seconds_left)}"


def _attempts(found: JobStatus, most: int) -> tuple[list[str], list[list[object]]]:
    rows = [
        [
            each["number"],
            each["started"],
            each["host"],
            each["resumed_from"],
            f"{each['seconds']:.0f} s",
            each["ended"] or "-",
        ]
        for each in found.to_json()["attempts"][-most:]
    ]
    return ["attempt", "started", "host", "from step", "ran", "ended"], rows


def _sparkline(curve: Curve) -> str:
    values = [value for _, value in curve.points]
    width = min(_CURVE_WIDTH, len(values))
    edges = [column * len(values) // width for column in range(width + 1)]
    means = [sum(values[start:end]) / (end - start) for start, end in pairwise(edges)]
    low, high = min(means), max(means)
    bars = (_BARS[round((mean - low) / (high - low or 1) * (len(_BARS) - 1))] for mean in means)
    return f"{curve.metric}: {means[0]:.4g} {''.join(bars)} {means[-1]:.4g}"
