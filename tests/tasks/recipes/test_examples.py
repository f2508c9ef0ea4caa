"""The example job files, through the real command."""

import json
import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from stepsafe.storage import CheckpointStore
from tests.support.command import ROOT, invoke, stepsafe

DOCS = (ROOT / "docs/train.md").read_text()


def run(file, store, *settings):
    done = stepsafe("run", file, "--direct", "--store", store, *(part for each in settings for part in ("--set", each)))
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_the_digits_are_readable_and_a_generate_job_draws_more(tmp_path, monkeypatch, capsys):
    from sklearn.datasets import load_digits
    from sklearn.neighbors import KNeighborsClassifier

    run(ROOT / "examples/train-digits.yaml", tmp_path / "runs")
    sheet = np.asarray(Image.open(tmp_path / "runs/digits/outputs/samples.png").convert("L"))
    tiles = [sheet[4 + 68 * row :: 8, 4 + 68 * digit :: 8][:8, :8].ravel() for row in range(5) for digit in range(10)]
    reader = KNeighborsClassifier(3).fit(*load_digits(return_X_y=True))
    assert reader.score(np.array(tiles) / 255 * 16, list(range(10)) * 5) >= 0.85

    (tmp_path / "sevens.yaml").write_text(re.search(r"```yaml\n(kind: generate.*?)```", DOCS, re.DOTALL)[1])
    run(tmp_path / "sevens.yaml", tmp_path / "runs")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "runs/digits/outputs/model")
    generators = [torch.Generator().manual_seed(seed) for seed in range(4)]
    expected = pipeline(batch_size=4, class_labels=[7] * 4, num_inference_steps=20, generator=generators).images
    drawn = [np.asarray(Image.open(tmp_path / f"runs/sevens/outputs/{item:05}.png").convert("L")) for item in range(4)]
    assert np.array_equal(drawn, [np.asarray(image) for image in expected])

    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^stepsafe (export .*)", DOCS, re.MULTILINE):
        assert invoke(*line.split()).returncode == 0, line
    exec(re.search(r"```python\n(.*?)```", DOCS, re.DOTALL)[1], {})
    assert capsys.readouterr().out.endswith("[] [] digits_v1 8\n")


@pytest.mark.e2e
def test_the_lora_example_on_a_tiny_sdxl_comes_back_from_its_mirror_with_its_export(images, base, tmp_path):
    small = {"model": base("sdxl"), "data": images, "total_steps": 2, "sample_steps": 2, "accumulate": 1}
    settings = [f"parameters.{name}={json.dumps(value)}" for name, value in small.items()]
    settings += [f"checkpoint.mirror={tmp_path}/copy", "budget={}"]
    run(ROOT / "examples/train-lora.yaml", tmp_path / "runs", *settings)
    shutil.rmtree(tmp_path / "runs")
    again = run(ROOT / "examples/train-lora.yaml", tmp_path / "runs", *settings)
    assert "had already finished" in again.stdout + again.stderr
    outputs = tmp_path / "runs/my-dog/outputs"
    assert Image.open(outputs / "samples.png").size == (140, 72)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base("sdxl"))
    pipeline.load_lora_weights(outputs / "model")
    assert pipeline.unet.peft_config["default_0"].r == 16
    assert len(CheckpointStore(tmp_path / "runs/my-dog").log()) == 2


@pytest.mark.parametrize("name", ["digits", "lora", "flax"])
def test_the_examples_are_valid(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "photos/dog").mkdir(parents=True)
    assert invoke("plan", ROOT / f"examples/train-{name}.yaml", "--store", tmp_path, "--json").json()["kind"] == "train"


def test_the_docs_list_every_parameter():
    from stepsafe.tasks.specs.train import BUILT_IN

    names = {name for recipe in BUILT_IN.values() for name in recipe.parameters.model_fields}
    assert [name for name in names if f"`{name}`" not in DOCS + (ROOT / "docs/lora.md").read_text()] == []
