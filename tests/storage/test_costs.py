"""What saving and loading cost, counted in requests, bytes and calls. Times belong to benchmarks/."""

import cProfile
import errno
import os
import pstats
import threading
from dataclasses import replace

import pytest
import torch

from stepsafe import BadInput, StepsafeError
from stepsafe.storage import CheckpointStore
from stepsafe.storage.committer import Claim, Committer, SaveRequest
from stepsafe.storage.format.history import CheckpointId
from stepsafe.storage.format.manifest import LARGEST_FILE, Contents
from stepsafe.storage.format.retention import Best, Retention
from stepsafe.storage.tensors import staging
from tests.storage.helpers import assert_same, intercept, once, recorded, save_steps, state_of, unnamed_files
from tests.support.proxy import FaultyProxy


def test_the_latest_of_ten_thousand_takes_one_manifest(memory_url):
    store = save_steps(memory_url, [1])
    stream, first = store.stream(), store.manifest(store.history()[0])
    for entry in (CheckpointId(1, step, step) for step in range(2, 10_001)):
        stream.files.publish(
            stream.manifest_path(entry), replace(first, step=entry.step, position=entry.position.name).to_bytes()
        )
    requests = recorded(store)
    assert store.load().step == 10_000
    assert len(store.steps()) == 10_000
    assert sum(operation == "read" and "/manifests/" in path for operation, path in requests) == 1
    stream.files.delete_tree("")


