"""PNG, JPEG, WebP, mp4 and wav files, and grids of pictures. The same input always gives the same bytes."""

from __future__ import annotations

import io
import math
import wave
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from stepsafe.storage.errors import BadInput, JobFailed

_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)

_SMALLEST_TILE = 64
_GAP = 4
_TURNED_ON_ITS_SIDE = (5, 6, 7, 8)


class Overflow(JobFailed):
    """Values are NaN or infinite. The message says where they came from, and whoever catches it adds what to do."""


@dataclass(frozen=True)
class Sound:
    samples: Any
    """Floats from -1 to 1, as (samples) or (channels, samples)."""
    rate: int

    def pcm(self) -> Any:
        """16-bit, as (samples, channels)."""
        channels = np.atleast_2d(_array(self.samples))
        return np.ascontiguousarray((channels.clip(-1, 1) * 32767).round().astype("<i2").T)


def import_av() -> Any:
    try:
        import av
    except ImportError:
        raise BadInput("Video needs PyAV. Install stepsafe's `video` extra, or `pip install av`.") from None
    return av


def is_finite(value: Any) -> bool:
    """Whether a picture, a sound or a list of them is free of NaN and infinity. Encoding would hide those."""
    if isinstance(value, list | tuple):
        return all(map(is_finite, value))
    return isinstance(value, Image.Image) or bool(np.isfinite(_array(value)).all())


def png(picture: Any, text: Mapping[str, str]) -> bytes:
    chunks = PngImagePlugin.PngInfo()
    for key, value in text.items():
        chunks.add_text(key, value)
    file = io.BytesIO()
    _image(picture).save(file, "PNG", pnginfo=chunks)
    return file.getvalue()


def lossy(picture: Any, kind: str, quality: int) -> bytes:
    """`kind` is jpeg or webp."""
    image, file = _image(picture), io.BytesIO()
    (image.convert("RGB") if kind == "jpeg" and image.mode != "L" else image).save(file, kind, quality=quality)
    return file.getvalue()


def upright_size(file: Any) -> tuple[int, int]:
    """A picture's width and height once it is turned as its EXIF data says. Only the header is read."""
    with Image.open(file) as picture:
        turn = Image.Image.getexif(picture).get(ExifTags.Base.Orientation)  # PNG's own would decode it all
        return (picture.height, picture.width) if turn in _TURNED_ON_ITS_SIDE else picture.size


def decode_wav(data: bytes) -> Sound:
    with wave.open(io.BytesIO(data)) as reader:
        pcm = np.frombuffer(reader.readframes(reader.getnframes()), "<i2").reshape(-1, reader.getnchannels())
        return Sound(pcm.T.astype(np.float32) / 32767, reader.getframerate())


def wav(sound: Sound) -> bytes:
    pcm, file = sound.pcm(), io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((pcm.shape[1], 2, sound.rate, len(pcm), "NONE", ""))
        writer.writeframes(pcm.tobytes())
    return file.getvalue()


def mp4(frames: Sequence[Any], fps: float, sound: Sound | None) -> bytes:
    av, file = import_av(), io.BytesIO()
    width, height = _image(frames[0]).size
    # Threads and version stamps are what make an encoder's bytes vary.
    with av.open(file, "w", format="mp4", options={"fflags": "+bitexact"}) as container:
        video = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options={"crf": "18"})
        video.width, video.height, video.thread_count = width, height, 1
        video.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        if sound is not None:
            pcm = sound.pcm()
            layout = "mono" if pcm.shape[1] == 1 else "stereo" if pcm.shape[1] == 2 else f"{pcm.shape[1]}c"
            audio = container.add_stream("aac", rate=sound.rate if sound.rate in _AAC_RATES else 48000, layout=layout)
            audio.thread_count = 1
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_image(_image(frame).convert("RGB"))))
        container.mux(video.encode())
        if sound is not None:
            samples = av.AudioFrame.from_ndarray(pcm.reshape(1, -1), format="s16", layout=layout)
            samples.sample_rate, samples.pts = sound.rate, 0
            container.mux(audio.encode(samples))
            container.mux(audio.encode())
    return file.getvalue()


def decode_frames(data: bytes, most: int | None = None) -> list[Image.Image]:
    with import_av().open(io.BytesIO(data)) as container:
        frames = container.decode(video=0)
        return [frame.to_image() for frame in (frames if most is None else (next(frames) for _ in range(most)))]


def _array(value: Any) -> Any:
    return value.detach().float().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)


def _image(picture: Any) -> Image.Image:
    """From any of diffusers' forms: a PIL image, an array (height, width, channels) or a tensor with channels first."""
    if isinstance(picture, Image.Image):
        return picture
    pixels = _array(picture)
    if hasattr(picture, "detach") and pixels.ndim == 3:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype != np.uint8:
        pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def grid_png(tiles: Sequence[Image.Image], columns: int | None = None) -> bytes:
    """Tiny images are enlarged by a whole factor, which keeps their pixels sharp."""
    columns = min(len(tiles), columns or math.ceil(math.sqrt(len(tiles))))
    zoom = max(1, _SMALLEST_TILE // max(tiles[0].size))
    width, height = (side * zoom for side in tiles[0].size)
    rows = math.ceil(len(tiles) / columns)
    sheet = Image.new("RGB", (columns * (width + _GAP) + _GAP, rows * (height + _GAP) + _GAP), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        corner = (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP))
        sheet.paste(tile.resize((width, height), Image.Resampling.NEAREST), corner)
    png = io.BytesIO()
    sheet.save(png, "PNG")
    return png.getvalue()
