"""Bundles keep a growing folder of small sealed documents to a few files, so that reading it takes few requests.

Eight files of one level become one bundle of the next, which holds their documents under their old names. It is written
before they are deleted, so a kill leaves copies and never a gap.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from stepsafe.storage.backends.files import Files
from stepsafe.storage.errors import CorruptCheckpoint
from stepsafe.storage.format.sealed import digest, read_sealed, seal

FILES_IN_A_BUNDLE = 8

_BUNDLE = re.compile(r"bundle-([0-9]{1,3})-[0-9a-f]{16}-to-(.+\.json)")
_LARGEST_TO_MERGE = 4 << 20
_READERS = 8
_MOST_LISTINGS = 10

Document = dict[str, Any]


def is_bundle(path: str) -> bool:
    return _BUNDLE.fullmatch(path.rpartition("/")[2]) is not None


def replaced_by(bundle: Document) -> list[str]:
    """The names of all the files that this bundle makes needless."""
    return [*(name for name, _ in bundle["documents"]), *bundle["bundles"]]


@dataclass
class Found:
    documents: list[tuple[str, Document]] = field(default_factory=list)
    """A name may come more than once. Its own file comes last."""
    sources: list[str] = field(default_factory=list)
    """The sound files that were read."""
    bundles: list[str] = field(default_factory=list)
    """The bundles that went into those."""
    damaged: dict[str, str] = field(default_factory=dict)
    has_gaps: bool = False
    """A file went between the listing and its reading, as when a live writer bundles it."""


class BundledFolder:
    """Its documents' names are padded numbers, so that they sort in the order in which they were written."""

    def __init__(self, files: Files, path: str) -> None:
        self._files, self._path = files, path

    def read(self, after: str = "") -> Found:
        """The documents whose names come after this one."""
        for _ in range(_MOST_LISTINGS):
            found = self._read(name for name in self._list() if _order(name) > _order(after))
            if not found.has_gaps:
                break
        found.documents = [each for each in found.documents if _order(each[0]) > _order(after)]
        return found

    def merge(self, is_settled: Callable[[str], bool]) -> None:
        """Bundle the settled documents, if there are enough. A damaged file is left as it is."""
        levels: dict[int, dict[str, int]] = defaultdict(dict)
        for name, size in self._list().items():
            if size <= _LARGEST_TO_MERGE and (is_bundle(name) or is_settled(name)):
                levels[_level(name)][name] = size
        level = 0
        while level <= max(levels, default=0):
            if len(levels.get(level, ())) >= FILES_IN_A_BUNDLE:
                for names in _groups(levels[level]):
                    levels[level + 1] |= self._bundle(names, level + 1)
            level += 1

    def _bundle(self, names: list[str], level: int) -> dict[str, int]:
        """Returns the new file's name and size, if it may be merged again."""
        found = self._read(names)
        if len(found.sources) < 2:
            return {}
        data = seal({"documents": found.documents, "bundles": [*found.bundles, *filter(is_bundle, found.sources)]})
        name = f"bundle-{level}-{digest(data)}-to-{max(map(_order, found.sources))[1]}"
        self._files.publish(f"{self._path}/{name}", data)
        self._files.delete_all(f"{self._path}/{source}" for source in found.sources)
        return {name: len(data)} if len(data) <= _LARGEST_TO_MERGE else {}

    def _list(self) -> dict[str, int]:
        listed = self._files.list(self._path).items()
        return {name: size for name, size in listed if name.endswith(".json") and not name.startswith(".")}

    def _read(self, names: Iterable[str]) -> Found:
        found, ordered = Found(), sorted(names, key=lambda name: (not is_bundle(name), _order(name)))
        with ThreadPoolExecutor(_READERS) as readers:
            for name, document in zip(ordered, readers.map(self._document, ordered), strict=True):
                if document is None:
                    found.has_gaps = True
                elif isinstance(document, str):
                    found.damaged[name] = document
                else:
                    found.sources.append(name)
                    found.documents += map(tuple, document["documents"]) if is_bundle(name) else [(name, document)]
                    found.bundles += document["bundles"] if is_bundle(name) else []
        return found

    def _document(self, name: str) -> Document | str | None:
        """The document, or what is wrong with it. None if it has gone."""
        path = f"{self._path}/{name}"
        try:
            document = read_sealed(self._files, path)
        except FileNotFoundError:
            return None
        except CorruptCheckpoint as error:
            return str(error)
        if is_bundle(name) and not _is_well_formed(document):
            return f"{self._files.locate(path)} is malformed"
        return document


def _is_well_formed(bundle: Document) -> bool:
    documents = bundle.get("documents")
    if not (isinstance(documents, list) and isinstance(bundle.get("bundles"), list)):
        return False
    return all(isinstance(each, list) and list(map(type, each)) == [str, dict] for each in documents)


def _level(name: str) -> int:
    return int(match[1]) if (match := _BUNDLE.fullmatch(name)) else 0


def _order(name: str) -> tuple[int, str]:
    """A bundle stands where its last document does."""
    name = match[2] if (match := _BUNDLE.fullmatch(name)) else name
    return len(name), name


def _groups(sizes: dict[str, int]) -> list[list[str]]:
    """One group, unless the files are too large for one bundle, as those of a long job of release 0.1 may be."""
    groups: list[list[str]] = [[]]
    total = 0
    for name in sorted(sizes, key=_order):
        if total > 4 * _LARGEST_TO_MERGE:
            groups, total = [*groups, []], 0
        groups[-1].append(name)
        total += sizes[name]
    return groups
