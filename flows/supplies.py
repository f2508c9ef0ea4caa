"""What a deployment gives each of its runs besides the job: code, secrets and the store's credentials.

They travel in the deployment's environment and not in its parameters. A run keeps the parameters that it was created
with, while Retry after a new `deploy` must get the mended code.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Self, TypeVar

from prefect.client.orchestration import SyncPrefectClient
from pydantic import BaseModel

from stepsafe.flows.blocks import secret_value, store_credentials
from stepsafe.flows.shipped_code import ShippedCode
from stepsafe.tasks.specs.base import JobSpec

J = TypeVar("J", bound=JobSpec)

VARIABLE = "STEPSAFE_SUPPLIES"
_CODE_FIELDS = ("recipe", "pipeline")


def code_files(spec: JobSpec) -> dict[str, tuple[Path, str]]:
    """For each field that names `file.py:function`, the file and the function."""
    named = {field: str(getattr(spec, field, "")).rpartition(":") for field in _CODE_FIELDS}
    return {field: (Path(file), function) for field, (file, _, function) in named.items() if file.endswith(".py")}


class Supplies(BaseModel):
    code: dict[str, ShippedCode] = {}
    secrets: dict[str, str] = {}
    """The block for each of the child's environment variables."""
    credentials: str | None = None

    @classmethod
    def of_this_run(cls) -> Self:
        return cls.model_validate_json(os.environ.get(VARIABLE, "{}"))

    def unlock_store(self, client: SyncPrefectClient) -> dict[str, str]:
        """Put the credentials into this process's environment, where every filesystem and every child finds them."""
        variables = store_credentials(client, self.credentials) if self.credentials else {}
        os.environ.update(variables)
        return variables

    def child_environment(self, client: SyncPrefectClient) -> dict[str, str]:
        return {variable: secret_value(client, variable, block) for variable, block in self.secrets.items()}

    def with_code(self, spec: J, folder: Path) -> J:
        """The job, naming the deployed copies of its files in place of the originals."""
        copies = {
            field: f"{self.code[field].unpack(folder / field)}:{function}"
            for field, (file, function) in code_files(spec).items()
            if field in self.code and self.code[field].file_name == file.name
        }
        return spec.model_copy(update=copies)
