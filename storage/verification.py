"""Rechecking every file of a job, and making again those that can be made again."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from stepsafe.storage.backends.files import Files
from stepsafe.storage.committer import nonce_of
from stepsafe.storage.errors import CorruptCheckpoint, StoreError, StoreUnavailable
from stepsafe.storage.format.history import START, CheckpointId, Listing, marker_name, position_of
from stepsafe.storage.format.manifest import Manifest
from stepsafe.storage.format.sealed import LARGEST_DOCUMENT, digest, seal, unseal
from stepsafe.storage.job import JOB_FILE, RECEIPTS, Job
from stepsafe.storage.metric_log import read_log
from stepsafe.storage.status import SIDE_STREAM_SUFFIX, WITHDRAWN, done_batches
from stepsafe.storage.stream import Stream

_READERS = 8
# The records that a run can do without, or writes again. The others decide the result, and only a copy can mend them.
_DISPENSABLE = {
    "attempts",
    "budgets",
    "cleared",
    "damaged",
    "delivered",
    "device",
    "done",
    "failed",
    "goal",
    "layout",
    RECEIPTS,
    "scores",
    "scoring",
    "sheet",
    "slurm",
    "stop",
    "trackers",
    "views-complete",
    WITHDRAWN,
}


@dataclass
class Verification:
    checkpoints: int = 0
    files: int = 0
    bytes: int = 0
    damaged: list[str] = field(default_factory=list)
    wrong_views: list[str] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.damaged or self.wrong_views)

    def found(self, problem: str, path: str, mend: Callable[[], None], repair: bool) -> None:
        """Note damage that `mend` can undo, or undo it."""
        if repair:
            mend()
            self.repaired.append(path)
        else:
            self.damaged.append(f"{problem} (--repair makes it again)")


def verify_job(job: Job, repair: bool = False) -> Verification:
    report = Verification()
    if _verify_identity(job, report, repair):
        _verify_records(job, report, repair)
        # The stream of a batch that is done may be deleted, since its outputs do without it.
        needless = {*done_batches(job), *(job.records.get_or_ignore(WITHDRAWN) or ())}
        expected = (
            name for name in job.records.list(RECEIPTS) if name.removesuffix(SIDE_STREAM_SUFFIX) not in needless
        )
        for name in sorted({*job.streams(), *expected}):
            _verify_stream(Stream(job, job.require(), name), report, repair)
    return report


def check_file(path: str, data: bytes, where: str) -> None:
    """Raise CorruptCheckpoint if a claim, marker or sealed file is damaged. These need no manifest to be checked."""
    folder, _, name = path.rpartition("/")
    if folder.endswith("/attempts") and name.isdecimal():
        nonce_of(data, where)
    elif folder.endswith("/manifests") and "-from-" in name:
        if data != name.encode():
            raise CorruptCheckpoint(f"{where} does not hold its own name")
    else:
        unseal(data, where)


def problem_with(files: Files, path: str) -> str | None:
    """What `check_file` finds, or that the file is missing."""
    try:
        check_file(path, files.read(path, LARGEST_DOCUMENT + 1), files.locate(path))
    except FileNotFoundError:
        return f"{files.locate(path)} is missing"
    except CorruptCheckpoint as error:
        return str(error)
    return None


def _problems(files: Files, paths: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor(_READERS) as readers:
        found = zip(paths, readers.map(partial(problem_with, files), paths), strict=True)
        return {path: problem for path, problem in found if problem}


def _verify_identity(job: Job, report: Verification, repair: bool) -> bool:
    """Check job.json and its spare copy, of which each can mend the other. False if the rest cannot be reached."""
    files = job.files
    if problem := problem_with(files, JOB_FILE):
        # With neither job.json nor streams, a state folder is only what a killed first run left.
        folders = job.whole_state_folders() or (job.state_folders() if JOB_FILE in files.list() else [])
        spares = [f"{folder}/{JOB_FILE}" for folder in folders]
        if len(spares) == 1 and not problem_with(files, spares[0]):
            report.found(problem, JOB_FILE, lambda: files.publish(JOB_FILE, files.read(spares[0])), repair)
            if not repair:
                return False
    job.require_state(identity := job.require())
    if problem := problem_with(files, spare := f"{identity.folder}/{JOB_FILE}"):
        report.found(problem, spare, partial(job.keep_copy, identity), repair)
    report.files += 2
    return True


def _verify_records(job: Job, report: Verification, repair: bool) -> None:
    folder = f"{job.require().folder}/records/"
    paths = [folder + name for name in job.files.walk(folder[:-1]) if name.endswith(".json") and "/." not in f"/{name}"]
    report.files += len(paths)
    for path, problem in _problems(job.files, paths).items():
        if path.removeprefix(folder).removesuffix(".json").partition("/")[0] not in _DISPENSABLE:
            report.damaged.append(problem)
        elif repair:
            job.files.delete(path)
            report.removed.append(path)
        else:
            report.damaged.append(f"{problem} (the job can do without it, so --repair removes it)")


def _verify_claims_and_markers(stream: Stream, listing: Listing, report: Verification, repair: bool) -> None:
    files = stream.files
    claims = map(stream.claim_path, sorted(listing.claim_numbers | stream.claim_numbers()))
    sound = dict.fromkeys(claims, seal({"nonce": None}))
    parents = dict(listing.parents)
    for number in sorted(listing.claim_numbers - set(parents) - {1}):  # the first can only go on from nothing
        # A claim's first manifest names the same parent as its marker.
        for first in (entry for entry in listing.entries if entry.position == (number, 1)):
            with suppress(CorruptCheckpoint):
                parents[number] = position_of(stream.manifest(first).parent or "") or START
        if number not in parents:
            report.damaged.append(f"{files.locate(stream.manifests)}/{number:06d}-from-* is missing")
    for name in map(marker_name, parents, parents.values()):
        sound[f"{stream.manifests}/{name}"] = name.encode()
    report.files += len(sound)
    for path, problem in _problems(files, list(sound)).items():
        report.found(problem, path, partial(files.publish, path, sound[path]), repair)


def _verify_stream(stream: Stream, report: Verification, repair: bool) -> None:
    _verify_claims_and_markers(stream, stream.listing(), report, repair)
    listing = stream.listing()
    if not (history := listing.history()):
        try:
            stream.newest(stream.manifest)
        except CorruptCheckpoint as error:
            report.damaged.append(str(error))
        return
    if lost := stream.missing_manifest(listing):
        report.damaged.append(f"the newest checkpoint is lost: {stream.files.locate(lost)} is missing")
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
    report.damaged += [f"metrics: {problem}" for problem in read_log(stream, history[-1]).problems]

    if stream.identity.kind == "generate":
        return  # its outputs are checked against its plan, which an edit may have changed since
    wrong = {path: entry for path, (entry, xxh3) in sources.items() if _hash_of(stream, path) != xxh3}
    report.files += len(sources)
    for path, entry in wrong.items():
        try:
            stream.files.check_path(path)
        except StoreError as error:
            report.damaged.append(f"step {entry.step}: {error}")
            continue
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
    except StoreUnavailable:
        raise
    except (FileNotFoundError, StoreError):
        return None
