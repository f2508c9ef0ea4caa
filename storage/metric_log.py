"""A stream's logged rows. Each commit that has any writes one segment, which names the segment before it."""

from __future__ import annotations

import bisect
import logging
from dataclasses import dataclass, field
from typing import Any

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.bundles import BundledFolder, Document, is_bundle
from stepsafe.storage.format.history import START, CheckpointId, Position, position_of
from stepsafe.storage.format.sealed import seal
from stepsafe.storage.stream import Stream

logger = logging.getLogger(__name__)

Row = dict[str, Any]


@dataclass
class Log:
    rows: list[Row] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """A sentence for each segment that is damaged or missing."""
    newest: str | None = None
    """The segment that ends it."""
    follows: str | None = None
    """The segment before its first. None if it is the whole log."""


def write_segment(stream: Stream, position: Position, previous: str | None, rows: list[Row]) -> str:
    name = f"{position.name}.json"
    stream.files.publish(f"{stream.metrics}/{name}", seal({"previous": previous, "rows": rows}))
    return name


def bundle_segments(stream: Stream, head: CheckpointId) -> None:
    BundledFolder(stream.files, stream.metrics).merge(lambda name: _order(name) <= head.position)


def read_rows(stream: Stream, head: CheckpointId) -> list[Row]:
    """The rows up to a checkpoint. Lost ones get only a warning, since training can go on without them."""
    log = read_log(stream, head)
    for problem in log.problems:
        logger.warning(f"The metrics of {stream.label} have a gap: {problem}.")
    return log.rows


def read_log(stream: Stream, head: CheckpointId, after: str | None = None) -> Log:
    """The log up to a checkpoint. Only the part after the segment `after`, if that one is still on its way."""
    line = stream.listing().line(head.position)

    def is_on_the_way(name: str) -> bool:
        return _order(name).sequence <= line.get(_order(name).claim_number, -1)

    if after is not None and not is_on_the_way(after):
        after = None
    found, folder = BundledFolder(stream.files, stream.metrics).read(after or ""), stream.files.locate(stream.metrics)
    damaged = {name: problem for name, problem in found.damaged.items() if is_bundle(name) or is_on_the_way(name)}
    segments = {name: segment for name, segment in found.documents if is_on_the_way(name)}
    damaged |= {name: f"{folder}/{name} is malformed" for name, each in segments.items() if not _is_well_formed(each)}
    segments |= {name: {"rows": []} for name in damaged if not is_bundle(name)}
    names = sorted(segments, key=_order)
    log = Log(problems=list(damaged.values()), newest=_newest_segment(stream, head, names), follows=after)
    stretches, expected = [], log.newest
    # Follow the links back from the head. Across a gap, go on from the next older segment.
    while expected is not None and _order(expected) > _order(after or ""):
        if expected not in segments:
            log.problems.append(f"{folder}/{expected} is missing")
        segment = segments.get(expected, {"rows": []})
        stretches.append(segment["rows"])
        older = names[index - 1] if (index := bisect.bisect_left(names, _order(expected), key=_order)) else None
        previous = segment.get("previous", older)
        expected = previous if previous is None or _order(previous) < _order(expected) else older
    log.rows = [row for rows in reversed(stretches) for row in rows]
    return log


def _is_well_formed(segment: Document) -> bool:
    return isinstance(segment.get("rows"), list) and isinstance(segment.get("previous"), str | None)


def _newest_segment(stream: Stream, head: CheckpointId, names: list[str]) -> str | None:
    try:
        return stream.manifest(head).log
    except CorruptCheckpoint:  # that is reported where the checkpoint is loaded
        return names[-1] if names else None


def _order(name: str) -> Position:
    return position_of(name) or START
