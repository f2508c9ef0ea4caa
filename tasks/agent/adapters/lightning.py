"""Lightning. Its own restart logic is never entered: its counters are put back as they were between two batches."""

from __future__ import annotations

import dataclasses
import functools
import glob
import math
import os
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from .. import witness
from ..loaders import hooks
from ..loaders.cursors import Cursor
from ..loaders.passes import Pass
from ..patching import around, missing
from ..phase import SEVERAL_MACHINES, SHARDED, Phase, View
from ..state.reach import EVERY_FIELD, look_into
from .common import before_own_save, framework_phase, holders_around, hook_torch, is_protected

_FIELDS = {
    "trainer.trainer:Trainer": (
        *("fit_loop", "_logger_connector", "callbacks", "datamodule", "should_stop", "accumulate_grad_batches"),
    ),
    "loops.fit_loop:_FitLoop": ("epoch_progress", "epoch_loop"),
    "loops.training_epoch_loop:_TrainingEpochLoop": (
        *("batch_progress", "scheduler_progress", "automatic_optimization", "manual_optimization"),
        *("val_loop", "_results", "_batches_that_stepped"),
    ),
    "loops.optimization.automatic:_AutomaticOptimization": ("optim_progress",),
    "loops.optimization.manual:_ManualOptimization": ("optim_step_progress",),
    "loops.evaluation_loop:_EvaluationLoop": ("batch_progress", "_has_run", "_seen_batches_per_dataloader"),
    "loops.progress:_BaseProgress": EVERY_FIELD,
    "trainer.connectors.logger_connector.logger_connector:_LoggerConnector": (
        *("_progress_bar_metrics", "_logged_metrics", "_callback_metrics", "_first_loop_iter"),
    ),
    "trainer.connectors.logger_connector.result:_ResultCollection": (),
    "core.optimizer:LightningOptimizer": ("_optimizer",),
    "utilities.types:LRSchedulerConfig": EVERY_FIELD,
    "callbacks.progress.progress_bar:ProgressBar": None,
    "callbacks.timer:Timer": None,
}
_NEEDED = (
    *("_run", "_run_stage", "_checkpoint_connector._restore_modules_and_callbacks"),
    *("_logger_connector._logged_metrics", "fit_loop.on_run_start", "fit_loop.on_run_end", "fit_loop._data_fetcher"),
    *("fit_loop._last_train_dl_reload_epoch", "fit_loop.epoch_loop.advance", "fit_loop.epoch_loop._results"),
    *("fit_loop.epoch_loop.batch_progress", "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch"),
)
_SETTINGS = ("max_epochs", "max_steps", "gradient_clip_val", "num_training_batches")
_SHARDING = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAFSDPStrategy")

_fits: list[_Fit] = []


