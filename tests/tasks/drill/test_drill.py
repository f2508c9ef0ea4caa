import pytest
import torch

import stepsafe
from stepsafe.storage.backends import open_files
from stepsafe.tasks.drill.faults import KINDS, plan_faults
from tests.support import tiny_media
from tests.support.command import ROOT, invoke
from tests.tasks.recipes.helpers import save_base, write_images

EXAMPLES = ROOT / "examples"


@pytest.mark.e2e
@pytest.mark.slow
def test_the_own_loop_example_survives_every_kind_of_fault_and_its_store_is_not_touched(tmp_path):
    store = tmp_path / "real-store"
    result = invoke("drill", EXAMPLES / "own-loop.yaml", "--steps", 40, "--set", f"store={store}", "--json")
    report = result.json()
    assert (result.returncode, report["identical"], report["steps"]) == (0, True, 40)
    assert sorted(fault["kind"] for fault in report["faults"]) == sorted(KINDS)
    # The interval being worked on, and the save that was in flight.
    assert all(fault["steps_lost"] <= 2 * report["interval"] for fault in report["faults"])
    assert report["faults"][-1]["seconds_to_resume"] > 0
    assert report["save_seconds"] > 0
    assert not store.exists()


@pytest.mark.e2e
@pytest.mark.slow
def test_generation_on_s3_passes_and_leaves_nothing(generation_job, s3_url):
    report = stepsafe.drill(generation_job(count=4, steps=15), store=s3_url, seed=1, kills=2)
    assert report.identical, report
    assert len(report.faults) == 2
    assert open_files(s3_url).walk() == {}


@pytest.mark.e2e
def test_untracked_state_fails_the_drill_and_is_named(training_job):
    report = stepsafe.drill(training_job(forget=["head", "scheduler", "noise"]), kills=1)
    assert report.verdict == "different"
    assert sorted(report.causes) == [
        "the optimizer `head` (SGD) is not tracked: pass it to run.track",
        "the random generator `noise` (Generator) is not tracked: pass it to run.track",
        "the scheduler `scheduler` (LambdaLR) is not tracked: pass it to run.track",
    ]
    assert {"model.0.weight", "model.2.weight", "optimizer.param_groups.0.lr"} <= set(report.first_names)
    assert 1 < report.first_step <= report.faults[0].step + 2
    assert all(cause in str(report) for cause in report.causes)


@pytest.mark.e2e
def test_a_nondeterministic_recipe_is_called_that(training_job):
    result = invoke("drill", training_job(forget=["seed"]))
    assert result.returncode == 1
    assert result.stdout.startswith("nondeterministic")
    assert "first differ after step 1," in result.stdout


@pytest.mark.parametrize("option", [("--kills", 0), ("--steps", 2)])
def test_too_small_a_drill_is_bad_input(training_job, option):
    result = invoke("drill", training_job(), *option)
    assert (result.returncode, "at least" in result.stderr) == (2, True)


def test_the_seed_decides_the_faults():
    plans = [plan_faults(7, seed, interval=5, total=100) for seed in (1, 1, 2)]
    assert plans[0] == plans[1] != plans[2]
    assert {fault.kind for fault in plans[0]} == set(KINDS)
    assert all(5 < fault.step < 100 for fault in plans[0])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("example", "steps"), [("generate-cifar", None), ("train-digits", 120), ("train-flax", 120), ("own-loop", None)]
)
def test_the_examples_pass(example, steps):
    report = stepsafe.drill(EXAMPLES / f"{example}.yaml", steps=steps)
    assert report.identical, report
    assert len(report.faults) == len(KINDS)


@pytest.mark.slow
@pytest.mark.parametrize("example", ["generate-flux", "generate-wan", "train-lora"])
def test_the_examples_for_gpus_pass_with_a_tiny_model(example, tmp_path):
    model, small = tmp_path / "model", ["arguments.height=16", "arguments.width=16", "arguments.max_sequence_length=8"]
    if example == "generate-flux":
        overrides = [f"model={save_base('flux', model)}", *small]
    elif example == "generate-wan":
        tiny_media.wan_22()[0].save_pretrained(model)
        overrides = [f"model={model}", "arguments.num_frames=5", *small]
    else:
        changes = {"model": save_base("sdxl", model), "data": write_images(tmp_path / "photos"), "resolution": 16}
        changes |= {"total_steps": 30, "sample_every": 10, "sample_steps": 2}
        overrides = [f"parameters.{name}={value}" for name, value in changes.items()]
    if not torch.cuda.is_available() and example != "train-lora":
        overrides.append("resources.offload=null")
    report = stepsafe.drill(EXAMPLES / f"{example}.yaml", overrides=overrides)
    assert report.identical, report
    assert len(report.faults) == len(KINDS)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("on_s3", [False, True], ids=["disk", "s3"])
@pytest.mark.parametrize(("kind", "kills"), [("train", 80), ("generate", 20)])
def test_soak(kind, kills, on_s3, request):
    """200 faults in all."""
    if kind == "train":
        job = request.getfixturevalue("training_job")(total_steps=1000)
    else:
        job = request.getfixturevalue("generation_job")(count=12, steps=40)
    store = request.getfixturevalue("s3_url") if on_s3 else None
    report = stepsafe.drill(job, kills=kills, seed=on_s3, store=store, overrides=["checkpoint.every_steps=2"])
    print(report)
    assert report.identical, report
    assert len(report.faults) == kills
