"""Proving that a job survives: run it twice in peace and once under faults, and compare."""

from __future__ import annotations

import logging
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import AttemptFailed, BadInput, JobFailed, Paused, StepsafeError, Superseded, some_lines
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status, progress_of
from stepsafe.tasks.drill.faults import DAMAGE, FREEZE, HANG, KINDS, SIGTERM, Fault, Trace, damage_newest, plan_faults
from stepsafe.tasks.drill.programs import Result, Workspace
from stepsafe.tasks.kinds import kind_of
from stepsafe.tasks.process.runner import DirectRunner
from stepsafe.tasks.process.supervisor import Supervisor
from stepsafe.tasks.specs.base import BudgetSpec, JobSpec, LivenessSpec
from stepsafe.tasks.specs.command import CommandJob
from stepsafe.tasks.specs.job_file import load_job
from stepsafe.tasks.stopping import stopped_by_signal

_HEADLINES = {
    "identical": "identical: after {faults} faults in {steps} steps, {name} has the same bytes as an undisturbed run.",
    "nondeterministic": "nondeterministic: two undisturbed runs of {name} differ, so no resume could match them.",
    "different": "different: undisturbed runs of {name} agree, but the one that met {faults} faults ended otherwise.",
}

_POLL_SECONDS = 0.05
_SECONDS_OF_A_HANG = 1.0

logger = logging.getLogger(__name__)

_FEWEST_STEPS = 4
_FEWEST_SAVES = 10
_UNSEEDED = (
    "something that the job's seed does not decide: a generator made without a seed, the clock, the order of a set "
    "or of a folder listing, or GPU kernels"
)
_UNSEEN = "state that stepsafe cannot see: in a file, in C code, or in an object of another library"
_UNTRACKED = "some state that lasts from step to step is not tracked: a counter, a moving average, or a data iterator"


@dataclass
class Struck:
    """`seconds_to_resume` runs from the next process's start to the end of its first new step."""

    kind: str
    step: int
    steps_lost: int
    seconds_to_resume: float | None = None


@dataclass
class DrillReport:
    """`first_step` and `first_names` say where the runs part ways, and `differences` how they ended."""

    name: str
    steps: int
    step_seconds: float
    save_seconds: float
    saving_share: float
    verdict: Literal["identical", "nondeterministic", "different"] = "identical"
    interval: int | None = None
    faults: list[Struck] = field(default_factory=list)
    first_step: int | None = None
    first_names: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)

    @property
    def identical(self) -> bool:
        return self.verdict == "identical"

    def __bool__(self) -> bool:
        return self.identical

    def to_json(self) -> dict[str, Any]:
        return {"identical": self.identical, **asdict(self)}

    def __str__(self) -> str:
        lines = [_HEADLINES[self.verdict].format(name=self.name, faults=len(self.faults), steps=self.steps)]
        if self.first_step is not None:
            lines += _section(f"They first differ after step {self.first_step}, in:", self.first_names)
        lines += _section("At the end:", self.differences) + _section("Likely cause:", self.causes)
        if self.faults:
            lines += ["", f"Faults, with a checkpoint every {self.interval} steps:", *map(_row, self.faults)]
        cost = f"{1000 * self.save_seconds:.1f} ms, {self.saving_share:.1%} of its time at the job's own interval"
        return "\n".join(
            [*lines, "", f"A step takes {1000 * self.step_seconds:.1f} ms. A save blocks the loop for {cost}."]
        )


def _section(title: str, entries: list[str]) -> list[str]:
    return ["", title + some_lines(entries)] if entries else []


def _row(fault: Struck) -> str:
    back = "" if fault.seconds_to_resume is None else f", stepping again after {fault.seconds_to_resume:.1f} s"
    return f"  {fault.kind:20} at step {fault.step}: {fault.steps_lost} steps lost{back}"


