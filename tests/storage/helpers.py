"""States that can be told apart, and ways to watch, interrupt and damage a store."""

import collections
import contextlib
import struct
import threading

import numpy as np
import torch

from stepsafe.storage import CheckpointStore

PRIMITIVES = ("read", "read_into", "list", "write", "sync", "publish", "create", "delete")
# Large enough for saves to reuse its file.
CONSTANT = torch.arange(80_000, dtype=torch.float32)
waiting_hooks = []
"""The hooks of `once` that have not fired. conftest.py fails a test that leaves any."""


def state_of(step, shared=False):
    state = {"weights": torch.full((64,), float(step)), "step": step}
    return {**state, "constant": CONSTANT} if shared else state


def save_steps(url, steps, shared=False, **retention):
    store = url if isinstance(url, CheckpointStore) else CheckpointStore(url)
    with store.writer(**retention) as writer:
        for step in steps:
            writer.save(step, state_of(step, shared), metrics={"loss": 1 / (1 + step)}, log=[{"step": step}])
    return store


def assert_same(actual, expected):
    """The same types, order and bits, all the way down."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert bits(actual) == bits(expected)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | collections.deque):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float | complex):
        assert struct.pack("dd", actual.real, actual.imag) == struct.pack("dd", expected.real, expected.imag)
    else:
        assert actual == expected


def bits(tensor):
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor.detach())
    return dense.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def intercept(store, around):
    """Pass each request of this store object through `around(operation, path)`, a context manager."""
    files, inside = store.job.files, threading.local()

    def wrap(operation, original):
        def wrapped(path, *arguments):
            if getattr(inside, "request", False):
                return original(path, *arguments)
            with around(operation, path):
                inside.request = True
                try:
                    return original(path, *arguments)
                finally:
                    inside.request = False

        return wrapped

    for operation in PRIMITIVES:
        setattr(files, f"_{operation}", wrap(operation, getattr(files, f"_{operation}")))
    return store


def recorded(store):
    """The list to which each (operation, path) of this store object is appended."""
    requests = []
    intercept(store, lambda operation, path: contextlib.nullcontext(requests.append((operation, path))))
    return requests


def once(store, operation, part_of_path, before=None, after=None):
    """Do something around the first matching request. Returns a list that is empty until it has happened."""
    happened, hook = [], (operation, part_of_path)
    waiting_hooks.append(hook)

    @contextlib.contextmanager
    def around(seen, path):
        matches = not happened and seen.startswith(operation) and part_of_path in path
        if matches:
            happened.append(path)
            waiting_hooks.remove(hook)
        if matches and before:
            before()
        yield
        if matches and after:
            after()

    intercept(store, around)
    return happened


def lose_connection():
    raise ConnectionResetError("injected")


def paths_of(store, step):
    """A checkpoint's manifest, and the data files that its own save wrote."""
    stream = store.stream()
    entry = stream.find(store.history(), step)
    own = [name for name in stream.manifest(entry).contents.files if name.startswith(entry.position.name)]
    return stream.manifest_path(entry), [f"{stream.data}/{name}" for name in own]


def flip_bit(files, path, at=-1, mask=1):
    data = bytearray(files.read(path))
    data[at] ^= mask
    files.publish(path, bytes(data))


def damage(store, step):
    path = paths_of(store, step)[1][0]
    flip_bit(store.job.files, path)
    return path


def unnamed_files(store):
    stream = store.stream()
    named = {name for entry in stream.listing().entries for name in stream.manifest(entry).contents.files}
    return set(stream.files.list(stream.data)) - named
