"""Read one of the user's input files, by path or URL."""

from __future__ import annotations

import urllib.error
import urllib.request

from stepsafe.storage.backends import open_files
from stepsafe.storage.backends.files import request_timeout
from stepsafe.storage.errors import BadInput, StoreError, StoreUnavailable


def read_file(location: str, largest: int) -> bytes:
    read = _download if location.startswith(("http://", "https://")) else _read_stored
    data = read(location, largest + 1)
    if len(data) > largest:
        raise BadInput(f"{location} is larger than the {largest >> 20} MiB that such a file may be.")
    return data


def _read_stored(location: str, limit: int) -> bytes:
    folder, _, name = location.rpartition("/")
    try:
        return open_files(folder or "/").read(name, limit)
    except FileNotFoundError:
        raise BadInput(f"{location} does not exist. A relative path starts from the file that names it.") from None
    except StoreUnavailable:
        raise
    except StoreError as error:
        raise BadInput(str(error)) from None


def _download(url: str, limit: int) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=request_timeout()) as response:
            data: bytes = response.read(limit)
            return data
    except OSError as error:
        is_final = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429)
        raise (BadInput if is_final else StoreUnavailable)(f"Cannot download {url}: {error}. Check the URL.") from None
