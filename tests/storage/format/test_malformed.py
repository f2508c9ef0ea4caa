"""A manifest with a good checksum may still be malformed. It is refused as damage, without much memory."""

import collections
import copy
import json
import tracemalloc
import uuid

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stepsafe import CorruptCheckpoint
from stepsafe.storage import CheckpointStore
from stepsafe.storage.format import sealed
from stepsafe.storage.tensors.tree import LocalShards
from tests.storage.helpers import paths_of, recorded

Point = collections.namedtuple("Point", "x")


class Sample:
    def __init__(self):
        whole = torch.arange(12.0)
        state = {
            "whole": whole,
            "window": whole[2:8:2],
            "turned": torch.ones(2, 3).t(),
            "shards": LocalShards((2,), torch.float32, [((0,), torch.ones(1)), ((1,), torch.ones(1))]),
            "rest": [np.arange(3), np.float32(1), b"x", {1: {2}}, Point(1j), torch.int8, torch.Size([1]), float("inf")],
            "more": [collections.OrderedDict(a=10**20), collections.deque([1]), collections.defaultdict(int)],
        }
        self.store = CheckpointStore(f"memory://{uuid.uuid4().hex}")
        with self.store.writer(keep_best={"metric": "loss"}) as writer:
            writer.save(1, state, metrics={"loss": 1}, log=[{}], views={"outputs/a": b"view"})
        self.path = paths_of(self.store, 1)[0]
        self.fields = sealed.read_sealed(self.store.job.files, self.path)

    def changed(self, place, value):
        fields = node = copy.deepcopy(self.fields)
        for key in place[:-1]:
            node = node[key]
        node[place[-1]] = value
        return fields

    def load(self, fields):
        self.store.job.files.publish(self.path, fields if isinstance(fields, bytes) else sealed.seal(fields))
        return self.store.load()


@pytest.fixture(scope="module")
def sample():
    return Sample()


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def with_checksum(rest):
    return b'{"xxh3":"%s",' % sealed.digest(rest).encode() + rest


TREE, TENSORS = ("contents", "tree"), ("contents", "tensors")
MALFORMED = {
    "deep tree": (TREE, nested(300)),
    "huge shape": ((*TENSORS, 0, "shape"), [1 << 40]),
    "overflowing shape": ((*TENSORS, 0, "shape"), [1 << 61, 1 << 61, 0]),
    "negative shape": ((*TENSORS, 0, "shape"), [-12]),
    "huge strides": ((*TENSORS, 2, "stride"), [1, 1 << 40]),
    "too few strides": ((*TENSORS, 1, "shape"), [0, 0]),
    "window past its base": ((*TENSORS, 1, "offset"), 44),
    "window on itself": ((*TENSORS, 1, "base"), 1),
    "huge piece": ((*TENSORS, 0, "pieces", 0, 1), 1 << 50),
    "huge file": (("contents", "files"), {"1-1-0.safetensors": [1 << 50, "0"]}),
    "file outside the job": (("contents", "files"), {"../../../../../secret": [1, "0"]}),
    "piece outside the job": ((*TENSORS, 0, "pieces", 0, 0), "/etc/hostname"),
    "view outside the job": (("contents", "attachments"), {"../other/job.json": [0, "0"]}),
    "view over the job file": (("contents", "attachments"), {"job.json": [0, "0"]}),
    "log outside the job": (("log",), "../x.json"),
    "huge array": (TREE, {"ndarray": ["<f8", [1 << 40], "C", ""]}),
    "huge element": (TREE, {"ndarray": ["<U99999999", [1], "C", ""]}),
    "array of objects": (TREE, {"ndarray": ["|O", [1], "C", "AAAAAAAAAAA="]}),
    "huge shards": (TREE, {"shards": ["float32", [1 << 40], []]}),
    "one blob many times": (TREE, [{"bytes": 0}] * 2),
    "a function for a dtype": (TREE, {"dtype": "load"}),
    "a function for a factory": (TREE, {"defaultdict": [{}, "eval"]}),
    "code for a class name": (TREE, {"namedtuple": ["os", "x;import os", {}]}),
    "unknown tag": (TREE, {"pickle": "gAQu"}),
    "another step": (("step",), 2),
    "keeping nothing": (("retention", "keep_last"), 0),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_manifest_is_refused_before_any_other_file_is_read(name):
    sample = Sample()
    fields, requests = sample.changed(*MALFORMED[name]), recorded(sample.store)
    tracemalloc.start()
    with pytest.raises(CorruptCheckpoint, match=sample.path):
        sample.load(fields)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20
    assert {path for operation, path in requests if operation == "read"} == {"job.json", sample.path}


@pytest.mark.parametrize(
    "rest",
    [
        b'"format":1,"x":' + b"[" * 1_000_000,
        b'"format":1,"step":' + b"9" * 1_000_000 + b"}",
        b'"format":"1"}',
        b'"format":1}',
        b'"format":1,"x":"\xff"}',
        b'"format":1,"x":"' + b" " * sealed.LARGEST_DOCUMENT + b'"}',
    ],
    ids=["deep", "long number", "version as text", "no fields", "not UTF-8", "too large"],
)
def test_malformed_json_is_refused(sample, rest):
    with pytest.raises(CorruptCheckpoint):
        sample.load(with_checksum(rest))


def places(node, place=()):
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*place, key)
            yield from places(child, (*place, key))


TAGS = (
    "tensor dict ordered counter defaultdict deque set tuple bytes ndarray numpy_scalar numpy_dtype namedtuple shards"
)
WORDS = [
    *TAGS.split(),
    *[
        "int",
        "float",
        "complex",
        "size",
        "dtype",
        "device",
        "float32",
        "bool",
        "uint8",
        "<f4",
        "<U0",
        "|S1",
        "<M8",
        "bfloat16",
        "C",
        "F",
    ],
]
junk = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | st.text() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=1),
    max_leaves=6,
)


@pytest.mark.sweep
@settings(max_examples=500)
@given(data=st.data())
def test_any_change_to_a_manifest_loads_or_is_refused_as_damage(sample, data):
    fields = sample.changed(data.draw(st.sampled_from(list(places(sample.fields)))), data.draw(junk))
    try:
        assert sample.load(fields).step == 1
    except CorruptCheckpoint as error:
        assert sample.store.url in str(error)  # noqa: PT017
