"""A Parquet file's rows, with the values that JSON would give."""

from __future__ import annotations

import decimal
import logging
import math
from collections.abc import Callable
from typing import Any

from stepsafe.storage.errors import BadInput, some
from stepsafe.tasks.inputs.text import Rows

logger = logging.getLogger(__name__)

LARGEST_UNPACKED = 1 << 30
_ROWS_AT_ONCE = 256


def parquet_rows(data: bytes, location: str, is_needed: Callable[[str], bool]) -> Rows:
    """Columns of bytes are left out, or refused if `is_needed`."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise BadInput(f"{location} needs PyArrow. Install stepsafe's `parquet` extra.") from None
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        _check_size(sum(group.total_byte_size for group in groups), location)
        number = size = 0
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=_columns(file.schema_arrow, location, is_needed)):
            _check_size(size := size + batch.nbytes, location)
            # Through text, so that a float32 of 3.3 does not become 3.299999952.
            cells = [each.cast("string").cast("double") if each.type == "float" else each for each in batch.columns]
            for values in zip(*(column.to_pylist() for column in cells), strict=True):
                yield (number := number + 1), dict(zip(batch.schema.names, map(_plain, values), strict=True))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise BadInput(f"{location} cannot be read as Parquet: {str(error)[:200].strip()} Export it again.") from None


def _columns(schema: Any, location: str, is_needed: Callable[[str], bool]) -> list[str]:
    binary = [field.name for field in schema if "binary" in str(field.type)]
    if needed := list(filter(is_needed, binary)):
        raise BadInput(
            f'{location}: the column "{needed[0]}" holds bytes. Give prompts as text, and pictures as paths or URLs. '
            "To leave the column out, start its name with #."
        )
    if binary:
        logger.warning("These columns of %s hold bytes, and are left out: %s.", location, some(binary))
    # pandas stores its row numbers under such a name.
    return [name for name in schema.names if name not in binary and not name.startswith("__index_level_")]


def _check_size(size: int, location: str) -> None:
    if size > LARGEST_UNPACKED:
        raise BadInput(f"{location} unpacks to more than {LARGEST_UNPACKED >> 30} GiB. Split it, or drop columns.")


def _plain(value: Any) -> Any:
    if isinstance(value, float | decimal.Decimal):
        return None if math.isnan(value) else float(value)  # pandas writes an empty cell as NaN
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value if isinstance(value, str | int | None) else str(value)
