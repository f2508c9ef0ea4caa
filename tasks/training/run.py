"""`stepsafe.Run`: a training loop that can be killed at any instant, and ends with the same bytes."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any, Self

import torch

from stepsafe.storage import CheckpointStore
from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.manifest import is_view_path
from stepsafe.storage.job import Identity, Job
from stepsafe.storage.ranks import Ranks
from stepsafe.tasks.devices import deterministic_kernels
from stepsafe.tasks.options import Options
from stepsafe.tasks.rng import capture_generators, derive_seed, restore_generators, seed_generators
from stepsafe.tasks.stopping import Limits, limits_for
from stepsafe.tasks.training import parallel
from stepsafe.tasks.training.bookkeeping import record_early_failure
from stepsafe.tasks.training.context import Context, Outbox
from stepsafe.tasks.training.data import Batching, whole_number
from stepsafe.tasks.training.loop import Loop
from stepsafe.tasks.training.resume import require_import
from stepsafe.tasks.training.step import Step
from stepsafe.tasks.training.tracked import Selector, Tracked

_open: list[Run] = []


def current() -> Run | None:
    """The innermost run that is open in this process."""
    return _open[-1] if _open else None


class Run:
    """One attempt at the training job at a URL. Running the same code again resumes it.

        with stepsafe.Run("runs/mine", seed=0, every_steps=50) as run:
            model, optimizer = build()
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(1000, data=dataset, batch_size=64):
                loss = loss_of(model, step.batches[0])
                loss.backward(); optimizer.step(); optimizer.zero_grad()
                run.log(loss=loss)

    `seed` and `config`, any JSON value, define the result: changing them raises `JobChanged`. The other options may
    change between attempts, and mean what they mean in a job file's `checkpoint`, `budget` and `resources`.
    Leaving the block after the loop, or after a `break`, finishes the job. An exception saves nothing more.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        seed: int = 0,
        config: Any = None,
        every_steps: int | None = None,
        every_seconds: float | str | None = None,
        overhead: float | str | None = None,
        keep_last: int | None = 3,
        keep_every: int | None = None,
        keep_best: Mapping[str, Any] | None = None,
        max_staging_bytes: int | str | None = None,
        mirror: str | os.PathLike[str] | None = None,
        max_steps: int | None = None,
        max_time: float | str | None = None,
        stop_at: str | None = None,
        device: str | torch.device = "auto",
        strategy: str = "ddp",
        rank_timeout: float | str = 600,
        deterministic: bool = False,
        trackers: Sequence[str] = (),
        mapping: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        cadence = {"every_steps": every_steps, "every_seconds": every_seconds, "overhead": overhead}
        retention = {"keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
        copies = {"max_staging_bytes": max_staging_bytes, "mirror": mirror and os.fspath(mirror)}
        budget = {"max_steps": max_steps, "max_time": max_time, "stop_at": stop_at}
        ranks = {"strategy": strategy, "rank_timeout": rank_timeout}
        resources = {"device": device, "deterministic": deterministic, **ranks}
        self._options = Options.of(cadence | retention | copies, budget, resources, trackers, mapping)
        self.job = Job(url, storage_options)
        self.seed = whole_number("seed", seed, least=0)
        self.tracked = Tracked()
        self._definition = {"seed": self.seed, "config": config}
        self._budget_id = uuid.uuid4().hex
        self._details: dict[str, Any] = {}
        self._outbox = Outbox()
        self._entered: Loop | None = None
        self._last_step = 0

    @property
    def url(self) -> str:
        return self.job.url

    @property
    def step(self) -> int:
        """The number of completed steps. `track` sets it from the checkpoint."""
        return self._entered.completed if self._entered else self._last_step

    @property
    def metadata(self) -> dict[str, Any]:
        """JSON of your own, stored in the manifest of every checkpoint."""
        return self._outbox.metadata

    @property
    def _loop(self) -> Loop:
        if self._entered is None:
            raise BadInput("A Run works inside its block: `with stepsafe.Run(url) as run:`.")
        return self._entered

    def __enter__(self) -> Self:
        if self._entered is not None or self.tracked.members:
            raise BadInput("A Run can be entered once. Make a new one to resume the job.")
        resources = self._options.resources
        with ExitStack() as stack:
            if resources.deterministic:
                stack.enter_context(deterministic_kernels())
            self.device = parallel.take_device(resources.device)
            parallel.join_process_group(self.device, resources.rank_timeout)
            ranks = Ranks(resources.rank_timeout)
            # After an error it stays open, or the other ranks' loss of this one could be reported before the cause.
            stack.push(lambda _type, error, _traceback: None if error else ranks.close())
            self.rank, self.world_size = ranks.rank, ranks.size
            self.job.bound, limits = ranks.first(lambda: (self._identify(), self._limits()))
            if ranks.size > 1:
                ranks.each(self._require_common_store)
            parts = (self.tracked, self._outbox, self._options, limits, self.seed, self.device, self._details)
            self._entered = Loop(Context(CheckpointStore(self.job), ranks, *parts))
            # The same on every rank, so that all build the same weights.
            seed_generators(self.seed % (1 << 32))
            _open.append(self)
            stack.callback(_open.remove, self)
            self._stack = stack.pop_all()
        return self

    def _identify(self) -> Identity:
        if mirror := self._options.checkpoint.mirror:
            from stepsafe.storage.mirror import restore_if_lost

            restore_if_lost(self.job, mirror)
        require_import(self.job, self._options.mapping)
        return self.job.identify("train", self._definition)

    def _require_common_store(self) -> None:
        if self.job.identity() != self.job.bound:
            raise BadInput(f"Rank {self.rank} does not see rank 0's {self.url}. Use a store that all machines share.")

    def _limits(self) -> Limits:
        return limits_for(self.job, self._options.budget, self._budget_id)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        loop, self._entered = self._loop, None
        with self._stack:
            if error is not None and not loop.claimed and self.rank == 0:
                record_early_failure(self.job, error)
            try:
                loop.close(error)
            finally:
                self._last_step = loop.completed

    def parallelize(self, model: torch.nn.Module) -> torch.nn.Module:
        """Put the model on this rank's device, under DDP or FSDP2 among several. Make its optimizer afterwards."""
        return parallel.parallelize(model, self._options.resources.strategy, self.device, self.world_size)

    def track(
        self, *, frozen: Selector | Iterable[Selector] = (), omit: Selector | Iterable[Selector] = (), **objects: Any
    ) -> None:
        """Save these objects with every checkpoint, and restore them now if the job has one. Build them all first.

        `frozen` and `omit` take parameters, modules, or dotted names such as "model.encoder". Frozen weights never
        change and are written once. Omitted ones are not stored, so your code must build them the same every time.
        """
        if self._loop.started:
            raise BadInput("track() must come before steps(), or the checkpoints of this job would differ in content.")
        self.tracked.add(objects, frozen, omit)
        self._loop.restore(list(objects))

    def steps(
        self,
        total_steps: int,
        data: Any = None,
        batch_size: int | None = None,
        *,
        accumulate: int = 1,
        workers: int | None = None,
        shuffle: bool | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> Iterator[Step]:
        """The steps that are left of `total_steps`. Checkpoints are saved between them, and `Paused` is raised there.

        `data` is a data set or a DataLoader. `batch_size` counts samples over all ranks, and batches are always full.
        Samples are shuffled unless `shuffle`, or the DataLoader, says otherwise.
        """
        total_steps = whole_number("total_steps", total_steps, least=1)
        batching = None if data is None else Batching.of(data, batch_size, accumulate, workers, collate, shuffle)
        return self._loop.steps(total_steps, batching)

    def log(self, **values: Any) -> None:
        """Record numbers or text for this step. They are committed with the next checkpoint, and never twice."""
        if (step := self._loop.logging_step) is not None:
            self._outbox.metrics.add(step, values)

    def publish(self, path: str, data: bytes) -> None:
        """Put a file, such as a grid of samples, in the job's folder once this step is committed. Rank 0's counts."""
        if not is_view_path(path) or path in ("latest.json", "metrics.jsonl"):
            raise BadInput(f'Cannot publish "{path}". Use a path of your own inside the job, such as samples/100.png.')
        if self._loop.logging_step is not None and self.rank == 0:
            self._outbox.views[path] = bytes(data)

    @contextmanager
    def evaluating(self, seed: int = 0) -> Iterator[None]:
        """For evaluation inside a step: no gradients, the same random numbers each time, and training's left alone."""
        states = capture_generators()
        seed_generators(derive_seed(self.seed, "evaluation", seed))
        try:
            with torch.no_grad():
                yield
        finally:
            restore_generators(states)
