"""A folder of images and their captions as a data set: on disk, on any fsspec URL, or zipped."""

from __future__ import annotations

import csv
import io
import json
import logging
import os
import posixpath
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import torch
from huggingface_hub import cached_assets_path
from PIL import Image, ImageOps, UnidentifiedImageError

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import AttemptFailed, BadInput, StoreUnavailable, some
from stepsafe.storage.format.sealed import digest
from stepsafe.tasks.inputs.text import LineProblem, Rows, csv_records, decode, filled_lines, json_lines
from stepsafe.tasks.specs.train import RecipeParameters, no_data_at

_THREADS = 8
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "mtime", "created", "LastModified", "last_modified")

logger = logging.getLogger(__name__)

_TABLES = ("metadata.jsonl", "metadata.csv")
_EXAMPLE = '{"file_name": "a.jpg", "text": "..."}'
_FILE_COLUMNS = ("filename", "file", "image", "path", "imagepath")
_TEXT_COLUMNS = ("text", "caption", "prompt")
_HEADER_WITHIN_LINES = 20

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
    """Files are known by the hash of their bytes. Each is read, and if remote downloaded, once for each version."""

    def __init__(self, url: str) -> None:
        self.url = url.removeprefix("file://")
        self._cache = open_files(cached_assets_path("stepsafe", "data"))
        self._downloads = Path(self._cache.locate("files"))
        self._index_name = f"{digest(self.url.encode())}.json"
        self._hashes: dict[str, str] = {}
        self._in_place = "://" not in self.url and not self._zipped
        listed = (
            self._list_zip() if self._zipped else _list_local(self.url) if self._in_place else _list_remote(self.url)
        )
        self._versions = {name: version for name, version in listed if not _is_hidden(name)}

    @property
    def names(self) -> list[str]:
        return sorted(self._versions)

    @property
    def _zipped(self) -> bool:
        return self.url.lower().endswith(".zip")

    def locate(self, name: str) -> str:
        return f"{self.url}/{name}"

    def take(self, names: Iterable[str], check: Callable[[str, bytes], object] | None = None) -> dict[str, str]:
        """Make these files readable, and return their hashes. `check` sees each new version, and may raise."""
        index = self._read_index()
        names = list(names)
        stale = [name for name in names if not self._is_current(name, index.get(name))]
        archive = self._open_zip() if self._zipped and stale else None
        files = open_files(self.url)

        def fetch(name: str) -> None:
            try:
                data = files.read(name) if archive is None else archive.read(self._zip_prefix + name)
            except (FileNotFoundError, zipfile.BadZipFile, RuntimeError) as error:
                raise BadInput(f"Cannot read {self.locate(name)} ({error}). Replace or remove it.") from None
            if check is not None:
                check(name, data)
            if not self._in_place:
                self._cache.publish(f"files/{digest(data)}", data)
            index[name] = [self._versions[name], digest(data)]

        try:
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(fetch, stale))
        finally:
            if stale:
                self._cache.publish(self._index_name, json.dumps(index).encode())
            if archive is not None:
                archive.close()
        hashes = {name: index[name][1] for name in names}
        self._hashes |= hashes
        return hashes

    def read(self, name: str) -> bytes:
        path = Path(self.locate(name)) if self._in_place else self._cached(self._hashes[name])
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            data = None
        if data is not None and digest(data) == self._hashes[name]:
            return data
        self._cache.delete(self._index_name)
        raise AttemptFailed(f"{path} was changed or removed during training. The next attempt reads the folder anew.")

    def _cached(self, name: str) -> Path:
        return self._downloads / name

    def _read_index(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(self._cache.read(self._index_name)))
        except (FileNotFoundError, ValueError):
            return {}

    def _is_current(self, name: str, known: list[str] | None) -> bool:
        return (
            known is not None
            and known[0] == self._versions[name]
            and (self._in_place or self._cached(known[1]).exists())
        )

    def _open_zip(self) -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(fsspec.open(self.url).open() if "://" in self.url else self.url)
        except FileNotFoundError:
            raise no_data_at(self.url) from None
        except (zipfile.BadZipFile, IsADirectoryError):
            raise BadInput(f"{self.url} is not a whole zip file. Make it again, or unpack it.") from None

    def _list_zip(self) -> list[tuple[str, str]]:
        with self._open_zip() as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir() and not _is_hidden(entry.filename)]
        # Zipping a folder puts everything under that folder's name.
        tops = {"".join(entry.filename.partition("/")[:2]) for entry in entries}
        self._zip_prefix = next(iter(tops)) if len(tops) == 1 and next(iter(tops)).endswith("/") else ""
        return [(entry.filename.removeprefix(self._zip_prefix), f"{entry.file_size} {entry.CRC}") for entry in entries]


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in name.split("/"))


