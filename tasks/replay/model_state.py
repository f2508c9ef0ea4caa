"""What changes in a model while a pipeline runs. It is found by watching the model's attributes.

What the model's own calls change is its state: feature caches keep some in hooks, and patches such as TeaCache in plain
attributes. A replayed call never reaches the model, so the state is saved and put back.

What a callback or the pipeline changes between calls is an edit, such as turning FreeU on. Replay makes the edits
again, so they are only compared with the recorded ones.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stepsafe.tasks.replay.attributes import (
    ABSENT,
    Attributes,
    Original,
    Slot,
    assign,
    frozen,
    is_helper,
    is_watched,
    same,
)
from stepsafe.tasks.replay.pipeline import uncompiled
from stepsafe.tasks.replay.values import Aliases, Unstorable, digest, pack, unpack

logger = logging.getLogger(__name__)

_OUT_OF_REACH = (
    'The forward of %s changes "%s", a variable outside the model, which cannot be saved. If its value affects the '
    "output, a resumed call will NOT be exact: keep it in an attribute of the model."
)
_NOT_PUT_BACK = (
    "%s has changed a large tensor in %s in place, which cannot be undone. If its old values affect the next call, "
    "that call will NOT be what a new process computes: assign a new tensor instead."
)


class ModelState:
    def __init__(self, model: torch.nn.Module, earlier: ModelState | None = None) -> None:
        """`earlier` watched the loop before. If nothing has changed since it began, its reading serves again."""
        self._model = uncompiled(model)
        self._attributes: Attributes | None = None
        self._owners: dict[str, Any] = {}
        self._aliases: Aliases | None = None
        self._modules = list(self._model.modules())
        self._state: dict[Slot, None] = {}  # the slots that calls have changed, in order
        self._originals: dict[Slot, Original] = {}  # of the state and of the edits
        self._unchecked_forward: Any = self._model.forward
        self._spare: Attributes | None = earlier._spare if earlier and earlier._modules == self._modules else None

    def __bool__(self) -> bool:
        return bool(self._state)

    def edits(self) -> list[Slot]:
        """The slots that have changed since the last look or call. The first look returns none."""
        return self._changes(by_call=False)

    def _changes(self, by_call: bool) -> list[Slot]:
        before = self._attributes
        if before is not None and before.is_current():
            return []
        now = self._read_attributes()
        if before is None:
            return []
        # A layer's setup is left alone: its weights cannot be put back, and each process sets it up for itself.
        changed = [
            slot
            for slot in before.changes(now)
            if not (slot in self._state or (by_call and before.is_setup(slot, now)))
        ]
        for slot in changed:
            if original := before.original(slot):
                self._originals.setdefault(slot, original)
        return changed

    def digest(self, slot: Slot) -> str:
        """Of the slot's value now. A helper's attributes are slots of their own, so its class stands for it."""
        assert self._attributes is not None
        path, name = slot
        value = getattr(self._attributes.owners.get(path), "__dict__", {}).get(name, ABSENT)
        return digest(type(value) if is_helper(value) else value)

    @contextmanager
    def watching(self) -> Iterator[list[Slot]]:
        """Around one live call, just after `edits`. The list gets the slots that this call is the first to change."""
        forward, self._unchecked_forward = self._unchecked_forward, None
        outside = frozen(_outer_variables(forward))
        changed: list[Slot] = []
        try:
            yield changed
        finally:
            for name, value in _outer_variables(forward).items():
                if not same(outside.get(name), value):
                    logger.warning(_OUT_OF_REACH, type(self._model).__name__, name)
            changed += self._changes(by_call=True)
            self._state.update(dict.fromkeys(changed))

    def count_as_state(self, slots: Iterable[Slot]) -> None:
        """For a replayed call: these are the slots that it changed when it ran."""
        for path, name in slots:
            if path in self._owners and is_watched(self._owners[path]):
                self._state[path, name] = None
                self._originals.setdefault((path, name), Original.of(self._owners[path], name))

    def capture(self, home: torch.device) -> dict[Slot, Any]:
        """Raises Unstorable. Tensors are not copied, so save them before the model is called again."""
        self._aliases = self._aliases or Aliases(self._model)
        captured = {}
        for path, name in self._state:
            value = vars(self._owners[path]).get(name, ABSENT)
            try:
                captured[path, name] = [] if value is ABSENT else [pack(value, home, "reference", self._aliases)]
            except Unstorable as error:
                raise Unstorable(f"{error} in {label((path, name))}") from None
        return captured

    def restore(self, captured: dict[Slot, Any], home: torch.device) -> None:
        self.count_as_state(captured)
        aliases = Aliases(self._model)
        for (path, name), packed in captured.items():
            if path not in self._owners:
                raise Unstorable(f"state for {path}, which this model lacks")
            if (path, name) in self._state:  # the first release also stored what is not watched now
                assign(self._owners[path], name, unpack(packed[0], home, aliases) if packed else ABSENT)

    def roll_back(self) -> None:
        """Undo the state and the edits, so that the next call of the pipeline starts as this one did.

        Edits stay if they came with new modules or with a LoRA fused into the weights, since those cannot be undone.
        """
        is_fused = any(
            name == "merged_adapters" and vars(original.owner).get(name) != original.contents
            for (_, name), original in self._originals.items()
        )
        keep_edits = is_fused or (bool(self._originals) and list(self._model.modules()) != self._modules)
        for slot, original in self._originals.items():
            if (slot in self._state or not keep_edits) and not original.put_back():
                logger.warning(_NOT_PUT_BACK, type(self._model).__name__, label(slot))
        self._spare = None if self._originals or self._state else self._attributes
        self._originals.clear()
        self._state.clear()
        self._attributes = None

    def _read_attributes(self) -> Attributes:
        spare, self._spare, self._aliases = self._spare, None, None
        self._attributes = spare if spare and spare.renew() else Attributes(self._model, ignored=self._state)
        self._owners.update(self._attributes.owners)
        return self._attributes


def label(slot: Slot) -> str:
    return ".".join(slot).lstrip(".")


def _outer_variables(forward: Any) -> dict[str, Any]:
    """The closure and globals that a user's own forward reads. They may be counters, so they are never put back."""
    function = getattr(forward, "__func__", getattr(forward, "func", forward))
    if not inspect.isfunction(function):
        return dict(getattr(function, "__dict__", {}))
    if function.__globals__.get("__name__", "").partition(".")[0] in ("diffusers", "accelerate", "torch", "peft"):
        return {}
    variables = inspect.getclosurevars(function)
    named = {**variables.globals, **variables.nonlocals}
    return {name: dict(vars(value)) if is_helper(value) else value for name, value in named.items()}
