"""DDP and FSDP2 on the CPU, over gloo."""

import collections
import contextlib
import functools
import io
import logging
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.errors import AttemptFailed, JobFailed
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from tests.support.command import invoke
from tests.support.processes import wait_until
from tests.support.ranks import on_ranks, start_ranks
from tests.tasks.training import traps
from tests.tasks.training.loops import damage, exactly, network, result, train

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.cache
    def run(strategy, size=2):
        url = tmp_path_factory.mktemp(strategy) / "job"
        on_ranks(size, train, url, {"strategy": strategy})
        return result(url)

    return run


def pauses(processes):
    steps = []
    for process in processes:
        with pytest.raises(stepsafe.Paused) as caught:
            process.result()
        steps.append(caught.value.completed_steps)
    return steps


def lose_a_rank(url, options, fault):
    processes = start_ranks(2, train, url, options, fault=fault)
    assert processes.pop(fault[2]).wait() == -signal.SIGKILL
    with pytest.raises((AttemptFailed, RuntimeError)):
        processes[0].result()


@pytest.mark.parametrize(("strategy", "store"), [("ddp", "disk"), ("fsdp", "disk"), ("fsdp", "s3")])
def test_two_ranks_are_exact_after_every_fault(strategy, store, tmp_path, request, unbroken):
    url = tmp_path / "job" if store == "disk" else request.getfixturevalue("s3_url")
    options = {"strategy": strategy}
    assert pauses(start_ranks(2, train, url, options | {"every_steps": 100}, fault=("term", 0, 1))) == [1, 1]
    # Under DDP this state is too small to share, so only rank 0 has files to write.
    lose_a_rank(url, options, ("save", 1, int(strategy == "fsdp")))
    assert CheckpointStore(url).steps() == [1]
    lose_a_rank(url, options | {"every_steps": 1}, ("kill", 5, 1))
    assert CheckpointStore(url).steps()[-1] in (4, 5)
    on_ranks(2, train, url, options, workers=1)
    assert result(url) == unbroken(strategy)


def test_ddp_on_three_ranks_sums_in_the_same_order_after_a_resume(url, unbroken):
    assert pauses(start_ranks(3, train, url, {"max_steps": 3})) == [3, 3, 3]
    on_ranks(3, train, url)
    assert result(url) == unbroken("ddp", 3)


def test_damage_in_one_ranks_file_makes_all_fall_back(url, unbroken):
    pauses(start_ranks(2, train, url, {"strategy": "fsdp", "max_steps": 6, "keep_last": 2}))
    store = CheckpointStore(url)
    on_disk = {path.name for path in url.glob("state-*/streams/main/data/*")}
    assert store.steps() == [4, 6]
    assert on_disk == {name for entry in store.history() for name in store.manifest(entry).contents.files}
    damage(url, 6, "r1-*")
    assert [min(seen) for seen in on_ranks(2, train, url, {"strategy": "fsdp"})] == [4, 4]
    assert result(url) == unbroken("fsdp")


def test_a_hung_rank_fails_the_attempt(url):
    options = {"rank_timeout": 15, "every_steps": 1}
    healthy, _hung = start_ranks(2, train, url, options, fault=("hang", 2, 1))
    with pytest.raises(AttemptFailed, match="did not answer within 15 s"):
        healthy.result()
    status = job_status(Job(url))
    assert (status.state, status.step) == ("failed", 2)


def test_a_newer_attempt_stops_every_rank(url):
    processes = start_ranks(2, train, url, {"strategy": "fsdp"}, total_steps=10**9)
    store = CheckpointStore(url)
    wait_until(store.steps)
    with store.writer() as writer:
        writer.save(10**6, {"newer": True})
    for process in processes:
        with pytest.raises(stepsafe.Superseded):
            process.result()
    assert store.load().state == {"newer": True}


def one_rank_goes_wrong(url):
    with stepsafe.Run(url, strategy="fsdp", every_steps=1) as run:
        run.track(model=(model := run.parallelize(nn.Linear(4, 4))))
        for step in run.steps(5):
            if (step.index, run.rank) == (2, 1):
                model.weight.detach().to_local().fill_(float("nan"))


def test_a_nan_in_one_ranks_shard_stops_all(url):
    for process in start_ranks(2, one_rank_goes_wrong, url):
        with pytest.raises(JobFailed, match="is step 2"):
            process.result()


def restored(url, strategy):
    with stepsafe.Run(url, strategy=strategy) as run:
        model = run.parallelize(network())
        optimizer = torch.optim.AdamW(model.parameters())
        run.track(model=model, optimizer=optimizer)
    whole = functools.partial(torch.utils._pytree.tree_map_only, DTensor, lambda x: x.full_tensor())
    return exactly(whole([list(model.parameters()), optimizer.state_dict()["state"]]))


def part_of_the_way(url, strategy, max_steps):
    seen, said = {}, io.StringIO()
    logging.getLogger("stepsafe").addHandler(logging.StreamHandler(said))
    before = restored(url, strategy)
    with contextlib.suppress(stepsafe.Paused):
        train(url, {"strategy": strategy, "max_steps": max_steps}, dropout=0, seen=seen)
    return before, seen, said.getvalue()


