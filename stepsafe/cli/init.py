"""`init`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Literal

from stepsafe.cli.output import show
from stepsafe.storage.errors import BadInput

_SCHEMA_FILE = "stepsafe.schema.json"


def init(kind: Literal["generate", "train", "command", "schema"], file: Path | None = None, /) -> None:
    """Write a commented job file to start from, and beside it a JSON Schema that lets editors check it.

    Example: `stepsafe init train portraits.yaml`

    Args:
        kind: The kind of job. `schema` writes only the JSON Schema, or brings it up to date.
        file: Where to write. Default: KIND.yaml. A job file that exists is never replaced.
    """
    from stepsafe.tasks.specs.templates import job_schema, job_template

    schema = json.dumps(job_schema(), indent=2) + "\n"
    if kind == "schema":
        path = (file or Path(_SCHEMA_FILE)).expanduser()
        _write(path, schema, replace=path.name == _SCHEMA_FILE)
        show(f"Wrote {path}.")
        return
    path = (file or Path(f"{kind}.yaml")).expanduser()
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise BadInput(f"init writes YAML, so name the file {path.stem or kind}.yaml.")
    _write(path, job_template(kind, path.stem, _SCHEMA_FILE), replace=False)
    _write(path.with_name(_SCHEMA_FILE), schema, replace=True)
    show(f"Wrote {path}. Edit it, check it with `stepsafe plan`, and start it with `stepsafe run`.")


def _write(path: Path, text: str, *, replace: bool) -> None:
    try:
        with path.open("w" if replace else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise BadInput(f"{path} exists already. Name another file.") from None
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.") from None
