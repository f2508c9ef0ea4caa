"""Both recipes end with the same weights, EMA, optimizer, metrics and sample grids, whatever happens on the way."""

import functools
import resource
import signal

import pytest

from stepsafe import Paused
from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from tests.support.processes import start
from tests.tasks.recipes.helpers import attempt, outcome, parameters_for

pytestmark = pytest.mark.e2e
both_recipes = pytest.mark.parametrize("recipe", ["diffusion", "lora"])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, images, base):
    @functools.cache
    def run(recipe):
        url, parameters = tmp_path_factory.mktemp("unbroken"), parameters_for(recipe, images, base("sd"))
        start(attempt, url, recipe, parameters, every_steps=100).result()
        result = outcome(url)
        assert [row["step"] for row in result["log"]] == [1, 2, 3, 4, 5]
        assert sorted(result["samples"]) == ["step-000002.png", "step-000004.png"]
        assert {path[0] for path in result["state"]} >= {"model", "ema", "optimizer", "scheduler"}
        return parameters, result

    return run


@pytest.mark.parametrize(("recipe", "store"), [("diffusion", "s3"), ("lora", "disk")])
@pytest.mark.slow
def test_killed_at_every_step(recipe, store, unbroken, tmp_path, request):
    parameters, expected = unbroken(recipe)
    url = request.getfixturevalue("s3_url") if store == "s3" else tmp_path
    for step in range(1, 6):
        assert start(attempt, url, recipe, parameters, "kill", step).wait() == -signal.SIGKILL
    start(attempt, url, recipe, parameters).result()
    assert outcome(url) == expected
    assert job_status(Job(url)).attempts[-1].resumed_from >= 3


@both_recipes
def test_killed_in_a_save_then_terminated_with_other_intervals_and_workers(recipe, unbroken, tmp_path):
    parameters, expected = unbroken(recipe)
    assert start(attempt, tmp_path, recipe, parameters, "kill in save", 2).wait() == -signal.SIGKILL
    assert CheckpointStore(tmp_path).steps() == [1]
    with pytest.raises(Paused) as paused:
        start(attempt, tmp_path, recipe, parameters | {"workers": 2}, "term", 3, every_steps=100).result()
    assert paused.value.exit_status == 75
    assert CheckpointStore(tmp_path).steps()[-1] == paused.value.completed_steps < 5
    start(attempt, tmp_path, recipe, parameters | {"workers": 1}, every_steps=3).result()
    assert outcome(tmp_path) == expected


@both_recipes
@pytest.mark.slow
def test_three_budgeted_runs_equal_one(recipe, unbroken, tmp_path):
    parameters, expected = unbroken(recipe)
    for reached in (2, 4):
        with pytest.raises(Paused) as paused:
            start(attempt, tmp_path, recipe, parameters, max_steps=2).result()
        assert (paused.value.completed_steps, job_status(Job(tmp_path)).state) == (reached, "paused")
    start(attempt, tmp_path, recipe, parameters, max_steps=2).result()
    assert outcome(tmp_path) == expected


@pytest.mark.parametrize(
    ("recipe", "family", "precision"), [("diffusion", None, "fp16"), ("lora", "sdxl", "bf16"), ("lora", "flux", "bf16")]
)
def test_half_precision_and_gradient_checkpointing(recipe, family, precision, images, base, tmp_path):
    changes = {"precision": precision, "gradient_checkpointing": True, "total_steps": 3, "accumulate": 1}
    parameters = parameters_for(recipe, images, family and base(family), **changes)
    attempt(tmp_path / "unbroken", recipe, parameters)
    with pytest.raises(Paused):
        attempt(tmp_path / "paused", recipe, parameters, max_steps=1)
    attempt(tmp_path / "paused", recipe, parameters)
    expected = outcome(tmp_path / "unbroken")
    assert outcome(tmp_path / "paused") == expected
    assert (("scaler", "scale") in expected["state"]) == (precision == "fp16")


def peak_memory(*arguments, **options):
    attempt(*arguments, **options)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def test_fine_tuning_a_real_model_is_exact_and_resumes_in_the_same_memory(images, tmp_path):
    parameters = {"model": "google/ddpm-cifar10-32", "data": images, "total_steps": 4, "batch_size": 2}
    options = {"every_steps": 2, "keep_last": 1}
    fresh = start(peak_memory, tmp_path / "unbroken", "diffusion", parameters, **options).result()
    killed = start(attempt, tmp_path / "killed", "diffusion", parameters, "kill in save", "4-final", **options)
    assert killed.wait() == -signal.SIGKILL
    assert CheckpointStore(tmp_path / "killed").steps() == [2]
    resumed = start(peak_memory, tmp_path / "killed", "diffusion", parameters, **options).result()
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "unbroken")
    print(f"peak memory: {fresh >> 10} MiB fresh, {resumed >> 10} MiB resumed")
    assert resumed < 1.1 * fresh
