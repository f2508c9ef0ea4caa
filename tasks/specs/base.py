"""What every kind of job has in common. One model serves the job file, the flow's parameters and the UI's form."""

from __future__ import annotations

import datetime
import math
import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from stepsafe.storage.backends import default_store
from stepsafe.storage.errors import suggestion
from stepsafe.tasks.inputs.fetch import refuse_credentials
from stepsafe.tasks.options import Budget, Liveness, Saving, parse_duration, parse_overhead, parse_time_of_day

GOES_ON_AS_BEGUN = "The job goes on as it began. For the new reading, give it a new name."


def as_keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    """One value may stand for a list of one."""
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def is_mark(character: str) -> bool:
    """Whether it is part of the letter before it, as an accent or a Devanagari vowel sign is. `\\w` misses these."""
    return unicodedata.category(character).startswith("M") or character in "\u200c\u200d"


def _name(value: Any) -> Any:
    if isinstance(value, int | datetime.date) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str):
        return value
    # macOS writes an accent as two characters. Both spellings must name one job.
    name = unicodedata.normalize("NFC", value).strip()
    letters = name[:1] + "".join("a" if is_mark(character) else character for character in name[1:])
    if not re.fullmatch(r"\w([\w .+-]{0,98}[\w+-])?", letters):
        raise ValueError(
            f'"{value[:120]}" cannot name a folder in the store. '
            'Use up to 100 letters, digits, spaces, "_", "-", "+" and ".", starting with a letter or digit'
        )
    return name


def _device(value: Any) -> str:
    device = re.sub(r"\s", "", str(value)).lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise ValueError(f'"{str(value)[:40]}" is not a device. Use auto, cpu, mps, cuda, or cuda:1 for the second GPU')
    return device


def _stall_timeout(value: Any) -> float | str:
    if value is False or as_keyword(value) in ("auto", "off"):
        return "off" if value is False else str(as_keyword(value))
    with suppress(ValueError):
        if type(seconds := parse_duration(value)) in (int, float) and 0 < seconds < math.inf:
            return float(seconds)
    raise ValueError(f'"{str(value)[:40]}" is no limit. Use auto, off, or a duration such as 90s or 10 min')


def _cloud(value: Any) -> Any:
    return None if value is False or as_keyword(value) in ("none", "off") else as_keyword(value)


def absolute_location(text: str, folder: str | Path = ".") -> str:
    """Returns a URL as it is, or a path with `~` expanded and made absolute against the folder."""
    text = refuse_credentials(text.strip())
    if not text or "\0" in text:
        raise ValueError("a path or URL is needed here")
    if "://" in text:
        scheme, rest = text.split("://", 1)
        return f"{scheme.lower()}://{rest}"
    return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))


def job_folder(info: ValidationInfo) -> str:
    """Where relative paths start."""
    return str((info.context or {}).get("folder", "."))


def _location(text: str, info: ValidationInfo) -> str:
    return absolute_location(text, job_folder(info))


def resolve_location(text: str, info: ValidationInfo) -> str:
    """Like `Location`, for a value that may also be a hub id, `package.module:function`, `file.py:function` or
    `JOB@STEP`. A bare name counts as a path only if it exists beside the job file."""
    text = refuse_credentials(text.strip())
    path = re.sub(r"(?<=\.py):[\w.]+$|@\d+$", "", text)
    is_path = path.startswith(("/", "~", "./", "../")) or path.endswith(".py")
    if path and (is_path or "://" in path or os.path.exists(os.path.join(job_folder(info), path))):
        return _location(path, info) + text[len(path) :]
    return text


Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[list[str], BeforeValidator(as_list)]
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]
_TEXT_OR_NUMBER = WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "number"}]})
Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration), _TEXT_OR_NUMBER]
Overhead = Annotated[float, Field(gt=0, lt=1), BeforeValidator(parse_overhead), _TEXT_OR_NUMBER]
TimeOfDay = Annotated[str, BeforeValidator(parse_time_of_day)]
Device = Annotated[str, BeforeValidator(_device)]
Location = Annotated[str, AfterValidator(_location)]
StallTimeout = Annotated[
    float | Literal["auto", "off"],
    BeforeValidator(_stall_timeout),
    _TEXT_OR_NUMBER,
    Field(description="How long a step may take before the process counts as hung: a duration, auto or off."),
]
Grace = Annotated[Duration, Field(description="The time between a stop signal and the kill that follows it.")]
Notices = Annotated[
    Literal["aws", "gcp", "azure"] | None,
    BeforeValidator(_cloud),
    Field(description="Watch this cloud's warning of a preemption: aws, gcp or azure."),
]
StorePatience = Annotated[Duration, Field(description="How long the store may be down before the run fails.")]


