"""What every kind of store must do: on disk, in memory and on S3, and in `make test-clusters` on three more."""

import itertools
import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from stepsafe import BadInput, JobChanged, Superseded
from stepsafe.storage import CheckpointStore
from stepsafe.storage.backends import open_files
from stepsafe.storage.job import Job
from stepsafe.storage.removal import remove_job
from stepsafe.storage.tensors.buffers import Buffer
from tests.storage.helpers import assert_same, once, paths_of, save_steps, state_of, unnamed_files


@pytest.fixture
def fencing_url(any_url):
    if any_url.startswith("gs:"):
        pytest.skip("the GCS emulator has no exclusive create")
    return any_url


def test_files_are_written_listed_and_deleted(any_url):
    files = open_files(any_url)
    assert (files.list(), files.folders(), files.walk("nowhere")) == ({}, (), {})
    for path, data in {"a": b"1", "empty": b"", "b/c": b"22", "b/d/e": b"333", "bb": b"4"}.items():
        files.publish(path, data)
    assert files.list() == {"a": 1, "empty": 0, "bb": 1}
    assert files.folders() == ("b",)
    assert files.walk("b") == {"c": 2, "d/e": 3}
    assert (files.read("b/d/e"), files.read("b/d/e", 2), files.read("empty", 5)) == (b"333", b"33", b"")
    files.delete_tree("b")
    files.delete("never there")
    assert set(files.walk()) == {"a", "empty", "bb"}
    with pytest.raises(FileNotFoundError):
        files.read("b/c")


@pytest.mark.parametrize("size", [0, 5, (2 << 20) + 3, 4 << 20])
def test_a_read_into_a_buffer_gives_the_file_up_to_the_limit(any_url, size):
    files, data, limit = open_files(any_url), random.Random(size).randbytes(size), 3 << 20
    files.publish("file", data)
    assert bytes(files.read_into("file", Buffer().bytes, limit)) == data[:limit]


def test_exactly_one_racing_create_wins(fencing_url):
    for race in range(3 if fencing_url.startswith("s3") else 50):  # SeaweedFS makes each loser wait a second
        start = threading.Barrier(4)

        def compete(rival, race=race, start=start):
            start.wait()
            return open_files(fencing_url).create(f"race/{race}", b"rival %d" % rival)

        with ThreadPoolExecutor(4) as rivals:
            won = list(rivals.map(compete, range(4)))
        assert won.count(True) == 1
        assert open_files(fencing_url).read(f"race/{race}") == b"rival %d" % won.index(True)


def test_an_empty_create_does_not_overwrite(fencing_url):
    files = open_files(fencing_url)
    assert files.create("file", b"first")
    assert not files.create("file", b"")
    assert files.read("file") == b"first"


def test_another_clients_save_is_seen_at_once(any_url):
    reader = CheckpointStore(any_url)
    assert (reader.load(), reader.steps(), reader.log()) == (None, [], [])
    assert reader.job.files.walk() == {}
    for step in (1, 2):
        save_steps(any_url, [step])
        assert reader.load().step == step


def test_a_checkpoint_comes_back_with_what_describes_it(any_url):
    store = CheckpointStore(any_url)
    with store.writer() as writer:
        writer.save(7, state_of(7), metrics={"loss": torch.tensor(0.5)}, metadata={"step": "mine"}).result()
        checkpoint = CheckpointStore(any_url).load()
    assert_same(checkpoint.state, state_of(7))
    assert (checkpoint.step, checkpoint.metrics, checkpoint.metadata) == (7, {"loss": 0.5}, {"step": "mine"})
    assert checkpoint.environment["torch"] == torch.__version__


def test_the_newest_save_wins_whatever_its_step(any_url):
    store = CheckpointStore(any_url)
    with store.writer() as writer:
        for step, value in [(10, "a"), (20, "b"), (10, "c"), (5, "d")]:
            writer.save(step, value)
    assert store.steps() == [5, 10, 20]
    assert (store.load().state, store.load(step=10).state) == ("d", "c")
    with pytest.raises(BadInput, match=r"no checkpoint at step 6\. Steps kept: 5, 10, 20"):
        store.load(step=6)


def test_data_files_open_in_the_stock_reader(any_url):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.BatchNorm2d(5)).bfloat16()
    state = model.to(memory_format=torch.channels_last).state_dict()
    store = CheckpointStore(any_url)
    with store.writer() as writer:
        writer.save(1, {"model": state, "__metadata__": torch.ones(3, dtype=torch.bool)})
    (path,) = paths_of(store, 1)[1]
    stock = safetensors.torch.load(store.job.files.read(path))
    assert len(stock) == len(state) + 1
    for name, tensor in state.items():
        assert_same(stock[f"model.{name}"], tensor)


