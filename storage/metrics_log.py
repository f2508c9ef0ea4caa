"""Metric rows, in immutable segments that each name the one before. Retention never removes them."""

from __future__ import annotations

import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.history import Entry, Position, position_of
from stepsafe.storage.format.sealed import read_sealed, seal
from stepsafe.storage.stream import Stream

logger = logging.getLogger(__name__)
Row = dict[str, Any]
_READERS = 8


def write_segment(stream: Stream, position: Position, previous: str | None, rows: list[Row]) -> str:
    name = f"{position.name}.json"
    stream.files.publish(f"{stream.metrics}/{name}", seal({"previous": previous, "rows": rows}))
    return name


def segment_names(stream: Stream, head: Entry) -> list[str]:
    """The segments committed on the way to a checkpoint. One listing finds them, so they can be read side by side."""
    line = stream.listing().line(head.position)
    found = {position: name for name in stream.files.list(stream.metrics) if (position := position_of(name))}
    return [found[each] for each in sorted(found) if each.sequence <= line.get(each.attempt, -1)]


def read_log(stream: Stream, head: Entry) -> list[Row]:
    """Lost rows get a warning and no more: weights are worth more than the curve that led to them."""
    rows, problems = check_log(stream, head)
    for problem in problems:
        logger.warning(f"The metrics of {stream.label} have a gap: {problem}.")
    return rows


def check_log(stream: Stream, head: Entry) -> tuple[list[Row], list[str]]:
    problems: list[str] = []

    def read(name: str) -> dict[str, Any]:
        path = f"{stream.metrics}/{name}"
        try:
            segment = read_sealed(stream.files, path)
            if isinstance(segment.get("rows"), list) and isinstance(segment.get("previous"), str | None):
                return segment
            problems.append(f"{stream.files.locate(path)} is malformed")
        except (CorruptCheckpoint, FileNotFoundError) as error:
            problems.append(str(error))
        return {"rows": []}

    names = segment_names(stream, head)
    with ThreadPoolExecutor(_READERS) as readers:
        segments = list(readers.map(read, names))
    linked = {segment.get("previous") for segment in segments}
    try:
        linked.add(stream.manifest(head).log)
    except CorruptCheckpoint:
        logger.debug("The head's manifest is gone or damaged; that is reported where it is loaded.")
    missing = sorted(name for name in linked - set(names) if name is not None)
    problems.extend(f"{stream.files.locate(stream.metrics)}/{name} is missing" for name in missing)
    return list(itertools.chain.from_iterable(segment["rows"] for segment in segments)), problems
