"""From what a pipeline returns to the bytes of each item's file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stepsafe.storage.errors import JobFailed
from stepsafe.tasks import media
from stepsafe.tasks.generation.items import Item, id_of
from stepsafe.tasks.specs.generate import GenerateJob

_DEFAULT_FPS = 16
_RATE_NAMES = ("output_sampling_rate", "sampling_rate", "sample_rate")


def files_of(
    pipeline: Any, output: Any, arguments: Mapping[str, Any], items: Sequence[Item], spec: GenerateJob
) -> list[tuple[str, bytes]]:
    """The name and the bytes of each item's file."""
    images, videos = _field(output, arguments, "images"), _field(output, arguments, "frames", "videos", "video")
    sounds = _field(output, arguments, "audios", "audio", "sound")
    main = next((each for each in (videos, images, sounds) if each is not None), None)
    if main is None:
        raise JobFailed(
            f"{type(pipeline).__name__} returned no images, frames or audio, so there is no file to write. "
            "Use stepsafe.resumable for other kinds of output."
        )
    if len(main) != len(items):
        raise JobFailed(f"The pipeline made {len(main)} outputs for {len(items)} items. Use batch_size: 1.")
    if not all(media.is_finite(each) for each in (main, sounds) if each is not None):
        raise media.Overflow(f"{type(pipeline).__name__} returned values that are not finite (NaN or infinity)")
    fps = (
        spec.fps
        or arguments.get("frame_rate")
        or arguments.get("fps")
        or getattr(pipeline, "fps", None)
        or _DEFAULT_FPS
    )
    files = []
    for position, item in enumerate(items):
        sound = None if sounds is None else media.Sound(sounds[position], _sampling_rate(pipeline, output))
        if videos is not None:
            suffix, data = "mp4", media.mp4(videos[position], fps, sound)
        elif sound is not None:
            suffix, data = "wav", media.wav(sound)
        elif (kind := spec.output.format) != "png":
            suffix, data = kind.replace("jpeg", "jpg"), media.lossy(images[position], kind, spec.output.quality)
        else:
            suffix, data = "png", media.png(images[position], _png_text(item))
        files.append((f"{id_of(item)}.{suffix}", data))
    return files


def _png_text(item: Item) -> dict[str, str]:
    return {key: str(item[key]) for key in ("prompt", "negative_prompt", "seed") if item.get(key) is not None}


def _field(output: Any, arguments: Mapping[str, Any], *names: str) -> Any:
    """The first of these fields that the output has. A modular pipeline returns its inputs too; they are skipped."""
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
