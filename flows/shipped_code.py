"""How a user's `file.py:function` reaches a worker: through the store, checked against the deployment's hash."""

from __future__ import annotations

import ast
import hashlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import BadInput, JobFailed

_FOLDER = ".code"  # no job can have this name
MAX_BYTES = 16 * 1024 * 1024


class ShippedCode(BaseModel):
    file_name: str
    store: str
    sha256: str

    def unpack(self, folder: Path) -> Path:
        """Fetch the code into the folder, and return its main file."""
        path = f"{_FOLDER}/{self.sha256}.zip"
        try:
            data = bytes(open_files(self.store).read(path))
        except FileNotFoundError:
            data = b""
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise JobFailed(
                f"{self.store}/{path} is missing, or is not the copy of {self.file_name} that was deployed, "
                "so it was not run. Run `stepsafe deploy` again, then press Retry."
            )
        zipfile.ZipFile(io.BytesIO(data)).extractall(folder)
        return folder / self.file_name


def ship(file: Path, store: str) -> ShippedCode:
    """Upload the file and the modules beside it that it imports. The same sources always give the same hash."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for path, source in sorted(_sources(file).items()):
            bundle.writestr(zipfile.ZipInfo(path.relative_to(file.parent).as_posix()), source)
    digest = hashlib.sha256(archive.getvalue()).hexdigest()
    open_files(store).publish(f"{_FOLDER}/{digest}.zip", archive.getvalue())
    return ShippedCode(file_name=file.name, store=store, sha256=digest)


def _sources(file: Path) -> dict[Path, bytes]:
    sources: dict[Path, bytes] = {}
    waiting, size = [file], 0
    while waiting:
        if (path := waiting.pop()) in sources:
            continue
        try:
            if (size := size + path.stat().st_size) > MAX_BYTES:
                raise BadInput(
                    f"{file} and the modules that it imports hold more than {MAX_BYTES >> 20} MB. "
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
