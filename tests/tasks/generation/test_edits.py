"""Rows with ids, and what an edit of the rows does to a job, wherever it is killed."""

import itertools
import shutil
from unittest import mock

import diffusers as d
import numpy as np
import pytest

from stepsafe.storage.backends.files import Files
from stepsafe.storage.errors import JobChanged, Superseded
from stepsafe.tasks.generation.preview import plan_generation
from stepsafe.tasks.progress import listening
from tests.support.command import invoke, stepsafe
from tests.tasks.generation.jobs import Jobs
from tests.tasks.generation.test_jobs import everything, generators, pause, status, steps_computed
from tests.tasks.replay.helpers import pixels

ROWS = {"fox": "a fox", "wolf": "a wolf", "007": "an owl", "<i>50% & #1?": "a hare"}
EDITED = {"new": "a bat", "<i>50% & #1?": "a hare", "wolf": "a grey wolf", "fox": "a fox"}


def rows(prompts):
    return {"prompts": [{"id": name, "prompt": prompt} for name, prompt in prompts.items()], "steps": 2}


def stamps(jobs):
    return {path.name: path.stat().st_mtime_ns for path in jobs.outputs.glob("*.png")}


def test_an_id_gives_the_name_and_the_seed(sd_jobs, sd_model):
    sd_jobs.run(**rows(ROWS))
    seeds = {row["id"]: row["seed"] for row in sd_jobs.index()}
    assert (list(seeds), len(set(seeds.values()))) == (list(ROWS), 4)
    pipe = d.DiffusionPipeline.from_pretrained(sd_model)
    plain = pipe(["a fox", "a wolf"], num_inference_steps=2, generator=generators(seeds["fox"], seeds["wolf"]))
    np.testing.assert_array_equal(pixels(sd_jobs.outputs / "wolf.png"), np.asarray(plain.images[1]))

    def seed_of_the_fox(**fields):
        return plan_generation(sd_jobs.spec(name="other", **rows(EDITED), **fields))["items"][-1]["seed"]

    assert seed_of_the_fox() == seeds["fox"] != seed_of_the_fox(seed=1)


def test_an_update_makes_only_what_changed(sd_jobs):
    sd_jobs.run(**rows(ROWS))
    before, files, made = everything(sd_jobs.path), sd_jobs.files(), stamps(sd_jobs)
    with pytest.raises(
        JobChanged, match=r'wolf, prompt: was "a wolf", now "a grey wolf"\n  item 007: dropped\n.*update'
    ):
        sd_jobs.run(**rows(EDITED))
    planned = plan_generation(sd_jobs.spec(**rows(EDITED), on_change="update"))
    assert planned["changes"] == {"added": ["new"], "changed": ["wolf"], "dropped": ["007"]}
    assert everything(sd_jobs.path) == before

    sd_jobs.run(**rows(EDITED), on_change="update")
    assert steps_computed(sd_jobs) == [4, 2]
    assert [(row["index"], row["id"]) for row in sd_jobs.index()] == list(enumerate(EDITED))
    assert stamps(sd_jobs).keys() == {f"{name}.png" for name in EDITED}
    assert {name for name, _ in stamps(sd_jobs).items() & made.items()} == {"fox.png", "<i>50% & #1?.png"}
    assert sd_jobs.files()["wolf.png"] != files["wolf.png"]
    assert (status(sd_jobs).state, invoke("verify", sd_jobs.path).returncode) == ("finished", 0)

    # The fox's batch is made again whole, for the same bits, and its old wolf must not come back.
    files = sd_jobs.files()
    (sd_jobs.outputs / "fox.png").unlink()
    sd_jobs.run(**rows(EDITED))
    assert sd_jobs.files() == files


