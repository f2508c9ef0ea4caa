"""Changed settings, extending, `fork` and `rewind`."""

import json
import shutil

import pytest
import torch
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel
from torch.optim import lr_scheduler

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from tests.support.command import invoke
from tests.tasks.training.loops import damage, exactly, result, train, warnings_in

SCHEDULES = {
    "none": lambda optimizer, total: None,
    "cosine": lambda optimizer, total: lr_scheduler.CosineAnnealingLR(optimizer, total),
    "closure": lambda optimizer, total: get_cosine_schedule_with_warmup(optimizer, total // 4, total),
    "one cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total + 1),
    "sequential": lambda optimizer, total: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, total)], [2]
    ),
    "chained": lambda optimizer, total: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer, total_iters=2 * total), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    ),
}


def rates(url, schedule="none", total=8, rate=0.1, decay=0.9):
    """The learning rate of each step that this attempt makes."""
    seen = []
    with stepsafe.Run(url, every_steps=1, keep_last=None) as run:
        model = torch.nn.Linear(2, 2)
        optimizer, ema = torch.optim.Adam(model.parameters(), rate), EMAModel(model.parameters(), decay)
        scheduler = SCHEDULES[schedule](optimizer, total)
        run.track(model=model, optimizer=optimizer, ema=ema, **({"scheduler": scheduler} if scheduler else {}))
        for _ in run.steps(total):
            seen.append(optimizer.param_groups[0]["lr"])
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
    return seen


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_changed_learning_rate_is_refused_and_a_fork_applies_it(tmp_path, schedule):
    rates(tmp_path / "old", schedule)
    for total in (8, 12):
        with pytest.raises(stepsafe.JobChanged, match=r"(?s)lr: was 0\.1, now 0\.5.*stepsafe fork"):
            rates(tmp_path / "old", schedule, total, rate=0.5)
    assert invoke("fork", f"{tmp_path}/old@3", tmp_path / "new").returncode == 0
    assert rates(tmp_path / "new", schedule, rate=0.5) == rates(tmp_path / "fresh", schedule, rate=0.5)[3:]
    with pytest.raises(stepsafe.JobChanged):
        rates(tmp_path / "new", schedule, rate=0.7)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_extending_follows_the_longer_schedule_and_warns_if_the_rate_moves(tmp_path, caplog, schedule):
    rates(tmp_path / "job", schedule)
    assert rates(tmp_path / "job", schedule, total=12) == rates(tmp_path / "fresh", schedule, total=12)[8:]
    assert ("moves the learning rate" in warnings_in(caplog)) == (schedule != "none")


def test_an_extended_job_equals_one_that_was_always_that_long(url, undisturbed, caplog):
    train(url, total_steps=5)
    train(url)
    assert result(url) == undisturbed
    assert warnings_in(caplog) == ""


def test_fewer_steps_are_refused(url):
    with pytest.raises(stepsafe.Paused):
        train(url, {"max_steps": 4})
    with pytest.raises(stepsafe.JobChanged, match="total_steps: was 8, now 6"):
        train(url, total_steps=6)
    with pytest.raises(stepsafe.JobChanged, match="past total_steps=3"):
        train(url, total_steps=3)


def test_a_fork_outlives_its_parent(any_url, tmp_path, undisturbed):
    train(tmp_path / "parent")
    assert invoke("fork", f"{tmp_path}/parent@4", any_url, "--json").json()["step"] == 4
    shutil.rmtree(tmp_path / "parent")
    assert job_status(Job(any_url)).state == "paused"
    assert Job(any_url).require().resolved["forked_from"]["step"] == 4
    assert min(train(any_url)) == 4
    assert result(any_url) == undisturbed


def test_a_fork_takes_a_new_config(tmp_path):
    train(tmp_path / "old", {"config": {"rate": 0.01}})
    assert invoke("fork", f"{tmp_path}/old@4", tmp_path / "new", "--set", "config.rate=2e-3").returncode == 0
    train(tmp_path / "new", {"config": {"rate": 0.002}}, learning_rate=0.002)
    assert [row["learning_rate"] for row in result(tmp_path / "new")["log"]][3:5] == [0.005, 0.001]


def test_a_fork_resets_what_it_is_told_to(tmp_path, caplog):
    rates(tmp_path / "old", "cosine")
    invoke("fork", f"{tmp_path}/old@5", tmp_path / "new", "--reset", "optimizer", "--reset", "ema")
    assert rates(tmp_path / "new", "cosine") == rates(tmp_path / "fresh", "cosine")[5:]
    state, parent = CheckpointStore(tmp_path / "new").load().state, CheckpointStore(tmp_path / "old").load(5).state
    assert state["optimizer"]["state"][0]["step"] == 3
    assert exactly(state["ema"]["shadow_params"]) == exactly(list(parent["model"].values()))
    assert warnings_in(caplog) == ""


