"""The right to write to a stream. A higher claim ends every lower one; no clock is involved."""

from __future__ import annotations

import os
from dataclasses import dataclass

from stepsafe.storage.errors import Superseded
from stepsafe.storage.stream import Stream


@dataclass(frozen=True)
class Claim:
    stream: Stream
    attempt: int

    @staticmethod
    def take(stream: Stream, skipping: int = 0) -> Claim:
        while True:
            attempt = _highest(stream) + skipping + 1
            if stream.files.create(f"{stream.claims}/{attempt:06d}", os.urandom(16).hex().encode()):
                return Claim(stream, attempt)

    def fence(self) -> None:
        """Raise Superseded unless this is still the highest claim on the same job."""
        if _highest(self.stream) > self.attempt:
            raise Superseded(f"A newer attempt has taken over {self.stream.label}, so this one has stopped.")
        self.stream.job.ensure_is(self.stream.identity)


def _highest(stream: Stream) -> int:
    return max((int(name) for name in stream.files.list(stream.claims) if name.isdecimal()), default=0)
