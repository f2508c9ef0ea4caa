"""The pipeline that a recipe starts from. A job stores a reference to it, and checks that it is still the same."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import xxhash
from huggingface_hub import cached_assets_path
from huggingface_hub.errors import HfHubHTTPError

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import BadInput, JobChanged
from stepsafe.storage.format.sealed import json_digest
from stepsafe.storage.job import Job
from stepsafe.tasks.inputs.models import find_model, hub_refusal
from stepsafe.tasks.inputs.pretrained import pretrained
from stepsafe.tasks.specs.quantization import Quantization, quantization_config

_MODEL_FILES = (".safetensors", ".bin", ".json", ".txt", ".model")
_UNUSED_PARTS = ("safety_checker", "feature_extractor", "image_encoder")


class BaseModel:
    """`reference` holds a Hub model's commit, or else the hash of the model's files."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.source = source
        self.found = find_model(source, revision)
        self.index = self.found.index
        content = None if self.found.commit else _fingerprint(Path(self.found.model))
        self.reference = {"source": source, "commit": self.found.commit, "xxh3": content}

    @classmethod
    def pin(cls, source: str, revision: str | None) -> dict[str, Any]:
        return cls(source, revision).reference | {"revision": revision}

    @classmethod
    def of(cls, job: Job, source: str, revision: str | None) -> Self:
        """Returns the model that the job pinned, unless the parameters now name another."""
        pinned = job.require().resolved.get("model") or {}
        asked_the_same = (pinned.get("source"), pinned.get("revision")) == (source, revision)
        return cls.at(pinned) if asked_the_same else cls(source, revision)

    @classmethod
    def at(cls, reference: dict[str, Any]) -> Self:
        base = cls(reference["source"], reference["commit"])
        if base.reference["xxh3"] != reference["xxh3"]:
            raise JobChanged(
                f"The files of the base model {base.source} are not those that the training job started with. "
                "Put the earlier ones back, or start a new job."
            )
        return base

    def download(self) -> None:
        if self.found.commit:
            from diffusers import DiffusionPipeline

            try:
                DiffusionPipeline.download(self.source, revision=self.found.commit, **self._left_out(()))
            except HfHubHTTPError as error:
                raise hub_refusal(self.source, self.found.commit, error) from None

    def load(self, dtype: Any, without: Collection[str] = (), quantization: Quantization | None = None) -> Any:
        import diffusers

        unchecked = {"requires_safety_checker": False} if "safety_checker" in self.index else {}
        kind = getattr(diffusers, self.index["_class_name"] if self.found.configs else "DiffusionPipeline")
        config = quantization_config(quantization, self.index, without)
        try:
            return pretrained(kind, self.found, config, dtype, **unchecked, **self._left_out(without))
        except (OSError, ValueError) as error:
            if self.found.commit:
                raise
            raise BadInput(f"Cannot load {self.source}: {error}") from None
        except RuntimeError as error:
            if "quantiz" not in str(error):
                raise
            raise BadInput(f"Cannot quantize {self.source}: {error}") from None

    def _left_out(self, names: Collection[str]) -> dict[str, None]:
        return {name: None for name in (*names, *_UNUSED_PARTS) if name in self.index}


def _fingerprint(folder: Path) -> str:
    """Models are large, so the hash is remembered for as long as the files' sizes and times stay the same."""
    found = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.suffix in _MODEL_FILES)
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(found) if path.is_file()}
    paths = {"": folder} if folder.is_file() else paths
    stats = [(name, (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, path in paths.items()]
    memo, key = open_files(cached_assets_path("stepsafe", "fingerprints")), json_digest([ascii(folder), stats])
    try:
        return memo.read(key).decode()
    except FileNotFoundError:
        fingerprint = json_digest({name: _hash(path) for name, path in paths.items()})
        memo.publish(key, fingerprint.encode())
        return fingerprint


def _hash(path: Path) -> str:
    algorithm: Any = xxhash.xxh3_64
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, algorithm).hexdigest())
