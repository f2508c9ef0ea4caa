"""What a job makes of its prompt file: columns of notes, and rows that release 0.1 read differently."""

import pytest

from stepsafe.storage.errors import BadInput, JobChanged
from stepsafe.storage.job import Job
from stepsafe.storage.status import mark_done
from stepsafe.tasks.generation.plan import Plan
from stepsafe.tasks.generation.preview import plan_generation
from tests.tasks.generation.jobs import Jobs

BEAR = "белый медведь на льдине"


def test_notes_change_neither_the_batches_nor_the_bytes(sd_jobs, caplog):
    file, header = sd_jobs.folder / "list.tsv", "Prompt\tprompt_id\tTag\tobjects\teta\n"
    file.write_text(header + "a fox\t1\tone\t['fox']\t0.5\nan owl\t2\ttwo\t[]\t0.5\n")
    sd_jobs.run(prompts="list.tsv", steps=1)
    assert "taken for notes: objects, prompt_id, tag." in caplog.text
    sd_jobs.run(name="plain", prompts=[{"prompt": prompt, "eta": 0.5} for prompt in ("a fox", "an owl")], steps=1)
    assert sd_jobs.files()["00001.png"] == sd_jobs.files("plain")["00001.png"]
    assert [(row["prompt_id"], row["tag"]) for row in sd_jobs.index()] == [(1, "one"), (2, "two")]

    file.write_text(file.read_text().replace("two", "edited"))
    assert plan_generation(sd_jobs.spec(prompts="list.tsv", steps=1))["batches"] == 1
    sd_jobs.run(prompts="list.tsv", steps=1)
    assert (sd_jobs.calls, sd_jobs.index()[1]["tag"]) == ([], "edited")


@pytest.mark.parametrize("column", ["hieght", "guidance", "cfg_scale", "strength", "image", "prompt_2"])
def test_a_column_that_looks_like_an_argument_is_never_taken_for_a_note(column, sd_jobs):
    (sd_jobs.folder / "list.csv").write_text(f"prompt,{column}\na fox,1\n")
    with pytest.raises(BadInput, match=f'no argument "{column}"'):
        sd_jobs.run(prompts="list.csv")
    assert not sd_jobs.path.exists()


def planned_as(jobs, prompts):
    """Stores the plan that release 0.1 made, and returns a function that plans the job again."""
    job, plan = Job(jobs.path), Plan()
    job.identify("generate", jobs.spec().definition())
    items = [{"index": index, "prompt": prompt, "seed": index} for index, prompt in enumerate(prompts)]
    plan.amend(job, plan.amendment(job, jobs.spec(), items))
    for batch in plan.batches.values():
        mark_done(job, batch.stream, 1, [])
    return lambda: [(item["prompt"], item["seed"]) for item in plan_generation(jobs.spec())["items"]]


def test_a_job_of_release_0_1_keeps_its_rows_and_reads_added_ones_anew(tmp_path, caplog):
    lines = ["# animals", BEAR, "an owl --d 7", "a fox --ar 2:3", f"{BEAR} --w 8", "a heron"]
    begun = [line.encode("cp1251").decode("cp1252") for line in lines]
    plan_again = planned_as(Jobs(tmp_path, model="org/model", prompts="list.txt"), begun)

    (tmp_path / "list.txt").write_bytes("\n".join([*lines, "# more", f"{BEAR} --d 70"]).encode("cp1251"))
    assert plan_again() == [*zip(begun, range(6), strict=True), (BEAR, 70)]
    assert "one whole prompt: 1, 3, 4, 5." in caplog.text
    assert "Windows-1252: 1, 4." in caplog.text

    for edited in (lines[1:], [*lines[:5], "# a heron"], [lines[0], BEAR[1:], *lines[2:]]):
        (tmp_path / "list.txt").write_bytes("\n".join(edited).encode("cp1251"))
        with pytest.raises(BadInput):
            plan_again()


def test_a_changed_option_is_an_edit(tmp_path):
    plan_again = planned_as(Jobs(tmp_path, model="org/model", prompts="list.txt"), ["an owl --d 7"])
    (tmp_path / "list.txt").write_text("an owl --d 8")
    with pytest.raises(JobChanged, match="item 0, prompt"):
        plan_again()


def test_a_long_prompt_cannot_be_multiplied_into_gigabytes(tmp_path):
    jobs = Jobs(tmp_path, model="org/model", count=6000, arguments={"prompt": "x" * 90_000})
    with pytest.raises(BadInput, match="500,000,000 characters"):
        plan_generation(jobs.spec())
