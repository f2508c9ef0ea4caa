"""Files on S3.

s3fs supplies the session, credentials and event loop. Requests go straight to its client, because its own methods
cache listings, resend exclusive creates, publish partial uploads, and report a missing bucket as a missing file.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar

import s3fs
from aiobotocore.httpsession import AIOHTTPSession
from botocore import exceptions
from fsspec.asyn import sync

from stepsafe.storage.backends.files import FULL, Bytes, Files, join, request_timeout
from stepsafe.storage.backends.patience import patience_with
from stepsafe.storage.errors import BadInput

T = TypeVar("T")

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
_RETRY_STATUSES = {408, 409, 429}
_CREDENTIALS = "Check the S3 credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a role)"
_SETUP_ERRORS = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound)
_MAKE_OBJECTS = ("put_object", "copy_object", "create_multipart_upload")
_LARGEST_UNSIZED_READ = 64 << 20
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

        return self._request("delete", "", abort)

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
        async def take(body: Any) -> bytes:
            return bytes(await body.read())

        return self._get(path, limit, take) or b""

    def _read_into(self, path: str, buffer: memoryview, limit: int) -> Bytes:
        async def take(body: Any) -> int:
            done = 0
            while done < limit and (count := await body.readinto(buffer[done:limit])):
                done += count
            return done

        return buffer[: self._get(path, limit, take) or 0]

    def _get(self, path: str, limit: int | None, take: Callable[[Any], Awaitable[T]]) -> T | None:
        """What `take` makes of the reply's body. None for an empty file, which has no range to ask for."""
        span = {} if limit is None else {"Range": f"bytes=0-{limit - 1}"}
        try:
            reply = self._call("get_object", Key=join(self._prefix, path), **span)
        except exceptions.ClientError as error:
            if _code(error) == "NoSuchKey":
                raise FileNotFoundError(path) from error
            if _code(error) == "InvalidRange":
                return None
            raise

        async def receive() -> T:
            with contextlib.closing(reply["Body"]) as body:
                return await take(body)

        timeout = request_timeout(reply.get("ContentLength", _LARGEST_UNSIZED_READ))
        taken: T = sync(self._session().loop, receive, timeout=timeout)
        return taken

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
            self._call("put_object", Key=key, Body=bytes(data))
            return
        # If this breaks off, `discard_unfinished` removes the parts.
        upload = {"Key": key, "UploadId": self._call("create_multipart_upload", Key=key)["UploadId"]}
        parts = []
        for number, start in enumerate(range(0, len(view), PART_BYTES), 1):
            reply = self._call("upload_part", **upload, PartNumber=number, Body=bytes(view[start : start + PART_BYTES]))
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
        if _status(error) in (401, 403):
            return f"{_CREDENTIALS} and what they may do in this bucket"
        if _status(error) == 507:
            return FULL
        curable = _status(error) >= 500 or _status(error) in _RETRY_STATUSES
        return None if curable else "Check the store's URL, region and AWS_ENDPOINT_URL"

    def _before_retry(self, error: Exception) -> None:
        if _has_expired(error):
            _filesystem.cache_clear()  # a new session reads the credentials again, which someone may have renewed

    def _advice(self, error: Exception) -> str:
        return "The S3 credentials have expired. Renew them" if _has_expired(error) else super()._advice(error)

    def _folder_key(self, folder: str) -> str:
        key = join(self._prefix, folder)
        return f"{key}/" if key else ""

    def _pages(self, method: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        """Each page is one request, with a timeout of its own."""
        filesystem = self._session()
        client = sync(filesystem.loop, self._client, filesystem, timeout=request_timeout())
        pages = aiter(client.get_paginator(method).paginate(Bucket=self._bucket, **filesystem.req_kw, **arguments))
        while page := sync(filesystem.loop, anext, pages, None, timeout=request_timeout()):
            yield page

    async def _client(self, filesystem: Any) -> Any:
        await filesystem.set_session()
        return await filesystem.get_s3(self._bucket)

    def _session(self) -> Any:
        settings = tuple(sorted((name, value) for name, value in os.environ.items() if name.startswith("AWS_")))
        return _filesystem(self._options, os.getpid(), settings)

    def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        filesystem = self._session()
        extra = filesystem.s3_additional_kwargs if method in _MAKE_OBJECTS else {}

        async def send() -> Any:
            request = getattr(await self._client(filesystem), method)
            return await request(Bucket=self._bucket, **filesystem.req_kw, **extra, **arguments)

        # The whole request is timed: botocore's read timeout does not cover a PUT to a silent server.
        reply: dict[str, Any] = sync(filesystem.loop, send, timeout=request_timeout(len(arguments.get("Body", b""))))
        return reply


class _SendOnce(AIOHTTPSession):  # type: ignore[misc]
    """aiohttp sends a PUT again when its connection drops, which would skip the fence before a second create."""

    async def _get_session(self, proxy_url: str | None) -> Any:
        session = await super()._get_session(proxy_url)
        session._retry_connection = False
        return session


@functools.lru_cache(maxsize=16)
def _filesystem(options: str, process: int, settings: tuple[tuple[str, str], ...]) -> Any:
    """One connection pool for each set of credentials, in each process: an instance does not survive a fork."""
    given = json.loads(options)
    # What is read is checked against our own hashes, which are ten times as fast as botocore's CRC.
    config = {"response_checksum_validation": "when_required", **given.pop("config_kwargs", {})}
    config |= {"retries": {"total_max_attempts": 1}, "http_session_cls": _SendOnce}
    # Over HTTPS botocore sends a CRC of each body in place of signing it. This does the same over HTTP.
    config["s3"] = {"payload_signing_enabled": False, **config.get("s3", {})}
    return s3fs.S3FileSystem(**{**given, "config_kwargs": config, "skip_instance_cache": True})


def _sizes(page: dict[str, Any], prefix: str) -> dict[str, int]:
    return {each["Key"][len(prefix) :]: each["Size"] for each in page.get("Contents", ()) if each["Key"][-1] != "/"}


def _has_expired(error: Exception) -> bool:
    return isinstance(error, exceptions.ClientError) and _code(error) in _EXPIRED_CODES


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500))