def test_a_tensor_larger_than_a_file_is_split(any_url):
    state = {"wide": torch.randn(2100, 2100).t(), "tall": torch.randn(4_300_000)}
    store = CheckpointStore(any_url)
    with store.writer() as writer:
        writer.save(1, state)
    assert len(paths_of(store, 1)[1]) >= 3
    loaded = store.load().state
    assert_same(loaded, state)
    assert loaded["wide"].stride() == (1, 2100)
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    store.load(into=into)
    assert_same(into, state)


def test_the_bytes_saved_are_those_of_the_step_asked_for(any_url):
    store, weights, trained_on = CheckpointStore(any_url), torch.zeros(1000), threading.Event()
    once(store, "write", "/data/", before=trained_on.wait)
    with store.writer() as writer:
        metadata = {"notes": ["before"]}
        pending = writer.save(1, {"weights": weights, "array": weights.numpy()[:10]}, metadata=metadata)
        weights += 1
        metadata["notes"].append("after")
        assert not pending.done()
        trained_on.set()
    checkpoint = store.load()
    assert not checkpoint.state["weights"].any()
    assert not checkpoint.state["array"].any()
    assert checkpoint.metadata == {"notes": ["before"]}


def test_retention_removes_manifests_and_their_files(any_url):
    store = save_steps(any_url, range(1, 8), shared=True, keep_last=2, keep_every=3)
    assert store.steps() == [3, 6, 7]
    assert not unnamed_files(store)
    for step in store.steps():
        assert_same(store.load(step).state, state_of(step, shared=True))
    assert store.log() == [{"step": step} for step in range(1, 8)]


def test_a_rewind_drops_the_later_checkpoints_and_their_metrics(any_url):
    store = save_steps(any_url, [1, 2, 3])
    with store.writer() as writer:
        assert writer.resume(step=1).step == 1
        writer.save(2, "again", log=[{"step": 2, "again": True}])
    assert (store.steps(), store.load().state) == ([1, 2], "again")
    assert store.log() == [{"step": 1}, {"step": 2, "again": True}]


def test_a_second_writer_supersedes_the_first(any_url):
    first = CheckpointStore(any_url).writer(keep_last=1)
    first.save(1, state_of(1)).result()
    store = save_steps(any_url, [2])
    with pytest.raises(Superseded):
        first.save(99, state_of(99)).result()
    with pytest.raises(Superseded):
        first.close()
    assert store.steps() == [1, 2]


@pytest.mark.parametrize("name", ["my run", "café ☕", "a[1]*?", "50% #1 +x&y=z", "v@2"])
def test_a_name_is_only_text(any_url, name):
    save_steps(f"{any_url}/a1", [9])
    store = save_steps(f"{any_url}/{name}", [1, 2, 3], keep_last=2)
    assert store.steps() == [2, 3]
    remove_job(store.job)
    assert (store.load(), CheckpointStore(f"{any_url}/a1").load().step) == (None, 9)


def test_a_changed_definition_is_refused_with_the_difference(any_url):
    identity = Job(any_url).identify("train", {"seed": 0, "parameters": {"rate": 0.1}}, lambda: {"dtype": "float32"})
    assert Job(any_url).identify("train", {"parameters": {"rate": 0.1}, "seed": 0}, pytest.fail) == identity
    with pytest.raises(JobChanged, match=r"(?s)parameters.rate: was 0.1, now 0.2.*fork .* --set parameters.rate=0.2"):
        Job(any_url).identify("train", {"seed": 0, "parameters": {"rate": 0.2}})
    assert Job(any_url).identity() == identity


def test_a_file_that_is_being_replaced_is_read_whole(any_url):
    files, versions, done = open_files(any_url), [b"short", b"long" * 100], threading.Event()
    files.publish("record", versions[0])

    def replace():
        for version in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(versions)):
            files.publish("record", version)

    with ThreadPoolExecutor(1) as thread:
        replacing = thread.submit(replace)
        try:
            read = {files.read("record", 1000) for _ in range(40)}
        finally:
            done.set()
        replacing.result()
    assert read <= set(versions)


def test_a_filesystem_without_exclusive_create_works_and_says_so_once(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        for step in (1, 2):
            store = save_steps(f"dir::file://{tmp_path}/job", [step])
    assert store.steps() == [1, 2]
    assert caplog.text.count("fencing is weaker") == 1
