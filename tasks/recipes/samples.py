"""The samples that a recipe trains on: each picture as often as it is repeated, cropped, mirrored and captioned."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import default_collate

from stepsafe.storage.errors import BadInput, some, suggestion
from stepsafe.storage.format.sealed import digest
from stepsafe.tasks.recipes.images import MODES, ImageFiles, class_of, plain_name, repeats_of
from stepsafe.tasks.specs.train import MOST_REPEATS, RecipeParameters

Shape = tuple[int, int]
"""Width and height."""

_MOST_LOST = 0.1
_BUCKETS_ACROSS = 16
_MOST_AREAS = 4


def bucket_of(size: Shape, side: int, grain: int) -> Shape | None:
    """A shape of about `side` squared pixels, in multiples of `grain`. None for a picture that is too thin for any."""
    ratio = max(size) / min(size)
    for short, long in _candidates(ratio, side, grain):
        if min(ratio * short / long, long / short / ratio) >= 1 - _MOST_LOST and short * long <= _MOST_AREAS * side**2:
            return (long, short) if size[0] > size[1] else (short, long)
    return None


def _candidates(ratio: float, side: int, grain: int) -> Iterator[Shape]:
    """Coarse steps come first, so that like pictures share a bucket."""

    def rounded(length: float, step: int) -> int:
        return max(1, round(length / step)) * step

    for step in (max(1, side // _BUCKETS_ACROSS // grain) * grain, grain):
        short = rounded(side / math.sqrt(ratio), step)
        yield short, rounded(side**2 / short, step)
        yield short, rounded(short * ratio, step)
    yield from ((short, rounded(short * ratio, grain)) for short in range(short + grain, 2 * side + 1, grain))


def buckets_of(files: ImageFiles, side: int, grain: int) -> dict[str, Shape]:
    shapes = {name: bucket_of(size, side, grain) for name, size in files.sizes().items()}
    if thin := [name for name, shape in shapes.items() if shape is None]:
        raise BadInput(f"No bucket fits these pictures: {some(thin)}. Crop them, or raise resolution.")
    return {name: shape for name, shape in shapes.items() if shape}


def repeats_by_name(files: ImageFiles, repeats: str | Mapping[str, int] | None) -> dict[str, int]:
    if not isinstance(repeats, Mapping):
        counts = {name: repeats_of(name) if repeats else 1 for name in files.names}
        if too_many := {posixpath.dirname(name) for name, count in counts.items() if count > MOST_REPEATS}:
            raise BadInput(f"A folder may ask for {MOST_REPEATS} repeats. Rename {some(sorted(too_many))}.")
        return counts
    given = {plain_name(folder): count for folder, count in repeats.items()}
    above = {name: [str(each) for each in PurePosixPath(plain_name(name)).parents] for name in files.names}
    known = {folder for folders in above.values() for folder in folders}
    for folder in sorted(given.keys() - known):
        raise BadInput(
            f'repeats names "{folder}", and {files.folder.url} has no images there.{suggestion(folder, known)}'
        )
    return {name: next((given[each] for each in folders if each in given), 1) for name, folders in above.items()}


def by_shape(samples: Sequence[dict[str, Any]]) -> list[tuple[dict[str, Any], float]]:
    """A batch in parts of one shape, each with its share of the samples."""
    parts: dict[Any, list[dict[str, Any]]] = {}
    for sample in samples:
        parts.setdefault(sample["picture"].shape, []).append(sample)
    return [(default_collate(part), len(part) / len(samples)) for part in parts.values()]


class ImageFolder:
    """Samples by file name, with "//2" after it for a second repeat. Run seeds the global generators for each."""

    def __init__(
        self,
        files: ImageFiles,
        settings: RecipeParameters,
        side: int,
        channels: int = 3,
        classes: Sequence[str] = (),
        captions: dict[str, str] | None = None,
        caption_dropout: float = 0.0,
        buckets: Mapping[str, Shape] | None = None,
    ) -> None:
        self.files, self._settings, self._mode = files, settings, MODES[channels]
        self.shapes = buckets or dict.fromkeys(files.names, (side, side))
        self.has_buckets = bool(buckets)
        self.encoded: Callable[[str, bool], torch.Tensor] | None = None
        """If set, it gives a picture by its name and whether it is mirrored, in place of the pixels."""
        self._labels = {name: label for label, name in enumerate(classes)}
        self._captions, self._caption_dropout = captions or {}, caption_dropout
        self.repeats = repeats_by_name(files, settings.repeats)
        if buckets:
            self.stepsafe_group = self._bucket
        if classes and (new := [name for name in files.classes() if name not in self._labels]):
            raise BadInput(
                f"{files.folder.url} has classes that this job did not start with: {some(new)}. "
                "The model has no place for them: move them away, or start a new job."
            )

    def listing(self) -> dict[str, str]:
        return {
            f"{name}//{turn}" if turn > 1 else name: (
                digest(f"{content} {self._captions[name]}".encode()) if self._captions else content
            )
            for name, content in self.files.hashes.items()
            for turn in range(1, self.repeats[name] + 1)
        }

    def __getitem__(self, key: str) -> dict[str, Any]:
        name = self._name(key)
        seed, across, down, flip = int(torch.randint(1 << 32, ())), *torch.rand(3).tolist()
        centre = (across, down) if self._settings.random_crop else (0.5, 0.5)
        mirrored = self._settings.random_flip and flip < 0.5
        picture = self.encoded(name, mirrored) if self.encoded else self.pixels(name, mirrored, centre)
        sample: dict[str, Any] = {"picture": picture, "seed": seed}
        if self._labels:
            sample["label"] = self._labels[class_of(name)]
        if self._captions:
            is_dropped = self._caption_dropout and torch.rand(()) < self._caption_dropout
            sample["caption"] = "" if is_dropped else self._captions[name]
        return sample

    def pixels(self, name: str, mirrored: bool, centre: tuple[float, float] = (0.5, 0.5)) -> torch.Tensor:
        image, shape = _converted(self.files.open(name), self._mode), self.shapes[name]
        if image.size != shape:
            image = ImageOps.fit(image, shape, Image.Resampling.LANCZOS, centering=centre)
        pixels = np.asarray(ImageOps.mirror(image) if mirrored else image, np.float32) / 127.5 - 1
        return torch.from_numpy(pixels.reshape(*shape[::-1], -1).transpose(2, 0, 1).copy())

    def _bucket(self, key: str) -> str:
        return "{}x{}".format(*self.shapes[self._name(key)])

    def _name(self, key: str) -> str:
        return key if key in self.repeats else key.rpartition("//")[0]


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) // 257).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
