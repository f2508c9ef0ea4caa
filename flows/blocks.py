"""Secrets from Prefect blocks. Only blocks' names are ever stored with a deployment."""

from __future__ import annotations

from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import BlockDocument
from prefect.exceptions import ObjectNotFound

from stepsafe.storage.errors import BadInput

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
    variables = data.get("value") or {name: fields[key] for key, name in _S3_VARIABLES.items() if fields.get(key)}
    if not variables or not isinstance(variables, dict):
        raise BadInput(
            f'--credentials: "{reference}" must be an AWS or MinIO credentials block, '
            'or a Secret block that holds JSON such as {"AWS_ACCESS_KEY_ID": "..."}.'
        )
    return {name: str(value) for name, value in variables.items()}
