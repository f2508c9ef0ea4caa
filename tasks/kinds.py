"""What each kind of job is made of. Parts are imported when asked for, since `--direct` must not load Prefect."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stepsafe.tasks.process.runner import Outcome, Runner
from stepsafe.tasks.specs.base import JobSpec

if TYPE_CHECKING:
    from prefect import Flow


@dataclass(frozen=True)
class Kind:
    _plan: str
    _run: str
    _flow: str
    preload: tuple[str, ...]
    """Slow imports that its child will need."""

    def plan(self, spec: JobSpec) -> dict[str, Any]:
        plan: Callable[[JobSpec], dict[str, Any]] = pkgutil.resolve_name(self._plan)
        return plan(spec)

    def run(self, spec: JobSpec, runner: Runner) -> Outcome:
        run: Callable[[JobSpec, Runner], Outcome] = pkgutil.resolve_name(self._run)
        return run(spec, runner)

    def flow(self) -> Flow[..., Any]:
        flow: Flow[..., Any] = pkgutil.resolve_name(self._flow)
        return flow


_KINDS = {
    "generate": Kind(
        "stepsafe.tasks.generation.job:plan_generation",
        "stepsafe.tasks.generation.job:run_generation",
        "stepsafe.flows.generate:generate",
        preload=("stepsafe.tasks.generation.child",),
    ),
    "train": Kind(
        "stepsafe.tasks.training.job:plan_training",
        "stepsafe.tasks.training.job:run_training",
        "stepsafe.flows.train:train",
        preload=("stepsafe.tasks.training.child",),
    ),
}


def kind_of(spec: JobSpec) -> Kind:
    return _KINDS[spec.model_dump(include={"kind"})["kind"]]
