"""What a deployment gives each of its runs besides the job: code, secrets and the store's credentials.

They travel in the deployment's environment and not in its parameters. A run keeps the parameters that it was created
with, while Retry after a new `deploy` must get the mended code.
"""

from __future__ import annotations

import hashlib
import io
import os
import zipfile
from pathlib import Path
from typing import Any, Self, TypeVar

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import BlockDocument
from prefect.exceptions import ObjectNotFound
from pydantic import BaseModel

from stepsafe.storage.backends import open_files
from stepsafe.storage.errors import BadInput, JobFailed
from stepsafe.tasks.inputs.user_code import sources_of
from stepsafe.tasks.specs.base import JobSpec

# The fields of prefect-aws's credentials blocks, read here without that package.
_S3_VARIABLES = {
    "aws_access_key_id": "AWS_ACCESS_KEY_ID",
    "aws_secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "aws_session_token": "AWS_SESSION_TOKEN",
    "minio_root_user": "AWS_ACCESS_KEY_ID",
    "minio_root_password": "AWS_SECRET_ACCESS_KEY",
    "region_name": "AWS_DEFAULT_REGION",
    "endpoint_url": "AWS_ENDPOINT_URL",
}

_FOLDER = ".code"  # no job can have this name

J = TypeVar("J", bound=JobSpec)

VARIABLE = "STEPSAFE_SUPPLIES"
_CODE_FIELDS = ("recipe", "pipeline", "score")


def read_block(client: SyncPrefectClient, reference: str, option: str) -> BlockDocument:
    """`TYPE/NAME`, or the bare name of a Secret block. The message leaves it out, in case it is the secret itself."""
    block_type, _, name = reference.rpartition("/")
    try:
        return client.read_block_document_by_name(name, block_type or "secret")
    except ObjectNotFound:
        raise BadInput(
            f"{option}: the Prefect server has no block of that name. Create one under Blocks in the UI, "
            "and give it as TYPE/NAME, or as NAME for a Secret block."
        ) from None


def secret_value(client: SyncPrefectClient, variable: str, reference: str) -> str:
    value = read_block(client, reference, f"--secret {variable}").data.get("value")
    if not isinstance(value, str | int):
        raise BadInput(f'--secret {variable}: "{reference}" must be a Secret block that holds text.')
    return str(value)


def store_credentials(client: SyncPrefectClient, reference: str) -> dict[str, str]:
    """Environment variables from an AWS or MinIO credentials block, or from a Secret that holds a mapping of them."""
    data: dict[str, Any] = read_block(client, reference, "--credentials").data
    fields = {**data, **(data.get("aws_client_parameters") or {})}
    variables = data.get("value") or _s3_variables(fields, reference)
    if not variables or not isinstance(variables, dict):
        raise BadInput(
            f'--credentials: "{reference}" must be an AWS or MinIO credentials block, '
            'or a Secret block that holds JSON such as {"AWS_ACCESS_KEY_ID": "..."}.'
        )
    return {name: str(value) for name, value in variables.items()}


def _s3_variables(fields: dict[str, Any], reference: str) -> dict[str, Any]:
    """What no variable can express is refused, or the job would run as another identity than the block's."""
    if fields.get("assume_role_arn"):
        raise BadInput(
            f'--credentials: "{reference}" has assume_role_arn, which stepsafe does not follow. Give the pool worker '
            "that role, or an AWS profile with `role_arn`, and name only that profile in the block."
        )
    if fields.get("verify") is False:
        raise BadInput(f'--credentials: "{reference}" turns `verify` off. Give it the path of a CA bundle instead.')
    variables = {name: fields[key] for key, name in _S3_VARIABLES.items() if fields.get(key)}
    if fields.get("profile_name") and "AWS_ACCESS_KEY_ID" not in variables:  # the block's own keys come first
        # Empty, because keys in the pool worker's environment would win over the profile.
        variables |= {"AWS_PROFILE": fields["profile_name"], "AWS_ACCESS_KEY_ID": ""}
    if isinstance(bundle := fields.get("verify_cert_path") or fields.get("verify"), str):
        variables["AWS_CA_BUNDLE"] = bundle
    return variables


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
        for path, source in sorted(sources_of(file).items()):
            bundle.writestr(zipfile.ZipInfo(path.relative_to(file.parent).as_posix()), source)
    digest = hashlib.sha256(archive.getvalue()).hexdigest()
    open_files(store).publish(f"{_FOLDER}/{digest}.zip", archive.getvalue())
    return ShippedCode(file_name=file.name, store=store, sha256=digest)


def code_files(spec: JobSpec) -> dict[str, tuple[Path, str]]:
    """For each field that names `file.py:function`, the file and the function."""
    named = {field: str(getattr(spec, field, "")).rpartition(":") for field in _CODE_FIELDS}
    return {field: (Path(file), function) for field, (file, _, function) in named.items() if file.endswith(".py")}


class DeploymentInputs(BaseModel):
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
