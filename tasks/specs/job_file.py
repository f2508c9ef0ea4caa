"""From a job file and the command line's changes to a typed spec, or to one message that names the line."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from stepsafe.storage.backends import default_store
from stepsafe.storage.errors import BadInput
from stepsafe.storage.wording import suggestion
from stepsafe.tasks.specs.base import JobSpec
from stepsafe.tasks.specs.documents import MAX_DEPTH, KeyPath, Malformed, parse_yaml, read_document
from stepsafe.tasks.specs.values import absolute_location, refuse_credentials

S = TypeVar("S", bound=BaseModel)

KINDS = {"generate": "stepsafe.tasks.specs.generate:GenerateJob", "train": "stepsafe.tasks.specs.train:TrainJob"}

_MOST_PROBLEMS = 5
_EXPECTED = {"string_type": "text is needed here, so put it in quotes", "model_type": "keys and values are needed here"}


def spec_class(kind: str) -> type[JobSpec]:
    found: type[JobSpec] = pkgutil.resolve_name(KINDS[kind])
    return found


def load_job(file: str | Path, store: str | None = None, overrides: Sequence[str] = ()) -> JobSpec:
    """Paths in the file and in `overrides` are relative to the file. `store` is relative to the working folder."""
    path = Path(file).expanduser()
    document = read_document(path)
    values = document.value
    if not isinstance(values, dict):
        raise BadInput(f'{path}: a job file holds keys and values, starting with "kind: generate" or "kind: train".')
    values.pop("$schema", None)
    options = {apply_override(values, override): "--set" for override in overrides}
    if store is not None:
        values["store"], options[("store",)] = _given_store(store, "--store"), "--store"

    def place(keys: KeyPath) -> str:
        for given, option in options.items():
            if keys and keys[: len(given)] == given[: len(keys)] and (keys not in document.lines or keys >= given):
                return option
        prefixes = (keys[:length] for length in range(len(keys), 0, -1))
        line = next((document.lines[prefix] for prefix in prefixes if prefix in document.lines), None)
        return f"{path}, line {line}" if line else str(path)

    kind = values["kind"] = str(values.get("kind") or "").strip().lower()
    if kind not in KINDS:
        raise BadInput(f'{place(("kind",))}: kind must be "generate" or "train".{suggestion(kind, KINDS)}')
    if values.get("store") is None:
        values["store"] = _given_store(default_store(), "STEPSAFE_STORE")
    return validate(spec_class(kind), values, folder=path.absolute().parent, place=place)


def _given_store(store: str, source: str) -> str:
    try:
        return absolute_location(store)
    except ValueError as error:
        raise BadInput(f"{source}: {error}.") from None


def apply_override(values: dict[str, Any], override: str) -> KeyPath:
    """Apply one `--set a.b=VALUE`, and return its keys."""
    name, equals, text = override.partition("=")
    keys = tuple(key.strip() for key in name.split("."))
    if not equals or not all(keys) or len(keys) > MAX_DEPTH or ":" in name:
        raise BadInput("--set takes KEY=VALUE, such as --set checkpoint.every_steps=5.")
    section = values
    for depth, key in enumerate(keys[:-1], 1):
        if not isinstance(section.get(key) or {}, dict):
            raise BadInput(f"--set {name}: {'.'.join(keys[:depth])} has no keys under it. Set it as a whole.")
        section[key] = dict(section.get(key) or {})
        section = section[key]
    section[keys[-1]] = _override_value(name, text.strip())
    return keys


def _override_value(name: str, text: str) -> Any:
    """Only a list, a mapping, a quoted string or one word is YAML. In a sentence, ":" and "#" are just text."""
    if not (text.startswith(("[", "{", '"', "'")) or re.fullmatch(r"[\w.+~-]+", text)) or text == "~":
        return text
    try:
        return parse_yaml(text).value
    except Malformed as error:
        raise BadInput(f"--set {name}: {error}") from None


def validate(
    model: type[S], values: Any, *, folder: str | Path = ".", place: Callable[[KeyPath], str] = lambda _: ""
) -> S:
    """Build a spec, or raise BadInput with a line for each key that is wrong. `place` says where a key was given."""
    problems = dict(_credentials_in(values, ()))
    if not problems:
        try:
            return model.model_validate(values, context={"folder": folder})
        except ValidationError as error:
            problems = _problems(error.errors(), values)
    lines = [
        ": ".join(part for part in (place(keys), _dotted(keys), problem) if part)
        for keys, problem in list(problems.items())[:_MOST_PROBLEMS]
    ]
    raise BadInput("\n".join(line if line.endswith((".", "?")) else f"{line}." for line in lines))


def _credentials_in(value: Any, keys: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    """Free-form sections such as `arguments` hold URLs too."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _credentials_in(item, (*keys, key))
    elif isinstance(value, str):
        try:
            refuse_credentials(value)
        except ValueError as error:
            yield keys, str(error)


def _problems(errors: list[ErrorDetails], values: Any) -> dict[KeyPath, str]:
    """A union reports once for each of its members. Keep the complaint that got furthest into the value."""
    located = [(_keys_of(error, values), error) for error in errors]
    located.sort(key=lambda pair: pair[1]["type"].endswith("_type"))
    problems: dict[KeyPath, str] = {}
    for keys, error in located:
        if not any(other[: len(keys)] == keys for other in problems):
            problems[keys] = _problem(error)
    return problems


def _keys_of(error: ErrorDetails, values: Any) -> KeyPath:
    """pydantic's location, without the names of union members that it mixes in."""
    keys: list[str | int] = []
    for part in error["loc"]:
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and isinstance(part, int)):
            keys.append(part)
            values = values[part]  # type: ignore[index]  # the test above pairs each container with its kind of key
    if error["type"] == "missing":
        keys.append(error["loc"][-1])
    if error["type"] == "bad_key":
        keys.append(error["ctx"]["key"])
    return tuple(keys)


def _problem(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "this key is required"
    if error["type"] in ("value_error", "bad_key"):
        return error["msg"].removeprefix("Value error, ")
    given = error["input"]
    if given is None:
        return "a value is needed here"
    problem = _EXPECTED.get(error["type"]) or re.sub("^Input ", "", error["msg"]).partition(", unable to")[0]
    if error["type"] == "literal_error":
        hint = suggestion(str(given).lower(), re.findall(r"'([^']*)'", error["msg"]))
        return f"{problem}, not {str(given)[:60]}.{hint}"
    return problem if isinstance(given, dict | list) else f"{problem} (got {str(given)[:60]})"


def _dotted(keys: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