def _key_error(key: Any, problem: str) -> PydanticCustomError:
    """The key goes into the context, so that a message can name its line."""
    return PydanticCustomError("bad_key", "{problem}", {"key": str(key), "problem": problem})


def _order_for_the_form(schema: dict[str, Any], spec: type[Spec]) -> None:
    keys = schema["properties"]
    for position, key in enumerate(dict.fromkeys([*spec.first_keys, *keys])):
        keys[key]["position"] = position


class Spec(BaseModel):
    """A section of a job file."""

    first_keys: ClassVar[tuple[str, ...]] = ()
    """Those that people change most. They head the UI's form."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        json_schema_extra=_order_for_the_form,
        field_title_generator=lambda key, _field: key,  # the UI's form shows the same words as a job file
    )

    @model_validator(mode="wrap")
    @classmethod
    def _check_keys(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict):
            return handler({} if data is None else data)  # a heading with every line under it commented out
        known = {field.alias or name: name for name, field in cls.model_fields.items()}
        for key in data:
            if key not in known:
                hint = suggestion(str(key).lower(), known) or f" The keys here are: {', '.join(known)}."
                raise _key_error(key, f"unknown key.{hint}")
        spec = handler(data)
        for key, value in data.items():
            # pydantic would read `steps: true` as 1.
            if isinstance(value, bool) and type(getattr(spec, known[key])) in (int, float):
                raise _key_error(key, f"a number is needed here, not {str(value).lower()}")
        return spec


class BudgetSpec(Spec):
    """When one run saves and pauses. The next run goes on from there."""

    max_time: Duration | None = Field(
        default=None, description="Pause this long after the run began, such as 6h or 90 min."
    )
    max_steps: int | None = Field(default=None, gt=0, description="Pause after this many new steps.")
    stop_at: TimeOfDay | None = Field(
        default=None, description='Pause at this time of day: "07:00" or "07:00 Europe/Paris".'
    )

    def options(self) -> Budget:
        return Budget(self.max_time, self.max_steps, self.stop_at)


class CheckpointSpec(Spec):
    """How often to save."""

    every_steps: int | None = Field(default=None, gt=0, description="Save after every so many steps.")
    every_seconds: Duration | None = Field(
        default=None, description="Save when this long has passed, such as 60 or 10 min."
    )
    overhead: Overhead | None = Field(
        default=None, description="Save as often as this fraction of the loop's time allows, such as 2%."
    )

    def options(self) -> Saving:
        return Saving(self.every_steps, self.every_seconds, self.overhead)


class ResourcesSpec(Spec):
    """Where the work runs."""

    device: Device = Field(default="auto", description="auto (CUDA, then MPS, then the CPU), cpu, mps, cuda or cuda:N.")


class LivenessSpec(Spec):
    """The keys of a job file that a loop in the user's own process takes too."""

    stall_timeout: StallTimeout = Liveness.stall_timeout
    grace: Grace = Liveness.grace
    notices: Notices = None
    store_patience: StorePatience = Liveness.store_patience

    def options(self) -> Liveness:
        return Liveness(self.stall_timeout, self.grace, self.notices, self.store_patience)


class JobSpec(Spec):
    name: Name = Field(description="The job lives at STORE/NAME. Running the same name again resumes it.")
    store: Location = Field(
        default_factory=lambda: absolute_location(default_store()),
        description="The folder or URL that holds jobs, such as s3://bucket/runs. Default: STEPSAFE_STORE or ./runs.",
    )
    retries: int = Field(
        default=3, ge=0, description="How often to try again after failures in a row that made no progress."
    )
    budget: BudgetSpec = Field(default_factory=BudgetSpec, description="When one run saves and pauses.")
    stall_timeout: StallTimeout = Liveness.stall_timeout
    grace: Grace = Liveness.grace
    notices: Notices = None
    store_patience: StorePatience = Liveness.store_patience

    def liveness(self) -> Liveness:
        return Liveness(self.stall_timeout, self.grace, self.notices, self.store_patience)

    def definition(self) -> dict[str, Any]:
        """Returns what may not change between runs."""
        raise NotImplementedError

    @property
    def kind_name(self) -> str:
        """Each subclass declares `kind` itself, with its one allowed value."""
        return str(vars(self)["kind"])

    @property
    def url(self) -> str:
        return f"{self.store}{'' if self.store.endswith('/') else '/'}{self.name}"
