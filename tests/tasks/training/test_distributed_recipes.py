"""The built-in recipes on several ranks."""

import contextlib

import pytest
import torch

import stepsafe
from stepsafe.storage import CheckpointStore
from tests.support.ranks import on_ranks
from tests.tasks.recipes.helpers import TINY_UNET, attempt, outcome, parameters_for, save_base, write_images

pytestmark = pytest.mark.e2e


def night(*arguments, **options):
    torch.set_num_threads(1)
    with contextlib.suppress(stepsafe.Paused):
        attempt(*arguments, **options)


def test_the_diffusion_recipe_stays_within_rounding_when_the_ranks_change(tmp_path):
    images = write_images(tmp_path / "images")
    parameters = parameters_for("diffusion", images, unet=TINY_UNET, batch_size=4, total_steps=6, learning_rate=1e-3)
    night(tmp_path / "unbroken", "diffusion", parameters)
    for size, strategy, steps in [(2, "fsdp", 2), (1, "ddp", 1), (2, "ddp", 1), (3, "fsdp", 2)]:
        on_ranks(size, night, tmp_path / "moved", "diffusion", parameters, strategy=strategy, max_steps=steps)
    moved, unbroken = (CheckpointStore(tmp_path / name) for name in ("moved", "unbroken"))
    assert moved.load().final
    assert [row["loss"] for row in moved.log()] == pytest.approx([row["loss"] for row in unbroken.log()], rel=1e-5)
    # Adam scales up the rounding error of a gradient that should be zero, so compare over all weights at once.
    start, ours, theirs = (
        torch.cat([weight.flatten() for weight in store.load(step).state["model"].values()])
        for store, step in [(unbroken, 5), (moved, 6), (unbroken, 6)]
    )
    assert (ours - theirs).abs().median() < 1e-3 * (theirs - start).abs().median()


@pytest.mark.parametrize(("strategy", "precision"), [("ddp", "fp32"), ("fsdp", "fp16")])
def test_the_lora_recipe_resumes_exactly_on_two_ranks(tmp_path, strategy, precision):
    images, model = write_images(tmp_path / "images"), save_base("sd", tmp_path / "base")
    parameters = parameters_for("lora", images, model, total_steps=3, precision=precision, gradient_checkpointing=True)
    on_ranks(2, night, tmp_path / "unbroken", "lora", parameters, strategy=strategy)
    for _ in range(2):
        on_ranks(2, night, tmp_path / "resumed", "lora", parameters, strategy=strategy, max_steps=2)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "unbroken")
