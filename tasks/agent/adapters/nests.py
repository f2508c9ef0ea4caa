"""The program's own loops, in plain torch or Accelerate.

The loops that enclose an optimizer step are a nest. One of them is its boundary loop: before each of its turns, the
steps are reported and may be saved. A resume enters the same loops, takes the finished turns from each without
running their bodies, and puts the variables back.
"""

from __future__ import annotations

import collections
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType, TracebackType
from typing import Any

import numpy as np
import torch

from ..loaders.cursors import Cursor
from ..loaders.passes import Pass
from ..ownership import PACKAGES, is_library, package_at
from ..phase import Phase, View
from ..rewriting import Site
from ..state import variables
from ..state.origin import Origin, put_back
from ..values import GENERATORS
from .common import Process, attach_to_command

_SEQUENCES = (range, list, tuple, str, dict, torch.Tensor, np.ndarray)
_PLAIN = (list, tuple, dict, set, collections.deque, torch.Tensor, np.ndarray, *GENERATORS)
_TOTALS = ("max_train_steps", "total_steps", "max_steps", "max_iters", "num_steps")
_RETURNED = "<returned>"
# After this many runs in which it was no part of a nest, a loop is no longer watched.
_RUNS_UNTIL_QUIET = {False: 32, True: 1000}
MANY_STEPS = 200

stack: list[Loop] = []
"""The watched loops that are running, outermost first."""
_entered: collections.Counter[str] = collections.Counter()
_idle_runs: collections.Counter[str] = collections.Counter()
quiet: set[str] = set()
returned: list[Any] = []

os.register_at_fork(after_in_child=stack.clear)


def way_out() -> str:
    frame, outermost = sys._getframe().f_back, None
    while frame and not (stack and frame is stack[-1].frame):
        if (package := package_at(frame.f_code.co_filename)) and not is_library(package):
            outermost = package
        frame = frame.f_back
    if outermost:
        return f"If the loop is in the installed package {outermost}, add `--set environment.{PACKAGES}={outermost}`."
    return (
        "The loop must be a `for` or `while` in a file, on the main thread, and not in a generator or a compiled "
        "function. Or use stepsafe.Run."
    )


class _Ended(BaseException):
    """Takes a resume out of a nest that had ended, from the innermost loop to the outermost."""


