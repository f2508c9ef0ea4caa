"""Noticing a loop that did not run to its end, and training that goes on outside any loop."""

from __future__ import annotations

import dis
import gc
import inspect
import logging
import shlex
from types import FrameType, TracebackType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from stepsafe.storage.errors import JobFailed

logger = logging.getLogger(__name__)

# One or two may only be warming up a compiler, or making the optimizer's state.
_MOST_UNPROTECTED_UPDATES = 2


def consuming_frame() -> FrameType | None:
    """Called from a generator: the function whose `for` draws from it, through any generators in between."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def is_raising(frame: FrameType | None) -> bool:
    """Whether an exception is passing through the frame's current instruction.

    A generator is closed in the same way after a `break` and after an exception. But with an exception, the instruction
    that drops the generator either raises it again, as at the end of a `finally`, or has a traceback pointing at it.
    False is no proof of a `break`: if a variable holds the generator, it is closed only later.
    """
    if frame is None:
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("RERAISE", "RAISE_VARARGS") or any(
        isinstance(holder, TracebackType) and holder.tb_frame is frame and holder.tb_lasti == frame.f_lasti
        for holder in gc.get_referrers(frame)
    )


def left_by_exception(url: str, step: int) -> JobFailed:
    return JobFailed(
        f"{url} is not finished: an exception left its loop in step {step}, and was caught. Nothing of that step is "
        "saved. Run it again to go on from its last checkpoint. To finish a job early, leave the loop with `break`."
    )


def warn_of_early_finish(url: str, step: int, earlier_step: int | None) -> None:
    command = ["stepsafe", "rm", url] if earlier_step is None else ["stepsafe", "rewind", f"{url}@{earlier_step}"]
    logger.warning(
        "The loop was left in step %d, so %s now counts as FINISHED. If an error caused that, and no `break` or "
        "`return`, run `%s` and then the job again.",
        step,
        url,
        shlex.join(command),
    )


class UnprotectedTraining:
    """Warns if optimizers step while a Run has no loop, as when it is wrapped around `Trainer.train()`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._updates = 0
        self._warned = False
        self._hook = register_optimizer_step_post_hook(self._count)

    def stop_watching(self) -> None:
        self._hook.remove()

    def warn(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "The Run of %s has seen no step, so it protects nothing: a kill loses all training so far. "
                "It saves only between the steps of `for step in run.steps(...)`. Train inside that loop.",
                self._url,
            )

    def _count(self, *_: Any) -> None:
        self._updates += 1
        if self._updates > _MOST_UNPROTECTED_UPDATES:
            self.warn()
