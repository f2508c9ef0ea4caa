"""The commands that look after a stored job: verify, gc, pin and rm. None of them claims it."""

from __future__ import annotations

import sys
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter
from rich.filesize import decimal

from stepsafe.cli import output
from stepsafe.cli.options import JsonFlag
from stepsafe.storage import collector
from stepsafe.storage.address import select_checkpoint
from stepsafe.storage.collector import collect_garbage
from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job
from stepsafe.storage.removal import ensure_removable, remove_job
from stepsafe.storage.stream import MAIN
from stepsafe.storage.verification import verify_job
from stepsafe.tasks.kinds import collect_kind, verify_kind


def verify(job: str, /, *, repair: bool = False, as_json: JsonFlag = False) -> int:
    """Recheck a job's checkpoints, metrics, records and outputs. Exits 1 if any is damaged or missing.

    Example: `stepsafe verify runs/cifar`

    Args:
        job: The job's URL, STORE/NAME.
        repair: Make again what can be made again, such as samples, metrics.jsonl and job.json.
    """
    target = Job(job)
    report = verify_job(target, repair)
    if target.bound is not None:  # otherwise job.json is damaged, and nothing else can be reached
        verify_kind(target, report, repair)
    if as_json:
        output.show_json({"ok": report.ok, **asdict(report)})
        return 0 if report.ok else 1
    for problem in report.damaged:
        output.show(f"damaged: {problem}", style="red")
    for path in report.wrong_views:
        output.show(f"missing or changed: {path} (--repair makes it again)", style="yellow")
    for path in report.repaired:
        output.show(f"made again: {path}")
    for path in report.removed:
        output.show(f"removed, because it was damaged: {path}")
    output.show(f"{report.checkpoints} checkpoints verify ({report.files} files, {decimal(report.bytes)}).")
    return 0 if report.ok else 1


def gc(job: str, /, *, dry_run: bool = False, as_json: JsonFlag = False) -> None:
    """Remove expired checkpoints and what killed attempts left. Safe while the job runs.

    Example: `stepsafe gc runs/digits --dry-run`

    Args:
        job: The job's URL, STORE/NAME.
        dry_run: Remove nothing; say what would go, and why each checkpoint stays.
    """
    collection = collect_garbage(target := Job(job), dry_run)
    collect_kind(target, collection, dry_run)
    if as_json:
        output.show_json({"dry_run": dry_run, **asdict(collection)})
        return
    verdicts = [(each, "keep") for each in collection.kept] + [(each, "remove") for each in collection.removed]
    output.show_table(
        ["step", "", "because"],
        [
            [each.step if each.stream == MAIN else f"{each.stream} {each.step}", action, each.reason]
            for each, action in sorted(verdicts, key=lambda pair: (pair[0].stream, pair[0].manifest))
        ],
    )
    done = "Would remove" if dry_run else "Removed"
    output.show(f"{done} {len(collection.removed)} checkpoints and {len(collection.files)} files.")


def pin(checkpoint: str, /, *, remove: bool = False, batch: int | None = None, as_json: JsonFlag = False) -> None:
    """Exempt a checkpoint from retention.

    Example: `stepsafe pin runs/digits@400`

    Args:
        checkpoint: JOB@STEP, or JOB for the newest.
        remove: Take away every pin of this checkpoint instead.
        batch: Which batch of a generation job, from 0.
    """
    checkpoints, entry = select_checkpoint(checkpoint, batch)
    if remove:
        collector.unpin(checkpoints.stream(), entry)
    else:
        collector.pin(checkpoints.stream(), entry)
    if as_json:
        output.show_json({"url": checkpoints.url, "step": entry.step, "pinned": not remove})
    else:
        output.show(f"Step {entry.step} of {checkpoints.url} is {'no longer ' * remove}pinned.")


def rm(job: str, /, *, yes: Annotated[bool, Parameter(alias="-y")] = False, as_json: JsonFlag = False) -> int:
    """Delete a job with its checkpoints and outputs, after asking.

    Example: `stepsafe rm runs/cifar`

    Args:
        job: The job's URL, STORE/NAME.
        yes: Do not ask.
    """
    target = Job(job)
    ensure_removable(target)
    if not yes and not _confirmed(f"Delete {target.url}, with its checkpoints and outputs? [y/N]"):
        output.tell("Nothing was removed.")
        return 1
    left = remove_job(target)
    if as_json:
        output.show_json({"removed": target.url, "left": left})
    else:
        output.show(f"Removed {target.url}." + (f" Left what is not the job's: {', '.join(left)}" if left else ""))
    return 0


def _confirmed(question: str) -> bool:
    output.tell(question)
    if not (answer := sys.stdin.readline()):
        raise BadInput("Nobody answered, so nothing was removed. Pass --yes to remove without asking.")
    return answer.strip().lower() in ("y", "yes")
