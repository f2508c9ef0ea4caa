"""What `stepsafe plan` refuses, with no model loaded."""

import sys

import pytest

from tests.support import tiny_media
from tests.support.command import invoke

REFUSED = {
    'no argument "guidance". Did you mean': {"grid": {"guidance": [1, 2]}},
    "Row 1 and the grid both give seed": {"prompts": [{"prompt": "a fox", "seed": 1}], "grid": {"seed": [1, 2]}},
    "make 3,000,000 items": {"repeat": 1_000_000},
    "nowhere does not exist": {"model": "./nowhere"},
    "runs/lora@5 does not exist": {"grid": {"lora": [None, "runs/lora@5"]}},
    "judge.py does not exist": {"score": "judge.py:score"},
    'has no function "absent"': {"score": "empty.py:absent"},
    "input files do not exist": {"pipeline": "StableDiffusionImg2ImgPipeline", "prompts": [{"image": "gone.png"}]},
    "`video` extra": {"model": "wan"},
    "`parquet` extra": {"prompts": "empty.parquet"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_run_is_refused(message, sd_jobs, monkeypatch):
    for name in ("empty.py", "empty.parquet"):
        (sd_jobs.folder / name).touch()
    if "video" in message:
        tiny_media.wan_22()[0].save_config(sd_jobs.folder / "wan")
    file = sd_jobs.write(**REFUSED[message])
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    done = invoke("plan", file)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not sd_jobs.path.exists()


def test_notes_are_told_from_arguments_before_the_first_run(sd_jobs):
    rows = [{"prompt": "a fox", "family": "dog"}, {"prompt": "an owl", "family": "bird"}]
    assert (
        invoke("plan", sd_jobs.write(prompts=sd_jobs.write_rows("rows.jsonl", rows)), "--json").json()["batches"] == 1
    )
