"""The examples in the generation pages work as written."""

import re

import diffusers as d
import numpy as np
import torch
from ruamel.yaml import YAML

from stepsafe.tasks.generation.job import plan_generation
from stepsafe.tasks.specs.generate import GenerateJob
from stepsafe.tasks.specs.job_file import load_job
from tests.support import tiny
from tests.support.command import ROOT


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
