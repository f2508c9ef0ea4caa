"""One job in two stores: which of them is ahead, and mending the files of one from the other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from stepsafe.storage.backends.files import Bytes, is_temporary
from stepsafe.storage.committer import nonce_of
from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.bundles import is_bundle
from stepsafe.storage.format.history import Listing
from stepsafe.storage.format.manifest import DataFile
from stepsafe.storage.job import Identity, Job
from stepsafe.storage.stream import Stream
from stepsafe.storage.verification import check_file, problem_with


@dataclass(frozen=True)
class Side:
    """A stream's claims and manifests in one store. When comparing, look first at the side that may seem ahead."""

    stream: Stream
    listing: Listing
    claims: set[int]

    @staticmethod
    def of(job: Job, identity: Identity, name: str) -> Side:
        stream = Stream(job, identity, name)
        return Side(stream, stream.listing(), stream.claim_numbers())

    @property
    def highest_claim(self) -> int:
        return max(self.claims | self.listing.claim_numbers, default=0)

    def is_ahead_of(self, other: Side) -> bool:
        """Whether this side has a claim that fences the other's, or a newest checkpoint that the other never had."""
        if self.listing.newest > other.listing.newest:
            return True
        if self.highest_claim >= other.highest_claim and not self.agrees_on(self.highest_claim, other):
            return True
        return not self.agrees_on(self.listing.newest.claim_number, other)

    def has_work_missing_from(self, other: Side) -> bool:
        """Whether this side's newest checkpoint is off the line that leads to the other's."""
        number, sequence = self.listing.newest
        return sequence > other.listing.line(other.listing.newest).get(number, 0) or not self.agrees_on(number, other)

    def agrees_on(self, number: int, other: Side) -> bool:
        """Whether the other side has this very claim. Two stores can each give the same number to another writer."""
        if number == 0:
            return True
        if number not in other.claims | other.listing.claim_numbers:
            return False
        return len({self._nonce(number), other._nonce(number)} - {None}) < 2

    def _nonce(self, number: int) -> str | None:
        """None if the claim is lost or damaged, which is no sign of another writer."""
        files, path = self.stream.files, self.stream.claim_path(number)
        try:
            return nonce_of(files.read(path), files.locate(path))
        except (FileNotFoundError, CorruptCheckpoint):
            return None


def mend(source: Job, target: Job, publish: Callable[[str, Bytes], None]) -> None:
    """Read the target's state, and replace each damaged file of which the source has a sound copy.

    It adds no checkpoint and deletes nothing, so it is safe whichever store is ahead.
    """
    identity = source.require()
    folder = f"{identity.folder}/records"
    _mend_small_files(source, target, [f"{folder}/{name}" for name in target.files.walk(folder)], publish)
    for name in target.files.folders(f"{identity.folder}/streams"):
        theirs, ours = Side.of(target, identity, name), Side.of(source, identity, name)
        _mend_small_files(source, target, list(_written_under_common_claims(theirs, ours)), publish)
        for file_name, expected in _data_files(theirs, ours).items():
            try:
                theirs.stream.data_file(file_name, expected)
            except CorruptCheckpoint:
                with suppress(CorruptCheckpoint):
                    publish(f"{theirs.stream.data}/{file_name}", ours.stream.data_file(file_name, expected))


def _written_under_common_claims(theirs: Side, ours: Side) -> Iterator[str]:
    """The paths of claims, markers, manifests and metrics whose names mean the same on both sides."""
    stream = theirs.stream
    common = {number for number in theirs.claims | theirs.listing.claim_numbers if theirs.agrees_on(number, ours)}
    for folder in (stream.claims, stream.manifests, stream.metrics):
        for name in stream.files.list(folder):
            if is_bundle(name) or ((number := name.partition("-")[0]).isdecimal() and int(number) in common):
                yield f"{folder}/{name}"


def _mend_small_files(source: Job, target: Job, paths: list[str], publish: Callable[[str, Bytes], None]) -> None:
    for path in paths:
        if not is_temporary(path) and problem_with(target.files, path):
            with suppress(FileNotFoundError, CorruptCheckpoint):
                check_file(path, data := source.files.read(path), path)
                publish(path, data)


def _data_files(theirs: Side, ours: Side) -> dict[str, DataFile]:
    """The data files that their manifests name. Ours stands in for one that is damaged and not yet replaced."""
    files: dict[str, DataFile] = {}
    for entry in theirs.listing.entries:
        for side in (theirs, ours):
            with suppress(CorruptCheckpoint):
                if side is theirs or theirs.agrees_on(entry.claim_number, ours):
                    files |= side.stream.manifest(entry).contents.files
                break
    return files
