"""Writing to a repository on the Hugging Face Hub. Reading needs nothing special: `hf://` is an fsspec URL."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from stepsafe.storage.backends.files import Bytes, join
from stepsafe.storage.errors import BadInput, StoreError, StoreUnavailable

_URL = re.compile(r"hf://(?!datasets/|spaces/|buckets/)([\w.-]+/[\w.-]+)(?:/([^@]*))?")
FILES_IN_A_COMMIT = 100  # the most that the Hub advises
_REFUSALS = (400, 401, 402, 403, 404)


class HubUpload:
    """Changes that appear in their order, in few commits: the Hub allows few an hour."""

    def __init__(self, url: str, public: bool = False) -> None:
        match = _URL.fullmatch(url)
        if match is None:
            raise BadInput(
                f"{url} is not a model repository on the Hub. Write it as hf://org/repo or hf://org/repo/folder."
            )
        self._url, self._repository, self._folder = url, match[1], match[2] or ""
        self._api = HfApi()
        self._operations: list[CommitOperationAdd | CommitOperationDelete] = []
        with self._requesting():
            self._api.create_repo(self._repository, private=not public, exist_ok=True)

    def publish(self, path: str, data: Bytes) -> None:
        addition = CommitOperationAdd(join(self._folder, path), bytes(data))
        with self._requesting():
            self._api.preupload_lfs_files(self._repository, [addition])  # sends a large file now, and frees its memory
        self._operations.append(addition)

    def delete(self, path: str) -> None:
        self._operations.append(CommitOperationDelete(join(self._folder, path)))

    def commit(self, message: str) -> None:
        while some := self._operations[:FILES_IN_A_COMMIT]:
            with self._requesting():
                self._api.create_commit(self._repository, some, commit_message=message)
            del self._operations[:FILES_IN_A_COMMIT]

    @contextmanager
    def _requesting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client raises its own errors, httpx's and plain ones
            status = getattr(getattr(error, "response", None), "status_code", None)
            reason = getattr(error, "server_message", None) or str(error).partition("\n")[0]
            if status in _REFUSALS:
                raise StoreError(
                    f"The Hub refused a write to {self._url} ({status}: {reason}). "
                    "Check the name, and log in with a token that may write there: `hf auth login`, or HF_TOKEN."
                ) from error
            raise StoreUnavailable(f"Cannot write to {self._url}: {reason}. Try again later.") from error
