"""The order of events in a run: restore, judge, claim, step, finish."""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterator
from contextlib import ExitStack

import torch
from torch.utils import _pytree

from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.sealed import json_digest
from stepsafe.tasks.progress import Progress, report
from stepsafe.tasks.rng import derive_seed, seed_generators
from stepsafe.tasks.stopping import graceful_stop
from stepsafe.tasks.training import resume
from stepsafe.tasks.training.bookkeeping import Bookkeeping, complete_views
from stepsafe.tasks.training.context import Context
from stepsafe.tasks.training.data import Batching, Feed, open_feed
from stepsafe.tasks.training.members import ModuleMember, OptimizerMember, is_compiled
from stepsafe.tasks.training.metrics import available_trackers
from stepsafe.tasks.training.resume import BATCHES, Restorer, ResumePoint, RunMetadata
from stepsafe.tasks.training.session import Session
from stepsafe.tasks.training.step import Step

logger = logging.getLogger(__name__)


class Loop:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._store, self._ranks, self._tracked = context.store, context.ranks, context.tracked
        self._trackers = available_trackers(context.options.trackers) if self._ranks.rank == 0 else []
        self._restorer = Restorer(self._store, self._ranks, self._tracked, context.options.mapping)
        self._books: Bookkeeping | None = None
        self._stack = ExitStack()
        self._session: Session | None = None
        self._steps: Generator[Step] | None = None
        self._in_step = False
        self.interruption: BaseException | None = None
        self.completed = 0
        self.claimed = False

    @property
    def started(self) -> bool:
        return self._steps is not None

    @property
    def logging_step(self) -> int | None:
        """The step that a value logged now belongs to. None where code outside the loop runs for a second time."""
        if self._session is not None:
            return self.completed + self._in_step
        return None if self._restorer.origin else 0

    def restore(self, names: list[str]) -> None:
        self._restorer.restore(names)
        self._take_origin()

    def _take_origin(self) -> None:
        if origin := self._restorer.origin:
            self.completed = origin.entry.step
            self._context.outbox.metrics.forget()

    def steps(self, total: int, batching: Batching | None) -> Iterator[Step]:
        if self.started:
            raise BadInput("A Run has one loop. Give steps() the total over all epochs: step.epoch tells them apart.")
        self._steps = self._run(total, batching)
        return self._steps

    def _run(self, total: int, batching: Batching | None) -> Generator[Step]:
        try:
            with graceful_stop():
                if session := self._begin(total, batching):
                    yield from self._each_step(session, total, batching)
            self._seed_step("end")
        except GeneratorExit:
            raise
        except BaseException as error:
            # The user's code may catch it. The job must not count as finished for that.
            self.interruption = error
            raise

    def _begin(self, total: int, batching: Batching | None) -> Session | None:
        """A claim stops a healthy attempt elsewhere, so all that can be refused is refused before it."""
        self.restore([])
        notes = self._notes(total, batching)
        feed = None if batching is None else self._open_feed(batching)
        if self._is_finished(notes):
            return None
        self.claimed = True
        self._ranks.first(lambda: self._open_books(total))
        session = Session(self._context, notes, self._books, self._stack)
        if next(reversed(session.writer.history), None) != self._restorer.newest:
            self._restorer.start_over()  # an earlier attempt went on saving until the claim
            self._take_origin()
            if self._is_finished(notes):
                return None
        origin = self._restorer.origin
        if origin is not None:
            self._adjust(origin, notes)
        if feed is not None and batching is not None:
            self._stack.callback(feed.close)
            left, used = (total - self.completed) * batching.accumulate, self.completed * batching.accumulate
            self._ranks.each(lambda: feed.start(origin.data if origin else None, used * batching.batch_size, left))
        # After the loader's workers are forked, or they would share the staging memory and every write would copy it.
        session.go_on_from(origin, feed)
        self._session = session
        return session

    def _open_books(self, total: int) -> None:
        self._books = Bookkeeping(self._context, self._trackers, total, self._stack)

    def _adjust(self, origin: ResumePoint, notes: RunMetadata) -> None:
        warnings = resume.apply_changes(origin, notes, self._tracked)
        if self._ranks.rank == 0:
            logger.info("Resuming %s from step %d of %d.", self._store.url, self.completed, notes.total_steps)
            for warning in (*warnings, *resume.inexactness(origin, notes, self._tracked)):
                logger.warning("%s", warning)

    def _notes(self, total: int, batching: Batching | None) -> RunMetadata:
        tracked = self._tracked
        if not tracked.members:
            raise BadInput("Nothing is tracked, so nothing could be resumed. Call run.track(model=..., ...) first.")
        compiled = any(is_compiled(module.value) for module in tracked.leaves(ModuleMember))
        return RunMetadata(
            total_steps=total,
            kinds=tracked.kinds(),
            parameters={optimizer.name: optimizer.names for optimizer in tracked.leaves(OptimizerMember)},
            settings=tracked.settings.recorded() | ({BATCHES: batching.settings()} if batching else {}),
            conditions={"world size": self._ranks.size, "device": self._context.device.type, "compiled": compiled},
        )

    def _open_feed(self, batching: Batching) -> Feed:
        rank_slice = batching.rank_slice(self._ranks.rank, self._ranks.size)
        feed = open_feed(batching, self._context.seed, rank_slice, pin_memory=self._context.device.type == "cuda")
        if self._ranks.size > 1 and len(set(self._ranks.each(lambda: json_digest(feed.contents())))) > 1:
            raise BadInput("The ranks see different data. Give each the whole data set: Run deals out the samples.")
        return feed

    def _is_finished(self, notes: RunMetadata) -> bool:
        url, origin = self._store.job.url, self._restorer.origin
        if origin is None:
            if parent := self._store.job.require().resolved.get("forked_from"):
                raise BadInput(f"The fork from {parent['job']} to {url} was cut short. Run `stepsafe fork` again.")
            return False
        self._restorer.check_complete()
        resume.refuse_changes(url, origin, notes, self._tracked)
        if not origin.entry.final or notes.total_steps > origin.notes.total_steps:
            return False
        if self._ranks.rank == 0:
            logger.info("%s finished at step %d, and has nothing left to do.", url, origin.entry.step)
            complete_views(self._store, origin.entry, self._trackers)
        return True

    def _each_step(self, session: Session, total: int, batching: Batching | None) -> Iterator[Step]:
        first = self.completed
        report(Progress(first, total))
        if first < total:
            session.pause_if_asked(first)
        for index in range(first, total):
            step = Step(index, last=index + 1 == total)
            if session.feed is not None and batching is not None:
                self._fill(step, session.feed, batching)
            # After the batches are read, so nothing that came before, be it a save or an evaluation, has any effect.
            self._seed_step(index)
            self._in_step = True
            yield step
            self._in_step, self.completed = False, index + 1
            if index == first and step._weight != 1 and not step._weight_read and self._ranks.rank == 0:
                logger.warning(
                    "The ranks' shares of a batch are unequal. Multiply the loss by step.weight to even that out."
                )
            session.after_step(self.completed)
            report(Progress(self.completed, total))

    def _fill(self, step: Step, feed: Feed, batching: Batching) -> None:
        step.epoch = feed.position.epoch
        step.batches = [feed.next_batch() for _ in range(batching.accumulate)]
        step._weight = (
            len(batching.rank_slice(self._ranks.rank, self._ranks.size)) * self._ranks.size / batching.batch_size
        )
        if (device := batching.device) is not None:
            step.batches = _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), step.batches)

    def _seed_step(self, index: int | str) -> None:
        seed_generators(derive_seed(self._context.seed, "step", index, self._ranks.rank))

    def close(self, error: BaseException | None) -> None:
        """With no error, finish the job. A step that was left by `break` counts as completed."""
        if self._steps is not None:
            self._steps.close()
        if ending := error or self.interruption:
            self._stack.__exit__(type(ending), ending, ending.__traceback__)
            return
        with graceful_stop(), self._stack:
            if self._session is not None:
                self.completed += self._in_step
                self._session.finish(self.completed)
