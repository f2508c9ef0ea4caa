"""From a URL to the Files that serve it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from stepsafe.storage.backends.files import Files
from stepsafe.storage.backends.local import LocalFiles
from stepsafe.storage.errors import BadInput

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.:_-]*)://")
_PASSWORD = re.compile(r"(?<=://)([^/:@]*):[^/]*@")
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "abfs": "azure", "abfss": "azure", "az": "azure"}


def open_files(url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Files:
    """The folder at a path or URL. `storage_options` go to the fsspec filesystem."""
    text = os.fspath(url)
    if not text or "\0" in text:
        raise BadInput(f"{text!r} is not a folder. Give a path, or a URL such as s3://bucket/runs.")
    if not (match := _SCHEME.match(text)):
        if re.match(r"(s3|gs):/", text):
            raise BadInput(f"{text} has lost a slash, as a URL does in pathlib.Path. Give it as text, with '://'.")
        return LocalFiles(text)
    scheme, rest = match[1].lower(), text[match.end() :]
    if scheme in ("file", "local"):
        return LocalFiles(rest)
    text = f"{scheme}://{rest.rstrip('/')}"
    if scheme in ("s3", "s3a"):
        from stepsafe.storage.backends.s3 import S3Files

        return S3Files(text, storage_options or {})
    return _open_with_fsspec(text, scheme, storage_options or {})


def _open_with_fsspec(url: str, scheme: str, storage_options: Mapping[str, Any]) -> Files:
    import fsspec

    from stepsafe.storage.backends.clouds import AzureFiles, GoogleFiles
    from stepsafe.storage.backends.generic import FsspecFiles

    shown = _PASSWORD.sub(r"\1@", url)
    try:
        filesystem, root = fsspec.url_to_fs(url, **storage_options)
    except (ImportError, ValueError, OSError) as error:
        install = isinstance(error, ImportError) and scheme in _EXTRAS
        fix = f"Install stepsafe's `{_EXTRAS[scheme]}` extra" if install else "Check the URL"
        raise BadInput(f"Cannot open {shown}: {str(error).replace(url, shown).rstrip('.')}. {fix}.") from error
    kind = {"gcs": GoogleFiles, "azure": AzureFiles}.get(_EXTRAS.get(scheme, ""), FsspecFiles)
    return kind(shown, filesystem, root)


def default_store() -> str:
    return os.environ.get("STEPSAFE_STORE") or "runs"


def on_hub(url: str) -> bool:
    return url.startswith("hf://")
