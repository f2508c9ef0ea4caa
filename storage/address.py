"""`JOB@STEP`, the name of one checkpoint."""

from __future__ import annotations

import re

_WITH_STEP = re.compile(r"(.+)@([0-9]{1,18})", re.DOTALL)


def parse_address(address: str) -> tuple[str, int | None]:
    """The job's URL, and the step if there is one. Any other "@" belongs to the URL."""
    match = _WITH_STEP.fullmatch(address)
    return (match[1], int(match[2])) if match else (address, None)
