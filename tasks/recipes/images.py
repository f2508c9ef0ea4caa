"""A folder of images and their captions: on disk, on any fsspec URL, or zipped."""

from __future__ import annotations

import io
import json
import logging
import os
import posixpath
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import fsspec
from PIL import Image, ImageOps, UnidentifiedImageError

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import AttemptFailed, BadInput, StoreUnavailable, some
from stepsafe.storage.format.sealed import digest, json_digest
from stepsafe.storage.job import Job
from stepsafe.tasks.inputs.fetch import Source, cache_folder, source_at
from stepsafe.tasks.inputs.text import (
    LineProblem,
    Rows,
    as_western,
    decode,
    json_lines,
    read_table,
    warn_unless_unicode,
)
from stepsafe.tasks.media import upright_size
from stepsafe.tasks.specs.base import GOES_ON_AS_BEGUN
from stepsafe.tasks.specs.train import RecipeParameters, no_data_at

_THREADS = 8
_UNREADABLE = (FileNotFoundError, zipfile.BadZipFile, zlib.error, RuntimeError)  # the last: a zip with a password

logger = logging.getLogger(__name__)

FOLDER_RULES = {"folder_rules": 2}
"""Goes into a new job's resolved settings. A job without it was begun by release 0.1."""

_CAPTION_SUFFIXES = (".txt", ".caption", ".tags")
_TABLES = ("metadata.jsonl", "metadata.csv")
_EXAMPLE = '{"file_name": "a.jpg", "text": "..."}'
_FILE_COLUMNS = ("filename", "file", "image", "path", "imagepath")
_TEXT_COLUMNS = ("text", "caption", "prompt")

# Pillow cannot read the last three unaided. They are listed so that they are named rather than passed over.
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
    ".heif",
    ".jxl",
)
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class DataFolder:
    """Knows files by the hash of their bytes. Each is hashed, and if need be downloaded, once for each version."""

    def __init__(self, url: str) -> None:
        self.url = url.removeprefix("file://")
        cache = cache_folder("data")
        self._cache, self._index_name = open_files(cache), f"{digest(self.url.encode())}.json"
        self._hashes: dict[str, str] = {}
        self._fetched: dict[str, Source] = {}
        """Empty for a plain local folder, which is read in place."""
        if self.url.lower().endswith(".zip") or "://" in self.url:
            for name, file in _list_packed_or_remote(self.url, cache).items():
                self._fetched[name] = replace(file, downloads=cache / json_digest([self.url, name, file.version]))
            self._versions = {name: file.version for name, file in self._fetched.items()}
        else:
            self._versions = dict(_list_local(self.url))

    @property
    def names(self) -> list[str]:
        return sorted(self._versions)

    def locate(self, name: str) -> str:
        return f"{self.url}/{name}"

    def take(self, names: Iterable[str], check: Callable[[str, bytes], object] | None = None) -> dict[str, str]:
        """Makes these files readable, and returns their hashes. `check` sees each new version, and may raise."""
        index = self._read_index()
        names = list(names)
        stale = [name for name in names if not self._is_current(name, index.get(name))]

        def fetch(name: str) -> None:
            try:
                data = (self._fetched[name].local() if self._fetched else self.path(name)).read_bytes()
            except (OSError, StoreUnavailable) as error:
                if isinstance(error, StoreUnavailable) and not isinstance(error.__cause__, _UNREADABLE):
                    raise
                reason = error.__cause__ or error
                raise BadInput(f"Cannot read {self.locate(name)} ({reason}). Replace or remove it.") from None
            if check is not None:
                check(name, data)
            index[name] = [self._versions[name], digest(data)]

        try:
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(fetch, stale))
        finally:
            if stale:
                self._cache.publish(self._index_name, json.dumps(index).encode())
        hashes = {name: index[name][1] for name in names}
        self._hashes |= hashes
        return hashes

    def read(self, name: str) -> bytes:
        path = self.path(name)
        with suppress(FileNotFoundError):
            if digest(data := path.read_bytes()) == self._hashes[name]:
                return data
        if self._fetched:
            path.unlink(missing_ok=True)
        self._cache.delete(self._index_name)
        raise AttemptFailed(f"{path} was changed or removed during training. The next attempt reads the folder anew.")

    def path(self, name: str) -> Path:
        return self._fetched[name].target if self._fetched else Path(self.locate(name))

    def _read_index(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(self._cache.read(self._index_name)))
        except (FileNotFoundError, ValueError):
            return {}

    def _is_current(self, name: str, known: list[str] | None) -> bool:
        return known is not None and known[0] == self._versions[name] and self.path(name).exists()


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in name.split("/"))


