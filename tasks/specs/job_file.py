"""From a job file and the command line's changes to a typed spec, or to one message that names the line."""

from __future__ import annotations

import json
import logging
import pkgutil
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import YAMLError

from stepsafe.storage.backends import default_store
from stepsafe.storage.errors import BadInput, suggestion
from stepsafe.storage.job import Job
from stepsafe.tasks.inputs.fetch import refuse_credentials
from stepsafe.tasks.inputs.text import Decoded, LineProblem, as_western, decode, warn_unless_unicode
from stepsafe.tasks.specs.base import GOES_ON_AS_BEGUN, JobSpec, absolute_location

logger = logging.getLogger(__name__)

# A job travels as a flow's parameters, which Prefect limits to 512 KB.
MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 10_000_000

KeyPath = tuple[str | int, ...]

_YAML_TAG = "tag:yaml.org,2002:"
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} levels deep"
_LONG_TOML_KEY = re.compile(
    rf"""(?m)^[ \t\[]*+(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){{{MAX_DEPTH}}}"""
)

S = TypeVar("S", bound=BaseModel)

KINDS = {
    "generate": "stepsafe.tasks.specs.generate:GenerateJob",
    "train": "stepsafe.tasks.specs.train:TrainJob",
    "command": "stepsafe.tasks.specs.command:CommandJob",
}

_MOST_PROBLEMS = 5
_EXPECTED = {"string_type": "text is needed here, so put it in quotes", "model_type": "keys and values are needed here"}


class Malformed(ValueError):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


@dataclass
class Document:
    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    western: Document | None = None
    """A Windows-1251 file as release 0.1 read it."""


def read_document(path: Path) -> Document:
    parse = {".toml": _parse_toml, ".json": _parse_json}.get(path.suffix.lower(), parse_yaml)
    text = ""
    try:
        text, encoding = _read_text(path)
        warn_unless_unicode({str(path): encoding})
        document = parse(text)
        _check_storable(document.value)
        if encoding == "cp1251":
            with suppress(Malformed):
                document.western = parse(as_western(text))
        return document
    except LineProblem as error:
        raise BadInput(f"{path}, {error}") from None
    except Malformed as error:
        hint = ""
        if error.line and (pasted := re.search(r"[^\S \t\n]", text)):  # as text copied from a web page has
            line = text.count("\n", 0, pasted.start()) + 1
            hint = f" Line {line} has a no-break space or the like: type a plain one."
        raise BadInput(
            f"{path}{f', line {error.line}' if error.line else ''}: {str(error).rstrip('.')}.{hint}"
        ) from None


def _check_storable(value: Any) -> None:
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise Malformed("an escape such as \\ud83d is half of a character. Type the character itself.") from None
    except ValueError:
        raise Malformed("a number has too many digits") from None