def test_dropping_a_whole_batch_takes_its_steps_out_and_gc_frees_it(sd_jobs):
    sd_jobs.run(**rows(ROWS))
    sd_jobs.run(**rows({"wolf": "a wolf", "fox": "a fox"}), on_change="update")
    assert (status(sd_jobs).state, status(sd_jobs).step) == ("finished", 2)
    assert status(sd_jobs).outputs == ["outputs/fox.png", "outputs/wolf.png"]
    assert invoke("gc", sd_jobs.path).returncode == invoke("verify", sd_jobs.path).returncode == 0
    assert not list(sd_jobs.path.glob("state-*/streams/batch-00001/data/*"))
    sd_jobs.run(**rows(ROWS))
    assert len(sd_jobs.index()) == 4


@pytest.mark.parametrize("has_ids", [True, False])
def test_rows_that_have_not_begun_may_always_change(has_ids, sd_jobs):
    def fields(*prompts):
        return rows(dict(zip("abcde", prompts, strict=False))) if has_ids else {"prompts": list(prompts), "steps": 2}

    pause(sd_jobs, 2, **fields("a fox", "a wolf", "an owl", "a hare", "a deer"))
    sd_jobs.run(**fields("a fox", "a wolf", "a bat", "a hare"))
    sd_jobs.run(name="fresh", **fields("a fox", "a wolf", "a bat", "a hare"))
    assert [row["hash"] for row in sd_jobs.index()] == [row["hash"] for row in sd_jobs.index("fresh")]
    assert status(sd_jobs).step == 4


class Killed(BaseException):
    pass


@pytest.mark.sweep
def test_an_update_can_be_killed_before_any_write(tmp_path, ddpm_model, monkeypatch):
    monkeypatch.setattr("stepsafe.storage.ledger.known_dead", lambda _: True)  # this process stands for each dead one
    jobs = Jobs(tmp_path, model=ddpm_model, batch_size=2, steps=1)
    edited = {"prompts": [{"id": "a", "seed": 0}, {"id": "b", "seed": 9}, {"id": "e"}], "on_change": "update"}
    jobs.run(name="first", prompts=[{"id": name, "seed": seed} for seed, name in enumerate("abcd")])
    shutil.copytree(tmp_path / "runs/first", tmp_path / "runs/undisturbed")
    jobs.run(name="undisturbed", **edited)
    versions = {
        (row["id"], row["seed"]): jobs.files(job)[row["file"]]
        for job in ("first", "undisturbed")
        for row in jobs.index(job)
    }
    request = Files._request
    for writes in itertools.count():
        left = [writes]

        def dying(files, verb, path, operation, left=left):
            left[0] -= verb not in ("read", "list")
            if left[0] < 0:
                raise Killed
            return request(files, verb, path, operation)

        shutil.rmtree(jobs.path, ignore_errors=True)
        shutil.copytree(tmp_path / "runs/first", jobs.path)
        with mock.patch.object(Files, "_request", dying), mock.patch("stepsafe.storage.attempts.HEARTBEAT_SECONDS", 60):
            try:
                jobs.run(**edited)
                break
            except Killed:
                pass
        for row in jobs.index():
            assert jobs.files()[row["file"]] == versions[row["id"], row["seed"]], writes
        jobs.run(**edited)
        assert jobs.files() == jobs.files("undisturbed"), writes
        assert (status(jobs).state, invoke("verify", jobs.path).returncode) == ("finished", 0), writes
    assert writes > 20


@pytest.mark.e2e
def test_an_attempt_that_wakes_after_an_update_cannot_bring_its_row_back(ddpm_jobs):
    def seeded(seed):
        return {"count": None, "prompts": [{"id": "a", "seed": seed}], "checkpoint": {"every_steps": 100}}

    def update_meanwhile(progress):
        if progress.last:
            done = stepsafe("run", ddpm_jobs.write(**seeded(2), on_change="update"), "--direct")
            assert done.returncode == 0, done.stderr

    with listening(update_meanwhile), pytest.raises(Superseded):
        ddpm_jobs.run(**seeded(1))
    assert (ddpm_jobs.index()[0]["seed"], invoke("verify", ddpm_jobs.path).returncode) == (2, 0)
