"""Files on S3.

s3fs reads the options, but its methods cache listings, resend exclusive creates, publish partial uploads, and report
a missing bucket as a missing file. So requests go through botocore, on blocking sockets of the calling thread: those
move a data file with a fraction of an event loop's work, and time out only when nothing moves.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import io
import json
import logging
import math
import os
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import botocore.session
import s3fs
from botocore import exceptions
from botocore.config import Config

from stepsafe.storage.backends.files import FULL, RETRY_STATUSES, Bytes, Files, join, request_timeout
from stepsafe.storage.backends.patience import patience_with
from stepsafe.storage.errors import BadInput, StoreError, StoreUnavailable

logger = logging.getLogger(__name__)

_EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_RETRY_CODES = _EXPIRED_CODES | {
    "Throttling",
    "ThrottlingException",
    "RequestThrottled",
    "RequestLimitExceeded",
    "SlowDown",
    "RequestTimeout",
    "ConditionalRequestConflict",
    "BadDigest",
    "NoSuchUpload",
    "XAmzContentSHA256Mismatch",
}
_CREDENTIALS = "Check the S3 credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a role)"
_NO_CHECKSUMS = (
    "If they are right, the server may not know upload checksums: set AWS_REQUEST_CHECKSUM_CALCULATION=when_required. "
    "For Google Cloud Storage, use a gs:// URL"
)
_SETUP_ERRORS = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound)
_MAKE_OBJECTS = ("put_object", "copy_object", "create_multipart_upload")
_ONLY_FOR_AIOHTTP = ("connector_args", "http_session_cls", "warm_up_loader_caches")
_CHUNK = 512 << 10
_CONNECTIONS = 32
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 1
# Data files are smaller, but an export may be past the 5 GB that one request can carry.
PART_BYTES = 64 << 20


class S3Files(Files):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = url
        self._bucket, _, self._prefix = url.partition("://")[2].partition("/")
        self._options = json.dumps(options, sort_keys=True)
        if not self._bucket:
            raise BadInput(f"{url} names no bucket. Write it as s3://bucket/folder.")

    def discard_unfinished(self, dry_run: bool = False) -> tuple[str, ...]:
        """Abort the multipart uploads under this folder, and no others of the bucket."""

        def abort() -> tuple[str, ...]:
            prefix = self._folder_key("")
            pages = self._pages("list_multipart_uploads", Prefix=prefix)
            uploads = [each for page in pages for each in page.get("Uploads", ()) if each["Key"].startswith(prefix)]
            for upload in () if dry_run else uploads:
                self._call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
            return tuple(upload["Key"].removeprefix(prefix) for upload in uploads)

        try:
            return self._request("delete", "", abort)
        except StoreUnavailable:
            raise
        except StoreError as error:
            logger.warning(
                f"Unfinished uploads under {self.url} stay, if there are any. {error} "
                "This needs s3:ListBucketMultipartUploads and s3:AbortMultipartUpload."
            )
            return ()

    def check_fencing(self, path: str, data: bytes) -> None:
        self._try_creating_again(path, data)

    def why_deleted_files_cost(self) -> str | None:
        def rules() -> list[dict[str, Any]]:
            try:
                return list(self._call("get_bucket_lifecycle_configuration")["Rules"])
            except exceptions.ClientError as error:
                if _code(error) != "NoSuchLifecycleConfiguration":
                    raise
                return []

        if self._request("inspect", "", lambda: self._call("get_bucket_versioning")).get("Status") != "Enabled":
            return None
        if any(_expires_versions(rule, self._folder_key("")) for rule in self._request("inspect", "", rules)):
            return None
        expiry = {"NoncurrentVersionExpiration": {"NoncurrentDays": 1}}
        rule = {"ID": "stepsafe", "Status": "Enabled", "Filter": {"Prefix": self._folder_key("")}, **expiry}
        return (
            f'The bucket "{self._bucket}" has versioning on, so every deleted checkpoint stays on the bill. '
            f"Add this rule to its lifecycle configuration: {json.dumps(rule)}"
        )

    def copy_on_server(self, source: Files, source_path: str, path: str) -> bool:
        def copy() -> bool:
            try:
                self._call("copy_object", Key=join(self._prefix, path), CopySource=original)
            except exceptions.ClientError as error:
                if self._fix(error) is None and _status(error) != 501:
                    raise
                return False  # as across accounts or regions. If the fault is real, the plain write names it
            patience_with(self.url).on_activity(0)
            return True

        if not isinstance(source, S3Files) or source._options != self._options:
            return False
        original = {"Bucket": source._bucket, "Key": join(source._prefix, source_path)}
        return self._request("write", path, copy)

    def _read(self, path: str, limit: int | None) -> bytes:
        return b"".join(self._chunks(path, limit))

    def _read_into(self, path: str, buffer: memoryview, limit: int) -> Bytes:
        done = 0
        for chunk in self._chunks(path, limit):
            buffer[done : done + len(chunk)] = chunk
            done += len(chunk)
        return buffer[:done]

    def _chunks(self, path: str, limit: int | None) -> Iterator[bytes]:
        span = {} if limit is None else {"Range": f"bytes=0-{limit - 1}"}
        try:
            body = self._call("get_object", Key=join(self._prefix, path), **span)["Body"]
        except exceptions.ClientError as error:
            if _code(error) == "NoSuchKey":
                raise FileNotFoundError(path) from error
            if _code(error) == "InvalidRange":  # an empty file has no range to ask for
                return
            raise
        moved, left = self._signs_of_life(), limit or math.inf
        with contextlib.closing(body):
            while left and (chunk := body.read(min(_CHUNK, left))):  # a server may ignore the range
                left -= len(chunk)
                moved()
                yield chunk

    def _signs_of_life(self) -> Callable[[], None]:
        """To call as bytes move. A slow transfer must not look like a hang."""
        patience, last = patience_with(self.url), time.monotonic()

        def moved() -> None:
            nonlocal last
            if time.monotonic() > last + _SECONDS_BETWEEN_SIGNS_OF_LIFE:
                last = time.monotonic()
                patience.on_activity(0)

        return moved

    def _list(self, folder: str) -> dict[str, int | None]:
        prefix = self._folder_key(folder)
        found: dict[str, int | None] = {}
        for page in self._pages("list_objects_v2", Prefix=prefix, Delimiter="/"):
            found.update({each["Prefix"][len(prefix) : -1]: None for each in page.get("CommonPrefixes", ())})
            found.update(_sizes(page, prefix))
        return found

    def _walk(self, folder: str) -> dict[str, int]:
        prefix = self._folder_key(folder)
        pages = self._pages("list_objects_v2", Prefix=prefix)
        return {name: size for page in pages for name, size in _sizes(page, prefix).items()}

    def _publish(self, path: str, data: Bytes) -> None:
        key, view = join(self._prefix, path), memoryview(data)
        if len(view) <= PART_BYTES:
            self._call("put_object", Key=key, Body=view)
            return
        # If this breaks off, `discard_unfinished` removes the parts.
        upload = {"Key": key, "UploadId": self._call("create_multipart_upload", Key=key)["UploadId"]}
        parts = []
        for number, start in enumerate(range(0, len(view), PART_BYTES), 1):
            reply = self._call("upload_part", **upload, PartNumber=number, Body=view[start : start + PART_BYTES])
            parts.append({"PartNumber": number, "ETag": reply["ETag"]})
        self._call("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})

    def _create(self, path: str, data: bytes) -> None:
        if self.exclusive:
            try:
                self._call("put_object", Key=join(self._prefix, path), Body=data, IfNoneMatch="*")
                return
            except exceptions.ClientError as error:
                if _status(error) == 412:
                    raise FileExistsError(path) from error
                if _status(error) != 501:
                    raise
            self._lacks_exclusive_create()
        try:
            self._read(path, 1)
        except FileNotFoundError:
            self._publish(path, data)
        else:
            raise FileExistsError(path)

    def _delete(self, path: str) -> None:
        self._call("delete_object", Key=join(self._prefix, path))

    def _fix(self, error: Exception) -> str | None:
        if isinstance(error, _SETUP_ERRORS):
            return _CREDENTIALS
        if isinstance(error, exceptions.ParamValidationError):
            return "Check the bucket's name"
        if not isinstance(error, exceptions.ClientError) or _code(error) in _RETRY_CODES:
            return None
        if _code(error) == "NoSuchBucket":
            return f'Create the bucket "{self._bucket}", or check its name and AWS_ENDPOINT_URL'
        if _code(error) == "SignatureDoesNotMatch" and error.operation_name in ("PutObject", "UploadPart"):
            return f"{_CREDENTIALS}. {_NO_CHECKSUMS}"
        if _status(error) in (401, 403):
            return f"{_CREDENTIALS} and what they may do in this bucket"
        if _status(error) == 507:
            return FULL
        curable = _status(error) >= 500 or _status(error) in RETRY_STATUSES
        return None if curable else "Check the store's URL, region and AWS_ENDPOINT_URL"

    def _before_retry(self, error: Exception) -> None:
        if _has_expired(error):
            _connect.cache_clear()  # a new session reads the credentials again, which someone may have renewed

    def _advice(self, error: Exception) -> str:
        return "The S3 credentials have expired. Renew them" if _has_expired(error) else super()._advice(error)

    def _folder_key(self, folder: str) -> str:
        key = join(self._prefix, folder)
        return f"{key}/" if key else ""

    def _pages(self, method: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        client, always, _ = self._session()
        yield from client.get_paginator(method).paginate(Bucket=self._bucket, **always, **arguments)

    def _session(self) -> _Session:
        settings = tuple(sorted((name, value) for name, value in os.environ.items() if name.startswith("AWS_")))
        return _connect(self._options, request_timeout(), os.getpid(), settings)

    def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        client, always, for_new_objects = self._session()
        extra = always | (for_new_objects if method in _MAKE_OBJECTS else {})
        if (body := arguments.get("Body")) is not None:
            arguments["Body"] = _Upload(memoryview(body), self._signs_of_life())
            # The server refuses a body that was damaged on the way. botocore would copy it twice to send this.
            if client.meta.config.request_checksum_calculation == "when_supported" and "ChecksumAlgorithm" not in extra:
                crc = base64.b64encode(zlib.crc32(body).to_bytes(4, "big")).decode()
                extra |= {"ChecksumAlgorithm": "CRC32", "ChecksumCRC32": crc}
        reply: dict[str, Any] = getattr(client, method)(Bucket=self._bucket, **extra, **arguments)
        return reply


class _Upload(io.IOBase):
    """A file over the caller's memory, which reaches the socket with no copy."""

    def __init__(self, data: memoryview, moved: Callable[[], None]) -> None:
        self._data, self._moved, self._at = data, moved, 0

    def __len__(self) -> int:
        return len(self._data)

    def read(self, size: int = -1) -> Bytes:
        self._moved()
        start, self._at = self._at, len(self) if size < 0 else min(self._at + size, len(self))
        return self._data[start : self._at] or b""

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: len(self)}[whence]
        return self._at