@pytest.mark.e2e
@pytest.mark.parametrize("retention", [Retention(), Retention(3, 2, Best("loss"))], ids=["everything", "policies"])
def test_a_commit_costs_the_same_at_step_ten_thousand_as_at_step_ten(url, retention, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    store = save_steps(url, [])
    committer, requests, costs = Committer(Claim.take(store.stream()), retention), recorded(store), {}
    committer.branch([])

    def commit(step):
        entry = CheckpointId(2, step, step)
        manifest = committer.commit(
            SaveRequest(entry, {"loss": 1 / step}, {}, {}, [{"step": step}], {}), Contents(step, [], {})
        )
        committer.expire(entry, manifest)
        committer.tidy()
        return manifest

    for step in range(1, 10_001):
        if step in (10, 10_000):
            requests.clear()
            with cProfile.Profile() as profile:
                size = len(commit(step).to_bytes())
            costs[step] = len(requests), pstats.Stats(profile).total_calls, size
        else:
            commit(step)
    assert costs[10_000][0] == costs[10][0] > 0
    assert all(late <= 1.1 * early for early, late in zip(costs[10], costs[10_000], strict=True))


def test_a_denoising_step_takes_four_requests_and_none_on_the_loops_thread(s3_url, s3_endpoint, monkeypatch):
    with FaultyProxy(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        store, threads = CheckpointStore(s3_url), set()
        with store.writer() as writer:
            writer.save(1, torch.randn(65_536)).result()
            intercept(store, lambda *_: threads.add(threading.current_thread()) or threading.Lock())
            proxy.requests.clear()
            writer.save(2, torch.randn(65_536))
    assert len(proxy.requests) == 4
    assert threads
    assert threading.current_thread() not in threads


def mostly_frozen():
    """Adapters lie between the frozen layers, as LoRA's do."""
    state = {}
    for layer in range(12):
        state |= {f"{layer}.base": torch.randn(980_000), f"{layer}.adapter": torch.randn(20_000)}
    return state, [tensor for name, tensor in state.items() if "base" in name]


@pytest.mark.parametrize("declared", [False, True])
def test_unchanged_tensors_are_not_written_again(url, declared):
    (state, bases), store = mostly_frozen(), CheckpointStore(url)
    adapters = [tensor for name, tensor in state.items() if "adapter" in name]
    with store.writer(keep_last=1) as writer:
        for step in range(4):
            before = writer.stats.bytes_written
            torch._foreach_add_(adapters, 1)
            writer.save(step, state, frozen=bases if declared else ()).result()
            assert step == 0 or writer.stats.bytes_written - before <= 1.1 * sum(each.nbytes for each in adapters)
    assert_same(store.load().state, state)
    assert not unnamed_files(store)


def test_a_change_that_torch_does_not_track_is_still_saved(url):
    weights, store = torch.zeros(1_000_000), CheckpointStore(url)
    with store.writer() as writer:
        writer.save(1, weights)
        weights.numpy()[123] = 1
        writer.save(2, weights)
    assert store.load().state[123] == 1


@pytest.mark.parametrize("caught_by", ["the periodic check", "the final save"])
def test_a_frozen_tensor_that_changes_is_an_error(url, caught_by):
    base, store = torch.zeros(10), CheckpointStore(url)
    writer = store.writer()
    writer.save(0, {"base": base}, frozen=[base])
    base += 1
    last = staging.FROZEN_CHECK_EVERY if caught_by == "the periodic check" else 2
    for step in range(1, last + 1):
        writer.save(step, {"base": base}, frozen=[base], final=step == last == 2)
    with pytest.raises(StepsafeError, match="base was declared frozen, but has changed"):
        writer.close()
    assert last not in store.steps()


def test_memory_shared_with_a_trained_tensor_is_not_frozen(url):
    flat, store = torch.zeros(10), CheckpointStore(url)
    state = {"base": flat[:5], "trained": flat[5:]}
    with store.writer() as writer:
        for step in range(3):
            state["trained"] += 1
            writer.save(step, state, frozen=[state["base"]])
    assert_same(store.load().state, state)


def test_a_state_larger_than_the_cap_streams_through_it(url, monkeypatch):
    buffers, make = [], staging.Buffer
    monkeypatch.setattr(staging, "Buffer", lambda: buffers.append(make()) or buffers[-1])
    state, store = [torch.randn(3_000_000) for _ in range(7)], CheckpointStore(url)
    with store.writer(max_staging_bytes=2 * LARGEST_FILE) as writer:
        for step in (1, 2):
            torch._foreach_add_(state[::2], 1)
            writer.save(step, state)
    assert len(buffers) == 2
    assert_same(store.load().state, state)
    with pytest.raises(BadInput, match="max_staging_bytes"):
        store.writer(max_staging_bytes=1000)


@pytest.mark.parametrize("mebibytes", [1, 8, 16, 32])
def test_tensors_whose_sizes_are_powers_of_two_fill_their_files(memory_url, mebibytes):
    state, store = [torch.randn(mebibytes << 18) for _ in range(32 // mebibytes)], CheckpointStore(memory_url)
    with store.writer() as writer:
        writer.save(1, state)
    assert len(store.manifest(store.history()[0]).contents.files) == 2
    assert_same(store.load().state, state)


def test_a_second_save_waits_for_the_first(url):
    store, order, entering = CheckpointStore(url), [], threading.Event()
    once(store, "write", "/data/", before=entering.wait)
    once(store, "create", "-step-1", after=lambda: order.append("first is durable"))
    with store.writer() as writer:
        writer.save(1, state_of(1))
        writer.save(
            2, state_of(2), frozen=(order.append("second is read") or torch.ones(1) for _ in entering.set() or [0])
        )
    assert order == ["first is durable", "second is read"]


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="this system has no direct I/O")
def test_a_disk_that_refuses_direct_io_works_all_the_same(url, monkeypatch):
    refused, real_open = [], os.open

    def open_without_direct(path, flags, *rest, **options):
        if flags & os.O_DIRECT:
            refused.append(path)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", open_without_direct)
    state = torch.randn(1_000_001)
    with CheckpointStore(url).writer() as writer:
        writer.save(1, state)
    assert_same(CheckpointStore(url).load().state, state)
    assert len(refused) == 2


@pytest.mark.gpu
def test_on_cuda_the_saved_values_are_those_at_the_call(url):
    def build():
        return {
            "big": torch.zeros(9_000_000, device="cuda"),
            "turned": torch.zeros(50, 70, device="cuda").t(),
            "host": torch.zeros(3),
        }

    state, store = build(), CheckpointStore(url)
    with store.writer() as writer:
        for step in range(1, 4):
            for tensor in state.values():
                tensor += 1
            writer.save(step, state)
    for step in range(1, 4):
        store.load(step, into=(into := build()))
        assert all(bool((tensor == step).all()) for tensor in into.values())
