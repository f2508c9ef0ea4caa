"""Rechecking every hash of a job, and making wrong views again."""

from __future__ import annotations

from dataclasses import dataclass, field

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.manifest import Manifest
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.job import Job
from stepsafe.storage.stream import Stream, check_log


@dataclass
class Verification:
    checkpoints: int = 0
    files: int = 0
    bytes: int = 0
    damaged: list[str] = field(default_factory=list)
    wrong_views: list[str] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.damaged or self.wrong_views)


def verify_job(job: Job, repair: bool = False) -> Verification:
    report = Verification()
    for name in job.streams():
        _verify_stream(Stream(job, job.require(), name), report, repair)
    return report


def _verify_stream(stream: Stream, report: Verification, repair: bool) -> None:
    history = stream.listing().history()
    if not history:
        try:
            stream.newest(stream.manifest)
        except CorruptCheckpoint as error:
            report.damaged.append(str(error))
        return
    sound_files: set[str] = set()
    sources: dict[str, tuple[CheckpointId, str]] = {}
    for entry in history:
        manifest, problems = _verify_checkpoint(stream, entry, sound_files, report)
        # A checkpoint that a live writer has collected meanwhile is not damaged.
        if problems and entry in stream.listing().entries:
            report.damaged += [f"step {entry.step}: {problem}" for problem in problems]
        elif manifest is not None and not problems:
            report.checkpoints += 1
            sources.update({path: (entry, xxh3) for path, xxh3 in manifest.views.items()})
    report.damaged += [f"metrics: {problem}" for problem in check_log(stream, history[-1])[1]]

    wrong = {path: entry for path, (entry, xxh3) in sources.items() if _hash_of(stream, path) != xxh3}
    report.files += len(sources)
    for path, entry in wrong.items():
        if repair:
            stream.publish_views(stream.manifest(entry).contents, [path])
        (report.repaired if repair else report.wrong_views).append(path)


def _verify_checkpoint(
    stream: Stream, entry: CheckpointId, sound_files: set[str], report: Verification
) -> tuple[Manifest | None, list[str]]:
    try:
        manifest = stream.manifest(entry)
    except CorruptCheckpoint as error:
        return None, [str(error)]
    problems = []
    for name, expected in manifest.contents.files.items():
        if name not in sound_files:
            try:
                stream.data_file(name, expected)
            except CorruptCheckpoint as error:
                problems.append(str(error))
            else:
                sound_files.add(name)
                report.files += 1
                report.bytes += expected.size
    return manifest, problems


def _hash_of(stream: Stream, path: str) -> str | None:
    try:
        return digest(stream.files.read(path))
    except FileNotFoundError:
        return None
