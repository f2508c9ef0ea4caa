"""A JSON Schema and commented starter files, both made from the specs so that neither can go stale."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from stepsafe.tasks.specs.base import is_mark
from stepsafe.tasks.specs.job_file import KINDS, spec_class
from stepsafe.tasks.specs.train import BUILT_IN

_STARTERS: dict[str, dict[str, Any]] = {
    "generate": {
        "model": "google/ddpm-cifar10-32",
        "scheduler": "DPMSolverMultistepScheduler",
        "steps": 25,
        "count": 8,
        "batch_size": 4,
    },
    "train": {"recipe": "diffusion", "parameters": {"data": "./images", "total_steps": 10_000}},
    "command": {"command": "python train.py"},
}


def job_schema() -> dict[str, Any]:
    jobs = {kind: spec_class(kind) for kind in KINDS}
    models: list[type[BaseModel]] = [*jobs.values(), *(recipe.parameters for recipe in BUILT_IN.values())]
    references, definitions = models_json_schema([(model, "validation") for model in models])
    for section in definitions["$defs"].values():
        if section.get("type") == "object" and "required" not in section:
            section["type"] = ["object", "null"]  # a heading with every line under it commented out
    for job in jobs.values():
        definitions["$defs"][job.__name__]["properties"]["$schema"] = {"type": "string"}

    def when(key: str, value: str, then: dict[str, Any]) -> dict[str, Any]:
        return {"if": {"properties": {key: {"const": value}}, "required": [key]}, "then": then}

    by_kind = [when("kind", kind, references[job, "validation"]) for kind, job in jobs.items()]
    by_recipe = [
        when("recipe", name, {"properties": {"parameters": references[recipe.parameters, "validation"]}})
        for name, recipe in BUILT_IN.items()
    ]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A stepsafe job",
        "type": "object",
        "properties": {"kind": {"enum": list(KINDS)}},
        "required": ["kind"],
        "allOf": [*by_kind, *by_recipe],
        **definitions,
    }


def job_template(kind: str, name: str, schema_file: str) -> str:
    words = "".join(each if each.isalnum() or each == "_" or is_mark(each) else " " for each in name).split()
    name = "-".join(words)[:100].rstrip("-") or kind
    lines = _section(spec_class(kind), {"kind": kind, "name": name, **_STARTERS[kind]}, "")
    header = f"# yaml-language-server: $schema={schema_file}\n# Keys that are commented out show their defaults.\n"
    return header + "\n".join(lines) + "\n"


def _section(model: type[BaseModel], given: dict[str, Any], indent: str) -> Iterator[str]:
    """The keys that are given, then the others as comments."""
    for key in [*given, *(key for key in model.model_fields if key not in given)]:
        field = model.model_fields[key]
        default = None if key == "store" else field.get_default(call_default_factory=True)
        if not indent:
            yield ""
        yield f"{indent}# {field.description}"
        if key == "parameters":
            yield f"{indent}{key}:"
            yield from _section(BUILT_IN[given["recipe"]].parameters, given[key], f"{indent}  ")
        elif isinstance(default, BaseModel):
            yield f"{indent}{key}:"
            yield from _section(type(default), {}, f"{indent}  ")
        elif key in given:
            yield f"{indent}{key}: {_written(given[key])}"
        else:
            yield f"{indent}# {key}: {_written(default)}"


def _written(value: Any) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"(?!(?i:true|false|null)$)(\./)?[A-Za-z][\w./-]*", value)
    return value if is_word else json.dumps(value, ensure_ascii=False)
