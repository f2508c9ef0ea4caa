"""The user's `score` function, and the gallery that shows its numbers."""

import sys

import numpy as np
import pytest

from stepsafe.flows import report
from stepsafe.storage.errors import BadInput, JobFailed
from stepsafe.tasks.generation.gallery import gallery_page
from tests.support.browser import browser_page
from tests.support.command import invoke
from tests.tasks.generation.test_jobs import status, steps_computed
from tests.tasks.replay.helpers import pixels

JUDGE = """
import os, pathlib, numpy
from measures import GAIN

def score(picture, row):
    if row["id"].startswith(os.environ.get("REFUSE", "?")):
        raise ValueError("too ugly")
    with pathlib.Path(__file__).with_name("seen").open("a") as seen:
        print(row["id"], file=seen)
    return {"light": GAIN * numpy.asarray(picture).mean(), "kind|size": row["size"], "odd": float("nan")}
"""
NASTY = '</script><img src=x onerror="document.title=1">'


@pytest.fixture
def judged(sd_jobs):
    """Runs the job with this gain, and returns the outcome and the ids that were scored."""

    def run(gain, owl=2):
        for name in ("judge", "measures"):
            sys.modules.pop(name, None)
        (sd_jobs.folder / "judge.py").write_text(JUDGE)
        (sd_jobs.folder / "measures.py").write_text(f"GAIN = {gain}")
        (sd_jobs.folder / "seen").write_text("")
        rows = [{"id": "50% #1?", "prompt": NASTY, "size": 1}, {"id": "owl", "prompt": "an owl", "size": owl}]
        fields = {"prompts": sd_jobs.write_rows("rows.jsonl", rows), "grid": {"guidance_scale": [1, 5]}}
        outcome = sd_jobs.run(**fields, score="judge.py:score", steps=1)
        return outcome, (sd_jobs.folder / "seen").read_text().splitlines()

    return run


def test_each_output_is_scored_once_for_each_code_and_row(judged, sd_jobs, monkeypatch):
    monkeypatch.setenv("REFUSE", "owl")
    with pytest.raises(JobFailed, match=r"failed on owl_guidance_scale=1.png: ValueError: too ugly \(at .*judge.py:7"):
        judged(1)
    assert status(sd_jobs).state == "failed"
    monkeypatch.delenv("REFUSE")
    assert [len(judged(*given)[1]) for given in [(1,), (1,), (1, 3), (10, 3)]] == [2, 0, 2, 4]
    assert (sum(steps_computed(sd_jobs)), status(sd_jobs).state) == (2, "finished")
    light = [10 * pixels(sd_jobs.outputs / row["file"]).mean() for row in sd_jobs.index()]
    assert sd_jobs.index()[3]["scores"] == {"light": light[3], "kind|size": 3, "odd": None}
    table = judged(10, 3)[0].means
    assert table[0] == ["cell", "items", "kind|size", "light", "odd"]
    assert table[2] == ["guidance_scale: 5", "2", "2", f"{np.mean(light[1::2]):.6g}", "none"]
    assert r"| ` kind\|size ` |" in list(report.means(table))[1]
    assert invoke("verify", sd_jobs.path).returncode == 0


def test_a_score_that_is_no_number_keeps_the_outputs(ddpm_jobs):
    (ddpm_jobs.folder / "words.py").write_text("def score(picture, row): return {'verdict': 'fine'}")
    with pytest.raises(BadInput, match="numbers by name"):
        ddpm_jobs.run(score="words.py:score", count=1)
    assert len(ddpm_jobs.index()) == 1


@pytest.mark.e2e
def test_the_gallery(judged, sd_jobs, tmp_path):
    from playwright.sync_api import expect

    judged(1)
    with browser_page(tmp_path.as_uri()) as page:
        page.goto((sd_jobs.path / "gallery.html").as_uri())
        expect(page.locator("thead th .name")).to_have_text(["guidance_scale: 1", "guidance_scale: 5"])
        expect(page.locator("tbody th .prompt")).to_have_text([NASTY, "an owl"])
        page.wait_for_function("[...document.images].filter(image => image.naturalWidth == 16).length == 4")
        page.get_by_label("Sort").select_option(label="kind|size, highest first")
        expect(page.locator("tbody th .name")).to_have_text(["owl", "50% #1?"])
        assert page.title() == "job"

        rows = [{"file": f"{n}.png", "prompt": f"bird {n}.", "scores": {"rank": n * 7 % 30_000}} for n in range(30_000)]
        (tmp_path / "large.html").write_bytes(gallery_page(rows))
        page.goto((tmp_path / "large.html").as_uri())
        first = page.locator("figure").count()
        assert 0 < first < 500
        page.locator("figure").last.scroll_into_view_if_needed()
        page.wait_for_function(f"document.querySelectorAll('figure').length > {first}")
        page.get_by_label("Sort").select_option(label="rank, highest first")
        expect(page.locator("figure .name").first).to_have_text("12857")  # 7 * 12857 is 89999
        page.get_by_label("Filter").fill("BIRD 29999.")
        expect(page.locator("figure .prompt")).to_have_text(["bird 29999."])
