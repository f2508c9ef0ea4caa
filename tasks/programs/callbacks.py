"""`TrainerCallback` and `LightningCallback`: the adapters of `stepsafe exec`, with the keeper on a thread of rank 0."""

from __future__ import annotations

import collections
import importlib
import os
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch

from stepsafe.storage.errors import BadInput, StepsafeError
from stepsafe.storage.job import Job
from stepsafe.storage.mirror import restore_if_lost
from stepsafe.tasks.agent.adapters import lightning, trainer
from stepsafe.tasks.agent.link import Link, rank_and_count
from stepsafe.tasks.agent.phase import SEVERAL_MACHINES
from stepsafe.tasks.agent.wire import ADDRESS, Message
from stepsafe.tasks.process.unsupervised import looking_after
from stepsafe.tasks.programs.identity import KIND
from stepsafe.tasks.programs.keeper import Keeper, Options
from stepsafe.tasks.programs.server import Server
from stepsafe.tasks.specs.base import BudgetSpec, LivenessSpec
from stepsafe.tasks.specs.job_file import validate
from stepsafe.tasks.specs.train import TrainCheckpoints
from stepsafe.tasks.stopping import Limits, limits_for

_SECONDS_FOR_OTHER_RANKS = 60


class _Protection:
    """What both callbacks are. They handle none of the framework's events, which come too late for a resume."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        config: Any = None,
        seed: int | None = None,
        allow_inexact: bool = False,
        trackers: Sequence[str] = (),
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        budget = {name: options.pop(name) for name in BudgetSpec.model_fields if name in options}
        alive = {name: options.pop(name) for name in LivenessSpec.model_fields if name in options}
        self._liveness = validate(LivenessSpec, alive).options()
        if mirror := options.get("mirror"):
            options["mirror"] = os.fspath(mirror)
        self._budget, self._budget_id = validate(BudgetSpec, budget).options(), uuid.uuid4().hex
        saving = validate(TrainCheckpoints, options).options()
        self._options = Options(saving, Limits(), trackers, None if allow_inexact else "pass allow_inexact=True")
        self._job_arguments = Job(url, storage_options).url, storage_options
        self._definition = {"callback": type(self).__name__, "config": config, "seed": seed}
        self.opened: collections.Counter[str] = collections.Counter()
        self._hook()

    def _hook(self) -> None:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A rank that Lightning spawns gets its callbacks by pickle, and needs the hooks too."""
        vars(self).update(state)
        self._hook()

    @contextmanager
    def protect_with_stepsafe(self) -> Iterator[Link]:
        """Around one `train()` or `fit()`, on every rank."""
        rank, ranks = rank_and_count()
        with ExitStack() as stack:
            found: list[Any] = [None]
            if rank == 0:
                try:
                    found[0] = stack.enter_context(self._keeping())
                except StepsafeError as error:
                    found[0] = error.to_json()
            if ranks > 1:
                torch.distributed.broadcast_object_list(found)
            if isinstance(found[0], dict):
                _raise(found[0])
            if not os.path.exists(found[0]):
                raise BadInput(SEVERAL_MACHINES)
            link = Link(found[0], _raise)
            stack.callback(link.close)
            yield link

    @contextmanager
    def _keeping(self) -> Iterator[str]:
        job, keeper = Job(*self._job_arguments), None
        with ExitStack() as stack:
            stack.enter_context(looking_after(job, self._liveness, lambda: keeper and keeper.attempt))
            if mirror := self._options.saving.mirror:
                restore_if_lost(job, mirror)
            identity = job.identify(KIND, self._definition)
            options = replace(self._options, limits=limits_for(job, self._budget, self._budget_id))
            keeper = stack.enter_context(Keeper(job, options))
            server = stack.enter_context(Server(identity.id))
            server.keeper.set_result(keeper)
            try:
                yield server.address
            except StepsafeError:
                server.wait_for_others(_SECONDS_FOR_OTHER_RANKS)
                raise
            server.wait_for_others(_SECONDS_FOR_OTHER_RANKS)
            keeper.finish(may_train_again=True)


def _raise(error: Message) -> NoReturn:
    raise StepsafeError.from_json(error)


def _install(adapter: Any, module: str) -> None:
    if ADDRESS not in os.environ:  # under `stepsafe exec` the hooks are there already
        adapter.install(importlib.import_module(module))


def _trainer_callback() -> type:
    from transformers import TrainerCallback as Base

    class TrainerCallback(_Protection, Base):  # type: ignore[misc]
        """Makes transformers' Trainer resume exactly: `Trainer(..., callbacks=[stepsafe.TrainerCallback(url)])`.

        It takes the options of `stepsafe.Run` for checkpoints, budgets and staying alive.
        A spent budget or SIGTERM raises `Paused`.
        """

        def _hook(self) -> None:
            _install(trainer, "transformers.trainer")

    return TrainerCallback


def _lightning_callback() -> type:
    """Lightning comes under two names, and its Trainer takes only callbacks of its own."""
    packages = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules] or [
        "lightning.pytorch"
    ]
    try:
        bases = [importlib.import_module(package).Callback for package in packages]
    except ImportError:
        raise BadInput("stepsafe.LightningCallback needs Lightning. Install it with `pip install lightning`.") from None

    class LightningCallback(_Protection, *bases):  # type: ignore[misc]
        """Makes Lightning resume exactly: `lightning.Trainer(..., callbacks=[stepsafe.LightningCallback(url)])`.

        It takes the options of `stepsafe.Run` for checkpoints, budgets and staying alive.
        A spent budget or SIGTERM raises `Paused`.
        """

        def _hook(self) -> None:
            for package in packages:
                _install(lightning, f"{package}.trainer.trainer")

    return LightningCallback


def __getattr__(name: str) -> type:
    """Each class is made at first use, since its base class comes from a framework that takes seconds to import."""
    if name not in (makers := {"TrainerCallback": _trainer_callback, "LightningCallback": _lightning_callback}):
        raise AttributeError(name)
    made = globals()[name] = makers[name]()
    made.__qualname__ = name
    return made
