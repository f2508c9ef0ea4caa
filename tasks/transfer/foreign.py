"""One file or Orbax folder of another tool, as a tree. The format is told by the first bytes, since suffixes vary."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from stepsafe.storage.errors import BadInput, StepsafeError
from stepsafe.tasks.inputs.fetch import Source
from stepsafe.tasks.transfer.pickles import plain_tree, read_pickle, read_torch

_LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class Incomplete(BadInput):
    """Cut short or malformed, as a save that was killed leaves it. An earlier step may still be whole."""


@contextmanager
def _parsing(source: Source) -> Iterator[None]:
    try:
        yield
    except (StepsafeError, MemoryError):
        raise
    except PermissionError as error:
        raise BadInput(f"No permission to read {source}.") from error
    except Exception as error:  # each parser has its own ways to fail
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise Incomplete(f"{source} is cut short or damaged ({reason})") from error


def read_file(source: Source) -> tuple[str, Any, dict[str, Any]]:
    """The format's name, the tree, and the metadata in the file's header."""
    path = source.local()
    with _parsing(source):
        with path.open("rb") as file:
            start = file.read(32)
        if start[8:9] == b"{" and not start[7]:
            return "safetensors", *_read_safetensors(path)
        if start.startswith(b"PK\3\4") or _LEGACY_TORCH_MAGIC in start:
            return "torch", read_torch(path, zipped=start.startswith(b"PK")), {}
        if start.startswith(b"\x80") and len(start) > 1:
            return "pickle", read_pickle(path), {}
        if start and (0x81 <= start[0] <= 0x8F or start[0] in (0xDE, 0xDF)):
            return (
                "flax-msgpack",
                plain_tree(_jax_extra("flax.serialization").msgpack_restore(path.read_bytes()), path),
                {},
            )
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"{source} is a Git LFS pointer, not the file itself. Run `git lfs pull` there first.")
    raise Incomplete(f"{source} is {'not a torch, safetensors, Flax or pickle file' if start else 'empty'}")


def read_json(source: Source) -> Any:
    path = source.local()
    with _parsing(source):
        return plain_tree(json.loads(path.read_bytes()), path)


def _read_safetensors(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, parse_header(file.metadata())


def parse_header(metadata: dict[str, str] | None) -> dict[str, Any]:
    """A safetensors header holds only text, so people put a config there as JSON."""

    def parsed(text: str) -> Any:
        try:
            return json.loads(text) if text.lstrip().startswith(("{", "[")) else text
        except (ValueError, RecursionError):
            return text

    return {key: parsed(text) for key, text in (metadata or {}).items()}


def read_orbax(source: Source) -> Any:
    orbax, jax = _jax_extra("orbax.checkpoint"), _jax_extra("jax")
    path = source.local()

    def as_numpy(leaf: Any) -> Any:
        """Orbax would otherwise ask for the devices that the run was saved from."""
        is_array = isinstance(leaf, orbax.metadata.ArrayMetadata) and not isinstance(
            leaf, orbax.metadata.ScalarMetadata
        )
        return orbax.RestoreArgs(restore_type=np.ndarray if is_array else None)

    with _parsing(source), orbax.PyTreeCheckpointer() as checkpointer:
        layout = checkpointer.metadata(path).item_metadata.tree
        return plain_tree(checkpointer.restore(path, restore_args=jax.tree.map(as_numpy, layout)), path)


def _jax_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BadInput('Flax and Orbax checkpoints need the jax extra: pip install ".[jax]"') from None
