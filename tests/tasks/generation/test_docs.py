"""The examples in the generation pages work as written."""

import re

import diffusers as d
import numpy as np
import pytest
import torch
from ruamel.yaml import YAML

from stepsafe.tasks.generation.job import run_generation
from stepsafe.tasks.generation.preview import plan_generation
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.specs.job_file import load_job
from tests.support import tiny
from tests.support.command import ROOT, invoke
from tests.tasks.generation.jobs import InProcessRunner
from tests.tasks.replay.helpers import pixels


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_job_file_and_its_prompts(tmp_path):
    job, resources = blocks("generate.md", "yaml")
    (tmp_path / "prompts.csv").write_text(blocks("generate.md", "csv")[0])
    (tmp_path / "foxes.yaml").write_text(job + resources)
    spec = load_job(tmp_path / "foxes.yaml", str(tmp_path))
    assert spec.resources.workers == YAML().load(resources)["resources"]["workers"]
    assert [(item["seed"], item["batch"]) for item in plan_generation(spec)["items"]] == [(1234, 0), (1, 1)]


def test_every_key_is_described():
    pages = (ROOT / "docs/generate.md").read_text() + (ROOT / "docs/job-files.md").read_text()
    assert [key for key in GenerateJob.model_fields if not re.search(f"`{key}[`.]", pages)] == []


def test_the_function_that_builds_a_pipeline(sd_jobs):
    tiny.sd_controlnet()[0].controlnet.save_pretrained(sd_jobs.folder / "controlnet")
    source = blocks("generate.md", "python")[0]
    (sd_jobs.folder / "canny.py").write_text(re.sub('"lllyasviel/.*?"', repr(f"{sd_jobs.folder}/controlnet"), source))
    tiny.picture().save(sd_jobs.folder / "edges.png")
    sd_jobs.run(pipeline="canny.py:build", prompts=["a fox"], arguments={"image": "edges.png"})
    assert len(sd_jobs.index()) == 1


def test_resumable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipe = tiny.sd(d.DDIMScheduler(steps_offset=1, clip_sample=False))[0]
    names = {"pipe": pipe, "generator": torch.Generator().manual_seed(0)}
    exec(blocks("pipelines.md", "python")[0], names)
    expected = pipe("a fox in snow", generator=torch.Generator().manual_seed(0))
    np.testing.assert_array_equal(names["output"].images[0], expected.images[0])
    exec(blocks("pipelines.md", "python")[1], names | {"torch": torch})
    np.testing.assert_array_equal(pixels("1.png"), pipe("an owl", generator=torch.Generator().manual_seed(1)).images[0])


@pytest.mark.sweep
def test_the_data_set_page(tmp_path, sd_model, monkeypatch):
    import pyarrow.parquet

    def write(**prompts):
        pyarrow.parquet.write_table(
            pyarrow.table({"id": list(prompts), "prompt": list(prompts.values())}), "birds.parquet"
        )

    def run():
        with InProcessRunner([]) as runner:
            return run_generation(load_job("birds.yaml"), runner)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (job, grid), (loading, judge) = blocks("data-sets.md", "yaml"), blocks("data-sets.md", "python")
    job = re.sub("model: .*", f"model: {sd_model}", job)
    (tmp_path / "birds.yaml").write_text(job)
    write(heron="a heron", wren="a wren", dodo="a dodo", owl="an owl")
    run()
    write(heron="a grey heron", wren="two wrens", owl="an owl")
    assert "changes: changed=[heron, wren], dropped=[dodo]" in invoke("plan", "birds.yaml").stdout
    (tmp_path / "birds_judge.py").write_text(judge)
    (tmp_path / "birds.yaml").write_text(job + "score: birds_judge.py:score\n")
    assert run().means[1][-1] == "2.33333"
    exec(loading, names := {})
    assert list(names["birds"]["text"]) == ["a grey heron", "two wrens", "an owl"]
    (tmp_path / "birds.yaml").write_text(job + grid)
    planned = plan_generation(load_job("birds.yaml"))["changes"]["added"]
    assert (len(planned), "wren_2_guidance_scale=3.5_lora=none" in planned) == (36, True)