def _list_local(folder: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Follows links, except back up the tree."""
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


def _list_remote(url: str) -> list[tuple[str, str]]:
    # The store's own listing has deadlines and clear errors, but no versions.
    if not open_files(url).walk():
        raise no_data_at(url)
    try:
        filesystem, root = fsspec.url_to_fs(url)
        filesystem.invalidate_cache()
        found = filesystem.find(root, detail=True)
    except Exception as error:  # each filesystem has errors of its own
        raise StoreUnavailable(f"Cannot list {url}: {error}. Check that it is reachable, then run again.") from error
    return [
        (path.removeprefix(root.rstrip("/") + "/"), " ".join(str(details[f]) for f in _VERSION_FIELDS if f in details))
        for path, details in found.items()
        if details["type"] == "file"
    ]


def read_captions(folder: DataFolder, images: list[str], default: str | None) -> dict[str, str]:
    """A table's row comes first, then a .txt, then the default."""
    tables = [name for name in folder.names if posixpath.basename(name).lower() in _TABLES]
    texts = {_key(name): name for name in folder.names if name.lower().endswith(".txt")}
    beside = {image: _text_beside(image, texts) for image in images}
    folder.take([*tables, *filter(None, beside.values())])
    listed = _from_tables(folder, tables, images)
    captions = {}
    for image in images:
        caption = listed.get(image) or (_read_text(folder, text) if (text := beside[image]) else None) or default
        if caption is not None:
            captions[image] = caption
    if uncaptioned := [image for image in images if image not in captions]:
        raise BadInput(
            f"These images in {folder.url} have no caption: {some(uncaptioned)}. Give `prompt` for all of them, "
            "a row for each in metadata.jsonl or metadata.csv, or a .txt beside each."
        )
    return captions


def _key(name: str) -> str:
    """Names as another system spells them: macOS splits accents, and Windows ignores case and uses backslashes."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.strip().replace("\\", "/"))).casefold()


def _text_beside(image: str, texts: dict[str, str]) -> str | None:
    return texts.get(_key(f"{posixpath.splitext(image)[0]}.txt")) or texts.get(_key(f"{image}.txt"))


def _read_text(folder: DataFolder, name: str) -> str:
    try:
        return _tidy(decode(folder.read(name)))
    except LineProblem as problem:
        raise BadInput(f"{folder.locate(name)}, {problem}") from None


def _tidy(caption: str) -> str:
    return unicodedata.normalize("NFC", " ".join(caption.split()))


def _from_tables(folder: DataFolder, tables: list[str], images: list[str]) -> dict[str, str]:
    exact, loosely = set(images), {_key(image): image for image in images}
    captions: dict[str, str] = {}
    for table in tables:
        strays = []
        try:
            text = decode(folder.read(table))
            for line, row in _csv_rows(text) if table.lower().endswith(".csv") else json_lines(text, _EXAMPLE):
                file, caption = _cell(line, row, _FILE_COLUMNS), _tidy(_cell(line, row, _TEXT_COLUMNS))
                path = posixpath.join(posixpath.dirname(table), file)
                if (image := path if path in exact else loosely.get(_key(path))) is None:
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
    header_line, delimiter = _find_header(text)
    records = csv_records(islice(io.StringIO(text), header_line - 1, None), header_line, delimiter)
    headings = next(records)[1]
    if repeated := [each for each in headings if _column(each) in _TEXT_COLUMNS and headings.count(each) > 1]:
        raise LineProblem(header_line, f'two columns are called "{repeated[0]}". Rename one')
    width = max(index for index, heading in enumerate(headings) if heading) + 1
    for line, cells in records:
        if any(cells[width:]):
            raise LineProblem(line, f'this row has too many cells. Put a caption with "{delimiter}" in double quotes')
        if any(cells) and cells != headings:
            yield line, dict(zip(headings, [*cells, *[""] * len(headings)], strict=False))


def _find_header(text: str) -> tuple[int, str]:
    for line, content in islice(filled_lines(text), _HEADER_WITHIN_LINES):
        for delimiter in ",;\t|":
            cells = next(csv.reader([content[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if all(any(_column(cell) in names for cell in cells) for names in (_FILE_COLUMNS, _TEXT_COLUMNS)):
                return line, delimiter
    raise LineProblem(1, 'there is no header with the columns "file_name" and "text". Add one')


class ImageFiles:
    """Every image below a folder. Making one checks that each can be read."""

    def __init__(self, url: str) -> None:
        self.folder = DataFolder(url)
        self.names = [name for name in self.folder.names if name.lower().endswith(SUFFIXES)]
        if not self.names:
            raise BadInput(f"{url} holds no images. These are looked for, at any depth: {' '.join(SUFFIXES[:10])}.")
        self.hashes = self.folder.take(self.names, check=self._decode)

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
        """The top-level subfolders, with numbers in numeric order."""
        if loose := [name for name in self.names if "/" not in name]:
            raise BadInput(f"class_conditional needs each image in a subfolder for its class. Move {some(loose)}.")
        return sorted({class_of(name) for name in self.names}, key=_naturally)

    def captions(self, default: str | None) -> dict[str, str]:
        return read_captions(self.folder, self.names, default)


def class_of(name: str) -> str:
    return unicodedata.normalize("NFC", name.partition("/")[0])


def _naturally(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))], name


class ImageFolder:
    """Samples by file name. Run seeds the global generators for each, so they may be drawn from freely."""

    def __init__(
        self,
        files: ImageFiles,
        settings: RecipeParameters,
        side: int,
        channels: int = 3,
        classes: Sequence[str] = (),
        captions: dict[str, str] | None = None,
    ) -> None:
        self._files, self._settings, self._side, self._mode = files, settings, side, MODES[channels]
        self._labels = {name: label for label, name in enumerate(classes)}
        self._captions = captions or {}
        if classes and (new := [name for name in files.classes() if name not in self._labels]):
            raise BadInput(
                f"{files.folder.url} has classes that this job did not start with: {some(new)}. "
                "The model has no place for them: move them away, or start a new job."
            )

    def listing(self) -> dict[str, str]:
        return {
            name: digest(f"{content} {self._captions[name]}".encode()) if self._captions else content
            for name, content in self._files.hashes.items()
        }

    def __getitem__(self, name: str) -> dict[str, Any]:
        seed, across, down, flip = int(torch.randint(1 << 32, ())), *torch.rand(3).tolist()
        image = _converted(self._files.open(name), self._mode)
        if image.size != (self._side, self._side):
            centre = (across, down) if self._settings.random_crop else (0.5, 0.5)
            image = ImageOps.fit(image, (self._side, self._side), Image.Resampling.LANCZOS, centering=centre)
        if self._settings.random_flip and flip < 0.5:
            image = ImageOps.mirror(image)
        pixels = np.asarray(image, np.float32).reshape(self._side, self._side, -1) / 127.5 - 1
        sample: dict[str, Any] = {"pixels": torch.from_numpy(pixels.transpose(2, 0, 1).copy()), "seed": seed}
        if self._labels:
            sample["label"] = self._labels[class_of(name)]
        if self._captions:
            sample["caption"] = self._captions[name]
        return sample


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) // 257).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
