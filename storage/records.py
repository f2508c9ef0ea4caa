"""Small checksummed JSON values under a job's id: plans, budgets, and the log of its attempts."""

from __future__ import annotations

import logging
import os
from typing import Any

from stepsafe.storage.backends.files import Files, is_inside
from stepsafe.storage.errors import BadInput, CorruptCheckpoint
from stepsafe.storage.format.sealed import read_sealed, seal

logger = logging.getLogger(__name__)

ATTEMPTS = "attempts"


class Records:
    def __init__(self, files: Files, state_folder: str) -> None:
        self._files = files
        self._folder = f"{state_folder}/records"

    def create(self, name: str, value: Any) -> bool:
        """Store a value unless the name is taken. Of several callers, exactly one gets True."""
        return self._files.create(self._path(name), seal({"nonce": os.urandom(8).hex(), "value": value}))

    def put(self, name: str, value: Any) -> None:
        self._files.publish(self._path(name), seal({"value": value}))

    def get(self, name: str) -> Any:
        """The value, or None if there is no such record."""
        try:
            return read_sealed(self._files, self._path(name)).get("value")
        except FileNotFoundError:
            return None

    def hint(self, name: str) -> Any:
        """Like `get`, for a record that can be made again: a damaged one counts as absent."""
        try:
            return self.get(name)
        except CorruptCheckpoint as error:
            logger.warning(f"Ignoring a damaged record: {error}.")
            return None

    def list(self, folder: str) -> list[str]:
        """The sorted names in a folder, without the folder."""
        names = self._files.list(f"{self._folder}/{folder}")
        return sorted(name.removesuffix(".json") for name in names if name.endswith(".json") and name[0] != ".")

    def delete(self, name: str) -> None:
        self._files.delete(self._path(name))

    def _path(self, name: str) -> str:
        if not is_inside(name):
            raise BadInput(f"{name!r} cannot name a record: it would leave the job's folder.")
        return f"{self._folder}/{name}.json"
