"""What every kind of job has in common. One model serves the job file, the flow's parameters and the UI's form."""

from __future__ import annotations

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ModelWrapValidatorHandler, model_validator
from pydantic_core import PydanticCustomError

from stepsafe.storage.backends import default_store
from stepsafe.storage.wording import suggestion
from stepsafe.tasks.specs.values import (
    Device,
    Duration,
    Location,
    Name,
    Share,
    TimeOfDay,
    absolute_location,
)


def _key_error(key: Any, problem: str) -> PydanticCustomError:
    """The key goes into the context, so that a message can name its line."""
    return PydanticCustomError("bad_key", "{problem}", {"key": str(key), "problem": problem})


class Spec(BaseModel):
    """A section of a job file."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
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


class CheckpointSpec(Spec):
    """How often to save."""

    every_steps: int | None = Field(default=None, gt=0, description="Save after every so many steps.")
    every_seconds: Duration | None = Field(
        default=None, description="Save when this long has passed, such as 60 or 10 min."
    )
    overhead: Share | None = Field(
        default=None, description="Save as often as this share of the loop's time allows, such as 2%."
    )


class ResourcesSpec(Spec):
    """Where the work runs."""

    device: Device = Field(default="auto", description="auto (CUDA, then MPS, then the CPU), cpu, mps, cuda or cuda:N.")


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

    @property
    def url(self) -> str:
        return f"{self.store}{'' if self.store.endswith('/') else '/'}{self.name}"
