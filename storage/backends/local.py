"""Files on a local or mounted disk. fsspec's own local filesystem never syncs, and its exclusive create races."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import re
import shutil
import stat
from collections.abc import Callable

import psutil

from stepsafe.storage.backends.files import Bytes, Files, say_once, temporary_beside

_BLOCK = 4096
_O_DIRECT: int = getattr(os, "O_DIRECT", 0)
# Below this, bypassing the page cache gains nothing.
_SMALLEST_DIRECT = 1 << 20
_BUCKET_MOUNTS = re.compile("rclone|s3fs|gcsfuse|blobfuse|goofys|geesefs|mountpoint-s3")
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class LocalFiles(Files):
    def __init__(self, root: str) -> None:
        self.url = os.path.abspath(os.path.expanduser(root))
        self._direct = bool(_O_DIRECT)

    def delete_tree(self, folder: str) -> None:
        def remove() -> None:
            with contextlib.suppress(FileNotFoundError):
                if os.path.islink(self.locate(folder)):
                    os.unlink(self.locate(folder))
                else:
                    shutil.rmtree(self.locate(folder))

        self._request("delete", folder, remove)

    def check_path(self, path: str) -> None:
        def look() -> None:
            # `lstat` itself fails if a name is too long, or if a file stands where a folder is needed.
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISDIR(os.lstat(self.locate(path)).st_mode):
                    raise IsADirectoryError(errno.EISDIR, "it is a folder")

        self._request("write", path, look)

    def check_fencing(self, path: str, data: bytes) -> None:
        if mount := bucket_mount(self.url):
            say_once(f"{self.url} cannot fence: {mount}.")

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.url)

    def _read(self, path: str, limit: int | None) -> bytes:
        with open(self.locate(path), "rb") as file:
            return file.read(-1 if limit is None else min(limit, os.fstat(file.fileno()).st_size))

    def _read_into(self, path: str, buffer: memoryview, limit: int) -> Bytes:
        def fill(direct: int) -> int:
            descriptor = os.open(self.locate(path), os.O_RDONLY | direct)
            try:
                wanted, done = min(limit, os.fstat(descriptor).st_size), 0
                while done < wanted and (count := os.preadv(descriptor, [buffer[done : _rounded(wanted)]], done)):
                    done += count
                return min(done, wanted)
            finally:
                os.close(descriptor)

        return buffer[: self._directly_if_possible(fill, limit >= _SMALLEST_DIRECT)]

    def _list(self, folder: str) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.locate(folder)) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return found

    def _write(self, path: str, data: Bytes) -> None:
        target, view = self.locate(path), memoryview(data)
        _make_folder(os.path.dirname(target))

        def write(direct: int) -> int:
            try:
                descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | direct, 0o666)
            except FileNotFoundError as error:
                if os.path.isdir(os.path.dirname(target)):
                    raise
                raise InterruptedError("its folder was removed") from error
            try:
                # Direct I/O moves whole blocks. Staging buffers have room past the data, cut off again below.
                source = memoryview(view.obj)[: _rounded(len(view))] if direct else view
                done = 0
                while done < len(source):
                    done += os.write(descriptor, source[done:])
                if done > len(view):
                    os.ftruncate(descriptor, len(view))
                os.fsync(descriptor)
                return done
            finally:
                os.close(descriptor)

        self._directly_if_possible(write, len(view) >= _SMALLEST_DIRECT and _starts_an_aligned_buffer(view))

    def _sync(self, folder: str) -> None:
        _sync_folder(self.locate(folder))

    def _publish(self, path: str, data: Bytes) -> None:
        self._write_then(os.replace, path, data)

    def _create(self, path: str, data: bytes) -> None:
        self._write_then(self._link, path, data)

    def _delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.locate(path))

    def _write_then(self, give_name: Callable[[str, str], None], path: str, data: Bytes) -> None:
        temporary = temporary_beside(path)
        try:
            self._write(temporary, data)
            try:
                give_name(self.locate(temporary), self.locate(path))
            except FileNotFoundError as error:
                raise InterruptedError("its temporary file was collected") from error
        finally:
            with contextlib.suppress(OSError):
                os.unlink(self.locate(temporary))
        _sync_folder(os.path.dirname(self.locate(path)))

    def _link(self, source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            self._lacks_exclusive_create()
            if os.path.exists(target):
                raise FileExistsError(errno.EEXIST, "it exists") from None
            os.rename(source, target)

    def _directly_if_possible(self, transfer: Callable[[int], int], suitable: bool) -> int:
        if self._direct and suitable:
            try:
                return transfer(_O_DIRECT)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise
                self._direct = False
        return transfer(0)


@functools.cache
def bucket_mount(path: str) -> str | None:
    """If the path lies on a mount of a bucket, what is wrong with that."""
    real = f"{os.path.realpath(path)}/"
    mounts = [each for each in psutil.disk_partitions(all=True) if real.startswith(f"{each.mountpoint.rstrip('/')}/")]
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    if not (mount and mount.fstype.startswith("fuse") and _BUCKET_MOUNTS.search(f"{mount.fstype} {mount.device}")):
        return None
    return (
        f"{mount.mountpoint} is a bucket ({mount.device}) behind a mount that may cache listings and upload late. "
        "Two attempts on different mounts would both go on saving, and a lost machine can take its last saves with it. "
        "Name the bucket by its own URL, such as s3://BUCKET/FOLDER"
    )


def _rounded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _starts_an_aligned_buffer(view: memoryview) -> bool:
    if view.readonly:
        return False
    whole = memoryview(view.obj)
    start, whole_start = (ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in (view, whole))
    return start == whole_start and start % _BLOCK == 0 and len(whole) >= _rounded(len(view))


def _make_folder(folder: str) -> None:
    """A new folder survives a power cut only once its parent is synced."""
    if os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    _make_folder(parent)
    try:
        os.mkdir(folder)
    except FileExistsError:
        if not os.path.isdir(folder):
            raise NotADirectoryError(errno.ENOTDIR, f"{folder} is not a folder") from None
    _sync_folder(parent)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network filesystems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