def _read_text(path: Path) -> Decoded:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise Malformed("no such file. `stepsafe init generate` or `stepsafe init train` writes one.") from None
    except OSError as error:
        raise Malformed(f"cannot be read as a job file: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise Malformed(f"a job file may hold {MAX_BYTES // 1024} KB. Put a long list of prompts in a file of its own.")
    return decode(data)


def parse_yaml(text: str) -> Document:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH + 1
    try:
        constructor, _ = yaml.get_constructor_parser(text)
        if (root := yaml.composer.get_single_node()) is None:
            return Document()
        lines = _check_nodes(root)
        return Document(constructor.construct_document(root), lines)
    except MaxDepthExceededError as error:
        raise Malformed(_TOO_DEEP, error.problem_mark.line + 1) from None
    except YAMLError as error:
        raise _yaml_problem(error, text) from None
    except Malformed:
        raise
    except Exception as error:  # ruamel lets Python's own errors out for a bad directive, escape or number
        raise Malformed(f"not valid YAML ({str(error)[:80]}). Put text in single quotes.") from None


def _check_nodes(root: Node) -> dict[KeyPath, int]:
    """Returns each value's line. Checks limits and tags before aliases are expanded, and marks what stays text."""
    lines: dict[KeyPath, int] = {}
    waiting: list[tuple[KeyPath, Node]] = [((), root)]
    values, characters = 1, 0
    while waiting:
        path, node = waiting.pop()
        line, tag = node.start_mark.line + 1, str(node.tag).removeprefix(_YAML_TAG)
        lines.setdefault(path, line)
        if len(path) > MAX_DEPTH:
            raise Malformed(_TOO_DEEP, line)
        if tag not in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value"):
            raise Malformed(f"the YAML tag {tag} is not allowed. Put text that starts with ! in quotes.", line)
        if isinstance(node, ScalarNode):
            characters += len(node.value)
            # Dates and numbers such as 007 stay as they were typed. A field that wants a number converts them.
            is_word = len(path) == 2 and path[0] in ("command", "environment")  # a program gets 1e-4, and not 0.0001
            if is_word or tag in ("timestamp", "value") or re.fullmatch(r"0\d+", node.value):
                node.tag = f"{_YAML_TAG}str"
        else:
            children = _keyed(node, path, lines) if isinstance(node, MappingNode) else enumerate(node.value)
            for key, child in children:
                waiting.append(((*path, key), child))
                values, characters = values + 1, characters + len(str(key))
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters"
            raise Malformed(f"a job file may hold {limits}, counting each use of an alias", line)
    return lines


def _keyed(node: MappingNode, path: KeyPath, lines: dict[KeyPath, int]) -> Iterator[tuple[str, Node]]:
    """Yields each key as text, with its value. ruamel itself overlooks a duplicate key beside a `<<` merge."""
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, ScalarNode):
            raise Malformed("a key must be plain text. Put text that holds brackets in quotes.", line)
        if first := lines.get((*path, key.value)):
            raise Malformed(f'duplicate key "{key.value}", first given on line {first}. Keep one of them.', line)
        lines[(*path, key.value)] = line
        key.tag = _YAML_TAG + ("merge" if key.value == "<<" else "str")
        yield key.value, value


def _yaml_problem(error: YAMLError, text: str) -> Malformed:
    problem = getattr(error, "problem", None) or getattr(error, "reason", "")
    mark = getattr(error, "problem_mark", None)
    line = mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1
    if (opening := getattr(error, "context_mark", None)) and re.search("quoted|flow|key", vars(error)["context"] or ""):
        line = opening.line + 1  # the mistake is where the quote or bracket opens, not where the parser gives up
    hint = "Check the indentation, and put text that holds a colon or a bracket in quotes."
    if "\\t" in problem:
        hint = "Use spaces, not tabs."
    return Malformed(f"not valid YAML ({problem}). {hint}", line)


def _parse_json(text: str) -> Document:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                parse_yaml(text.replace("\t", " "))  # JSON is YAML, and that reader names the line
                raise Malformed(f'duplicate key "{key}". Keep one of them.')
            values[key] = value
        return values

    try:
        return _with_lines(json.loads(text, object_pairs_hook=unique), text)
    except json.JSONDecodeError as error:
        raise Malformed(f"not valid JSON ({error.msg})", error.lineno) from None
    except RecursionError:
        raise Malformed(_TOO_DEEP) from None
    except ValueError as error:
        raise error if isinstance(error, Malformed) else Malformed("a number has too many digits") from None


def _parse_toml(text: str) -> Document:
    if key := _LONG_TOML_KEY.search(text):  # tomllib's memory grows with the square of a dotted key's length
        raise Malformed(_TOO_DEEP, text.count("\n", 0, key.start()) + 1)
    try:
        return _with_lines(tomllib.loads(text), text)
    except RecursionError:
        raise Malformed(_TOO_DEEP) from None
    except Malformed:
        raise
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        problem = re.sub("Cannot (overwrite a value|declare .* twice)", "duplicate key", problem)
        line = re.match(r"line (\d+)", place)
        raise Malformed(f"not valid TOML ({problem})", int(line[1]) if line else len(text.splitlines())) from None


def _with_lines(value: Any, text: str) -> Document:
    """Finds each key's line by searching the text after its parent key. json and tomllib report no positions."""
    document = Document(value)
    code = re.sub(r"(?m)^[ \t]*#.*", "", text)
    budget = 1000  # a search for every key of a huge file would take minutes

    def walk(item: Any, path: KeyPath, start: int) -> None:
        nonlocal budget
        if len(path) > MAX_DEPTH:
            raise Malformed(_TOO_DEEP)
        children = item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ()
        for key, child in children:
            found = None
            if isinstance(key, str) and (budget := budget - 1) > 0:
                found = re.compile(rf"""(?<![\w-]){re.escape(key)}["']?\s*[:=.\]]""").search(code, start)
            if found:
                document.lines[(*path, key)] = code.count("\n", 0, found.start()) + 1
            walk(child, (*path, key), found.end() if found else start)

    walk(value, (), 0)
    return document


def spec_class(kind: str) -> type[JobSpec]:
    found: type[JobSpec] = pkgutil.resolve_name(KINDS[kind])
    return found


def load_job(file: str | Path, store: str | None = None, overrides: Sequence[str] = ()) -> JobSpec:
    """Paths in the file and in `overrides` are relative to the file. `store` is relative to the working folder."""
    path = Path(file).expanduser()
    document = read_document(path)
    spec = _spec_of(document, path, store, overrides)
    if document.western is not None:
        with suppress(BadInput):
            garbled = _spec_of(document.western, path, store, overrides)
            if (garbled.url, garbled.definition()) != (spec.url, spec.definition()) and _has_begun(garbled):
                logger.warning(f"{path} now reads differently: the job began with it garbled. {GOES_ON_AS_BEGUN}")
                return garbled
    return spec


def command_job(url: str, words: Sequence[str], overrides: Sequence[str] = ()) -> JobSpec:
    """The job of `stepsafe exec`, which has no file. It runs in the working folder."""
    store, _, name = _given_store(url, "JOB").rstrip("/").rpartition("/")
    store = f"{store}/" if not store or store.endswith(":/") else store
    values = {"kind": "command", "name": name, "store": store, "command": list(words)}
    given = {apply_override(values, override)[0] for override in overrides}
    return validate(spec_class("command"), values, place=lambda keys: "--set" if given.intersection(keys[:1]) else "")


def _has_begun(spec: JobSpec) -> bool:
    stored = Job(spec.url).check(spec.kind_name, spec.definition())
    return stored is not None and stored.kind == spec.kind_name


def _spec_of(document: Document, path: Path, store: str | None, overrides: Sequence[str]) -> JobSpec:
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
        raise BadInput(f'{place(("kind",))}: kind must be "generate", "train" or "command".{suggestion(kind, KINDS)}')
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
    is_variable = len(keys) == 2 and keys[0] == "environment"
    section[keys[-1]] = text if is_variable else _override_value(name, text.strip())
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
    problems = dict(islice(_credentials_in(values, ()), _MOST_PROBLEMS))
    if not problems:
        try:
            return model.model_validate(values, context={"folder": folder})
        except ValidationError as error:
            problems = _problems(error.errors(), values)
    lines = [
        ": ".join(part for part in (place(keys), _dotted(keys), problem) if part) for keys, problem in problems.items()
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
    """Returns the first few problems by key. A union has one for each member, and the most specific is kept."""
    located = [(_keys_of(error, values), error) for error in errors]
    located.sort(key=lambda pair: pair[1]["type"].endswith("_type"))
    problems: dict[KeyPath, str] = {}
    for keys, error in located:
        if len(problems) < _MOST_PROBLEMS and not any(other[: len(keys)] == keys for other in problems):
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
