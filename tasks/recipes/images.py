"""An image folder as a data set."""

from __future__ import annotations

import io
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.sealed import digest
from stepsafe.storage.wording import some
from stepsafe.tasks.recipes.captions import read_captions
from stepsafe.tasks.recipes.folder import DataFolder
from stepsafe.tasks.specs.recipe_parameters import RecipeParameters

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
