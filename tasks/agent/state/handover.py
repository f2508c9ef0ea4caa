"""Copying a snapshot into the memory that the keeper reads."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..shared import SharedMemory, lay_out
from ..wire import FILE, Message
from .restoring import same_bytes
from .unchanged import glance


class Handover:
    """A frozen tensor keeps its slot, and is copied again only once it has changed."""

    def __init__(self) -> None:
        self._memory: SharedMemory | None = None
        self._views: dict[str, torch.Tensor] = {}
        self._held: dict[str, Any] = {}
        self._thawed: set[str] = set()
        self._fill = ""
        self.missed: list[str] = []
        """The tensors that a thorough look found changed, after earlier saves had taken them for frozen."""

    def place(
        self, tensors: Mapping[str, torch.Tensor], may_be_frozen: Collection[str], thorough: bool
    ) -> tuple[Message, dict[str, torch.Tensor]]:
        """Returns the part of a message that says where the tensors go, and those that must be copied there."""
        # Those that may be frozen go first, so that their slots stay when others grow.
        slots, size = lay_out({name: each for name, each in tensors.items() if name in may_be_frozen} | dict(tensors))
        if self._memory is None or self._memory.size < size:
            self._memory, self._held = SharedMemory.with_room_for(size), {}
        views, before = self._memory.tensors(slots), self._held
        self._held = {name: (slots[name], glance(tensors[name])) for name in may_be_frozen if name not in self._thawed}
        same = {name for name, now in self._held.items() if before.get(name) == now}
        self.missed = [name for name in same if thorough and not same_bytes(tensors[name].cpu(), views[name])]
        self._thawed.update(self.missed)
        same.difference_update(self.missed)
        self._views = views
        follows, self._fill = self._fill, os.urandom(8).hex()
        where = {
            "fill": self._fill,
            "follows": follows,
            "slots": slots,
            "unchanged": sorted(same),
            "may_be_frozen": sorted(self._held),
            FILE: self._memory.file,
        }
        return where, {name: tensor for name, tensor in tensors.items() if name not in same}

    def copy(self, tensors: Mapping[str, torch.Tensor]) -> None:
        with torch.no_grad():
            for name, tensor in tensors.items():
                self._views[name].copy_(tensor)
