"""stepsafe's writer and reader under plain torch.distributed.checkpoint code."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from stepsafe.storage import CheckpointStore
from stepsafe.storage.dcp import StepsafeReader, StepsafeWriter
from stepsafe.tasks.training.parallel import join_process_group
from tests.support.ranks import on_ranks
from tests.tasks.training.loops import damage, exactly, network

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def url(tmp_path):
    return tmp_path / "job"


def ordinary_script(url, total):
    join_process_group(torch.device("cpu"), 300)
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    torch.manual_seed(0)
    model = fully_shard(network(dropout=0), mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    grid = torch.arange(35.0).view(5, 7)

    def state(fill):
        weights, moments = get_state_dict(model, optimizer)
        laid_out = [distribute_tensor(grid * fill, mesh, [each]) for each in (Shard(1), Replicate())]
        return {"model": weights, "optimizer": moments, "grids": laid_out, "note": {"done": (fill, "é")}}

    if (reader := StepsafeReader(url)).step is not None:
        dcp.load(loaded := state(0), storage_reader=reader)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        assert all(torch.equal(each.full_tensor(), grid) for each in loaded["grids"])
        assert loaded["note"] == {"done": (1, "é")}
    for step in range((reader.step or 0) + 1, total + 1):
        model(torch.ones(1, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        dcp.async_save(state(1), storage_writer=StepsafeWriter(url, step, keep_last=2)).result()
    return reader.step


@pytest.mark.e2e
def test_dcp_code_saves_falls_back_and_reshards(url):
    assert on_ranks(2, ordinary_script, url, 3) == [None, None]
    store = CheckpointStore(url)
    expected = store.load().state
    assert store.steps() == [2, 3]
    assert torch.equal(expected["grids"][0], torch.arange(35.0).view(5, 7))
    assert {path.suffix for path in url.glob("state-*/streams/main/data/*")} == {".safetensors"}
    damage(url, 3, "r1-*")
    assert on_ranks(3, ordinary_script, url, 3) == [2, 2, 2]
    assert store.load().entry.claim_number == 2
    torch.testing.assert_close(store.load().state["model"], expected["model"])


def test_one_process_saves_and_loads(any_url):
    for step in (1, 2):
        state = {
            "weights": torch.full((3, 2), float(step)),
            "count": torch.tensor(step),
            "none": torch.ones(0),
            "n": step,
        }
        dcp.save(state, storage_writer=StepsafeWriter(any_url, step))
    loaded = {"weights": torch.zeros(3, 2), "count": torch.tensor(0), "none": torch.ones(0), "n": 0}
    dcp.load(loaded, storage_reader=StepsafeReader(any_url))
    assert exactly(loaded) == exactly(state)
    dcp.load(loaded, storage_reader=StepsafeReader(any_url, step=1))
    assert loaded["n"] == 1


def test_what_only_a_pickle_could_hold_is_refused_and_the_next_save_works(url):
    with pytest.raises(dcp.CheckpointException, match="Cannot save the state: odd"):
        dcp.save({"odd": range(3), "weights": torch.ones(1)}, storage_writer=StepsafeWriter(url, 1))
    dcp.save({"weights": torch.zeros(1)}, storage_writer=StepsafeWriter(url, 2))
    assert (CheckpointStore(url).steps(), CheckpointStore(url).load().state["weights"]) == ([2], 0)


def test_a_stale_process_cannot_take_the_job_back(url):
    dcp.save({"n": 1}, storage_writer=StepsafeWriter(url, 1))
    with CheckpointStore(url).writer() as writer:
        writer.save(5, {"n": 5})
    for step in (2, 3):
        with pytest.raises(dcp.CheckpointException, match="taken over"):
            dcp.save({"n": step}, storage_writer=StepsafeWriter(url, step))
    assert CheckpointStore(url).load().state == {"n": 5}