class Leg:
    """The job's real tasks, from where it stands to its end or the next fault.

    A leg runs on a thread, so that the drill can go on while its child is frozen.
    """

    def __init__(
        self, spec: JobSpec, trace: Trace, start: int, end: int | None, fault: Fault | None, frozen: Leg | None
    ) -> None:
        self.trace = trace
        self.began = time.time()
        self._fault = fault
        wake = frozen.struck() if frozen else None
        orders = {"start": start, "end": end, "fault": fault and asdict(fault), "wake": wake and wake["pid"]}
        self._runner = _Runner(trace, {"url": Job(spec.url).url, **orders})
        self._thread = ThreadPoolExecutor(1)
        self._outcome = self._thread.submit(self._run, spec)

    def struck(self) -> dict[str, Any] | None:
        return self.trace.first("fault")

    @property
    def is_frozen(self) -> bool:
        return self._fault is not None and self._fault.kind == FREEZE and self.struck() is not None

    def wait(self) -> None:
        """Until it has ended, or its child has frozen."""
        while wait([self._outcome], _POLL_SECONDS).not_done:
            if self.is_frozen:
                return
            if self._fault is not None and self._fault.kind == HANG and self.struck():
                self._runner.hurry_the_watchdog()
        self._outcome.result()

    def finish(self) -> None:
        """Wake its child if need be, which must then stop by itself."""
        while wait([self._outcome], _POLL_SECONDS).not_done:
            if self.is_frozen and (fault := self.struck()):
                with suppress(ProcessLookupError):
                    os.kill(fault["pid"], signal.SIGCONT)
        self._thread.shutdown()
        self._outcome.result()

    def abandon(self) -> None:
        self._runner.stop()
        with suppress(Exception):
            self.finish()

    def _run(self, spec: JobSpec) -> None:
        try:
            with self._runner:
                kind_of(spec).run(spec, self._runner)
        except Paused as pause:
            if pause.reason != "budget" and not self.struck():
                raise
        except Superseded:
            if not self.is_frozen:
                raise


class _Runner(DirectRunner):
    def __init__(self, trace: Trace, orders: dict[str, Any]) -> None:
        super().__init__()
        self.run_id = self.budget_id = "drill"  # the legs are restarts of one run, and share its budget
        self._trace, self._orders = trace, orders

    def hurry_the_watchdog(self) -> None:
        for supervisor in list(self._supervisors.values()):
            if watchdog := supervisor.watchdog:
                watchdog.fixed_limit = _SECONDS_OF_A_HANG

    def _new_supervisor(self, environment: Mapping[str, str], processes: int, launcher: Sequence[str]) -> Supervisor:
        return _Supervisor(self._trace, self._orders, environment, processes, launcher)


class _Supervisor(Supervisor):
    def __init__(self, trace: Trace, orders: dict[str, Any], *options: Any) -> None:
        super().__init__(*options)
        self.spare.is_wanted = False  # each leg has a supervisor of its own
        self._trace, self._orders = trace, orders

    def call(self, function: str, /, **arguments: Any) -> Any:
        try:
            super().call("stepsafe.tasks.drill.saboteur:arm", trace=str(self._trace.path), **self._orders)
            return super().call(function, **arguments)
        except AttemptFailed:
            if self._trace.first("fault"):
                raise stopped_by_signal() from None  # the drill starts the next leg itself, to measure it
            raise


def drill(
    file: str | os.PathLike[str],
    *,
    kills: int = len(KINDS),
    seed: int = 0,
    steps: int | None = None,
    store: str | None = None,
    overrides: Sequence[str] = (),
) -> DrillReport:
    """Check that the job in a file ends with the same bytes after faults. The job's own store is not touched.

        report = stepsafe.drill("train.yaml", steps=50)
        assert report.identical, report

    `steps` stops every run after that many. Scratch jobs go in a temporary folder, or in a new one under `store`.
    """
    return drill_job(lambda scratch: load_job(Path(file), scratch, overrides), kills, seed, steps, store)


