"""The recipes on two ranks compute what they compute on one."""

import os

import pytest
import torch

from stepsafe import Paused
from stepsafe.storage import CheckpointStore
from stepsafe.tasks.transfer.weights import newest_weights
from tests.support.processes import free_port, start
from tests.tasks.recipes.helpers import TINY_UNET, attempt, outcome, parameters_for

pytestmark = pytest.mark.e2e


def as_rank(rank, port, *arguments, **options):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    try:
        attempt(*arguments, **options)
    except Paused as paused:
        return paused.completed_steps


def on_two_ranks(*arguments, **options):
    port = free_port()
    return [rank.result() for rank in [start(as_rank, rank, port, *arguments, **options) for rank in range(2)]]


@pytest.mark.parametrize(
    ("recipe", "family", "strategy"),
    [("diffusion", None, "ddp"), ("diffusion", None, "fsdp"), ("lora", "sd", "ddp"), ("lora", "flux", "fsdp")],
)
def test_two_ranks_then_one_stay_within_rounding(recipe, family, strategy, images, base, tmp_path):
    changes = {"total_steps": 4, "batch_size": 3, "accumulate": 1 + (recipe == "diffusion"), "learning_rate": 1e-3}
    changes |= {"unet": TINY_UNET} if recipe == "diffusion" else {"gradient_checkpointing": True}
    parameters = parameters_for(recipe, images, family and base(family), **changes)
    attempt(tmp_path / "one", recipe, parameters)
    assert on_two_ranks(tmp_path / "two", recipe, parameters, strategy=strategy, max_steps=3) == [3, 3]
    attempt(tmp_path / "two", recipe, parameters)

    one, two = ([row["loss"] for row in CheckpointStore(tmp_path / name).log()] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)
    one, two = (newest_weights(tmp_path / name).tensors for name in ("one", "two"))
    # Adam turns rounding noise into whole steps where a gradient is zero, as it is for a bias before a norm.
    weights = [name for name in one if name.endswith("weight")]
    torch.testing.assert_close([two[name] for name in weights], [one[name] for name in weights], atol=1e-4, rtol=0)
    assert sorted(outcome(tmp_path / "two")["samples"]) == ["step-000002.png", "step-000004.png"]


def test_half_precision_lora_under_fsdp_resumes_exactly(images, base, tmp_path):
    parameters = parameters_for("lora", images, base("sdxl"), total_steps=3, accumulate=1, precision="bf16")
    on_two_ranks(tmp_path / "unbroken", "lora", parameters, strategy="fsdp")
    for reached in ([2, 2], [None, None]):
        assert on_two_ranks(tmp_path / "paused", "lora", parameters, strategy="fsdp", max_steps=2) == reached
    assert outcome(tmp_path / "paused") == outcome(tmp_path / "unbroken")
