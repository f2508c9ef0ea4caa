"""Samples laid out as one picture."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence

from PIL import Image

_SMALLEST_TILE = 64
_GAP = 4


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
