"""Drilling a command. The reference is the program run bare, and each run has a fresh copy of the working folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from stepsafe.storage.errors import BadInput, JobFailed
from stepsafe.storage.format.sealed import digest
from stepsafe.tasks.agent.wire import LAST_STEP, TRACE
from stepsafe.tasks.programs.job import check_command
from stepsafe.tasks.programs.program import Program, environment_of
from stepsafe.tasks.specs.command import CommandJob

MOST_COPIED_BYTES = 1 << 30
MOST_ENTRIES = 2000
"""A folder with more is taken for data, and is linked."""

_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npy", ".npz")
_LARGEST_COPIED = 64 << 20
_STDERR = 2


class Workspace:
    """Where a drill runs a command. The path is the same each time, since programs write it into their files."""

    def __init__(self, spec: CommandJob, scratch: Path) -> None:
        check_command(spec)
        self._source, self._folder, self._scratch = Path(spec.directory), scratch / "work", scratch
        inside = f"{spec.directory}{os.sep}"
        words = [spec.command[0], *(word.replace(inside, f"{self._folder}{os.sep}") for word in spec.command[1:])]
        self._spec = spec.model_copy(update={"command": words, "directory": str(self._folder)})
        paths = (Path(word.rpartition("=")[2]) for word in words[1:] if word.rpartition("=")[2].startswith(os.sep))
        # What the command names, and is not there yet, must be its output.
        self._outside = [path for path in paths if not path.is_relative_to(self._folder) and not os.path.lexists(path)]

    def fresh(self, label: str) -> CommandJob:
        """The job, in a folder as the user's is now. Each optimizer step adds a line to the trace of this label."""
        self.clear()
        self._room = MOST_COPIED_BYTES
        self._copy(self._source, self._folder)
        self._before = set(self._weight_files().items())
        environment = self._spec.environment | {TRACE: str(self._scratch / f"{label}.weights")}
        return self._spec.model_copy(update={"environment": environment})

    def clear(self) -> None:
        for path in (self._folder, *self._outside):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _copy(self, source: Path, target: Path) -> None:
        target.mkdir()
        for entry in source.iterdir():
            if entry == self._scratch:
                continue
            if entry.is_file() and (size := entry.stat().st_size) <= min(_LARGEST_COPIED, self._room):
                self._room -= size
                shutil.copy2(entry, target)
            elif entry.is_dir() and not entry.is_symlink() and not _is_only_read(entry):
                self._copy(entry, target / entry.name)
            else:
                (target / entry.name).symlink_to(entry)

    def _weight_files(self) -> dict[str, str]:
        found = (path for root in (self._folder, *self._outside) for path in _files(root) if path.suffix in _WEIGHTS)
        return {str(path).removeprefix(f"{self._folder}{os.sep}"): digest(path.read_bytes()) for path in found}

    def result(self, label: str) -> Result:
        trace = self._scratch / f"{label}.weights"
        written = dict(set(self._weight_files().items()) - self._before)
        return Result(trace.read_text().split() if trace.exists() else [], written)

    def run_bare(self, label: str, steps: int | None) -> Result:
        spec = self.fresh(label)
        with Program(spec, environment_of(spec, {LAST_STEP: str(steps)}), _STDERR) as program:
            status = program.wait()
        result = self.result(label)
        if status and len(result.weights) != steps:
            raise JobFailed(f"The program fails by itself, with status {status}. Its own output says why.")
        if not result.weights:
            raise BadInput("The command made no step of a torch optimizer, so stepsafe would protect nothing.")
        return result


def _is_only_read(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return folder.name.startswith(".") or is_environment or len(os.listdir(folder)) > MOST_ENTRIES


def _files(root: Path) -> Iterator[Path]:
    paths = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    return (path for path in (root, *paths) if path.is_file() and not path.is_symlink())


class Result:
    """A checksum of the weights after each step, and the files of weights that the program wrote."""

    def __init__(self, weights: list[str], files: dict[str, str]) -> None:
        self.weights, self.files = weights, files

    def first_step_unlike(self, bare: Result) -> int | None:
        """The last step after which the weights were still the bare run's, plus one. Lost steps are here twice."""
        steps, reached = {checksum: step for step, checksum in enumerate(bare.weights, 1)}, 0
        for checksum in self.weights:
            if checksum not in steps:
                return reached + 1
            reached = steps[checksum]
        return None if bare.weights[-1] in self.weights else reached + 1

    def files_unlike(self, bare: Result) -> list[str]:
        return sorted(name for name in {*self.files, *bare.files} if self.files.get(name) != bare.files.get(name))