def _list_local(folder: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yields each file's name and version. Follows links, except back up the tree."""
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        raise no_data_at(folder) from None
    except OSError as error:
        raise BadInput(f"Cannot list {folder}: {error.strerror}.") from None
    above = (*above, os.path.realpath(folder))
    for entry in (entry for entry in entries if not _is_hidden(entry.name)):
        if entry.is_dir() and os.path.realpath(entry) not in above:
            yield from ((f"{entry.name}/{name}", version) for name, version in _list_local(entry.path, above))
        elif entry.is_file():
            yield entry.name, f"{entry.stat().st_size} {entry.stat().st_mtime_ns} {entry.stat().st_ctime_ns}"
        elif entry.is_symlink() and not entry.is_dir():
            yield entry.name, "broken link"


def _list_packed_or_remote(url: str, cache: Path) -> dict[str, Source]:
    try:
        root = source_at(url, cache)
    except BadInput as error:
        raise (no_data_at(url) if isinstance(error.__cause__, FileNotFoundError) else error) from None
    if url.lower().endswith(".zip"):
        return _list_zip(url, cache)
    if not root.is_folder:
        raise no_data_at(url)
    return {name: file for name, file in root.files().items() if not _is_hidden(name)}


def _list_zip(url: str, cache: Path) -> dict[str, Source]:
    try:
        archive = fsspec.filesystem("zip", fo=fsspec.open(url), skip_instance_cache=True)
    except (zipfile.BadZipFile, IsADirectoryError):
        raise BadInput(f"{url} is not a whole zip file. Make it again, or unpack it.") from None
    entries = {name: info for name, info in archive.find("", detail=True).items() if not _is_hidden(name)}
    # Zipping a folder puts everything under that folder's name.
    tops = {"".join(name.partition("/")[:2]) for name in entries}
    prefix = top if len(tops) == 1 and (top := tops.pop()).endswith("/") else ""
    return {name.removeprefix(prefix): Source.of(archive, info, cache) for name, info in entries.items()}


def read_captions(folder: DataFolder, images: list[str], default: str | None, old_rules: bool) -> dict[str, str]:
    """Takes each caption from a table, else from a file beside the image, else from the default.

    With `old_rules`, Windows-1251 is read as Windows-1252, and the default comes before any file but a .txt.
    """
    tables = [name for name in folder.names if posixpath.basename(name).lower() in _TABLES]
    suffixes = (".txt",) if old_rules and default is not None else _CAPTION_SUFFIXES
    texts = {plain_name(name): name for name in folder.names if name.lower().endswith(suffixes)}
    beside = {image: _text_beside(image, texts) for image in images}
    folder.take([*tables, *filter(None, beside.values())])
    encodings: dict[str, str] = {}

    def read(name: str) -> str:
        try:
            text, encodings[folder.locate(name)] = decode(folder.read(name))
        except LineProblem as problem:
            raise BadInput(f"{folder.locate(name)}, {problem}") from None
        return as_western(text) if old_rules and encodings[folder.locate(name)] == "cp1251" else text

    listed = _from_tables(folder, {table: read(table) for table in tables}, images)
    captions = {}
    for image in images:
        caption = listed.get(image) or (_tidy(read(text)) if (text := beside[image]) else None) or default
        if caption is not None:
            captions[image] = caption
    if not old_rules:
        warn_unless_unicode(encodings)
    if uncaptioned := [image for image in images if image not in captions]:
        raise BadInput(
            f"These images in {folder.url} have no caption: {some(uncaptioned)}. Give `prompt` for all of them, "
            "a row for each in metadata.jsonl or metadata.csv, or a .txt or .caption beside each."
        )
    return captions


def plain_name(name: str) -> str:
    """Returns a form in which all systems' spellings of a name are equal, whatever their accents, case or slashes."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.strip().replace("\\", "/"))).casefold()


def _text_beside(image: str, texts: dict[str, str]) -> str | None:
    names = (
        plain_name(stem + suffix) for suffix in _CAPTION_SUFFIXES for stem in (posixpath.splitext(image)[0], image)
    )
    return next((texts[name] for name in names if name in texts), None)


def _tidy(caption: str) -> str:
    return unicodedata.normalize("NFC", " ".join(caption.split()))


def _from_tables(folder: DataFolder, tables: dict[str, str], images: list[str]) -> dict[str, str]:
    exact, loosely = set(images), {plain_name(image): image for image in images}
    captions: dict[str, str] = {}
    for table, text in tables.items():
        strays = []
        try:
            for line, row in _csv_rows(text) if table.lower().endswith(".csv") else json_lines(text, _EXAMPLE):
                file, caption = _cell(line, row, _FILE_COLUMNS), _tidy(_cell(line, row, _TEXT_COLUMNS))
                path = posixpath.join(posixpath.dirname(table), file)
                if (image := path if path in exact else loosely.get(plain_name(path))) is None:
                    strays.append(f"{file} (line {line})")
                elif caption and captions.setdefault(image, caption) != caption:
                    raise LineProblem(line, f"{file} already has another caption. Keep one")
        except LineProblem as problem:
            raise BadInput(f"{folder.locate(table)}, {problem}") from None
        if strays:
            logger.warning("%s has captions for images that are not there: %s.", folder.locate(table), some(strays))
    return captions


def _column(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def _cell(line: int, row: dict[str, Any], columns: tuple[str, ...]) -> str:
    found = {heading: value for heading, value in row.items() if _column(heading) in columns}
    if columns is _FILE_COLUMNS:
        found = dict(sorted(found.items(), key=lambda item: columns.index(_column(item[0])))[:1])
    if len(found) > 1:
        raise LineProblem(line, f"{' and '.join(found)} could each be the caption. Rename all but one")
    if not found:
        raise LineProblem(line, 'each row needs a "file_name" and a "text"')
    [(heading, value)] = found.items()
    if not isinstance(value, str | None):
        raise LineProblem(line, f'"{heading}" must be one piece of text')
    return value or ""


def _csv_rows(text: str) -> Rows:
    def is_header(cells: list[str], _is_first_line: bool) -> bool | None:
        return all(any(_column(cell) in names for cell in cells) for names in (_FILE_COLUMNS, _TEXT_COLUMNS)) or None

    header_line, delimiter, headings, records = read_table(
        text, is_header, 'the columns "file_name" and "text". Add one'
    )
    if repeated := [each for each in headings if _column(each) in _TEXT_COLUMNS and headings.count(each) > 1]:
        raise LineProblem(header_line, f'two columns are called "{repeated[0]}". Rename one')
    width = max(index for index, heading in enumerate(headings) if heading) + 1
    for line, cells in records:
        if any(cells[width:]):
            raise LineProblem(line, f'this row has too many cells. Put a caption with "{delimiter}" in double quotes')
        yield line, dict(zip(headings, [*cells, *[""] * len(headings)], strict=False))


class ImageFiles:
    """Every image below a folder, masks aside. Making one checks that each can be read.

    `old_rules` reads the folder as release 0.1 did, masks included, and warns where that makes a difference.
    """

    def __init__(self, url: str, old_rules: bool = False) -> None:
        self.folder, self._old_rules = DataFolder(url), old_rules
        found = [name for name in self.folder.names if name.lower().endswith(SUFFIXES)]
        hashes = self.folder.take(found, check=self._decode)
        stems = {plain_name(posixpath.splitext(name)[0]) for name in found}
        self._masks = [name for name in found if self._is_mask(name, stems)]
        left_out = set() if old_rules else set(self._masks)
        self.hashes = {name: content for name, content in hashes.items() if name not in left_out}
        self.names = list(self.hashes)
        if not self.names:
            raise BadInput(f"{url} holds no images. These are looked for, at any depth: {' '.join(SUFFIXES[:10])}.")

    @classmethod
    def of(cls, job: Job, settings: RecipeParameters) -> ImageFiles:
        """Reads the folder by the rules that the job began with."""
        resolved = job.require().resolved
        return cls(settings.data, old_rules=not FOLDER_RULES.keys() <= resolved.keys())

    def _is_mask(self, name: str, stems: set[str]) -> bool:
        """OneTrainer's names are enough. Others may be a photo of a mask, so they also need an image and no colour."""
        stem = plain_name(posixpath.splitext(name)[0])
        if stem.endswith(("-masklabel", "-condlabel")):
            return True
        bare = re.sub(r"[-_.]mask$", "", stem)
        owners = {bare, *(re.sub(r"(?<![^/])masks?/", folder, bare) for folder in ("", "images/", "image/", "img/"))}
        if not (owners - {stem}) & stems:
            return False
        return not self.open(name).convert("RGB").convert("HSV").getchannel("S").getbbox()

    def report(self, settings: RecipeParameters) -> None:
        """Warns of what other trainers would do differently with this folder."""
        if self._masks and self._old_rules:
            self._warn_of_old_rules("these masks are trained on as pictures", self._masks)
        elif self._masks:
            logger.warning("These are masks, and are left out. Each image is trained on whole: %s.", some(self._masks))
        repeated = sorted({posixpath.dirname(name) for name in self.names if repeats_of(name) != 1})
        if repeated and not settings.repeats:
            logger.warning(
                "Each image is used once an epoch. If the numbers in these folders' names are repeats, "
                "start a job with repeats: folder_names: %s.",
                some(repeated),
            )

    def _warn_of_old_rules(self, what: str, names: list[str]) -> None:
        logger.warning(
            f"{self.folder.url} now reads differently. In this job {what}: {some(names)}. {GOES_ON_AS_BEGUN}"
        )

    def sizes(self) -> dict[str, tuple[int, int]]:
        with ThreadPoolExecutor(_THREADS) as threads:
            return dict(zip(self.names, threads.map(upright_size, map(self.folder.path, self.names)), strict=True))

    def open(self, name: str) -> Image.Image:
        return self._decode(name, self.folder.read(name))

    def _decode(self, name: str, data: bytes) -> Image.Image:
        try:
            image = Image.open(io.BytesIO(data))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return image
        except Exception as error:  # each of Pillow's decoders fails in its own way
            reason = "not an image that Pillow knows" if isinstance(error, UnidentifiedImageError) else error
            raise BadInput(f"Cannot read {self.folder.locate(name)}: {reason}. Replace or remove it.") from None

    def classes(self) -> list[str]:
        """Returns the top-level subfolders, with numbers in numeric order."""
        if loose := [name for name in self.names if "/" not in name]:
            raise BadInput(f"class_conditional needs each image in a subfolder for its class. Move {some(loose)}.")
        return sorted({class_of(name) for name in self.names}, key=_naturally)

    def captions(self, default: str | None) -> dict[str, str]:
        captions = read_captions(self.folder, self.names, default, self._old_rules)
        if self._old_rules:
            try:
                now = read_captions(self.folder, self.names, default, old_rules=False)
            except BadInput:  # about a file or row that this job does not use
                now = {}
            if changed := [name for name in captions if captions[name] != now.get(name)]:
                self._warn_of_old_rules("these images keep their garbled or default captions", changed)
        return captions


def repeats_of(name: str) -> int:
    """Returns the number that starts the name of the image's folder, as in kohya's `5_fox`, or 1."""
    return int(([1, *re.findall(r"(?<![^/])([0-9]+)_[^/]*/", name)])[-1])


def class_of(name: str) -> str:
    return unicodedata.normalize("NFC", name.partition("/")[0])


def _naturally(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))], name
