"""Which manifests make up a stream's history, worked out from their names alone."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

_NUMBER = "([0-9]{1,19})"
_POSITION = re.compile(f"{_NUMBER}-{_NUMBER}")
_MANIFEST = re.compile(rf"{_NUMBER}-{_NUMBER}-step-{_NUMBER}(-final)?\.json")
_MARKER = re.compile(f"{_NUMBER}-from-{_NUMBER}-{_NUMBER}")


class Position(NamedTuple):
    """The order of commits. Step numbers play no part in it."""

    claim_number: int
    sequence: int

    @property
    def name(self) -> str:
        return f"{self.claim_number:06d}-{self.sequence:08d}"


START = Position(0, 0)


class CheckpointId(NamedTuple):
    """A checkpoint, as its manifest's name describes it."""

    claim_number: int
    sequence: int
    step: int
    final: bool = False

    @property
    def attempt(self) -> int:
        """The name that release 0.1 gave to `claim_number`."""
        return self.claim_number

    @property
    def position(self) -> Position:
        return Position(self.claim_number, self.sequence)

    @property
    def name(self) -> str:
        return f"{self.position.name}-step-{self.step}{'-final' if self.final else ''}.json"


def position_of(name: str) -> Position | None:
    """The commit that a data file, metrics segment or pin is named after."""
    match = _POSITION.match(name)
    return Position(int(match[1]), int(match[2])) if match else None


def marker_name(claim_number: int, parent: Position) -> str:
    return f"{claim_number:06d}-from-{parent.name}"


@dataclass(frozen=True)
class Listing:
    """One look at a manifests folder: every manifest in commit order, and what each claim went on from."""

    entries: list[CheckpointId]
    parents: dict[int, Position]

    @staticmethod
    def parse(names: Iterable[str]) -> Listing:
        entries, parents = [], {}
        for name in names:
            if match := _MANIFEST.fullmatch(name):
                entries.append(CheckpointId(int(match[1]), int(match[2]), int(match[3]), bool(match[4])))
            elif (match := _MARKER.fullmatch(name)) and int(match[2]) < int(match[1]):
                parents[int(match[1])] = Position(int(match[2]), int(match[3]))
        return Listing(sorted(entries), parents)

    @property
    def newest(self) -> Position:
        return self.entries[-1].position if self.entries else START

    @property
    def claim_numbers(self) -> set[int]:
        """The claims that have left a manifest or a marker."""
        return {entry.claim_number for entry in self.entries} | set(self.parents)

    def line(self, head: Position) -> dict[int, int]:
        """For each claim on the way to `head`, the last of its sequence numbers that counts."""
        last_sequences = {}
        known = sorted(self.claim_numbers)
        while head.claim_number > 0:
            last_sequences[head.claim_number] = head.sequence
            # If a marker was deleted, assume that its claim went on from the one before. `verify` reports it.
            head = self.parents.get(head.claim_number) or Position(
                max((claim_number for claim_number in known if claim_number < head.claim_number), default=0),
                sys.maxsize,
            )
        return last_sequences

    def history(self, head: Position | None = None) -> list[CheckpointId]:
        """The checkpoints that lead to `head`, by default the highest, oldest first."""
        if not self.entries:
            return []
        line = self.line(head or self.entries[-1].position)
        return [entry for entry in self.entries if entry.sequence <= line.get(entry.claim_number, -1)]
