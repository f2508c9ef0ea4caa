"""Which line of the user's own code an error or a hang belongs to."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepsafe.storage.errors import JobFailed
from stepsafe.tasks.agent.ownership import is_own, package_at
from stepsafe.tasks.inputs.user_code import DEPLOYED_CODE, loaded_packages

_OURS = tuple(str(Path(__file__).parents[2] / folder) + "/" for folder in ("tasks", "storage", "flows"))
_DEPLOYED_FOLDER = re.compile(rf"[^\s\"']*/{DEPLOYED_CODE}\w+/\w+/")

_BAD_VALUES = (ValueError, TypeError, LookupError, AssertionError, ArithmeticError)
_BAD_CODE = (AttributeError, NameError, ImportError, NotImplementedError)


def is_users(file: str) -> bool:
    return (is_own("", file) or package_at(file) in loaded_packages) and not file.startswith(_OURS)


def place_of(error: BaseException) -> str:
    """Such as " (at train.py:36 in train)". With none of the user's code in the traceback, its last frame."""
    frames = traceback.extract_tb(error.__traceback__)
    blamed = [frame for frame in frames if is_users(frame.filename)][-1:] or frames[-1:]
    return "".join(_as_deployed(f" (at {frame.filename}:{frame.lineno} in {frame.name})") for frame in blamed)


@contextmanager
def explaining_bad_items(opening: str = "") -> Iterator[None]:
    """Turn the errors that a retry would only repeat into JobFailed."""
    try:
        yield
    except (*_BAD_VALUES, *_BAD_CODE) as error:
        raise JobFailed(f"{opening}{type(error).__name__}: {str(error)[:500]}{place_of(error)}") from error


def traceback_of(error: BaseException) -> str:
    """Without the frames of ours that lead up to the user's code."""
    first = error.__traceback__
    while first is not None and not is_users(first.tb_frame.f_code.co_filename):
        first = first.tb_next
    lines = traceback.format_exception(type(error), error, first or error.__traceback__)
    return _as_deployed("".join(lines).rstrip())


def _as_deployed(text: str) -> str:
    """A deployed run's temporary folder means nothing to the user, and is gone by the time that they look."""
    return _DEPLOYED_FOLDER.sub("", text)
