"""transformers' Trainer, and so TRL and PEFT.

Versions 4 and 5 cut the loop into other methods, but call the same hooks from frames with the same variables. A resume
sets the first epoch in that frame. It gives the epoch's finished steps no batches, so that they do nothing.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import witness
from ..loaders.cursors import Cursor
from ..loaders.passes import Pass
from ..patching import around, missing, missing_variables
from ..phase import SHARDED, Phase, View
from ..state import variables
from ..state.reach import look_into
from . import accelerate
from .common import before_own_save, framework_phase, holders_around, hook_torch, is_protected

_METHODS = ("get_batch_samples", "_inner_training_loop", "_maybe_log_save_evaluate", "_evaluate", "_load_best_model")
# What the loop keeps in its frame from step to step, and what it chose as training began.
_CARRIED = ("step", "tr_loss", "grad_norm", "learning_rate", "rng_to_sync")
_CHOSEN = ("steps_trained_in_current_epoch", "resume_from_checkpoint")
_SETTINGS = (
    *("seed", "data_seed", "per_device_train_batch_size", "gradient_accumulation_steps", "learning_rate"),
    *("num_train_epochs", "max_steps", "weight_decay", "max_grad_norm", "dataloader_num_workers"),
)
_REPORTING_CALLBACKS = ("transformers.integrations", "transformers.utils.notebook")


@functools.cache
def install(module: ModuleType) -> None:
    hook_torch()
    accelerate.show_state()
    callbacks = sys.modules["transformers.trainer_callback"]
    for kind in (module.Trainer, callbacks.TrainerState, callbacks.TrainerControl, callbacks.TrainerCallback):
        look_into(kind)
    look_into(callbacks.CallbackHandler, ("callbacks",))
    look_into(callbacks.ProgressCallback, None)
    around(module.Trainer, "train")(_train)
    around(module.Trainer, "_save_checkpoint")(before_own_save)


def _train(theirs: Any, trainer: Any, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
    callbacks = trainer.callback_handler.callbacks
    if not is_protected(callbacks):
        return theirs(trainer, resume_from_checkpoint, *arguments, **keywords)
    with framework_phase("Trainer.train", callbacks) as phase, ExitStack() as undo:
        _refuse_the_unknown(trainer, phase)
        for callback in callbacks:
            if type(callback).__module__.startswith(_REPORTING_CALLBACKS):
                look_into(type(callback), None)
        _Training(trainer, phase).hook(undo)
        # Our checkpoint replaces the program's, which a kill may have cut short.
        return theirs(
            trainer, None if phase.name in phase.link.recorded else resume_from_checkpoint, *arguments, **keywords
        )


def _refuse_the_unknown(trainer: Any, phase: Phase) -> None:
    base = sys.modules["transformers.trainer"].Trainer
    absent = missing(base, _METHODS)
    if not absent:
        absent += missing_variables(base._inner_training_loop, ("epochs_trained", "num_train_epochs", *_CHOSEN))
        absent += missing_variables(getattr(base, "_run_epoch", base._inner_training_loop), ("epoch", "step"))
    phase.require("transformers", absent)
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        phase.link.refuse(SHARDED)
    if trainer.args.auto_find_batch_size:
        phase.link.refuse(
            "auto_find_batch_size starts training again with whatever fits the GPU at that moment, so no resume could "
            "be exact. Set per_device_train_batch_size to the size that it finds."
        )


class _Training:
    """One call of `train()`. Its hooks lie on the instances, so that the Trainer's own frame is their caller."""

    def __init__(self, trainer: Any, phase: Phase) -> None:
        self._trainer, self._phase = trainer, phase
        self._iterator: Any = None
        self._cursor: Cursor | None = None
        self._requests = self._reported = 0
        """The calls of `get_batch_samples` in this epoch, and the last `global_step` that the phase knows of."""
        self._has_opened = self._epoch_has_ended = False

    def hook(self, undo: ExitStack) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        undo.enter_context(register_optimizer_step_pre_hook(self._require_known_loop))
        hooks: dict[Any, dict[str, Any]] = {
            handler: {"on_train_begin": self._train_begin, "on_epoch_end": self._epoch_end, "on_log": self._log},
            trainer: {
                "get_batch_samples": self._batches,
                "_maybe_log_save_evaluate": self._after_logging,
                "_evaluate": self._unless_resuming,
                "_load_rng_state": self._unless_resuming,
                "_load_best_model": self._load_best_model,
            },
        }
        for owner, by_name in hooks.items():
            for name, hook in by_name.items():
                earlier = {name: vars(owner)[name]} if name in vars(owner) else {}
                undo.callback(vars(owner).update, earlier)
                undo.callback(vars(owner).pop, name, None)
                around(owner, name)(hook)

    def _require_known_loop(self, *_step: Any) -> None:
        if self._cursor is None:
            self._phase.link.refuse(
                f"{type(self._trainer).__name__} trains in a loop of its own, with no call of get_batch_samples, so "
                "stepsafe cannot find its steps. Use the Trainer's loop, or a loop of your own with stepsafe.Run."
            )

    def _view(self, frame: FrameType, place: dict[str, Any] | None = None) -> View:
        roots = {"model": self._trainer.model, "optimizer": self._trainer.optimizer, "trainer": self._trainer}
        holders = {"Trainer": roots, "loop": variables.read(frame, _CARRIED)} | holders_around(frame, self._phase.link)
        return View(
            holders, place or {}, [self._cursor] if self._cursor else [], is_free=lambda name, _: name not in _CARRIED
        )

    def _train_begin(self, theirs: Any, *arguments: Any, **keywords: Any) -> Any:
        control, frame, phase, state = theirs(*arguments, **keywords), _caller(), self._phase, self._trainer.state
        begun = variables.read(frame, ("epochs_trained", "num_train_epochs", *_CHOSEN))
        self._epochs, self._reported = begun.pop("num_train_epochs"), state.global_step
        self._begun = begun | {
            "resume_from_checkpoint": begun["resume_from_checkpoint"] and str(begun["resume_from_checkpoint"])
        }
        phase.open(
            {name: getattr(self._trainer.args, name, None) for name in _SETTINGS}, state.max_steps - state.global_step
        )
        if (saved := phase.saved) is None:
            return control
        self._has_opened, self._begun = True, saved["begun"]
        # The Trainer makes these at first use. They must exist for their persistent workers to go on.
        for key in saved["evaluation_loaders"] if self._trainer.eval_dataset is not None else ():
            self._trainer.get_eval_dataloader(None if key == "eval" else key)
        self._restore(frame)
        self._require_best_model(may_come_again=not phase.saved_at_end)
        if phase.saved_at_end:
            self._resume(frame)
            variables.assign(frame, {"epochs_trained": self._epochs})
        else:
            # If the job began from a checkpoint of the program's own, its first epoch skipped some batches.
            same_epoch = saved["epoch"] == self._begun["epochs_trained"]
            variables.assign(frame, (self._begun if same_epoch else {}) | {"epochs_trained": saved["epoch"]})
        return self._trainer.control

    def _restore(self, frame: FrameType) -> None:
        self._phase.restore(self._view(frame))

    def _resume(self, frame: FrameType, go_back: Any = tuple) -> None:
        view = self._view(frame)
        self._phase.resume(view, go_back)
        own = frame.f_code.co_varnames
        variables.assign(
            frame, {name: value for name, value in variables.read(view.holders["loop"]).items() if name in own}
        )
        self._reported = self._trainer.state.global_step

    def _batches(self, theirs: Any, iterator: Any, *arguments: Any, **keywords: Any) -> Any:
        frame, phase = _caller(), self._phase
        if iterator is not self._iterator:
            self._iterator, self._cursor, self._requests = iterator, Cursor({}), 0
        self._requests += 1
        if (saved := phase.saved) is not None:
            if self._requests < saved["requests"]:
                return [], None
            self._restore(frame)
            self._resume(frame, functools.partial(self._go_back, saved["cursor"]))
        elif not self._has_opened:
            self._has_opened = True
            phase.save_opening(self._view(frame, self._place(frame)))
        elif self._trainer.state.global_step > self._reported:
            self._boundary(frame, ended=False)
        return theirs(self._drawn(), *arguments, **keywords)

    def _drawn(self) -> Iterator[Any]:
        assert self._cursor is not None
        self._cursor.trains = True
        return iter(functools.partial(self._cursor.draw, self._iterator.__next__), _NEVER)

    def _go_back(self, record: dict[str, Any]) -> list[Pass]:
        assert self._cursor is not None
        with self._cursor.going_back(record, self._phase.way):
            while self._cursor.count < record["count"]:
                self._cursor.draw(self._iterator.__next__)
        return self._cursor.passes

    def _place(self, frame: FrameType) -> dict[str, Any]:
        assert self._cursor is not None
        return {
            "begun": self._begun,
            "epoch": variables.read(frame, ["epoch"])["epoch"],
            "requests": self._requests,
            "cursor": self._cursor.record(),
            "evaluation_loaders": list(getattr(self._trainer, "_eval_dataloaders", ())),
        }

    def _boundary(self, frame: FrameType, ended: bool) -> None:
        steps, self._reported = self._trainer.state.global_step - self._reported, self._trainer.state.global_step
        if reason := self._phase.boundary(steps, lambda: self._view(frame, self._place(frame)), ended):
            self._phase.link.pause(reason)

    def _epoch_end(self, theirs: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._phase.saved is not None:
            self._phase.link.lost(
                "The Trainer's epoch ended before it came to the saved step. Undo the change to its data."
            )
        self._epoch_has_ended = True
        return theirs(*arguments, **keywords)

    def _after_logging(self, theirs: Any, *arguments: Any, **keywords: Any) -> Any:
        """Its call at the end of the last epoch is the last thing that the loop does."""
        result, frame = theirs(*arguments, **keywords), _caller()
        if self._epoch_has_ended and self._cursor:
            self._epoch_has_ended = False
            if (
                self._trainer.control.should_training_stop
                or variables.read(frame, ["epoch"])["epoch"] + 1 >= self._epochs
            ):
                self._boundary(frame, ended=True)
        return result

    def _unless_resuming(self, theirs: Any, *arguments: Any, **keywords: Any) -> Any:
        """`eval_on_start` has run before. After an ended phase is restored, it would log a second time."""
        skipped = self._phase.saved is not None or (self._phase.saved_at_end and self._cursor is None)
        return None if skipped else theirs(*arguments, **keywords)

    def _log(self, theirs: Any, args: Any, state: Any, control: Any, logs: Any, **keywords: Any) -> Any:
        witness.log.add(logs)
        return theirs(args, state, control, logs, **keywords)

    def _load_best_model(self, theirs: Any) -> Any:
        self._require_best_model(may_come_again=False)
        return theirs()

    def _require_best_model(self, may_come_again: bool) -> None:
        """The Trainer's own folder is not in the store. A lost step may have replaced the best one with a better."""
        args, best = self._trainer.args, self._trainer.state.best_model_checkpoint
        if not args.load_best_model_at_end or best is None or os.path.isdir(best):
            return
        folder = os.path.dirname(best)
        if not (
            may_come_again and os.path.isdir(folder) and any(n.startswith("checkpoint-") for n in os.listdir(folder))
        ):
            self._phase.link.differs(
                f"load_best_model_at_end needs {best}, which is not on this machine. Copy it here, and keep output_dir "
                "on a disk that outlives the machine"
            )


_NEVER = object()


def _caller() -> FrameType:
    """The frame that called the hooked method, past the hook and `around`'s wrapper."""
    return sys._getframe(3)
