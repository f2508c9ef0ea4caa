"""A program's checkpoint: from the tensors of its ranks to one state, and back.

The state has a key for each group of tensors, such as "model" and "_state". A tensor in which rank N differs from
rank 0 lies under "_rankN", so replicas are stored once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.store import CheckpointStore
from stepsafe.tasks.agent.shared import SharedMemory, Slot, lay_out
from stepsafe.tasks.agent.state.restoring import same_bytes
from stepsafe.tasks.agent.wire import FILE, Message

State = dict[str, dict[str, torch.Tensor]]

_RANK = "_rank"


@dataclass
class ProgramMetadata:
    """What each manifest holds under `metadata["program"]`. The fields are stored by name."""

    phase: str
    ranks: int
    ended: bool = False
    earlier: dict[str, list[Any] | None] = field(default_factory=dict)
    """For each phase before this one, its last checkpoint, which is pinned."""
    total_steps: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    conditions: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, int] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def at(checkpoints: CheckpointStore, entry: CheckpointId) -> ProgramMetadata:
        stored = checkpoints.manifest(entry).metadata["program"]
        return ProgramMetadata(**{key: stored[key] for key in stored if key in ProgramMetadata.__annotations__})


@dataclass
class Part:
    """One rank's tensors, which lie in its shared memory."""

    message: Message
    tensors: dict[str, torch.Tensor]


class Assembler:
    def __init__(self) -> None:
        self._replicas: set[tuple[int, str]] = set()
        self._fills: list[Any] = []

    def assemble(self, parts: Sequence[Part]) -> tuple[State, list[torch.Tensor]]:
        """The state, and the tensors in it that need not be written again."""
        first, state = parts[0], State()
        tied = {second: first.tensors[name] for second, name in first.message["tied"].items()}
        for name, tensor in (first.tensors | tied).items():
            group, _, key = name.partition("/")
            state.setdefault(group, {})[key] = tensor
        # A rank compares with its last copy, which is of use only if that is the one that was saved last.
        follows = self._fills == [part.message["follows"] for part in parts]
        unchanged = [set(part.message["unchanged"] if follows else ()) for part in parts]
        replicas = set()
        for rank, part in enumerate(parts[1:], 1):
            for name, tensor in part.tensors.items():
                known = (rank, name) in self._replicas and name in unchanged[0] and name in unchanged[rank]
                if known or _are_equal(tensor, first.tensors.get(name)):
                    replicas.add((rank, name))
                else:
                    state.setdefault(f"{_RANK}{rank}", {})[name] = tensor
        self._replicas = replicas
        # At first there is nothing to compare with, and those that may be frozen get data files of their own.
        frozen = first.message["may_be_frozen"] if not self._fills else unchanged[0]
        self._fills = [part.message["fill"] for part in parts]
        return state, [first.tensors[name] for name in frozen]


def _are_equal(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    return (
        other is not None and (tensor.shape, tensor.dtype) == (other.shape, other.dtype) and same_bytes(tensor, other)
    )


class Loaded:
    """A checkpoint, verified and read straight into memory that every rank can map."""

    def __init__(self, checkpoints: CheckpointStore, entry: CheckpointId) -> None:
        self.entry, self.described = entry, ProgramMetadata.at(checkpoints, entry)
        outline = checkpoints.outline(entry).state
        named = {f"{group}/{key}": tensor for group, tensors in outline.items() for key, tensor in tensors.items()}
        self._slots, size = lay_out(named)
        self._memory = SharedMemory.with_room_for(size)
        views = self._memory.tensors(self._slots)
        checkpoints.read(
            entry, into={group: {key: views[f"{group}/{key}"] for key in outline[group]} for group in outline}
        )

    def for_rank(self, rank: int) -> Message:
        own = f"{_RANK}{rank % self.described.ranks}/"
        slots: dict[str, Slot] = {name: slot for name, slot in self._slots.items() if not name.startswith(_RANK)}
        slots |= {name.removeprefix(own): slot for name, slot in self._slots.items() if name.startswith(own)}
        return {"slots": slots, FILE: self._memory.file}