def test_a_job_moves_between_any_numbers_of_ranks(tmp_path):
    expected = train(tmp_path / "unbroken", dropout=0, total_steps=8)
    url, seen, last_size = tmp_path / "job", {}, None
    for size, strategy, steps in [(2, "fsdp", 2), (1, "fsdp", 1), (2, "fsdp", 1), (3, "fsdp", 2), (3, "ddp", 2)]:
        saved = last_size and CheckpointStore(url).load().state
        befores, shares, said = zip(*on_ranks(size, part_of_the_way, url, strategy, steps), strict=True)
        if saved:
            assert all(
                each == exactly([list(saved["model"].values()), saved["optimizer"]["state"]]) for each in befores
            )
            assert (f"world size changed from {last_size} to {size}" in said[0]) == (size != last_size)
        for index in shares[0]:
            seen[index] = [[sample for share in shares for sample in share[index][batch]] for batch in (0, 1)]
        last_size = size
    assert seen == expected
    moved, unbroken = CheckpointStore(url), CheckpointStore(tmp_path / "unbroken")
    torch.testing.assert_close(moved.load().state["model"], unbroken.load().state["model"])
    assert [row["loss"] for row in moved.log()] == pytest.approx([row["loss"] for row in unbroken.log()], rel=1e-5)


def test_each_fsdp_rank_writes_its_own_half_and_one_process_exports_the_whole(url, tmp_path):
    on_ranks(2, train, url, {"strategy": "fsdp"})
    store = CheckpointStore(url)
    tensors = store.manifest(store.history()[-1]).contents.tensors
    halves = {
        each.shape: each.pieces[0].file.split("-")[2] for each in tensors if each.name.startswith("model.0.weight")
    }
    assert halves == {(4, 4): "r0", (3, 4): "r1"}
    assert invoke("export", url, tmp_path / "weights.safetensors").returncode == 0
    assert exactly(load_file(tmp_path / "weights.safetensors")) == exactly(store.load().state["ema"])
    assert invoke("verify", url).returncode == 0


def test_ranks_that_do_not_share_a_store_are_refused():
    for process in start_ranks(2, train, "memory://each-has-its-own"):
        with pytest.raises(stepsafe.BadInput, match="Rank 1 does not see"):
            process.result()


def with_own_state(url, kind, max_steps=None):
    """Returns this rank's losses. Its queue equals rank 0's until the third step."""
    losses = []
    with (
        contextlib.suppress(stepsafe.Paused),
        stepsafe.Run(url, strategy="fsdp" if kind == "fsdp" else "ddp", every_steps=1, max_steps=max_steps) as run,
    ):
        model, queue = nn.Sequential(traps.RunningMean(), nn.Linear(4, 4)), torch.zeros(1 << 15)
        if kind == "FSDP1":
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        elif kind == "stages":
            model.add_module(f"stage{run.rank}", nn.Linear(4, 4))
        else:
            model = run.parallelize(model)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        run.track(model=model, optimizer=optimizer, queue=queue)
        for step in run.steps(6):
            with model.no_sync() if kind == "ddp" and not step.every(2) else contextlib.nullcontext():
                losses.append((model(torch.randn(3, 4)) - queue[:4]).square().mean())
                losses[-1].backward()
            if step.every(2):
                optimizer.step()
                optimizer.zero_grad()
            queue[run.rank] += step.index >= 2
    return [loss.item() for loss in losses]


def whole_and_resumed(folder):
    return {
        kind: [
            with_own_state(folder / f"{kind}-whole", kind),
            with_own_state(folder / kind, kind, 3) + with_own_state(folder / kind, kind),
        ]
        for kind in ("ddp", "fsdp", "FSDP1", "stages")
    }


def test_each_rank_gets_back_what_is_its_own(tmp_path):
    for found in on_ranks(2, whole_and_resumed, tmp_path):
        for kind, (whole, resumed) in found.items():
            assert (len(whole), resumed) == (6, whole), kind
    own = [path[0] for path, _ in CheckpointStore(tmp_path / "ddp").load().state["_rank1"]]
    assert set(own) == {"queue", "_extras"}


def _train_wide(url):
    """Returns what this rank restored, and what it ended with."""
    with stepsafe.Run(url, every_steps=2, device="cpu") as run:
        inner = nn.Sequential(nn.Conv2d(4, 64, 3), nn.Flatten(), *(nn.Linear(64, 64) for _ in range(2)))
        inner[3].weight = inner[2].weight
        model = run.parallelize(inner.to(memory_format=torch.channels_last))
        optimizer = torch.optim.AdamW(model.parameters())
        table, own = torch.randn(5_000_003), torch.full((20_000,), float(run.rank))
        run.track(model=model, optimizer=optimizer, table=table, own=own)
        tracked = lambda: exactly([inner.state_dict(), optimizer.state_dict(), table, own])  # noqa: E731
        restored = tracked()
        for _ in run.steps(3):
            model(torch.randn(2, 4, 3, 3)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            table += 1
        return restored, tracked()


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_share_the_writing_of_what_they_all_have(tmp_path, size):
    ended = [state for _, state in on_ranks(size, _train_wide, tmp_path)]
    store, written = CheckpointStore(tmp_path), collections.Counter()
    for name, file in store.manifest(store.history()[-1]).contents.files.items():
        written[name.split("-")[2]] += file.size
    assert max(written.values()) < 1.05 * written.total() / size
    assert [state for state, _ in on_ranks(size, _train_wide, tmp_path)] == ended
    assert ended[0] != ended[1]
    weights = store.load().state["model"]
    assert weights["2.weight"] is weights["3.weight"]
    assert weights["0.weight"].is_contiguous(memory_format=torch.channels_last)
