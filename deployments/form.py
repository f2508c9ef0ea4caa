"""The form that Prefect's UI shows for a deployment's Custom run."""

from __future__ import annotations

from typing import Any

from prefect import Flow
from prefect.utilities.callables import parameter_schema

from stepsafe.tasks.specs.train import BUILT_IN


def form_schema(flow: Flow[..., Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """The flow's own schema. For a built-in recipe, each of its parameters is a field too."""
    schema = parameter_schema(flow.fn).model_dump_for_openapi()
    name = parameters.get("job", {}).get("recipe")
    if recipe := BUILT_IN.get(name):
        fields = recipe.parameters.model_json_schema(ref_template="#/definitions/{model}")
        schema["definitions"] |= fields.pop("$defs", {})
        field = schema["definitions"]["TrainJob"]["properties"]["parameters"]
        # A run may name another recipe, and may write a value in any way that a job file may.
        free = {key: field.pop(key) for key in ("type", "additionalProperties") if key in field}
        field["anyOf"] = [{**fields, "title": name}, {**free, "title": "another recipe"}]
    return schema
