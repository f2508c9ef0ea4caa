"""A temporary folder that goes away even if this process is killed."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A small process of its own removes it once its input closes, which also happens when this one dies."""
    folder = tempfile.mkdtemp(prefix="stepsafe-scratch-")
    with subprocess.Popen(
        ["sh", "-c", 'read _; rm -rf -- "$0"', folder], stdin=subprocess.PIPE, start_new_session=True
    ):
        yield Path(folder)