def _fit_to_size(params: dict[str, Any], context: dict[str, Any], **_event: Any) -> None:
    size = len(params["body"]) if isinstance(params.get("body"), _Upload) else 0
    if size < _CHUNK:
        params["headers"].pop("Expect", None)  # asking first takes longer than sending it
    else:
        context["read_timeout"] = request_timeout(size)  # its end may still be on the way when the wait begins


def _require_whole_reply(response_dict: dict[str, Any], operation_model: Any, **_event: Any) -> None:
    """botocore would take half of an error's text for another error."""
    body, promised = response_dict["body"], response_dict["headers"].get("content-length", 0)
    if isinstance(body, bytes) and len(body) < int(promised) and operation_model.http["method"] != "HEAD":
        raise ConnectionError("the reply was cut short")


class _Session(NamedTuple):
    client: Any
    for_each_request: dict[str, Any]
    for_new_objects: dict[str, Any]


@functools.lru_cache(maxsize=16)
def _connect(options: str, timeout: float, process: int, settings: tuple[tuple[str, str], ...]) -> _Session:
    """One connection pool for each set of credentials, in each process: a pool does not survive a fork."""
    given = s3fs.S3FileSystem(**json.loads(options) | {"skip_instance_cache": True, "asynchronous": True})
    config: dict[str, Any] = {"connect_timeout": timeout, "read_timeout": timeout, "max_pool_connections": _CONNECTIONS}
    # What is read is checked against our own hashes, which are ten times as fast as botocore's CRC.
    config |= {"response_checksum_validation": "when_required", **given.config_kwargs}
    # Over HTTPS botocore sends a CRC of each body in place of signing it. This does the same over HTTP.
    config["s3"] = {"payload_signing_enabled": False, **given.config_kwargs.get("s3", {})}
    # A second try of botocore's would skip the fence before a second create.
    config["retries"] = {"total_max_attempts": 1}
    config |= {"signature_version": botocore.UNSIGNED} if given.anon else {}
    keys = {"aws_access_key_id": given.key, "aws_secret_access_key": given.secret, "aws_session_token": given.token}
    client = botocore.session.Session(**given.kwargs).create_client(
        "s3",
        config=Config(**{name: value for name, value in config.items() if name not in _ONLY_FOR_AIOHTTP}),
        **keys | {"endpoint_url": given.endpoint_url, "use_ssl": given.use_ssl} | given.client_kwargs,
    )
    client.meta.events.register_last("before-call.s3", _fit_to_size)
    client.meta.events.register("before-parse.s3", _require_whole_reply)
    return _Session(client, given.req_kw, given.s3_additional_kwargs)


def _expires_versions(rule: dict[str, Any], folder: str) -> bool:
    """Whether a lifecycle rule removes the old versions of every file in the folder."""
    conditions = rule.get("Filter") or {"Prefix": rule.get("Prefix", "")}
    covers = set(conditions) == {"Prefix"} and folder.startswith(conditions["Prefix"])
    return covers and rule["Status"] == "Enabled" and "NoncurrentVersionExpiration" in rule


def _sizes(page: dict[str, Any], prefix: str) -> dict[str, int]:
    return {each["Key"][len(prefix) :]: each["Size"] for each in page.get("Contents", ()) if each["Key"][-1] != "/"}


def _has_expired(error: Exception) -> bool:
    return isinstance(error, exceptions.ClientError) and _code(error) in _EXPIRED_CODES


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500))
