"""JSON documents that carry their own checksum and format version."""

from __future__ import annotations

import json
import math
from typing import Any

import xxhash

from stepsafe.storage.backends.files import Bytes, Files
from stepsafe.storage.errors import BadInput, CorruptCheckpoint, NewerFormat

FORMAT = 2
LARGEST_DOCUMENT = 64 << 20
_OPENING = b'{"xxh3":"%s",'
_OPENING_SIZE = len(_OPENING % bytes(16))


def digest(data: Bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def json_digest(value: Any) -> str:
    return digest(_dumps(value, sort_keys=True))


def as_stored(value: Any, what: str) -> Any:
    """A deep copy as a reader would get it back, or BadInput if the value is not JSON."""
    try:
        return _loads(_dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{what} must be JSON (text, numbers, lists and dicts): {error}.") from None


def seal(fields: dict[str, Any]) -> bytes:
    """The checksum comes first and covers the version, so that a flipped bit never passes for a newer format."""
    rest = _dumps({"format": FORMAT, **fields})[1:]
    if _OPENING_SIZE + len(rest) > LARGEST_DOCUMENT:
        raise BadInput(
            f"A manifest or record may take {LARGEST_DOCUMENT >> 20} MiB, and this one would take "
            f"{len(rest) >> 20}. Keep long lists of numbers in tensors or arrays."
        )
    return _OPENING % digest(rest).encode() + rest


def unseal(data: bytes, where: str) -> dict[str, Any]:
    if len(data) > LARGEST_DOCUMENT:
        raise CorruptCheckpoint(f"{where} is larger than {LARGEST_DOCUMENT >> 20} MiB")
    if data[:_OPENING_SIZE] != _OPENING % digest(memoryview(data)[_OPENING_SIZE:]).encode():
        raise CorruptCheckpoint(f"{where} does not match its checksum")
    try:
        fields: dict[str, Any] = _loads(data)
        version = fields.pop("format")
        del fields["xxh3"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CorruptCheckpoint(f"{where} is malformed ({type(error).__name__})") from None
    if type(version) is not int or version < 1:
        raise CorruptCheckpoint(f"{where} has no format version")
    if version > FORMAT:
        raise NewerFormat(f"{where} has format {version}, and this release reads up to {FORMAT}: upgrade stepsafe.")
    return fields


def read_sealed(files: Files, path: str) -> dict[str, Any]:
    return unseal(files.read(path, LARGEST_DOCUMENT + 1), files.locate(path))


def _dumps(value: Any, sort_keys: bool = False) -> bytes:
    encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False, sort_keys=sort_keys)
    try:
        return encoder.encode(value).encode()
    except ValueError:
        return encoder.encode(_spell_non_finite(value)).encode()


def _loads(data: bytes) -> Any:
    return json.loads(data, object_hook=_read_non_finite if b'"$float"' in data else None)


def _spell_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_non_finite(item) for item in value]
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _read_non_finite(fields: dict[str, Any]) -> Any:
    return float(fields["$float"]) if len(fields) == 1 and fields.get("$float") in ("nan", "inf", "-inf") else fields