def _named(package: str, path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(sys.modules.get(f"{package}.{module}"), name, None)


@functools.cache
def install(module: ModuleType) -> None:
    """`module` is that of the Trainer, in `lightning.pytorch` or in `pytorch_lightning`."""
    hook_torch()
    package = module.__name__.removesuffix(".trainer.trainer")
    for path, fields in _FIELDS.items():
        if kind := _named(package, path):
            look_into(kind, fields)
    around(module.Trainer, "_run")(functools.partial(_run, package))
    around(module.Trainer, "save_checkpoint")(before_own_save)
    for path, name, hook in (
        ("trainer.connectors.checkpoint_connector:_CheckpointConnector", "_restore_modules_and_callbacks", _Fit.begin),
        ("trainer.trainer:Trainer", "_run_stage", _Fit.run),
        ("loops.fit_loop:_FitLoop", "on_run_start", _Fit.start),
        ("loops.fit_loop:_FitLoop", "on_run_end", _Fit.end),
        ("loops.training_epoch_loop:_TrainingEpochLoop", "advance", _Fit.advance),
        ("loops.fetchers:_DataFetcher", "__iter__", _Fit.new_epoch),
        ("loops.fetchers:_DataFetcher", "__next__", _Fit.draw),
        ("callbacks.model_checkpoint:ModelCheckpoint", "file_exists", _Fit.file_exists),
    ):
        around(_named(package, path), name)(functools.partial(_in_fit, hook))


def _in_fit(hook: Any, theirs: Any, *arguments: Any, **keywords: Any) -> Any:
    return hook(_fits[0], theirs, *arguments, **keywords) if _fits else theirs(*arguments, **keywords)


def _run(package: str, theirs: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """Each rank comes here, also one that Lightning has spawned."""
    if trainer.state.fn.value != "fit" or _fits or not is_protected(trainer.callbacks):
        return theirs(trainer, *arguments, **keywords)
    with ExitStack() as stack:
        _fits.append(_Fit(package, trainer, stack))
        stack.callback(_fits.clear)
        stack.callback(hooks.forget_sleeping)  # Lightning ends persistent workers with the fit
        _fits[0].refuse_the_unknown()
        return theirs(trainer, *arguments, **keywords)


class _Fit:
    def __init__(self, package: str, trainer: Any, stack: ExitStack) -> None:
        self._package, self._trainer, self._stack = package, trainer, stack
        self._cursor = Cursor({})
        self._reported = 0
        self._is_running = self._has_opened = False
        """Until the fit itself runs, a learning rate finder may use the same loops."""
        self._orphans: set[str] = set()

    @functools.cached_property
    def _phase(self) -> Phase:
        """Made at first use. A callback needs the process group for it, which Lightning sets up first."""
        return self._stack.enter_context(framework_phase("Trainer.fit", self._trainer.callbacks))

    def refuse_the_unknown(self) -> None:
        trainer = self._trainer
        if absent := missing(trainer, _NEEDED) + [path for path in _FIELDS if not _named(self._package, path)]:
            self._phase.require(self._package, absent)
        if any(kind.__name__ in _SHARDING for kind in type(trainer.strategy).__mro__):
            self._phase.link.refuse(SHARDED)
        if trainer.num_nodes > 1:
            self._phase.link.refuse(SEVERAL_MACHINES)

    def begin(self, theirs: Any, connector: Any, path: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Our checkpoint replaces the program's, which a kill may have cut short."""
        is_recorded = connector.trainer is self._trainer and self._phase.name in self._phase.link.recorded
        return theirs(connector, None if is_recorded else path, *arguments, **keywords)

    def run(self, theirs: Any, trainer: Any) -> Any:
        self._is_running |= trainer is self._trainer
        return theirs(trainer)

    def _view(self, place: dict[str, Any] | None = None) -> View:
        trainer = self._trainer
        roots = {
            "model": trainer.lightning_module,
            "optimizers": trainer.optimizers,
            "schedulers": trainer.lr_scheduler_configs,
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            "wrapped": trainer.strategy.model,
            "loaders": trainer.fit_loop._combined_loader.flattened,
            "evaluation_loaders": trainer.val_dataloaders,
            "trainer": trainer,
        }
        return View(
            {"Lightning": roots} | holders_around(sys._getframe(), self._phase.link), place or {}, [self._cursor]
        )

    def _place(self) -> dict[str, Any]:
        loop = self._trainer.fit_loop
        return {
            "batches": loop.epoch_loop.batch_progress.current.ready,
            "cursor": self._cursor.record(),
            "loaded_at": loop._last_train_dl_reload_epoch,
            "evaluation_loaded_at": loop.epoch_loop.val_loop._last_val_dl_reload_epoch,
            "results": {key: _describe(result) for key, result in loop.epoch_loop._results.items()},
            "files": self._checkpoint_files(),
        }

    def start(self, theirs: Any, loop: Any) -> None:
        theirs(loop)
        if not (self._is_running and loop is self._trainer.fit_loop):
            return
        trainer, phase = self._trainer, self._phase
        phase.require(self._package, ())
        self._check_schedule(loop)
        total = trainer.estimated_stepping_batches
        settings = {name: getattr(trainer, name) for name in _SETTINGS} | _plain(
            trainer.lightning_module.hparams_initial
        )
        # After SIGTERM, Lightning would end the program with status 0, as if it had finished.
        phase.open(settings, total - trainer.global_step if 0 < total < math.inf else None, takes_sigterm=True)
        self._reported = trainer.global_step
        if (saved := phase.saved) is None:
            return
        self._has_opened = True
        self._rebuild_results(saved["results"])
        phase.restore(self._view())
        self._orphans = set(self._checkpoint_files()) - set(saved["files"])
        if phase.saved_at_end:
            phase.resume(self._view())
        else:
            self._reload_data(loop, saved)

    def _check_schedule(self, loop: Any) -> None:
        trainer, link = self._trainer, self._phase.link
        if type(loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
            link.refuse("training_step takes `dataloader_iter`, and stepsafe cannot follow that. Let it take `batch`.")
        timers = [each for each in trainer.callbacks if type(each).__name__ == "Timer" and each._duration]
        if timers or getattr(trainer, "_val_check_time_interval", None):
            self._phase.doubt({"Lightning's max_time or val_check_interval": "goes by the clock"})

    def _rebuild_results(self, described: dict[str, Any]) -> None:
        """`self.log` makes its running sums at first use. They must exist for the restore to fill them."""
        module = sys.modules[f"{self._package}.trainer.connectors.logger_connector.result"]
        trainer = self._trainer
        for key, result in described.items():
            meta = module._Metadata(**result["meta"] | {"reduce_fx": getattr(torch, result["reduce"])})
            meta.sync = module._Sync(fn=trainer.strategy.reduce, _should=result["sync"], rank_zero_only=result["alone"])
            made = module._ResultMetric(meta, result["is_tensor"])
            trainer.fit_loop.epoch_loop._results[key] = made.to(trainer.strategy.root_device)

    def _reload_data(self, loop: Any, saved: dict[str, Any]) -> None:
        """Ask for the loaders as of the epochs in which they were last asked for."""
        trainer, progress, evaluation = self._trainer, loop.epoch_progress.current, loop.epoch_loop.val_loop
        now, reloads = progress.completed, trainer.reload_dataloaders_every_n_epochs
        if reloads and saved["loaded_at"]:
            progress.completed, loop._last_train_dl_reload_epoch = saved["loaded_at"], -math.inf
            loop.setup_data()
        if (epoch := saved["evaluation_loaded_at"]) >= 0 and (trainer.val_dataloaders is None or (reloads and epoch)):
            progress.completed, evaluation._combined_loader, trainer.validating = epoch, None, True
            evaluation.setup_data()
            trainer.training = True
        progress.completed = now

    def new_epoch(self, theirs: Any, fetcher: Any) -> Any:
        if fetcher is self._trainer.fit_loop._data_fetcher:
            self._cursor = Cursor({})
            self._cursor.trains = True
        return theirs(fetcher)

    def draw(self, theirs: Any, fetcher: Any) -> Any:
        is_training = fetcher is self._trainer.fit_loop._data_fetcher
        return self._cursor.draw(functools.partial(theirs, fetcher)) if is_training else theirs(fetcher)

    def advance(self, theirs: Any, loop: Any, fetcher: Any) -> Any:
        if self._is_running and loop.trainer is self._trainer:
            if (saved := self._phase.saved) is not None:
                self._phase.restore(self._view())
                self._phase.resume(self._view(), functools.partial(self._go_back, fetcher, saved))
                self._reported = self._trainer.global_step
            elif not self._has_opened:
                self._has_opened = True
                self._phase.save_opening(self._view(self._place()))
            elif self._trainer.global_step > self._reported:
                self._boundary(ended=False)
        return theirs(loop, fetcher)

    def _go_back(self, fetcher: Any, saved: dict[str, Any]) -> list[Pass]:
        """The base class makes the iterator, and the fetcher's own `__iter__` would go on to read ahead."""
        base = _named(self._package, "loops.fetchers:_DataFetcher")
        record, ahead = saved["cursor"], getattr(fetcher, "prefetch_batches", 0)
        base.__iter__(fetcher)
        with self._cursor.going_back(record, self._phase.way):
            if fetcher.length is None:
                fetcher.batches += [base.__next__(fetcher) for _ in range(min(ahead, record["count"]))]
            while self._cursor.count < record["count"]:
                next(fetcher)
        fetcher.fetched = max(fetcher.fetched, saved["batches"])  # Lightning's own resume counts batches as fetched
        return self._cursor.passes

    def _boundary(self, ended: bool) -> None:
        trainer = self._trainer
        steps, self._reported = trainer.global_step - self._reported, trainer.global_step
        witness.log.add(trainer._logger_connector._callback_metrics)
        if reason := self._phase.boundary(steps, lambda: self._view(self._place()), ended):
            self._phase.link.pause(reason)

    def end(self, theirs: Any, loop: Any) -> Any:
        if self._is_running and loop is self._trainer.fit_loop:
            if self._phase.saved is not None:
                self._phase.link.lost("The fit ended before it came to the saved step. Undo the change to its limits.")
            if not self._phase.saved_at_end:
                self._boundary(ended=True)
        return theirs(loop)

    def _checkpoint_files(self) -> list[str]:
        folders = {str(each.dirpath) for each in self._trainer.checkpoint_callbacks if getattr(each, "dirpath", None)}
        return sorted(path for folder in folders for path in glob.glob(os.path.join(glob.escape(folder), "*")))

    def file_exists(self, theirs: Any, callback: Any, path: Any, *arguments: Any) -> bool:
        """A file that a lost step wrote is written over. Else it would stay, beside a new one that ends in -v1."""
        exists, is_orphan = theirs(callback, path, *arguments), str(path) in self._orphans
        self._orphans.discard(str(path))
        return bool(exists) and not is_orphan


def _describe(result: Any) -> dict[str, Any]:
    meta = result.meta
    fields = {each.name: getattr(meta, each.name) for each in dataclasses.fields(meta)}
    return {
        "meta": {name: value for name, value in fields.items() if name not in ("reduce_fx", "_sync")},
        "reduce": meta.reduce_fx.__name__,
        "sync": meta.sync.should,
        "alone": meta.sync.rank_zero_only,
        "is_tensor": result.is_tensor,
    }


def _plain(hyperparameters: Any) -> dict[str, Any]:
    """Text is left out, since it is often the path of a new folder."""
    return {str(name): value for name, value in dict(hyperparameters).items() if type(value) in (int, float, bool)}