def test_another_objects_setting_changes_only_on_a_fork(tmp_path, caplog):
    rates(tmp_path / "old", total=1)
    rates(tmp_path / "old", total=2, decay=0.5)
    assert "ema decay: was 0.9, now 0.5" in warnings_in(caplog)
    invoke("fork", tmp_path / "old", tmp_path / "new")
    rates(tmp_path / "new", total=3, decay=0.5)
    assert [result(tmp_path / name)["state"]["ema"]["decay"] for name in ("old", "new")] == [0.9, 0.5]


def test_a_fork_that_was_cut_short_never_starts_from_zero(tmp_path, undisturbed):
    train(tmp_path / "old")
    invoke("fork", f"{tmp_path}/old@4", tmp_path / "new")
    next(tmp_path.glob("new/state-*/streams/main/manifests/*.json")).unlink()
    with pytest.raises(stepsafe.BadInput, match="cut short"):
        train(tmp_path / "new")
    assert invoke("fork", f"{tmp_path}/old@4", tmp_path / "new").returncode == 0
    train(tmp_path / "new")
    assert result(tmp_path / "new") == undisturbed


def test_rewind_goes_back_in_place_with_the_metrics(url, undisturbed):
    train(url)
    assert invoke("rewind", f"{url}@4").returncode == 0
    status = job_status(Job(url))
    assert (status.state, status.step, CheckpointStore(url).steps()) == ("paused", 4, [4])
    assert [json.loads(line) for line in (url / "metrics.jsonl").read_text().splitlines()] == undisturbed["log"][:4]
    assert min(train(url)) == 4
    assert result(url) == undisturbed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fork", "job@5", "new"], "Steps kept: 4, 6, 8"),
        (["fork", "job", "job"], "already"),
        (["fork", "absent", "new"], "no job"),
        (["fork", "job", "new", "--reset", "optimiser"], 'Did you mean "optimizer"'),
        (["fork", "job", "new", "--set", "rate=1"], "--set config.rate=1"),
        (["rewind", "job"], "@STEP"),
        (["stop", "absent"], "no job"),
    ],
)
def test_refusals_name_the_fix_and_change_nothing(url, undisturbed, monkeypatch, arguments, message):
    train(url)
    monkeypatch.chdir(url.parent)
    done = invoke(*arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert [path.name for path in url.parent.iterdir()] == ["job"]
    assert result(url) == undisturbed


def train_a_table(url):
    """4 MB of state, of which an optimizer holds two thirds."""
    with stepsafe.Run(url, every_steps=1, keep_last=None) as run:
        model = torch.nn.Linear(600, 600)
        optimizer = torch.optim.Adam(model.parameters())
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(2):
            model(torch.randn(600)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("server_copies", [True, False])
@pytest.mark.parametrize("command", ["fork", "rewind", "mirror"])
def test_s3_copies_a_checkpoint_by_itself_if_it_can(s3_url, proxy, command, server_copies):
    job, other = f"{s3_url}/job", f"{s3_url}/other"
    train_a_table(job)
    expected, proxy.bytes_received, asked = exactly(CheckpointStore(job).load(1).state), 0, set()

    def refuse_first_request(method, path):
        is_copy = method == "PUT" and "/data/" in path and path not in asked
        asked.add(path if is_copy else None)
        return 501 if is_copy else None

    if not server_copies:
        proxy.fault = refuse_first_request
    arguments = {"fork": [f"{job}@1", other], "rewind": [f"{job}@1"], "mirror": [job, other]}[command]
    assert invoke(command, *arguments).returncode == 0
    assert exactly(CheckpointStore(job if command == "rewind" else other).load(1).state) == expected
    assert (proxy.bytes_received < 100_000) == server_copies


def test_a_fork_of_a_damaged_checkpoint_takes_the_one_before(tmp_path):
    train_a_table(tmp_path / "job")
    damage(tmp_path / "job", 2)
    assert invoke("fork", f"{tmp_path}/job@2", tmp_path / "named").returncode != 0
    assert not (tmp_path / "named").exists()
    assert invoke("fork", tmp_path / "job", tmp_path / "fork", "--reset", "optimizer").returncode == 0
    expected = CheckpointStore(tmp_path / "job").load(1, only=["model"]).state
    assert exactly(CheckpointStore(tmp_path / "fork").load(1).state) == exactly(expected)
