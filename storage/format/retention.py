"""Which checkpoints to keep: small pure policies, each giving its reason for what it keeps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from stepsafe.storage.errors import BadInput
from stepsafe.storage.format.history import CheckpointId

Reasons = dict[CheckpointId, str]
MetricsOf = Callable[[CheckpointId], Mapping[str, float]]

# With a single checkpoint, one damaged file would lose the job.
_FEWEST_BY_DEFAULT = 2


@dataclass(frozen=True)
class Best:
    metric: str
    mode: Literal["min", "max"] = "min"
    count: int = 1


def keep_last(history: Sequence[CheckpointId], count: int) -> Reasons:
    """Saves of one step may share their files, so they never crowd out the last checkpoint of another step."""
    kept = dict.fromkeys(history[-count:], f"one of the last {count}" if count > 1 else "the last")
    if count > 1 and len({entry.step for entry in kept}) == 1:
        other = [entry for entry in history if entry.step != history[-1].step][-1:]
        kept |= dict.fromkeys(other, f"the last before step {history[-1].step}")
    return kept


def keep_every(history: Sequence[CheckpointId], steps: int) -> Reasons:
    return {entry: f"a multiple of {steps}" for entry in history if entry.step % steps == 0}


def keep_best(history: Sequence[CheckpointId], best: Best, metrics_of: MetricsOf) -> Reasons:
    """A checkpoint that lacks the metric, or has NaN for it, is never the best. Of equals, the earlier wins."""
    scores = {entry: metrics_of(entry).get(best.metric, math.nan) for entry in history}
    scored = [entry for entry in history if not math.isnan(scores[entry])]
    ranked = sorted(scored, key=scores.__getitem__, reverse=best.mode == "max")
    return {entry: f"best {best.metric} ({scores[entry]:g})" for entry in ranked[: best.count]}


@dataclass(frozen=True)
class Retention:
    """The policies together keep what any of them keeps. With none given, everything is kept."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: Best | None = None

    def __post_init__(self) -> None:
        counts = {"keep_last": self.keep_last, "keep_every": self.keep_every}
        if best := self.keep_best:
            counts["keep_best's count"] = best.count
            if best.mode not in ("min", "max"):
                raise _Refused(f'keep_best\'s mode is {best.mode!r}. Use "min" or "max".')
        for name, count in counts.items():
            if count is not None and (type(count) is not int or count < 1):
                raise _Refused(f"{name} is {count!r}. Use a whole number from 1 up.")

    @staticmethod
    def of(last: int | None, every: int | None, best: Mapping[str, Any] | None) -> Retention:
        try:
            return Retention(last, every, None if best is None else Best(**best))
        except TypeError:
            raise BadInput(f'keep_best is {best!r}. Write {{"metric": "loss", "mode": "min", "count": 1}}.') from None

    @property
    def keeps_everything(self) -> bool:
        return self == Retention()

    def keeps_for_good(self, entry: CheckpointId) -> bool:
        """Whether no later save can make this checkpoint expire."""
        return self.keeps_everything or (self.keep_every is not None and entry.step % self.keep_every == 0)

    def contested(self, history: Sequence[CheckpointId], metrics_of: MetricsOf) -> list[Reasons]:
        """The checkpoints kept by `keep_last` and `keep_best`. A later save can replace them."""
        best = [keep_best(history, self.keep_best, metrics_of)] if self.keep_best else []
        return [keep_last(history, self.keep_last or _FEWEST_BY_DEFAULT), *best]

    def reasons(self, history: Sequence[CheckpointId], metrics_of: MetricsOf) -> Reasons:
        if self.keeps_everything:
            return dict.fromkeys(history, "every checkpoint is kept")
        verdicts = self.contested(history, metrics_of)
        if self.keep_every:
            verdicts.append(keep_every(history, self.keep_every))
        given = {entry: [verdict[entry] for verdict in verdicts if entry in verdict] for entry in history}
        return {entry: ", ".join(reasons) for entry, reasons in given.items() if reasons}

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class _Refused(BadInput, ValueError):
    """Bad input from a caller, and a malformed field to pydantic when it comes from a manifest."""
