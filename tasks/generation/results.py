"""From what a pipeline returned to one file for each item."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from stepsafe.storage.errors import JobFailed
from stepsafe.tasks import media
from stepsafe.tasks.generation.plan import Batch, Item

_DEFAULT_FPS = 16
_RATE_NAMES = ("output_sampling_rate", "sampling_rate", "sample_rate")


def files_of(pipeline: Any, output: Any, arguments: Mapping[str, Any], batch: Batch, fps: float | None) -> list[Any]:
    """A name and its bytes, for each item."""
    images, videos = _field(output, arguments, "images"), _field(output, arguments, "frames", "videos", "video")
    sounds = _field(output, arguments, "audios", "audio", "sound")
    main = next((each for each in (videos, images, sounds) if each is not None), None)
    if main is None:
        raise JobFailed(
            f"{type(pipeline).__name__} returned no images, frames or audio, so there is no file to write. "
            "Use stepsafe.resumable for other kinds of output."
        )
    if len(main) != len(batch.items):
        raise JobFailed(f"The pipeline made {len(main)} outputs for {len(batch.items)} items. Use batch_size: 1.")
    fps = fps or arguments.get("frame_rate") or arguments.get("fps") or getattr(pipeline, "fps", None) or _DEFAULT_FPS
    files = []
    for position, item in enumerate(batch.items):
        sound = None if sounds is None else media.Sound(sounds[position], _sampling_rate(pipeline, output))
        if videos is not None:
            suffix, data = "mp4", media.mp4(videos[position], fps, sound)
        elif sound is not None:
            suffix, data = "wav", media.wav(sound)
        else:
            suffix, data = "png", media.png(images[position], _png_text(item))
        files.append((f"{item['index']:05d}.{suffix}", data))
    return files


def index_row(item: Item, batch: Batch, name: str, data: bytes, inexact: bool) -> dict[str, Any]:
    facts = {"batch": batch.number, "bytes": len(data), "hash": f"sha256:{hashlib.sha256(data).hexdigest()}"}
    return {"index": item["index"], "file": name, **item, **facts, **({"inexact": True} if inexact else {})}


def _png_text(item: Item) -> dict[str, str]:
    return {key: str(item[key]) for key in ("prompt", "negative_prompt", "seed") if item.get(key) is not None}


def _field(output: Any, arguments: Mapping[str, Any], *names: str) -> Any:
    """A modular pipeline's state holds its inputs too."""
    return next(
        (value for name in names if (value := getattr(output, name, None)) is not None and name not in arguments), None
    )


def _sampling_rate(pipeline: Any, output: Any) -> int:
    models = [getattr(pipeline, name, None) for name in ("vocoder", "audio_vae", "sound_tokenizer", "vae", "unet")]
    for holder in (output, *(getattr(model, "config", None) for model in models), pipeline):
        for name in _RATE_NAMES:
            if isinstance(rate := getattr(holder, name, None), int):
                return rate
    raise JobFailed(f"{type(pipeline).__name__} does not say at what rate its sound plays. Set its `sampling_rate`.")
