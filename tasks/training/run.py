"""`stepsafe.Run`: a training loop that can be killed at any instant, and ends with the same bytes."""

from __future__ import annotations

import logging
import os
import uuid
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch

from stepsafe.storage.attempts import Attempt, record_early_failure, set_goal
from stepsafe.storage.cadence import Cadence
from stepsafe.storage.checkpointer import Checkpointer
from stepsafe.storage.errors import BadInput, PauseReason, paused
from stepsafe.storage.format.manifest import is_view_path
from stepsafe.storage.job import Identity, Job
from stepsafe.storage.mirror import restore_if_lost
from stepsafe.storage.ranks import Ranks
from stepsafe.tasks.agent.overlap import Overlap
from stepsafe.tasks.devices import deterministic_kernels, keep_accelerator
from stepsafe.tasks.options import DEFAULT_OVERHEAD, Liveness
from stepsafe.tasks.process.unsupervised import looking_after
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.rng import capture_generators, derive_seed, restore_generators, seed_generators
from stepsafe.tasks.specs.base import BudgetSpec, LivenessSpec
from stepsafe.tasks.specs.job_file import validate
from stepsafe.tasks.specs.train import TrainCheckpoints, TrainResources
from stepsafe.tasks.stopping import Limits, Stopper, limits_for
from stepsafe.tasks.training import endings, parallel
from stepsafe.tasks.training.capture import Capturer
from stepsafe.tasks.training.data import Batching, Feed, Step, open_feed, whole_number
from stepsafe.tasks.training.metrics import TrainingViews, attempt_with
from stepsafe.tasks.training.resume import BATCHES, Restorer, RunMetadata, require_import
from stepsafe.tasks.training.tracked import Selector, Tracked

logger = logging.getLogger(__name__)

