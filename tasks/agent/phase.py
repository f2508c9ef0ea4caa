"""One `train()`, `fit()` or nest of loops, as every adapter protects it.

phase.open(...)                      # if `saved` is then set, skip to the saved place, and there:
phase.restore(view); phase.resume(view, go_back)
phase.boundary(steps, view)          # each time that the loop is about to ask for a step's first batch
phase.boundary(steps, view, ended=True)
phase.close()
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from . import buckets, witness
from .carried import find
from .generators import global_generators, set_state, set_states, states_of
from .link import Link, flush_output, handles_sigusr1, rank_and_count
from .loaders import held, hooks
from .loaders.cursors import Cursor
from .loaders.passes import Pass, WayBack, describe
from .overlap import Deferral, Overlap
from .patching import unknown_version, untried_version
from .shared import SharedMemory
from .state import variables
from .state.graph import Scopes
from .state.handover import Handover
from .state.restoring import Restore
from .state.snapshot import Snapshot, Surveyor, as_tensors, document_in
from .state.variables import Holder
from .wire import FILE, Message

THOROUGH_EVERY = 25
"""Every so many saves, all bytes of the frozen weights are compared."""
SHARDED = (
    "Each rank holds only a part of the model, as under FSDP or DeepSpeed, and stepsafe cannot protect that yet. "
    "Use DDP, or a loop of your own with stepsafe.Run, which saves FSDP2."
)
SEVERAL_MACHINES = (
    "The ranks run on several machines, and stepsafe protects a program on one. "
    "Use a loop of your own with stepsafe.Run, which works across machines."
)

_handover = Handover()
os.register_at_fork(after_in_child=_handover.__init__)  # type: ignore[misc]  # a forked rank needs its own memory


@dataclass
class View:
    """The program at a boundary, as its adapter sees it."""

    holders: dict[str, Holder]
    place: dict[str, Any] = field(default_factory=dict)
    """Where the loop stands. It comes back as `Phase.saved`."""
    cursors: Sequence[Cursor] = ()
    """Those that `place` records."""
    rebound: Collection[str] = ()
    """The variables that the loop assigns at each step."""
    is_free: Callable[[str, Any], bool] = lambda _name, _value: True
    """Whether a plain variable that has not changed since training began stays as the new process sets it."""


class Phase:
    awaiting_first_save: Link | None = None

    def __init__(self, link: Link, name: str) -> None:
        self.link, self.name = link, name
        self.step = 0
        self.saved: dict[str, Any] | None = None
        """The place to go back to, until the resume is done."""
        self.saved_at_end = False
        self._surveyor = Surveyor()
        self._settings: dict[tuple[str, str], Any] = {}
        self._boundaries = self._saves = 0
        self._opening: Message | None = None
        self._overlap = Overlap(chosen=False)
        self._release_signals: Callable[[], object] = lambda: None
        self._is_open = self._wants_checksums = False

    def open(
        self, settings: Mapping[str, Any] | None = None, total: int | None = None, takes_sigterm: bool = False
    ) -> None:
        """`settings` define the result, and a resume with others is refused. `total` is this phase's steps.

        `takes_sigterm` replaces a handler that the framework has installed.
        """
        rank, ranks = rank_and_count()
        if int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) < ranks:
            self.link.refuse(SEVERAL_MACHINES)
        self.require("torch", hooks.missing_hooks())
        described = {"phase": self.name, "ranks": ranks, "total_steps": total, "settings": settings or {}}
        about = {"conditions": witness.conditions(), "sources": witness.sources()}
        handlers = [os.getpid()] if handles_sigusr1() else []
        reply = self.link.ask("open", rank=rank, described=described | about, sigusr1_pids=handlers)
        self.step, self._wants_checksums, self._is_open = reply["step"], True, True
        self._overlap = Overlap(reply["overlap"])
        self._release_signals = self.link.catch_signals(takes_sigterm or self.link.owns_process)
        if FILE in reply:
            self._tensors = SharedMemory(reply[FILE]).tensors(reply["slots"])
            self._document = document_in(self._tensors)
            self.saved, self.saved_at_end = self._document["place"], self._document["ended"]
            self.way = WayBack(reply["skips"], self.link.differs)
        elif self._opening:
            self._hand_in(self._opening)

    def require(self, library: str, lacks: Sequence[str]) -> None:
        if lacks:
            self.link.refuse(unknown_version(library, lacks))
        if warning := untried_version(library):
            self.link.warn(warning)

    def close(self) -> None:
        """Call however the phase has ended."""
        self._release_signals()
        self._overlap.close()
        if self._is_open:
            self._is_open, Phase.awaiting_first_save = False, None
            self.link.ask("close", signalled=self.link.signalled)

    def save_opening(self, view: View) -> None:
        """Save the state before the first step, so that no restart falls back on the program's own checkpoints.

        Before `open`, the copy is only kept ready: the loop may turn out not to train.
        """
        scopes = _scopes(view)
        self._settings = {
            (scope, name): value
            for scope, names in scopes.items()
            for name, value in names.items()
            if variables.is_setting(value)
        }
        del scopes
        self._opening, _ = self._capture(view, opening=True, ended=False)
        if self._is_open:
            witness.log.forget()
            witness.checksums(wanted=False)
            self._hand_in(self._opening)

    def boundary(self, steps: int, view: Callable[[], View], ended: bool = False) -> str | None:
        """Report the steps since the last boundary, and save if the keeper says so. Returns a reason to pause."""
        waited = self._overlap.settle()
        self.step += steps
        self._boundaries += 1
        held.forget_dropped()
        self.doubt(hooks.Reads.doubts)
        reply = self.link.ask(
            "step",
            boundary=self._boundaries,
            step=self.step,
            steps=steps,
            ended=ended,
            checksums=witness.checksums(self._wants_checksums and steps > 0 and not ended),
            logged=witness.log.end_step(self.step),
            metrics=witness.log.glimpse(),
            signalled=self.link.signalled,
            waited=waited,
        )
        self._wants_checksums = reply["checksums"]
        if reply["save"]:
            self._hand_in(*self._capture(view(), opening=False, ended=ended, overlapped=reply["overlap"]))
        elif self._boundaries == 1 and not ended:
            self._look_over(view())
        return reply["pause"]  # type: ignore[no-any-return]

    def doubt(self, doubts: Mapping[str, str]) -> None:
        for subject, reason in list(doubts.items()):
            self.link.warn(f"{subject} {reason}. A resume is not exact if training depends on it.")

    def _look_over(self, view: View) -> None:
        """After the first step, so that what a resume would lose is named now."""
        self._check(self._surveyor.take(_scopes(view), held.Places(()), False, False), view)

    def _check(self, snapshot: Snapshot, view: View) -> None:
        if snapshot.sharded and self._is_open:
            self.link.refuse(SHARDED)
        self.doubt(snapshot.doubts)
        for source in (source for cursor in view.cursors for source in cursor.passes):
            if source.loader.num_workers and not getattr(source.loader, "in_order", True):
                self.link.refuse(
                    f"The loader over {describe(source.loader)} has in_order=False, so no two runs get the same "
                    "batches. Leave that option out."
                )

    def _capture(
        self, view: View, opening: bool, ended: bool, overlapped: bool = False
    ) -> tuple[Message, Deferral | None]:
        """Copies the state for the keeper, apart from what the deferral holds."""
        began = time.perf_counter()
        self._saves += 1
        thorough = ended or self._saves % THOROUGH_EVERY == 0
        generators = states_of(global_generators())
        places = held.Places([source for cursor in view.cursors for source in cursor.passes])
        scopes = self._without_free_settings(view)
        snapshot = self._surveyor.take(scopes, places, opening, thorough)
        self._check(snapshot, view)
        resting, loaders = hooks.resting(places.in_use)
        document = {
            "place": view.place,
            "ended": ended,
            "graph": snapshot.graph,
            "generators": generators,
            "resting": resting,
            "resting_loaders": [snapshot.numbers.get(id(loader)) for loader in loaders],
        }
        tensors = snapshot.tensors | as_tensors(document)
        flush_output()
        self.link.ask("free")
        where, changed = _handover.place(tensors, snapshot.may_be_frozen, thorough)
        deferral = self._overlap.defer(changed) if overlapped else None
        late = deferral.tensors if deferral else {}
        _handover.copy({name: tensor for name, tensor in changed.items() if name not in late})
        for name in _handover.missed:
            self.link.warn(
                f"{name} seemed frozen, but a few of its values were changed through `.data`. From now on it is saved "
                f"each time. The last {THOROUGH_EVERY} checkpoints may hold older values of it."
            )
        described = {
            "ended": ended,
            "tied": snapshot.tied,
            "trainable": snapshot.trainable,
            "sharded": bool(snapshot.sharded),
        }
        return where | described | {"blocked": time.perf_counter() - began}, deferral if late else None

    def _without_free_settings(self, view: View) -> Scopes:
        absent = object()
        return {
            scope: {
                name: value
                for name, value in names.items()
                if not (self._settings.get((scope, name), absent) is value and view.is_free(name, value))
            }
            for scope, names in _scopes(view).items()
        }

    def _hand_in(self, state: Message, deferral: Deferral | None = None) -> None:
        if state.pop("sharded"):
            self.link.refuse(SHARDED)
        is_opening, self._opening = state is self._opening, None
        rows = [] if is_opening else witness.log.take()
        state |= {"boundary": self._boundaries, "step": self.step, "rows": rows}
        if deferral:
            deferral.start(_handover.copy, then=lambda void: self.link.ask("state", void=void, **state))
        else:
            self.link.ask("state", void=None, **state)
        if is_opening:
            Phase.awaiting_first_save = self.link

    @staticmethod
    def before_own_save() -> None:
        """If the program's own checkpoint existed and ours did not, a restart would resume from theirs."""
        if (link := Phase.awaiting_first_save) is not None:
            Phase.awaiting_first_save = None
            link.ask("durable")

    def restore_weights(self, holders: Mapping[str, Holder]) -> None:
        """For the code that runs on the way to the saved place, which may draw samples from the model."""
        Restore(self._document["graph"], self._tensors).weights_into(_scopes(View(dict(holders))))

    def restore(self, view: View) -> None:
        """Put the state back, so that the iterators can be made again. `resume` follows."""
        self._restored = self._restore(view, None, {})

    def resume(self, view: View, go_back: Callable[[], Sequence[Pass]] = tuple) -> None:
        """`go_back` brings the loop's own iterator to its place, and returns the passes that it uses."""
        document, objects = self._document, self._restored
        iterators, in_use = {}, []
        for number, node in enumerate(document["graph"]["nodes"]):
            if "source" in node:
                source = objects.get(node["source"][0]) if node["source"] else None
                iterators[number], passes = held.bring_back(node, objects.get(number), source, self.way)
                in_use += passes
        in_use += go_back()
        idle = [hooks.UNSEEN if number is None else objects.get(number) for number in document["resting_loaders"]]
        hooks.wake(document["resting"], idle, in_use, self.way)
        self.way.check_that_none_is_held()
        for each in objects.values():
            buckets.put_in_order(each)
        # Going back has run the program's code and drawn random numbers, so restore once more.
        made = {number: iterator for number, iterator in iterators.items() if iterator is not None}
        self._check_data_and_generators(self._restore(view, self._placeholder, made))
        stored = document["graph"]["variables"]
        self._settings = {
            (scope, name): value
            for scope, names in _scopes(view).items()
            for name, value in names.items()
            if variables.is_setting(value) and name not in stored.get(scope, ())
        }
        if any(name.startswith("cuda") for name in document["generators"]) and torch.cuda.is_available():
            torch.cuda.init()
        set_states(global_generators(), document["generators"])
        witness.log.forget()
        witness.checksums(wanted=False)
        self.saved = None
        del self._document, self._tensors, self._restored
        self.link.ask("resumed")

    def _restore(self, view: View, stand_in: Any, known: Mapping[int, Any]) -> dict[int, Any]:
        restore = Restore(self._document["graph"], self._tensors, stand_in, known)
        for scope, values in restore.into(_scopes(view), view.rebound).items():
            variables.assign(view.holders[scope], values)
        return restore.objects

    def _check_data_and_generators(self, objects: Mapping[int, Any]) -> None:
        for number, node in enumerate(self._document["graph"]["nodes"]):
            live = objects.get(number)
            if "as_built" in node and live is not None and self._surveyor.as_built.add(live) != node["as_built"]:
                self.link.differs(f"{node['path']} is not what the program built at first")
            for path, state in node.get("generators", ()) if live is not None else ():
                if (generator := find(live, tuple(path))) is not None:
                    set_state(generator, state)

    def _placeholder(self, kind: str) -> Any:
        return Placeholder(self.link, kind)


class Placeholder:
    """Takes the place of an object that the loop made and that could not be stored. It is harmless until used."""

    __slots__ = ("_kind", "_link")

    def __init__(self, link: Link, kind: str) -> None:
        self._link, self._kind = link, kind.replace(":", ".")

    def _stop(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        frame = variables.own_frames(sys._getframe())[-1:]
        where = "".join(f"{each.f_code.co_filename}, line {each.f_lineno}, " for each in frame) or "the program "
        self._link.lost(
            f"{where}uses a {self._kind} that was made inside the loop before the checkpoint, and could not be stored. "
            "Make it before the loop, and run the command again."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as `copy`, `inspect` and our own walk ask
            raise AttributeError(name)
        self._stop()

    __call__ = __bool__ = __iter__ = __len__ = __getitem__ = __setitem__ = __enter__ = __exit__ = __str__ = _stop


def _scopes(view: View) -> dict[str, dict[str, Any]]:
    return {name: variables.read(holder) for name, holder in view.holders.items()}