class Loop:
    """One run of a `for` or `while`."""

    def __init__(self, site: Site, frame: FrameType) -> None:
        self.site, self.frame = site, frame
        self.turn = 0
        self.calls_backward = self.encloses_backward = False
        self.encloses_boundary = False
        self.saved: dict[str, Any] | None = None
        """Its part of the place that a resume is going back to."""
        self._children: collections.Counter[str] = collections.Counter()
        self._span: range | None = None
        self._turn_start: dict[str, Any] | None = None
        self._is_sequence = True
        self._is_cut_short = self._is_reentering = False

    def __enter__(self) -> None:
        parent = stack[-1] if stack else None
        entered = parent._children if parent else _entered
        entered[self.site.name] += 1
        self.key = [self.site.name, entered[self.site.name]]
        self.nest: Nest = parent.nest if parent else Nest(self)
        stack.append(self)
        self.saved = self.nest.saved_place_of_innermost()
        # Training that a resume meets on its way runs for one turn, so that the code after it finds its variables.
        self._is_cut_short = self.nest.is_resuming and not self.saved and self.site.name in self.nest.boundaries
        if self.saved:
            self.nest.prepare(self)
        sources = variables.visible(self.frame, self.site.reads)
        sources |= variables.globals_behind(sources.values())
        if self.saved and "cursor" in self.saved:
            self.cursor, assigned = Cursor.as_it_began(self.saved["cursor"], sources)
            variables.assign(self.frame, assigned)
        else:
            self.cursor = Cursor(sources)
        self._used_before = [name for name, each in sources.items() if _is_suspended(each)]
        if parent is None:
            self.nest.get_ready()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _trace: TracebackType | None
    ) -> bool:
        if not stack or stack[-1] is not self:  # in a forked process
            return False
        try:
            return len(stack) == 1 and self.nest.end(error)
        finally:
            stack.pop()
            self._count_run()
            del self.frame, self.cursor, self.nest

    def _count_run(self) -> None:
        name = self.site.name
        if self.encloses_boundary or name in self.nest.boundaries:
            _idle_runs[name] = -sys.maxsize
        _idle_runs[name] += 1
        if _idle_runs[name] >= _RUNS_UNTIL_QUIET[self.site.may_train]:
            quiet.add(name)

    def turns(self, iterable: Any) -> Iterator[Any]:
        if type(iterable) is range:  # the program's own resume may have moved its start
            self._span = iterable = range(*self.saved["range"]) if self.saved and self.saved.get("range") else iterable
        self._is_sequence = type(iterable) in _SEQUENCES
        return self._items(iter(iterable))

    def _items(self, iterator: Iterator[Any]) -> Iterator[Any]:
        advance = iterator.__next__
        # In a list, so that nothing here keeps an item alive after the program's `del`.
        item = self._go_back(partial(self._draw, advance)) if self.saved else []
        while True:
            if not item:
                if not self._head():
                    return
                try:
                    item.append(self._draw(advance))
                except StopIteration:
                    return
                self._begin_turn()
            yield item.pop()

    def _draw(self, advance: Callable[[], Any]) -> Any:
        return self.cursor.draw_unrecorded(advance) if self._is_sequence else self.cursor.draw(advance)

    def before_test(self) -> bool:
        if self.saved and not self.turn and self._go_back(None):
            self._is_reentering = True
            return True
        return self._head()

    def tested(self, holds: bool) -> bool:
        if self._is_reentering:
            self._is_reentering = False
            return True
        if holds:
            self._begin_turn()
        return holds

    def _head(self) -> bool:
        """Before each turn. Returns False to end the loop."""
        if self.saved:
            self.nest.missed_the_place(self)
        if self.site.name in self.nest.boundaries:
            self.nest.boundary(self)
        return not (self._is_cut_short and self.turn)

    def _begin_turn(self) -> None:
        if self.nest.pause and self.site.name in self.nest.boundaries:
            self.nest.leave()
        self.turn += 1
        if self._children:
            self._children.clear()
        if self.encloses_boundary:
            self._turn_start = Origin(self._plain_variables()).record

    def _plain_variables(self) -> dict[str, Any]:
        found = variables.visible(self.frame, self.site.uses).items()
        return {name: value for name, value in found if variables.is_setting(value) or type(value) in _PLAIN}

    def _go_back(self, draw: Callable[[], Any] | None) -> list[Any]:
        """Returns a list with the item of the turn to enter again. It is empty for the loop where the place lies."""
        saved, item = self.saved, [None]
        assert saved is not None
        is_last = self.nest.is_last(saved)
        if is_last and self.nest.phase.saved_at_end:
            raise _Ended

        def draw_again() -> list[Pass]:
            if draw is not None:
                with self.cursor.going_back(saved["cursor"], self.nest.phase.way, checks_item=is_last):
                    while self.cursor.count < saved["turn"]:
                        item[0] = None  # `enumerate` would else keep an old item, in a tuple for later use
                        item[0] = draw()
                    item[0] = None if is_last else item[0]
            return [source for each in stack for source in each.cursor.passes]

        self.turn = saved["turn"]
        if is_last:
            self.nest.resume(self, draw_again)
            return []
        draw_again()
        self.encloses_boundary, self._turn_start = True, saved["turn_start"]
        if self._turn_start:
            variables.assign(self.frame, put_back(self._turn_start, self._plain_variables()))
        return item

    def place(self, is_last: bool) -> dict[str, Any]:
        span = self._span if self._span is None else [self._span.start, self._span.stop, self._span.step]
        place = {"key": self.key, "turn": self.turn, "range": span, "cursor": self.cursor.record()}
        return place if is_last else place | {"turn_start": self._turn_start}

    def doubts(self) -> dict[str, str]:
        reason = (
            "is a generator that outlives the loop over it, so its place cannot be stored. Draw from it with next()"
        )
        return {} if self.cursor.reads_loader else dict.fromkeys(self._used_before, reason)

    def total_steps(self) -> int | None:
        """Nothing tells how long a loop will train, but scripts use few names for it."""
        found = variables.visible(self.frame, ("args", *_TOTALS))
        names = getattr(found.get("args"), "__dict__", {}) | found
        return next((names[name] for name in _TOTALS if type(names.get(name)) is int and names[name] > 0), None)


