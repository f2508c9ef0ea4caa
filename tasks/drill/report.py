"""What a drill found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from stepsafe.storage.wording import some_lines

_HEADLINES = {
    "identical": "identical: after {faults} faults in {steps} steps, {name} has the same bytes as an undisturbed run.",
    "nondeterministic": "nondeterministic: two undisturbed runs of {name} differ, so no resume could match them.",
    "different": "different: undisturbed runs of {name} agree, but the one that met {faults} faults ended otherwise.",
}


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
