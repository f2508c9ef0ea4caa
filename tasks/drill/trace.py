"""What a child did, one JSON line for each step, save and fault, with a hash of all that it tracks at each step."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stepsafe.storage.format.sealed import digest


def fingerprints(state: Any, path: str = "") -> dict[str, str]:
    if isinstance(state, Mapping | list | tuple):
        parts = state.items() if isinstance(state, Mapping) else enumerate(state)
        found = (fingerprints(part, f"{path}.{key}" if path else str(key)) for key, part in parts)
        return {name: value for each in found for name, value in each.items()}
    return {path: digest(_bytes_of(state))[:8]}


def _bytes_of(value: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        local = value.to_local() if hasattr(value, "to_local") else value
        return local.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data if local.numel() else b""
    if hasattr(value, "tobytes"):
        return value.tobytes()
    return repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value).encode()


class Trace:
    def __init__(self, path: Path) -> None:
        self.path = path

    def events(self, kind: str) -> Iterator[dict[str, Any]]:
        if not self.path.exists():
            return
        with self.path.open() as lines:
            # A kill may have cut the last line short.
            yield from (
                json.loads(line) for line in lines if line.startswith(f'{{"event": "{kind}"') and line[-1] == "\n"
            )

    def first(self, kind: str) -> dict[str, Any] | None:
        return next(self.events(kind), None)

    def states(self) -> Iterator[tuple[int, dict[str, str]]]:
        names: list[str] = []
        for event in self.events("step"):
            names = event.get("names", names)
            yield event["step"], dict(zip(names, event.get("hashes", "").split(), strict=True))

    def first_difference(self, reference: Trace) -> tuple[int, list[str]] | None:
        """The first step whose state differs from the reference's, and the names that do."""
        expected = reference.states()
        for step, state in self.states():
            wanted = next((each for at, each in expected if at == step), None)
            if wanted is not None and wanted != state:
                return step, [name for name in {**wanted, **state} if wanted.get(name) != state.get(name)]
        return None