def _is_suspended(value: Any) -> bool:
    return inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_SUSPENDED


class Nest:
    """An outermost loop and all that runs inside it. It becomes a phase at its first optimizer step."""

    _ready: Nest | None = None
    """The one whose opening state waits in shared memory."""

    def __init__(self, root: Loop) -> None:
        self.boundaries: set[str] = set()
        """The sites of its boundary loops."""
        self.pause: str | None = None
        self.result: dict[str, Any] = {}
        self._root, self._name = root.site, "{} #{}".format(*root.key)
        self._phase: Phase | None = None
        self._has_begun = False
        self._steps = 0
        self._last_boundary: Loop | None = None
        self._last_places: list[dict[str, Any]] = []
        self._assigned = set(root.site.assigns)
        if self._name in attach_to_command().recorded:
            self._begin(root)

    @property
    def phase(self) -> Phase:
        self._phase = self._phase or Phase(attach_to_command(), self._name)
        return self._phase

    @property
    def is_resuming(self) -> bool:
        return self._has_begun and self.phase.saved is not None

    def get_ready(self) -> None:
        """Copy the opening state now, since it is gone by the time that the first step shows this to be training."""
        if self._root.may_train and not self._has_begun and not _idle_runs[self._root.name]:
            self.phase.save_opening(self._view(stack[0], [stack[0].place(is_last=True)]))
            Nest._ready, self._opened = self, Process.opened.total()

    def _begin(self, loop: Loop) -> None:
        if self._phase and (Nest._ready is not self or self._opened != Process.opened.total()):
            self._phase = None  # a framework has trained meanwhile, and used the shared memory
        Nest._ready, self._has_begun, Process.in_loops = None, True, True
        self.phase.open(total=loop.total_steps())
        if saved := self.phase.saved:
            self.boundaries.update(saved["boundaries"])
            Process.opened |= collections.Counter(saved["opened"])

    def stepped(self) -> None:
        if self.is_resuming:
            return
        boundary = self._boundary_loop()
        if not self._has_begun:
            self._begin(boundary)
        self._steps += 1
        if self._steps == MANY_STEPS:
            self.phase.link.warn(
                f"{MANY_STEPS} steps have passed in one turn of the loop, with no chance to save. {way_out()}"
            )
        depth = stack.index(boundary)
        outer, inner = stack[:depth], stack[depth + 1 :]
        self.boundaries = self.boundaries - {each.site.name for each in inner} | {boundary.site.name}
        if boundary is not self._last_boundary:
            self._last_boundary, boundary.cursor.trains = boundary, True
            for each in outer:
                each.encloses_boundary = each.cursor.trains = True
            self._last_places = [*(each.place(is_last=False) for each in outer), {"key": boundary.key, "turn": 0}]
            self._assigned.update(*(each.site.assigns for each in (*outer, boundary)))
            self.phase.doubt(boundary.doubts())

    @staticmethod
    def _boundary_loop() -> Loop:
        """Between its turns no batch is half used, and no graph waits for `backward`."""
        choices = itertools.chain(
            (each for each in reversed(stack) if each.cursor.reads_loader),
            (each for each in stack if each.calls_backward),
            (each for each in reversed(stack) if each.encloses_backward),
        )
        return next(choices, stack[-1])

    def boundary(self, loop: Loop) -> None:
        if self.is_resuming or not (self._steps or self.pause):
            return
        steps, self._steps = self._steps, 0
        self.pause = self.phase.boundary(steps, lambda: self._view(loop, [each.place(each is loop) for each in stack]))
        # Any other pause waits to see whether there is another turn. If not, the job can finish in this run.
        if self.pause == "signal":
            self.leave()

    def leave(self) -> None:
        self.phase.link.pause(self.pause or "")

    def _view(self, loop: Loop, places: list[dict[str, Any]], ended: bool = False) -> View:
        def is_free(name: str, value: Any) -> bool:
            # Whole numbers come back, since the program's own resume may have moved a `first_epoch`.
            is_number = value is None or isinstance(value, int)
            return name not in self._assigned and (not is_number or name in loop.site.from_environment)

        holders = variables.holders(loop.frame) | ({_RETURNED: self.result} if ended else {})
        place = {"loops": places, "boundaries": sorted(self.boundaries), "opened": Process.opened}
        cursors = [] if ended or not places else [each.cursor for each in stack]
        return View(holders, place, cursors, () if ended else loop.site.assigns, is_free)

    def saved_place_of_innermost(self) -> dict[str, Any] | None:
        """The innermost loop's part of the saved place, if the resume goes through it."""
        places = self.phase.saved["loops"] if self.is_resuming and self.phase.saved else []
        on_the_way = len(stack) <= len(places) and (len(stack) == 1 or stack[-2].saved is not None)
        return places[len(stack) - 1] if on_the_way and places[len(stack) - 1]["key"] == stack[-1].key else None

    def is_last(self, place: dict[str, Any]) -> bool:
        return self.phase.saved is not None and place is self.phase.saved["loops"][-1]

    def prepare(self, loop: Loop) -> None:
        """Before the expression of a loop on the way is evaluated."""
        assert loop.saved is not None
        self._assigned.update(loop.site.assigns)
        if self.is_last(loop.saved) and not self.phase.saved_at_end:
            self.phase.restore(self._view(loop, []))
            if loop is stack[0] and not loop.saved["turn"]:  # the opening state, from before it made its iterator
                self.resume(loop, list)
        else:
            self.phase.restore_weights(variables.holders(loop.frame))

    def resume(self, loop: Loop, go_back: Callable[[], list[Pass]]) -> None:
        assert self.phase.saved is not None
        self._last_places = self.phase.saved["loops"]
        self.phase.resume(self._view(loop, []), go_back)
        for each in stack:
            each.saved = None

    def missed_the_place(self, loop: Loop) -> None:
        if self.phase.saved_at_end:
            raise _Ended  # the program has caught the first one
        self.phase.link.lost(
            f"The checkpoint was saved inside turn {loop.turn} of `{loop.site.name}`, and this time that turn does not "
            "lead there. Undo the change to the program or to what it reads."
        )

    def end(self, error: BaseException | None) -> bool:
        """Returns True if the error was only a resume on its way out."""
        if not self._has_begun:
            return False
        try:
            if self.is_resuming and (error is None or isinstance(error, _Ended)):
                self._pass_over()
            elif not self.is_resuming and (error is None or (isinstance(error, SystemExit) and not error.code)):
                self.result |= {} if error is None else {"exits": True}
                self.pause = self.phase.boundary(
                    self._steps, partial(self._view, stack[0], self._last_places, True), True
                )
                if self.pause:
                    self.leave()
        finally:
            Process.in_loops, self._last_boundary = False, None
            self.phase.close()
        return isinstance(error, _Ended)

    def _pass_over(self) -> None:
        if not self.phase.saved_at_end:
            self.missed_the_place(stack[0])
        view = self._view(stack[0], [], ended=True)
        self.phase.restore(view)
        self.phase.resume(view)
        if "exits" in self.result:
            sys.exit()
        if "value" in self.result:
            returned.append(self.result["value"])