def drill_job(
    load: Callable[[str], JobSpec], kills: int, seed: int, steps: int | None, store: str | None
) -> DrillReport:
    """`load` gets the store for the scratch jobs, and returns the job."""
    if kills < 1 or (steps is not None and steps < _FEWEST_STEPS):
        raise BadInput(f"A drill needs at least 1 kill and {_FEWEST_STEPS} steps. Raise --kills or --steps.")
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stepsafe-drill-")))
        spec = load(store or str(folder))
        scratch = f"{spec.store.rstrip('/')}/drill-{os.urandom(4).hex()}"
        cleanup.callback(open_files(scratch).delete_tree, "")

        def trial(spec: JobSpec, label: str, interval: int | None = None) -> _Trial:
            return _Trial(_elsewhere(spec, f"{scratch}/{label}", interval), folder / label, steps, cleanup)

        reference = (
            _BareProgram(spec, trial, folder, steps, cleanup) if isinstance(spec, CommandJob) else _SameJob(spec, trial)
        )
        report = reference.first_run()
        if report.steps < _FEWEST_STEPS:
            raise BadInput(f"{spec.name} has {report.steps} steps, and a drill needs {_FEWEST_STEPS}. Give it more.")
        if reference.varies(report):
            report.verdict, report.causes = "nondeterministic", [reference.why_it_varies]
            return report

        own = spec.model_dump()["checkpoint"]["every_steps"] or (1 if spec.kind_name == "generate" else report.steps)
        report.interval = min(own, max(1, report.steps // _FEWEST_SAVES))
        disturbed = trial(reference.fresh(), "disturbed", report.interval)
        try:
            disturbed.run(plan_faults(kills, seed, report.interval, report.steps), report.steps)
        except StepsafeError as error:
            report.differences.append(f"the job did not come back: {error}")
        report.faults = disturbed.struck
        if report.differences or reference.differs_from(disturbed, report):
            report.verdict, report.causes = "different", reference.suspects()
        elif all(fault.seconds_to_resume is None for fault in report.faults):
            logger.warning("The job ended before it had to resume, so this proves nothing. Give it more steps.")
        elif len(report.faults) < kills:
            logger.warning(
                "The job ended after %d of %d faults. It needs more steps for more.", len(report.faults), kills
            )
        return report


class _SameJob:
    """The reference for a job of ours: that job, undisturbed."""

    why_it_varies = f"{_UNSEEDED} (try resources.deterministic)"

    def __init__(self, spec: JobSpec, trial: Callable[[JobSpec, str], _Trial]) -> None:
        self._spec, self._trial = spec, trial
        self._first = trial(spec, "first")

    def first_run(self) -> DrillReport:
        logger.info("Running %s undisturbed, twice.", self._spec.name)
        self._first.run([])
        return self._first.costs()

    def varies(self, report: DrillReport) -> bool:
        again = self._trial(self._spec, "second")
        again.run([])
        return self.differs_from(again, report)

    def fresh(self) -> JobSpec:
        return self._spec

    def differs_from(self, trial: _Trial, report: DrillReport) -> bool:
        return trial.differs_from(self._first, report)

    def suspects(self) -> list[str]:
        return self._first.suspects() or [_UNTRACKED]


class _BareProgram:
    """The reference for a command: the program with no protection."""

    why_it_varies = f"{_UNSEEDED} (try torch.use_deterministic_algorithms)"

    def __init__(
        self,
        spec: CommandJob,
        trial: Callable[[JobSpec, str], _Trial],
        folder: Path,
        steps: int | None,
        cleanup: ExitStack,
    ) -> None:
        self._workspace, self._trial, self._steps = Workspace(spec, folder), trial, steps
        cleanup.callback(self._workspace.clear)

    def first_run(self) -> DrillReport:
        logger.info("Running the program bare, and then protected but undisturbed.")
        self._bare = self._workspace.run_bare("bare", self._steps)
        protected = self._trial(self._workspace.fresh("first"), "first")
        protected.run([])
        self._undisturbed = self._workspace.result("first")
        return protected.costs()

    def varies(self, report: DrillReport) -> bool:
        """A second bare run is needed only to tell a program that varies from one that protection has changed."""
        if not (self._undisturbed.first_step_unlike(self._bare) or self._files_unlike(self._undisturbed)):
            return False
        again = self._workspace.run_bare("again", self._steps)
        for name in again.files_unlike(self._bare):  # it holds a time, perhaps
            self._bare.files.pop(name, None)
        report.first_step = again.first_step_unlike(self._bare)
        report.first_names = ["the weights"] if report.first_step else []
        return report.first_step is not None

    def fresh(self) -> JobSpec:
        return self._workspace.fresh("disturbed")

    def _files_unlike(self, result: Result) -> list[str]:
        """With `--steps`, the bare run ends inside a step, and so has written other files."""
        return [] if self._steps else [name for name in result.files_unlike(self._bare) if name in self._bare.files]

    def differs_from(self, _trial: _Trial, report: DrillReport) -> bool:
        result = self._workspace.result("disturbed")
        report.first_step = result.first_step_unlike(self._bare)
        report.first_names = ["the weights"] if report.first_step else []
        report.differences = [f"{name}: other bytes" for name in self._files_unlike(result)]
        return bool(report.first_step or report.differences)

    def suspects(self) -> list[str]:
        return [_UNSEEN]


def _elsewhere(spec: JobSpec, store: str, interval: int | None) -> JobSpec:
    """The same work in another place, with nothing that reaches outside it."""
    fields: dict[str, Any] = {**spec.model_dump(), **LivenessSpec().model_dump(), "store": store, "retries": 0}
    if interval is not None:
        fields["checkpoint"] |= {"every_steps": interval, "every_seconds": None, "overhead": None}
    if fields["kind"] != "generate":
        fields["trackers"] = []
        fields["checkpoint"] |= {"mirror": None, "keep_last": 3}
    else:
        devices = fields["resources"]["devices"]
        one_device = {"device": devices[0]} if isinstance(devices, list) else {}
        fields["resources"] |= {"devices": None, "workers": 1, **one_device}
        fields["keep_steps"] = True
    return type(spec).model_validate(fields)


class _Trial:
    """One run of the job to its end, in as many legs as its faults make."""

    def __init__(self, spec: JobSpec, traces: Path, limit: int | None, cleanup: ExitStack) -> None:
        self.job = Job(spec.url)
        self.generates = spec.model_dump()["kind"] == "generate"
        self.struck: list[Struck] = []
        self._spec, self._traces, self._limit, self._cleanup = spec, traces, limit, cleanup
        self._legs: list[Leg] = []
        self._kept = self._damaged_steps = 0
        self._head: CheckpointId | None = None

    def run(self, faults: list[Fault], total: int | None = None) -> None:
        frozen = None
        for fault in [*faults, None]:
            leg = self._start(total, fault, frozen)
            leg.wait()
            if frozen is not None:
                frozen.finish()
            frozen = leg if leg.is_frozen else None
            if self.struck and (first := leg.trace.first("step")):
                self.struck[-1].seconds_to_resume = first["time"] - leg.began
            if fault is None or (strike := leg.struck()) is None:
                break
            self._take_stock(fault, strike["step"])

    def _start(self, total: int | None, fault: Fault | None, frozen: Leg | None) -> Leg:
        # `--steps` is a budget, which keeps the job's schedule. A budget counts damaged steps as spent, so add those.
        budget = BudgetSpec(max_steps=None if self._limit is None else self._limit + self._damaged_steps)
        spec = self._spec.model_copy(update={"budget": budget})
        trace = Trace(self._traces.with_suffix(f".{len(self._legs)}.jsonl"))
        self._legs.append(Leg(spec, trace, self._kept, total, fault, frozen))
        self._cleanup.callback(self._legs[-1].abandon)
        return self._legs[-1]

    def _take_stock(self, fault: Fault, step: int) -> None:
        kind, now = fault.kind, progress_of(self.job)
        if (head := now.newest and now.newest[1]) != self._head:
            self._head, self._damaged_steps = head, 0
        if kind == DAMAGE:
            self._damaged_steps = damage_newest(self.job, fault.instant)
            kind = DAMAGE if self._damaged_steps else SIGTERM
        self._kept = now.step - self._damaged_steps
        self.struck.append(Struck(kind, step, max(0, step - self._kept)))
        logger.info("Fault %d: %s at step %d.", len(self.struck), kind, step)

    def costs(self) -> DrillReport:
        trace, status = self._legs[0].trace, job_status(self.job, with_outputs=False)
        seconds = [event["seconds"] for event in trace.events("step")]
        if not seconds:
            raise JobFailed(f"{self._spec.name} ended without taking a step, so there is nothing to interrupt.")
        saving = sum(attempt.saving_seconds for attempt in status.attempts)
        saves = max(1, sum(1 for _ in trace.events("save")))
        return DrillReport(
            self._spec.name, status.step, statistics.median(seconds), saving / saves, saving / sum(seconds)
        )

    def suspects(self) -> list[str]:
        return [
            f"{each}: pass it to run.track" for e in self._legs[0].trace.events("suspects") for each in e["suspects"]
        ]

    def differs_from(self, reference: _Trial, report: DrillReport) -> bool:
        """Whether this trial ended otherwise than the reference. If so, the differences go into the report."""
        from stepsafe.tasks.drill.comparison import compare, first_differing_latents  # these need torch

        report.differences = [f"{each.name}: {each.how}" for each in compare(reference.job, self.job)]
        if report.differences:
            traced = (leg.trace.first_difference(reference._legs[0].trace) for leg in self._legs)
            found = [first_differing_latents(reference.job, self.job)] if self.generates else traced
            report.first_step, report.first_names = min(filter(None, found), default=(None, []))
        return bool(report.differences)
