"""Which items one pipeline call makes together. That affects the low bits of their outputs, so batches are fixed."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, UnidentifiedImageError

from stepsafe.storage.errors import BadInput
from stepsafe.storage.job import Job
from stepsafe.storage.status import batch_stream
from stepsafe.tasks.generation.items import Item, id_of, weights_of
from stepsafe.tasks.inputs.fetch import opened
from stepsafe.tasks.media import upright_size
from stepsafe.tasks.specs.generate import GenerateJob

PICTURES = ("image", "mask_image", "control_image")
"""The arguments in which the items of one batch may differ."""

_READERS = 16


@dataclass(frozen=True)
class Batch:
    number: int
    items: list[Item]
    retired: list[str] = field(default_factory=list)
    """The ids of items changed or dropped since. They stay in the call, so that the others keep their bits."""

    @property
    def stream(self) -> str:
        return batch_stream(self.number)

    @property
    def live(self) -> list[Item]:
        return [item for item in self.items if id_of(item) not in self.retired] if self.retired else self.items

    @property
    def label(self) -> str:
        return f"item{'s' * (len(self.live) > 1)} {', '.join(map(label_of, self.live))}"

    def steps_asked(self, spec: GenerateJob, job: Job) -> int:
        """Returns 1 if only the loaded pipeline knows the number. Its first step then corrects the job's total."""
        return int(self.items[0].get("steps") or spec.steps or job.require().resolved.get("steps") or 1)


def label_of(item: Item) -> str:
    return str(item.get("id", item["index"]))


def into_batches(items: Sequence[Item], size: int, first_number: int = 0, mix_pictures: bool = True) -> list[Batch]:
    """Batches with the same weights follow each other. No negative prompt is not the same as an empty one."""
    shapes = _shapes(items) if mix_pictures and size > 1 else {}
    batches: list[Batch] = []
    filling: dict[Any, Batch] = {}
    for weights, item in sorted(((_key(weights_of(item)), item) for item in items), key=lambda pair: pair[0]):
        alike = {name: shapes.get(path) or path for name, path in pictures_of(item).items()}
        arguments = _key(item.get("arguments", {}) | alike)
        kind = (weights, arguments, item.get("steps"), item["prompt"] is None, "negative_prompt" in item)
        if kind not in filling or len(filling[kind].items) == size:
            filling[kind] = Batch(first_number + len(batches), [])
            batches.append(filling[kind])
        filling[kind].items.append(item)
    return batches


def pictures_of(item: Item) -> dict[str, str]:
    return {
        name: path for name, path in item.get("arguments", {}).items() if name in PICTURES and isinstance(path, str)
    }


def _key(values: Mapping[str, Any]) -> str:
    return json.dumps(values, sort_keys=True) if values else ""


def _shapes(items: Iterable[Item]) -> dict[str, tuple[int, int] | None]:
    paths = list({path for item in items for path in pictures_of(item).values()})
    with ThreadPoolExecutor(_READERS) as readers:
        return dict(zip(paths, readers.map(_shape, paths), strict=True))


def _shape(location: str) -> tuple[int, int] | None:
    """None for a file that cannot be read, so that its batch fails alone."""
    unreadable = (UnidentifiedImageError, Image.DecompressionBombError, ValueError, SyntaxError)
    with suppress(BadInput), opened(location) as file, suppress(*unreadable):
        return upright_size(file)
    return None