_DATA_PARTS = "data parts"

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
    change between attempts, and mean what they mean in a job file.
    Leaving the block after the loop, or after a `break`, finishes the job. An exception saves nothing more,
    even if it is caught inside the block.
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
        overlap: bool | None = None,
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
        stall_timeout: float | str = Liveness.stall_timeout,
        grace: float | str = Liveness.grace,
        notices: str | None = None,
        store_patience: float | str = Liveness.store_patience,
    ) -> None:
        cadence = {"every_steps": every_steps, "every_seconds": every_seconds, "overhead": overhead}
        retention = {"keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
        copies = {"max_staging_bytes": max_staging_bytes, "overlap": overlap, "mirror": mirror and os.fspath(mirror)}
        budget = {"max_steps": max_steps, "max_time": max_time, "stop_at": stop_at}
        ranks = {"strategy": strategy, "rank_timeout": rank_timeout}
        resources = {"device": device, "deterministic": deterministic, **ranks}
        # The job file's models check them, so both ways in take the same values and give the same messages.
        self._saving = validate(TrainCheckpoints, cadence | retention | copies).options()
        self._budget = validate(BudgetSpec, budget).options()
        self._resources = validate(TrainResources, resources)
        alive = {"stall_timeout": stall_timeout, "grace": grace, "notices": notices, "store_patience": store_patience}
        self._liveness: Liveness | None = validate(LivenessSpec, alive).options()
        """None where a supervisor looks after the process."""
        self._tracker_names, self._mapping = trackers, mapping
        self.job = Job(url, storage_options)
        self.seed = whole_number("seed", seed, least=0)
        self.tracked = Tracked()
        self._definition = {"seed": self.seed, "config": config}
        self._budget_id = uuid.uuid4().hex
        self._details: dict[str, Any] = {}
        self._metadata: dict[str, Any] = {}
        self._completed = 0
        self._in_step = self._stepping = False
        self._loop: weakref.ref[Generator[Step]] | None = None
        self._interruption: BaseException | None = None
        self._caught: BaseException | None = None

    @property
    def url(self) -> str:
        return self.job.url

    @property
    def step(self) -> int:
        """The number of completed steps. `track` sets it from the checkpoint."""
        return self._completed

    @property
    def metadata(self) -> dict[str, Any]:
        """JSON of your own, stored in the manifest of every checkpoint."""
        return self._metadata

    def __enter__(self) -> Self:
        if self in _open or self.tracked.members:
            raise BadInput("A Run can be entered once. Make a new one to resume the job.")
        with ExitStack() as stack:
            if self._resources.deterministic:
                stack.enter_context(deterministic_kernels())
            self.device = parallel.take_device(self._resources.device)
            parallel.join_process_group(self.device, self._resources.rank_timeout)
            ranks = self._ranks = Ranks(self._resources.rank_timeout)
            # After an error the group stays open. Closing it could make other ranks fail before the cause is reported.
            stack.push(lambda _type, error, _traceback: None if error else ranks.close())
            self.rank, self.world_size = ranks.rank, ranks.size
            if self._liveness:
                liveness = replace(self._liveness, least_stall_timeout=ranks.timeout * (ranks.size > 1))
                stack.enter_context(looking_after(self.job, liveness, self._attempt))
            self.job.bound, limits = ranks.first(self._open_job)
            if ranks.size > 1:
                ranks.each(self._require_common_store)
            self._overlap = stack.enter_context(closing(Overlap(self._saving.overlap)))
            self._assemble(limits)
            # The same on every rank, so that all build the same weights.
            seed_generators(self.seed % (1 << 32))
            self._unprotected = endings.UnprotectedTraining(self.url)
            stack.callback(self._unprotected.stop_watching)
            _open.append(self)
            stack.callback(_open.remove, self)
            self._stack = stack.pop_all()
        return self

    def _attempt(self) -> Attempt | None:
        return self._checkpointer.attempt if self._stepping else None

    def _open_job(self) -> tuple[Identity, Limits]:
        if self._saving.mirror:
            restore_if_lost(self.job, self._saving.mirror)
        require_import(self.job, self._mapping)
        return self.job.identify("train", self._definition), limits_for(self.job, self._budget, self._budget_id)

    def _require_common_store(self) -> None:
        if self.job.identity() != self.job.bound:
            raise BadInput(f"Rank {self.rank} does not see rank 0's {self.url}. Use a store that all machines reach.")

    def _assemble(self, limits: Limits) -> None:
        self._stopper = Stopper(limits)
        self._views = TrainingViews(self.job, self._tracker_names if self.rank == 0 else ())
        self._checkpointer = Checkpointer(
            self.job,
            ranks=self._ranks,
            cadence=self._saving.cadence(default=Cadence(overhead=DEFAULT_OVERHEAD)),
            retention=self._saving.retention,
            stop=self._stopper,
            attempt=partial(attempt_with, self._views, self.job, self._details),
            on_commit=self._views.committed,
            mirror=self._saving.mirror,
            max_staging_bytes=self._saving.max_staging_bytes,
        )
        self._restorer = Restorer(self._checkpointer, self._ranks, self.tracked, self._mapping)
        self._capturer = Capturer(
            self._checkpointer, self._ranks, self.tracked, self._saving.retention, self._metadata, self._overlap
        )

    def _require_open(self) -> None:
        if self not in _open:
            raise BadInput("A Run works inside its block: `with stepsafe.Run(url) as run:`.")

    def parallelize(self, model: torch.nn.Module) -> torch.nn.Module:
        """Put the model on this rank's device, under DDP or FSDP2 among several. Make its optimizer afterwards."""
        return parallel.parallelize(model, self._resources.strategy, self.device, self.world_size)

    def track(
        self, *, frozen: Selector | Iterable[Selector] = (), omit: Selector | Iterable[Selector] = (), **objects: Any
    ) -> None:
        """Save these objects with every checkpoint, and restore them now if the job has one. Build them all first.

        `frozen` and `omit` take parameters, modules, or dotted names such as "model.encoder". Frozen weights never
        change and are written once. Omitted ones are not stored, so your code must build them the same every time.
        """
        self._require_open()
        if self._loop is not None:
            raise BadInput("track() must come before steps(), or the checkpoints of this job would differ in content.")
        self.tracked.add(objects, frozen, omit)
        self._restorer.restore(list(objects))
        self._note_restored()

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

        `data` is a data set or a DataLoader. For a data set, or a loader with a stock sampler, batches are always full,
        and samples are shuffled unless `shuffle` or the loader says otherwise. Any other loader yields what it yields
        in torch. `batch_size` counts samples over all ranks, unless the data is already one rank's part.
        """
        total_steps = whole_number("total_steps", total_steps, least=1)
        self._require_open()
        begun = point.described.settings.get(BATCHES) if (point := self._restorer.point) else None
        batching = None if data is None else Batching.of(data, batch_size, accumulate, workers, collate, shuffle, begun)
        if self._loop is not None:
            raise BadInput("A Run has one loop. Give steps() the total over all epochs: step.epoch tells them apart.")
        loop = self._steps(total_steps, batching)
        self._loop = weakref.ref(loop)  # weak, so that a `break` ends it at once
        return loop

    def log(self, **values: Any) -> None:
        """Record numbers or text for this step. They are committed with the next checkpoint, and never twice."""
        if (step := self._logging_step()) is not None:
            self._capturer.log.add(step, values)

    def publish(self, path: str, data: bytes) -> None:
        """Put a file, such as a grid of samples, in the job's folder once this step is committed. Rank 0's counts."""
        if not is_view_path(path) or path in ("latest.json", "metrics.jsonl"):
            raise BadInput(f'Cannot publish "{path}". Use a path of your own inside the job, such as samples/100.png.')
        if self._logging_step() is not None and self.rank == 0:
            self._capturer.views[path] = bytes(data)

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

    def _logging_step(self) -> int | None:
        """The step that a value logged now belongs to. None for code outside the loop that has run before."""
        self._require_open()
        if self._stepping:
            return self._completed + self._in_step
        return None if self._restorer.point else 0

    def _note_restored(self) -> None:
        if point := self._restorer.point:
            self._completed = point.entry.step
            self._capturer.log.forget()

    def _steps(self, total: int, batching: Batching | None) -> Generator[Step]:
        self._unprotected.stop_watching()
        consumer = endings.consuming_frame()
        try:
            if not self.tracked.members:
                raise BadInput("Nothing is tracked, so nothing could be resumed. Call run.track(model=..., ...) first.")
            described = RunMetadata.describing(
                self.tracked, total, batching.settings() if batching else None, self._ranks, self.device
            )
            self._part = parallel.data_part(self.tracked.objects(), self._ranks)
            described.conditions[_DATA_PARTS] = self._part.count
            feed = open_feed(batching, self.seed, self._ranks, self._part, self.device) if batching else None
            if self._claim(described, feed):
                self._begin(described, feed)
                yield from self._each_step(total, feed)
            self._seed_step("end")
        except GeneratorExit:
            report(Progress(self._completed, total, last=True))
            if endings.is_raising(consumer):
                self._interruption = self._caught = endings.left_by_exception(self.url, self._completed + 1)
            raise
        except BaseException as error:
            # Remember it, so that the job does not count as finished if the user's code catches it.
            self._interruption = error
            raise
        finally:
            self._stopper.restore_signals()  # the code after the loop may run for long

    def _claim(self, described: RunMetadata, feed: Feed | None) -> bool:
        """Returns False if the job is finished. All that can be refused is refused before the claim."""
        if self._may_go_on(described, feed):
            self._ranks.each(self._keep_accelerator)
            restored_again = self._checkpointer.claim()
            self._note_restored()
            if not restored_again or self._may_go_on(described, feed):
                return True
        if self.rank == 0 and (final := self._checkpointer.restored):
            logger.info("%s finished at step %d, and has nothing left to do.", self.url, final.step)
            self._views.finish_if_cut_short(final)
        return False

    def _may_go_on(self, described: RunMetadata, feed: Feed | None) -> bool:
        if not self._restorer.has_steps_left(described):
            return False
        point = self._restorer.point
        before = point.described if point else RunMetadata()
        if feed is not None:
            feed.choose_start(point.data if point else None, before.forked, before.conditions.get("world size", 1))
        return True

    def _warn_of_other_parts(self, earlier: Mapping[str, Any]) -> None:
        """Tensor parallelism can change the number of parts while the number of ranks stays the same."""
        before = earlier.get(_DATA_PARTS, self.world_size)
        if self.rank == 0 and earlier.get("world size") == self.world_size and before != self._part.count:
            logger.warning(
                "Until now the samples and seeds were dealt out in %d parts, and from here on they are in %d: ranks "
                "that hold shards of one tensor-parallel model get the same ones. This resume is not exact.",
                before,
                self._part.count,
            )

    def _keep_accelerator(self) -> None:
        earlier = point.described.conditions.get("device") if (point := self._restorer.point) else None
        keep_accelerator(self.job, self._resources.device, self.device.type, earlier)

    def _begin(self, described: RunMetadata, feed: Feed | None) -> None:
        point = self._restorer.point
        self._ranks.first(lambda: set_goal(self.job, described.total_steps))
        self._restorer.go_on(described)
        self._warn_of_other_parts(point.described.conditions if point else {})
        if feed is not None:
            self._stack.callback(feed.close)
            feed.resume(self._completed, described.total_steps)
        self._ranks.first(lambda: self._views.open(self._checkpointer.restored))
        # This allocates the staging memory, so it comes after the loader workers are forked.
        self._capturer.begin(point, described, feed)
        self._stepping = True

    def _each_step(self, total: int, feed: Feed | None) -> Iterator[Step]:
        first = self._completed
        self._checkpointer.begin_steps()
        report(Progress(first, total, last=first >= total))
        if first < total:
            self._pause_for(self._checkpointer.should_stop(), total)
        for index in range(first, total):
            step, done = Step(index, last=index + 1 == total), index + 1
            if feed is not None:
                feed.fill(step)
            # Seed after reading the batches, so that no earlier read, save or evaluation affects this step.
            self._seed_step(index)
            self._in_step = True
            yield step
            self._in_step, self._completed = False, done
            if feed is not None:
                feed.warn_of_unused_weight(step)
            metrics = self._capturer.log.glimpse(done)
            self._capturer.check(done)
            reason = self._checkpointer.step_done(
                done,
                partial(self._capturer.capture, done),
                overlapped=partial(self._capturer.capture, done, overlapped=True),
                wanted=self._capturer.wants_save(done),
                last=step.last,
                cannot_wait=self._capturer.holds_too_much,
            )
            self._pause_for(reason, total)
            report(Progress(done, total, last=step.last, metrics=metrics))

    def _pause_for(self, reason: PauseReason | None, total: int) -> None:
        if reason is not None:
            self._checkpointer.flush()
            raise paused(self.url, self._completed, reason, total)

    def _seed_step(self, index: int | str) -> None:
        seed_generators(derive_seed(self.seed, "step", index, self._part.index))

    def __exit__(self, _type: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        with self._stack:
            if loop := self._loop and self._loop():
                loop.close()
            if error is not None and not self._checkpointer.claimed and self.rank == 0:
                record_early_failure(self.job, error)
            ending = error or self._interruption
            try:
                if ending is None and self._stepping:
                    self._finish()
                elif ending is None and self.tracked.members and self._restorer.point is None:
                    self._unprotected.warn()
                elif error is None and self._caught:
                    logger.warning("%s", self._caught)
            except BaseException as failure:
                ending = failure
                raise
            finally:
                self._checkpointer.close(finished=ending is None, error=ending)

    def _finish(self) -> None:
        """Commit the final checkpoint. A step that was left by `break` counts as completed."""
        earlier = self._checkpointer.saved_step
        self._completed += self._in_step
        self._checkpointer.save_now(self._completed, partial(self._capturer.capture, self._completed), final=True)
        self._checkpointer.flush()
        self._ranks.first(self._views.finish)
        if self._in_step and self.rank == 0:
            kept = earlier in self._checkpointer.checkpoints.steps()
            endings.warn_of_early_finish(self.url, self._completed, earlier if kept else None)
