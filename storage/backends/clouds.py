"""Files on Google Cloud Storage and Azure, whose filesystems each have errors and settings of their own."""

from __future__ import annotations

from typing import Any

from fsspec.asyn import sync

from stepsafe.storage.backends.files import NO_PERMISSION, RETRY_STATUSES
from stepsafe.storage.backends.generic import FsspecFiles

_NO_RANGE = 416
_CREDENTIAL_ERRORS = ("ClientAuthenticationError", "DefaultCredentialsError", "RefreshError")


class _CloudFiles(FsspecFiles):
    _object_store = True

    def check_fencing(self, path: str, data: bytes) -> None:
        self._try_creating_again(path, data)

    def _read(self, path: str, limit: int | None) -> bytes:
        """One request. Opening a file asks for its size first, and a record may be replaced in between."""
        span = {} if limit is None else {"start": 0, "end": limit}
        try:
            return bytes(self._call(lambda: self._filesystem.cat_file(self._full(path), **span), limit or 0)[:limit])
        except Exception as error:
            if _status(error) == _NO_RANGE:  # it is empty
                return b""
            raise

    def _fix(self, error: Exception) -> str | None:
        status = _status(error)
        if isinstance(error, FileNotFoundError) or status == 404:
            return f'Create "{self._bucket}", or check its name'
        if status in (401, 403) or (status is None and type(error).__name__ in _CREDENTIAL_ERRORS):
            return NO_PERMISSION
        if status is not None and 400 <= status < 500 and status not in RETRY_STATUSES:
            return "Check the store's URL and credentials"
        return super()._fix(error)

    @property
    def _bucket(self) -> str:
        return self._root.partition("/")[0]


class GoogleFiles(_CloudFiles):
    def why_deleted_files_cost(self) -> str | None:
        def describe() -> Any:
            return self._call(lambda: self._filesystem.call("GET", "b/{}", self._bucket, json_out=True))

        bucket, update = self._request("inspect", "", describe), f"gcloud storage buckets update gs://{self._bucket}"
        if seconds := int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
            return (
                f'The bucket "{self._bucket}" bills every deleted checkpoint for {seconds / 86400:g} more days. '
                f"Turn that off with: {update} --clear-soft-delete"
            )
        deletions = [each for each in bucket.get("lifecycle", {}).get("rule", ()) if each["action"]["type"] == "Delete"]
        # A deleted file has no newer version, so a rule that counts those never removes it.
        expire = any("daysSinceNoncurrentTime" in rule["condition"] for rule in deletions)
        if bucket.get("versioning", {}).get("enabled") and not expire:
            return (
                f'The bucket "{self._bucket}" has versioning on, so every deleted checkpoint stays on the bill. '
                f"Add a Delete rule with daysSinceNoncurrentTime, or turn it off with: {update} --no-versioning"
            )
        return None


class AzureFiles(_CloudFiles):
    def why_deleted_files_cost(self) -> str | None:
        def describe() -> Any:
            return self._call(lambda: sync(self._filesystem.loop, service.get_service_properties))

        service = self._filesystem.service_client
        policy = self._request("inspect", "", describe)["delete_retention_policy"]
        if not (policy and policy.enabled):
            return None
        return (
            f"The account bills every deleted checkpoint for {policy.days} more days. Turn that off with: "
            f"az storage account blob-service-properties update --account-name {service.account_name} "
            "--enable-delete-retention false"
        )


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. gcsfs gives two of them only as words."""
    while error is not None:
        worded = {"Forbidden": 403, "Bad Request": 400}.get(str(error).partition(":")[0])
        for status in (getattr(error, "status_code", None), getattr(error, "code", None), worded):
            if isinstance(status, int):
                return status
        error = error.__cause__
    return None
