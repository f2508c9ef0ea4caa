"""What defines a command job: its words, and the files that they name."""

from __future__ import annotations

import difflib
import itertools
import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stepsafe.storage.errors import JobChanged, some, some_lines
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.job import Identity, Job
from stepsafe.storage.status import committed_steps, read_attempts
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks.specs.command import CommandJob

logger = logging.getLogger(__name__)

KIND = "command"
HOW_TO_ALLOW = "add `--set allow_inexact=true`"

_CONFIGURATIONS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".args")
_OUTPUT_OPTIONS = re.compile("out|log|save|result|metric|history|report")
_LARGEST_HASHED = 16 << 20
_WRITTEN = "written-files"


def check(job: Job, spec: CommandJob) -> Identity | None:
    """The stored identity, if the command goes on from it. None if the job is new, or has nothing to lose."""
    stored = job.identity()
    if stored is None or stored.kind != KIND or "command" not in stored.definition:
        return job.check(KIND, spec.definition())
    old, new = spec.defining_words(stored.definition["command"]), spec.defining_words(spec.command)
    attempts = read_attempts(Job(job.url))
    # The usual next move after a failure in the first steps is to mend the program or its arguments.
    has_failed = bool(attempts) and attempts[-1].ended == "failed" and not committed_steps(job)
    if has_failed and (
        old != new or not any(attempt.steps_computed or attempt.ended == "killed" for attempt in attempts)
    ):
        return None
    if old == new:
        return stored
    raise JobChanged(
        f"{job.url} was started with another command, and is untouched:{some_lines(list(_differences(old, new)))}\n"
        f"Undo the change, give the job a new name, or remove the old one with `stepsafe rm {shlex.quote(job.url)}`. "
        "If the option has no bearing on the result, add `--set free_options=NAME`."
    )


def identify(job: Job, spec: CommandJob) -> Identity:
    stored = check(job, spec)
    if stored is None and (failed := job.identity()) is not None and failed.kind == KIND:
        job.discard(failed)
    return job.identify(KIND, stored.definition if stored else spec.definition())


def _differences(old: list[str], new: list[str]) -> Iterator[str]:
    for change, old_from, old_to, new_from, new_to in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if change != "equal":
            # A changed value is shown with its option.
            option = [word for word in old[:old_from][-1:] if word.startswith("-") and change == "replace"]
            was, now = shlex.join(option + old[old_from:old_to]), shlex.join(option + new[new_from:new_to])
            yield f"command: was {was[:200] or 'without it'}, now {now[:200] or 'without it'}"


class NamedFiles:
    """The files that the command's words name as it starts, apart from those that the program itself writes."""

    def __init__(self, job: Job, spec: CommandJob) -> None:
        self._job = job
        self._written: list[str] = job.records.get_or_ignore(_WRITTEN) or []
        self._paths = {word: path for word, path in _named_files(spec) if word not in self._written}
        self._stamps = {word: _stamp(path) for word, path in self._paths.items()}
        self.hashes = {word: _hash(path) for word, path in self._paths.items()}
        self.changed_configurations = self._compare(spec) if self.hashes else []

    def notice_writes(self) -> None:
        """Call now and then while the program runs."""
        for word in [word for word, stamp in self._stamps.items() if _stamp(self._paths[word]) != stamp]:
            del self._stamps[word]
            if _hash(self._paths[word]) != self.hashes[word] and not word.endswith(".sh"):
                self._written.append(word)
                self._job.records.put(_WRITTEN, self._written)
                if word.endswith(_CONFIGURATIONS):
                    logger.warning("%s changed while the program ran. It is taken for the program's own output.", word)

    def _compare(self, spec: CommandJob) -> list[str]:
        """Other files that have changed get a warning. If they are data, the checks of the batches will notice."""
        stream = CheckpointStore(self._job).stream()
        earlier = stream.newest(lambda entry: stream.manifest(entry).metadata["program"]["files"]) or {}
        changed = [word for word, now in self.hashes.items() if earlier.get(word, now) != now]
        configurations = [word for word in changed if word.endswith(_CONFIGURATIONS)]
        if configurations and not spec.allow_inexact:
            raise JobChanged(
                f"{some(configurations)} has changed since {self._job.url} began, and the job is untouched. Undo the "
                f"change, or give the job a new name. To go on all the same, {HOW_TO_ALLOW}."
            )
        for word in set(changed) - set(configurations):
            logger.warning("%s has changed since the checkpoint. Going on with the new one.", word)
        return configurations


def _named_files(spec: CommandJob) -> Iterator[tuple[str, Path]]:
    """Python files are left out: the agent reports those, with all others that the program imports."""
    words = spec.defining_words(spec.command)
    for before, word in itertools.pairwise(words):
        option, _, value = word.rpartition("=")
        option = option or (before if before.startswith("-") else "")
        path = Path(spec.directory, value.removeprefix("@"))
        if os.path.isfile(path) and path.suffix != ".py" and not _OUTPUT_OPTIONS.search(option):
            yield value, path


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns, path.stat().st_size
    return None


def _hash(path: Path) -> str:
    with suppress(OSError):
        size = path.stat().st_size
        return digest(path.read_bytes()) if size <= _LARGEST_HASHED else f"{size} bytes"
    return "unreadable"
