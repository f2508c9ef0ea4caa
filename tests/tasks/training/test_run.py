"""How a run begins, saves, pauses and ends."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.errors import JobFailed
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.tasks.rng import capture_generators, restore_generators
from tests.tasks.training.loops import Noisy, exactly, network, result, train, warnings_in


def counting(url, total, body=lambda run, step: None, **options):
    with stepsafe.Run(url, **options) as run:
        run.track(counts=(counts := {"steps": 0}))
        for step in run.steps(total):
            counts["steps"] += 1
            if body(run, step) == "break":
                break
    return counts["steps"]


def attempts(url):
    return job_status(Job(url)).attempts


def test_three_budgeted_runs_equal_one_unbroken_run(any_url, undisturbed):
    for night in (1, 2):
        with pytest.raises(stepsafe.Paused) as caught:
            train(any_url, {"max_steps": 3})
        assert (caught.value.completed_steps, caught.value.exit_status) == (3 * night, 0)
        assert job_status(Job(any_url)).state == "paused"
    train(any_url, {"max_steps": 2})
    assert result(any_url) == undisturbed


def test_a_spent_time_budget_pauses(url):
    with pytest.raises(stepsafe.Paused, match="budget"):
        counting(url, 10**9, max_time=0.2)


def test_training_is_that_of_a_plain_loop(url):
    data = [torch.full((4,), float(index)) for index in range(6)]

    def build():
        torch.manual_seed(3)
        model = network(dropout=0)
        return model, torch.optim.Adam(model.parameters())

    def learn(model, optimizer, batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    plain, optimizer = build()
    for batch in [*torch.utils.data.DataLoader(data, 2)] * 2:
        learn(plain, optimizer, batch)
    for total in (2, 6):
        with stepsafe.Run(url) as run:
            model, optimizer = build()
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(total, torch.utils.data.DataLoader(data, 2)):
                learn(model, optimizer, step.batches[0])
    assert exactly(model.state_dict()) == exactly(plain.state_dict())


def test_another_seed_gives_another_result(url, undisturbed):
    train(url, {"seed": 1})
    assert result(url)["log"] != undisturbed["log"]


def test_a_finished_job_restores_and_does_nothing(url):
    counting(url, 3)
    assert counting(url, 3, lambda run, step: pytest.fail("a step ran")) == 3
    assert len(attempts(url)) == 1


def test_a_break_finishes_the_job(url):
    assert counting(url, 100, lambda run, step: "break" if step.index == 4 else None) == 5
    assert (result(url)["step"], job_status(Job(url)).state) == (5, "finished")
    assert counting(url, 100) == 5


def test_an_exception_saves_nothing_of_the_broken_step(url):
    with pytest.raises(ZeroDivisionError):
        counting(url, 9, lambda run, step: 1 / (step.index - 3), every_steps=1)
    assert result(url)["state"] == {"counts": {"steps": 3}}
    assert job_status(Job(url)).state == "failed"


def test_a_pause_that_is_caught_inside_the_block_does_not_finish_the_job(url):
    with stepsafe.Run(url, max_steps=2) as run:
        run.track(counts={})
        with pytest.raises(stepsafe.Paused):
            list(run.steps(5))
    assert job_status(Job(url)).state == "paused"


def test_a_run_without_a_loop_only_reads(url):
    with pytest.raises(stepsafe.Paused):
        counting(url, 5, max_steps=2)
    with stepsafe.Run(url) as run:
        run.track(counts=(counts := {"steps": 0}))
    assert (counts, run.step, len(attempts(url)), result(url)["final"]) == ({"steps": 2}, 2, 1, False)


def test_a_changed_config_is_refused_unless_nothing_was_saved(url):
    with pytest.raises(ZeroDivisionError), stepsafe.Run(url, config={"width": 0}):
        raise ZeroDivisionError
    counting(url, 2, config={"width": 1})
    with pytest.raises(stepsafe.JobChanged, match=r"config\.width: was 1, now 2"):
        counting(url, 2, config={"width": 2})


def test_the_newest_are_kept_and_by_default_three(url):
    counting(url, 10_000, every_steps=100, keep_last=2, max_staging_bytes="64MB")
    assert CheckpointStore(url).steps() == [9900, 10_000]
    counting(url.with_name("default"), 6, every_steps=1)
    assert CheckpointStore(url.with_name("default")).steps() == [4, 5, 6]


def test_evaluated_and_marked_steps_are_saved_so_that_they_can_be_kept(url):
    def evaluate(run, step):
        if step.every(3):
            run.log(error=abs(step.index - 5))

    counting(url, 14, evaluate, every_steps=4, keep_last=1, keep_every=10, keep_best={"metric": "error"})
    assert CheckpointStore(url).steps() == [6, 10, 14]


def test_values_logged_outside_the_loop_are_recorded_once(url):
    def script(**options):
        with stepsafe.Run(url, **options) as run:
            run.track(counts={})
            run.log(baseline=np.float32(0.5))
            for step in run.steps(2):
                run.log(loss=torch.tensor([step.index]), note="é")
            run.log(score=float("nan"))

    with pytest.raises(stepsafe.Paused):
        script(max_steps=1)
    script()
    script()
    assert [json.loads(line) for line in (url / "metrics.jsonl").read_text().splitlines()] == [
        {"step": 0, "baseline": 0.5},
        {"step": 1, "loss": 0, "note": "é"},
        {"step": 2, "loss": 1, "note": "é", "score": "nan"},
    ]


def test_a_published_file_appears_only_with_its_step(url):
    def draw(run, step):
        run.metadata["drawn"] = step.index
        run.publish(f"samples/{step.index}.txt", b"picture")
        assert step.index < 1

    with pytest.raises(AssertionError):
        counting(url, 3, draw)
    assert [path.name for path in (url / "samples").iterdir()] == ["0.txt"]
    assert CheckpointStore(url).load().metadata["drawn"] == 0


def draws():
    return random.random(), random.gauss(0, 1), np.random.randn(), torch.rand(1).item()


def test_evaluating_leaves_the_generators_alone(tmp_path):
    plain, evaluated, samples = [], [], set()

    def evaluate(run, step):
        with run.evaluating():
            samples.add(draws())
        evaluated.append(draws())

    counting(tmp_path / "a", 3, lambda run, step: plain.append(draws()))
    counting(tmp_path / "b", 3, evaluate)
    assert (evaluated, len(set(plain)), len(samples)) == (plain, 3, 1)


def test_generators_go_through_a_checkpoint(url):
    draws()
    with CheckpointStore(url).writer() as writer:
        writer.save(0, capture_generators())
    expected = draws()
    restore_generators(CheckpointStore(url).load().state)
    assert draws() == expected


@pytest.mark.parametrize(("logged", "noticed"), [(True, 6), (False, 8)])
def test_non_finite_weights_are_never_committed(url, logged, noticed):
    def diverge():
        with stepsafe.Run(url, every_steps=4) as run:
            run.track(model=(model := nn.Linear(2, 2)))
            for step in run.steps(20):
                model.weight.data[0, 0] += float("inf") if step.index == 5 else 1
                run.log(loss=model.weight.sum() if logged else 0)

    with pytest.raises(JobFailed, match=f"At step {noticed}.*model.weight.*is step 4") as caught:
        diverge()
    assert not caught.value.retryable
    assert CheckpointStore(url).steps() == [4]


def test_an_overflow_that_the_scaler_skips_is_no_failure(url):
    with stepsafe.Run(url, every_steps=1) as run:
        model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")
        model.register_buffer("mask", torch.tensor([float("-inf")]))
        model.huge = nn.Parameter(torch.full((4,), 60000.0, dtype=torch.float16))
        optimizer = torch.optim.SGD([model.weight], 0.1)
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        for step in run.steps(3):
            loss = model(torch.ones(2)).sum() * (float("inf") if step.index == 1 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.log(loss=loss)
    assert result(url)["state"]["scaler"]["scale"] == 2**15


def test_another_thread_count_resumes_and_says_so(url, caplog):
    torch.set_num_threads(1)
    counting(url, 1)
    torch.set_num_threads(2)
    assert counting(url, 2) == 2
    assert "threads changed from 1 to 2" in warnings_in(caplog)


def test_deterministic_kernels_last_as_long_as_the_run(url, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    with stepsafe.Run(url, deterministic=True):
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda run: run.steps(0), "total_steps must be a whole number"),
        (lambda run: run.steps(1e3), "total_steps must be a whole number"),
        (lambda run: run.steps(1, Noisy()), "needs batch_size"),
        (lambda run: list(run.steps(1, [], 2)), "is empty"),
        (lambda run: list(run.steps(1, 5, 2)), "has neither"),
        (lambda run: (run.steps(1), run.steps(2)), "one loop"),
        (lambda run: (run.steps(1), run.track(late={})), "before steps"),
        (lambda run: run.log(step=1), "another name"),
        (lambda run: run.log(loss=torch.ones(3)), r'"loss" has shape \[3\]'),
        (lambda run: run.publish("../elsewhere", b""), "Cannot publish"),
    ],
)
def test_misuse_is_named(url, use, message):
    with pytest.raises(stepsafe.BadInput, match=message), stepsafe.Run(url) as run:  # noqa: PT012
        run.track(counts={})
        use(run)


def test_bad_options_are_named(url):
    with pytest.raises(stepsafe.BadInput, match="every_steps"):
        stepsafe.Run(url, every_steps=0)
    with pytest.raises(stepsafe.BadInput, match="inside its block"):
        stepsafe.Run(url).track(counts={})


def test_a_missing_import_never_starts_from_zero(tmp_path):
    Job(tmp_path / "cut-short").identify("import", None)
    for name, mapping in [("cut-short", None), ("mistyped", {"state_dict": "counts"})]:
        with pytest.raises(stepsafe.BadInput, match="no imported checkpoint"):
            counting(tmp_path / name, 1, mapping=mapping)
    assert not (tmp_path / "mistyped").exists()
