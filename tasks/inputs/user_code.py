"""Load a user's function from `file.py:function` or `package.module:function`."""

import ast
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from stepsafe.storage.errors import BadInput, suggestion

DEPLOYED_CODE = "stepsafe-code-"
"""Starts the name of the temporary folder in which a deployed run has the user's files."""

LARGEST_CODE = 16 << 20

loaded_packages: set[str] = set()
"""Those that a function has been loaded from. They are the user's own, even if they are installed."""


def split_reference(reference: str) -> tuple[str, str]:
    """Returns the file or module, and the name of the function in it."""
    source, _, name = reference.rpartition(":")
    is_module = all(part.isidentifier() for part in source.split("."))
    if not name.isidentifier() or not (source.endswith(".py") or is_module):
        raise BadInput(f'"{reference}" does not name a function. Write file.py:function or package.module:function.')
    return source, name


def load_function(reference: str) -> Callable[..., Any]:
    """Import the file or module and return the function. Errors in the user's own code pass through."""
    source, name = split_reference(reference)
    module = _import_file(existing_file(source)) if source.endswith(".py") else _import_module(source)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None:
        known = [key for key, value in vars(module).items() if callable(value)]
        raise BadInput(f'{source} has no function "{name}".{suggestion(name, known)}')
    if not callable(function):
        raise BadInput(f'"{name}" in {source} is a {type(function).__name__}, not a function.')
    return function


def source_hash(function: Callable[..., Any]) -> str | None:
    """A hash of the file that defines the function, or None where it has no file."""
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)
    return xxhash.xxh3_64_hexdigest(Path(file).read_bytes()) if file and Path(file).is_file() else None


def sources_of(file: Path) -> dict[Path, bytes]:
    """The file, and the modules beside it that it imports."""
    sources: dict[Path, bytes] = {}
    waiting, size = [file], 0
    while waiting:
        if (path := waiting.pop()) in sources:
            continue
        try:
            if (size := size + path.stat().st_size) > LARGEST_CODE:
                raise BadInput(
                    f"{file} and the modules that it imports hold more than {LARGEST_CODE >> 20} MB. "
                    "Install them on the workers, and name the function as package.module:function."
                )
            sources[path] = path.read_bytes()
            tree = ast.parse(sources[path], path)
        except OSError as error:
            raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
        except SyntaxError as error:
            raise BadInput(f"{path}, line {error.lineno}: {error.msg}.") from None
        for name in _imported_packages(tree):
            waiting += [*file.parent.glob(f"{name}.py"), *file.parent.glob(f"{name}/**/*.py")]
    return sources


def _imported_packages(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def code_hash(reference: str) -> str:
    """Changes when the function's file does, or a module that it imports from beside it. Runs none of a file."""
    source, name = split_reference(reference)
    if source.endswith(".py"):
        sources = sources_of(file := existing_file(source))
        if not re.search(rb"\b%b\b|import \*" % name.encode(), sources[file]):
            raise BadInput(f'{source} has no function "{name}".')
        code = [sources[path] for path in sorted(sources)]
    else:
        try:
            code = [Path(importlib.util.find_spec(source).origin).read_bytes()]  # type: ignore[union-attr, arg-type]
        except (ImportError, AttributeError, TypeError, OSError):
            raise _no_module(source) from None
    return xxhash.xxh3_64_hexdigest(b"\0".join([name.encode(), *code]))


def _no_module(name: str) -> BadInput:
    return BadInput(
        f'There is no module "{name}" where this job runs. Install it there, or name a file: file.py:function.'
    )


def _import_module(name: str) -> ModuleType:
    loaded_packages.update({name.partition(".")[0]} - {"stepsafe"})
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise _no_module(name) from None


def existing_file(name: str) -> Path:
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise BadInput(f"{path} does not exist. The file must be on the machine that runs the job.")
    return path


def _import_file(path: Path) -> ModuleType:
    # As for `python file.py`: its neighbours can be imported, and loader workers can find its classes.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = _module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        # Not through the import system: its bytecode cache misses an edit of the same size within a second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, SyntaxError):
            raise BadInput(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
        raise
    return module


def _module_name(path: Path) -> str:
    """Returns the file's own name, or one made from its path if that would hide another module."""
    if path.stem.isidentifier():
        if path.stem in sys.modules:
            origin = getattr(sys.modules[path.stem], "__file__", None)
        else:
            origin = getattr(importlib.util.find_spec(path.stem), "origin", str(path))
        if origin == str(path):
            return path.stem
    return f"stepsafe_user_{xxhash.xxh3_64_hexdigest(bytes(path))}"
