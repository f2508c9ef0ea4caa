"""Hangs, warnings and outages in real training. Each job must end with the bytes of an undisturbed one."""

import faulthandler
import os
import re
import signal
import sys
import time

import pytest

import stepsafe
from stepsafe.storage import CheckpointStore
from stepsafe.storage.job import Job
from stepsafe.storage.status import job_status
from stepsafe.tasks.progress import listening
from stepsafe.tasks.stopping import signalled
from tests.support.clouds import metadata_service
from tests.support.command import invoke
from tests.support.processes import start, wait_until
from tests.support.ranks import on_ranks
from tests.tasks.training.loops import recipe, result, train
from tests.tasks.training.test_flow import endings, job_file


def after_steps(actions):
    """Do each of these once so many steps are done."""
    return listening(lambda progress: actions.pop(progress.step, lambda: None)())


@pytest.mark.e2e
def test_a_job_comes_back_from_hangs_and_its_ledger_agrees_with_the_clock(tmp_path, url, undisturbed, monkeypatch):
    monkeypatch.delenv("STEPSAFE_SPARE")
    file, began = job_file(tmp_path, "hang-3-0", "gil-5-0", stall_timeout="3s"), time.time()
    assert invoke("run", file, "--direct").returncode == 0
    clock, status = time.time() - began, invoke("status", url, "--json").json()
    assert (result(url), endings(url)) == (undisturbed, ["stalled", "stalled", "finished"])
    assert re.search(
        r"in step 4 .* stood at .*/loops\.py:\d+ in inflict, inside .* in wait$", status["attempts"][0]["error"]
    )
    assert status["seconds"]["waiting"] >= 6
    assert 0.7 * clock < sum(status["seconds"].values()) < clock  # the rest is the last process's exit
    assert "goodput: " in invoke("status", url).stdout


@pytest.mark.slow
def test_one_frozen_rank_is_named_beside_the_one_that_waits_for_it(tmp_path, url, monkeypatch):
    monkeypatch.delenv("STEPSAFE_SPARE")
    file = job_file(tmp_path, "freeze-3-1", stall_timeout="5s", resources={"processes": 2})
    assert invoke("run", file, "--direct").returncode == 0
    first, second = job_status(Job(url)).attempts
    assert (first.ended, second.ended) == ("stalled", "finished")
    assert sorted(re.findall(r"rank (\d) stood at", first.error)) == ["0", "1"]
    on_ranks(2, train, tmp_path / "whole")
    assert result(url) == result(tmp_path / "whole")


@pytest.mark.e2e
@pytest.mark.parametrize(("fault", "ended"), [("hang", "stalled"), ("gil", None)])
def test_a_bare_run_with_a_duration_exits(url, undisturbed, fault, ended):
    assert start(train, url, {"stall_timeout": 2}, fault=(fault, 3)).wait() == 1
    assert endings(url) == [ended]
    train(url)
    assert result(url) == undisturbed


def test_a_bare_run_on_auto_only_reports(url, undisturbed, caplog, monkeypatch):
    monkeypatch.setattr("stepsafe.tasks.process.watchdog.LEAST_AUTO", (0.1, 0.1))
    with after_steps({3: lambda: wait_until(lambda: "it hung" in caplog.text)}):
        train(url)
    assert "in wait_until" in caplog.text
    assert (result(url), endings(url)) == (undisturbed, ["finished"])


@pytest.mark.e2e
def test_sigusr1_to_a_bare_run_and_its_loader_workers_saves(url):
    with pytest.raises(stepsafe.Paused, match="at step 3 of 8: it got a signal"):
        start(train, url, workers=1, fault=("usr1 group", 2)).result()


@pytest.mark.parametrize("handler", ["Python's", "faulthandler's"])
def test_a_bare_run_leaves_the_programs_sigusr1_alone(url, handler):
    if handler == "Python's":
        signal.signal(signal.SIGUSR1, lambda *_: None)
    else:
        faulthandler.register(signal.SIGUSR1, sys.__stderr__)
    try:
        with after_steps({3: lambda: os.kill(os.getpid(), signal.SIGUSR1)}):
            train(url)
    finally:
        faulthandler.unregister(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert endings(url) == ["finished"]


def test_a_bare_run_heeds_a_notice(url, undisturbed, monkeypatch):
    def warn():
        cloud.warns = True
        wait_until(signalled)

    with metadata_service(monkeypatch) as cloud, after_steps({2: warn}), pytest.raises(stepsafe.Paused) as caught:
        train(url, {"notices": "gcp"})
    assert (caught.value.completed_steps, caught.value.exit_status) == (3, 75)
    train(url)
    assert result(url) == undisturbed


def outage(proxy, later=None):
    """The store goes once step 2 is saved."""

    def go_down():
        wait_until(lambda: any("-step-2.json" in path for _, path in proxy.requests))
        proxy.fault = lambda method, path: "reset"

    return after_steps({2: go_down, **(later or {})})


def test_steps_go_on_while_the_store_is_down_and_the_newest_is_saved_when_it_is_back(s3_url, proxy, undisturbed):
    def come_back():
        proxy.fault = lambda method, path: None
        run._checkpointer.flush()

    with outage(proxy, {6: come_back}), stepsafe.Run(s3_url, every_steps=2, keep_last=None) as run:
        recipe(run)
    assert CheckpointStore(s3_url).steps() in ([2, 7, 8], [2, 4, 7, 8])
    assert (result(s3_url), endings(s3_url)) == (undisturbed, ["finished"])


def test_past_its_patience_the_run_fails_and_can_go_on_later(s3_url, proxy, undisturbed):
    with outage(proxy), pytest.raises(stepsafe.StoreUnavailable, match="store_patience"):
        train(s3_url, {"store_patience": 1})
    proxy.fault = lambda method, path: None
    train(s3_url)
    assert result(s3_url) == undisturbed


def refuse_data_for(proxy, seconds, from_save):
    """Until that long after the first refusal."""
    refused = []

    def fault(method, path):
        if method == "PUT" and f"/data/000001-{from_save:08d}" in path:
            refused.append(time.monotonic())
            return 503 if refused[-1] - refused[0] < seconds else None
        return None

    proxy.fault = fault


@pytest.mark.e2e
def test_ranks_wait_for_the_store_longer_than_for_each_other(s3_url, proxy, tmp_path):
    refuse_data_for(proxy, 9, from_save=2)
    on_ranks(2, train, s3_url, {"rank_timeout": 7})
    on_ranks(2, train, tmp_path / "whole")
    assert result(s3_url) == result(tmp_path / "whole")


@pytest.mark.e2e
def test_waiting_for_the_store_is_no_stall_and_uses_no_retry(tmp_path, s3_url, proxy, undisturbed):
    refuse_data_for(proxy, 6, from_save=2)
    done = invoke("run", job_file(tmp_path, store=s3_url, retries=0, stall_timeout=3), "--direct")
    assert (done.returncode, "is down" in done.stderr) == (0, True)
    assert (result(f"{s3_url}/job"), endings(f"{s3_url}/job")) == (undisturbed, ["finished"])


@pytest.mark.parametrize(
    ("option", "message"),
    [({"stall_timeout": "soon"}, "Use auto, off"), ({"stall_timeout": 0}, "Use auto"), ({"notices": "ibm"}, "aws")],
)
def test_bad_options_are_named(url, option, message):
    with pytest.raises(stepsafe.BadInput, match=message):
        stepsafe.Run(url, **option)
