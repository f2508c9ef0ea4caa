"""The keys of a job that runs a program as it is."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from stepsafe.tasks.specs.base import JobSpec, Location, ResourcesSpec, as_list
from stepsafe.tasks.specs.train import Trackers, TrainCheckpoints

# A launcher's ports and addresses have no bearing on the result.
_LAUNCH_OPTIONS = ("master-port", "master-addr", "main-process-port", "main-process-ip", "rdzv-id", "rdzv-endpoint")


def _word(value: Any) -> Any:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("a NUL character cannot be passed to a program")
    return str(value) if type(value) is int else value


def _words(value: Any) -> Any:
    try:
        return shlex.split(value.replace("\\\n", " ")) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"this cannot be split into words: {str(error).lower()}") from None


def _variables(value: Any) -> Any:
    for name in value if isinstance(value, dict) else ():
        if not re.fullmatch(r"[^=\0]+", str(name)):
            raise ValueError(f'"{str(name)[:40]}" cannot name an environment variable')
    if not isinstance(value, dict):
        return {} if value is None else value
    return {name: str(each).lower() if type(each) in (bool, float) else each for name, each in value.items()}


Word = Annotated[str, BeforeValidator(_word)]
_LIST_OR_TEXT = WithJsonSchema(
    {"anyOf": [{"type": "array", "items": {"type": ["string", "number"]}}, {"type": "string"}]}
)


class CommandJob(JobSpec):
    """Run a training program with no edit, and resume it bit for bit."""

    first_keys = ("name", "command", "directory", "environment", "budget", "checkpoint")

    kind: Literal["command"] = Field(default="command", description="The kind of job.")
    command: Annotated[list[Word], Field(min_length=1), BeforeValidator(_words), _LIST_OR_TEXT] = Field(
        description="The program and its arguments: a list, or one text that is split into words. No shell runs it."
    )
    directory: Location = Field(default=".", description="Where it runs. Default: the job file's folder.")
    environment: Annotated[dict[str, Word], BeforeValidator(_variables)] = Field(
        default_factory=dict, description="Environment variables to add. They may change between runs."
    )
    free_options: Annotated[list[str], BeforeValidator(as_list)] = Field(
        default_factory=list,
        description="Options of the command whose values may change between runs, such as run_name.",
    )
    allow_inexact: bool = Field(default=False, description="Go on from a checkpoint even if that cannot be exact.")
    checkpoint: TrainCheckpoints = Field(default_factory=TrainCheckpoints, description="When to save, what to keep.")
    resources: ResourcesSpec = Field(default_factory=ResourcesSpec, description="cpu or cuda:N hides the other GPUs.")
    trackers: Trackers = Field(default_factory=list, description="Where committed metrics also go.")

    @model_validator(mode="before")
    @classmethod
    def _fix_directory(cls, data: Any) -> Any:
        """It counts as given, so that a deployment keeps it."""
        return {**data, "directory": data.get("directory") or "."} if isinstance(data, dict) else data

    def definition(self) -> dict[str, Any]:
        return {"command": self.command}

    def defining_words(self, words: Sequence[str]) -> list[str]:
        """The words without the free options and their values."""
        free = {_option(name) for name in (*_LAUNCH_OPTIONS, *self.free_options)}
        kept, value_follows = [], False
        for word in words:
            name, equals, _ = word.partition("=")
            if value_follows and not word.startswith("--"):
                value_follows = False
            elif _option(name) in free and (equals or word.startswith("-")):
                value_follows = not equals
            else:
                kept.append(word)
                value_follows = False
        return kept


def _option(name: str) -> str:
    return name.lstrip("-").replace("_", "-")
