"""What a run's page says and what its buttons do, on `stepsafe up`, in Chromium and Prefect's V2 UI."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
from playwright.sync_api import expect

from stepsafe.tasks.specs.train import DiffusionParameters
from tests.deployments.steered import SteeredJob
from tests.support.browser import browser_page
from tests.support.stack import Stack, alive, eventually, outwait_cancel

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("up"), settings={}) as stack:
        stack.start_up()
        yield stack


@pytest.fixture
def page(stack):
    with browser_page(stack.address) as page:
        yield page


def press(page, button):
    """Each button of a run asks once more, in a dialog."""
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name=button).click()
    dialog = page.get_by_role("dialog").or_(page.get_by_role("alertdialog"))
    dialog.get_by_role("button", name=re.compile(f"{button}|Confirm|Submit|Suspend")).last.click()


def open_report(page, stack, run_id):
    wanted = {"flow_run_id": {"any_": [run_id]}, "type": {"any_": ["markdown"]}}
    (report,) = eventually(lambda: stack.call("POST", "/artifacts/filter", {"artifacts": wanted}))
    page.goto(f"{stack.address}/v2/artifacts/artifact/{report['id']}")
    shown = page.get_by_test_id("markdown-display")
    expect(shown.get_by_role("heading").first).to_be_visible()
    return shown


def await_log(stack, run_id, words):
    return eventually(lambda: words in (log := stack.logs(run_id)) and log, 120, lambda: stack.logs(run_id))


def test_a_training_is_watched_suspended_resumed_and_killed(stack, page, tmp_path):
    job = SteeredJob(tmp_path, "猫", holds=[7, 12])
    deployed = job.deploy(stack, "--run")
    run_id, first = deployed["flow_run_id"], job.reach(7, saved=5)
    page.goto(deployed["page"])
    expect(page.get_by_text(re.compile(r"Step 7 of 20 \(35%\), loss \d.*steps/s, about .* left")).first).to_be_visible()
    page.screenshot(path=tmp_path / "running.png")
    assert stack.artifact(run_id, "progress") == 35

    press(page, "Pause")  # it makes the run Suspended
    eventually(lambda: not alive(first["flow"]) and not alive(first["child"]))
    state = stack.run(run_id)["state"]
    assert (state["name"], state["state_details"]["pause_timeout"]) == ("Suspended", None)
    assert "saved step 8" in state["message"]
    assert (job.status().step, job.status().state, job.status().preemptions) == (8, "paused", 0)

    page.reload()
    press(page, "Resume")
    os.killpg(job.reach(12, saved=10)["flow"], signal.SIGKILL)
    job.release(12)
    assert stack.ending(run_id)["name"] == "Completed"
    job.assert_same_as_undisturbed()
    log = await_log(stack, run_id, "Finished in state Completed")
    assert "Restarted from the last checkpoint. Its process was killed" in log
    assert stack.run(run_id)["name"] == "train 猫, steps 0 to 20"
    when = {state["name"]: datetime.fromisoformat(state["timestamp"]) for state in stack.states(run_id)}
    assert (when["AwaitingRetry"] - when["Crashed"]).total_seconds() < 30, "it waited for the slow automation"
    eventually(
        lambda: stack.task_states(run_id) == ["Stopped", "Crashed", "Completed"], 60, lambda: stack.task_states(run_id)
    )

    report = open_report(page, stack, run_id)
    for words in ["Finished", "Preemptions: 1.", "Its process was killed", "Steps done again"]:
        expect(report).to_contain_text(words)
    expect(report.get_by_role("cell", name="suspended")).to_be_visible()
    expect(report.get_by_alt_text("loss curve")).not_to_have_js_property("naturalWidth", 0)
    page.screenshot(path=tmp_path / "training.png", full_page=True)


def test_cancel_saves_and_retry_works_though_the_budget_has_run_out(stack, page, tmp_path):
    job = SteeredJob(tmp_path, "cancelled", holds=[7], budget={"max_time": 15})
    deployed = job.deploy(stack, "--run")
    run_id = deployed["flow_run_id"]
    page.goto(deployed["page"])
    running = job.reach(7, saved=5)
    expect(page.get_by_text("Running", exact=True).first).to_be_visible()
    press(page, "Cancel")
    eventually(lambda: not alive(running["flow"]))
    assert stack.ending(run_id)["message"].startswith("Cancelled; saved step 8.")
    cancelled_at = time.time()
    log = await_log(stack, run_id, "Cancelled; saved step 8.")
    assert not re.search("Crash|Traceback", log)
    eventually(lambda: stack.task_states(run_id) == ["Stopped"], 60, lambda: stack.task_states(run_id))
    expect(open_report(page, stack, run_id)).to_contain_text("Preemptions: 0.")

    outwait_cancel(cancelled_at)  # by then the budget has run out too
    job.release(7)
    page.goto(deployed["page"])
    press(page, "Retry")
    await_log(stack, run_id, "with a new budget")
    assert stack.ending(run_id)["name"] == "Completed"
    assert job.steps_computed() == list(range(20))


def test_a_deleted_run_saves_and_stops(stack, page, tmp_path):
    job = SteeredJob(tmp_path, "deleted", holds=[7])
    page.goto(job.deploy(stack, "--run")["page"])
    running = job.reach(7, saved=5)
    press(page, "Delete")
    eventually(lambda: not alive(running["flow"]) and not alive(running["child"]))
    assert (job.status().step, job.status().state, job.status().preemptions) == (8, "paused", 0)


def test_a_failure_names_the_users_line_with_one_traceback(stack, page, tmp_path):
    job = SteeredJob(tmp_path, "misshapen", retries=1)
    lines = job.recipe.read_text().replace("torch.randn(32, 4)", "torch.randn(32, 5)")
    job.recipe.write_text(lines)
    place = f"at recipe.py:{lines[: lines.index('loss = (model')].count(chr(10)) + 1} in train"
    deployed = job.deploy(stack, "--run")
    run_id = deployed["flow_run_id"]
    assert place in stack.ending(run_id)["message"]
    eventually(lambda: not alive(job.trace()[-1]["flow"]))
    log = await_log(stack, run_id, "Finished in state Failed")
    assert log.count("Traceback") == 1
    assert "prefect/" not in log
    page.goto(deployed["page"])
    expect(page.get_by_text("Traceback")).to_have_count(1)
    page.screenshot(path=tmp_path / "failure.png", full_page=True)
    report = open_report(page, stack, run_id)
    expect(report.get_by_role("heading").first).to_have_text("Failed")
    expect(report).to_contain_text(place)
    page.screenshot(path=tmp_path / "failure-report.png", full_page=True)


def test_a_generation_names_its_result_and_a_refused_run_shows_none(stack, page, tmp_path):
    file = tmp_path / "tiles.json"
    pipeline = f"{Path(__file__).with_name('flaky_pipeline.py')}:build"
    job = {"kind": "generate", "name": "tiles", "store": "runs", "pipeline": pipeline, "count": 4, "steps": 4}
    file.write_text(json.dumps(job))
    deployed = stack.deploy(file, "--run")
    result = f"4 outputs in {tmp_path}/runs/tiles/outputs"
    assert result in stack.ending(deployed["flow_run_id"])["message"]
    page.goto(deployed["page"])
    expect(page.get_by_text(result).first).to_be_visible()
    page.screenshot(path=tmp_path / "generation.png", full_page=True)
    report = open_report(page, stack, deployed["flow_run_id"])
    expect(report).to_contain_text(result)
    expect(report.get_by_alt_text("samples")).not_to_have_js_property("naturalWidth", 0)
    page.screenshot(path=tmp_path / "generation-report.png", full_page=True)

    page.goto(f"{stack.address}/v2/deployments/deployment/{deployed['id']}/run")
    page.get_by_label("Run Name").fill("my second try")
    page.get_by_label(re.compile("^seed")).fill("7")
    with page.expect_response("**/create_flow_run") as submitted:
        page.get_by_role("button", name="Submit").click()
    run_id = submitted.value.json()["id"]
    assert stack.ending(run_id)["name"] == "Failed"
    assert stack.run(run_id)["name"] == "my second try"
    report = open_report(page, stack, run_id)
    expect(report.get_by_role("heading").first).to_have_text("Failed")
    expect(report).to_contain_text(re.compile("seed.*This run made no step", re.DOTALL))
    expect(report.get_by_alt_text("samples")).to_have_count(0)
    page.screenshot(path=tmp_path / "refused.png", full_page=True)


def test_each_night_is_named_by_its_steps(stack, page, tmp_path):
    job = SteeredJob(tmp_path, "nights", budget={"max_steps": 8})
    deployment = job.deploy(stack)["id"]
    for ending in ["BudgetSpent", "BudgetSpent", "Completed"]:
        run_id = stack.call("POST", f"/deployments/{deployment}/create_flow_run", {})["id"]
        assert stack.ending(run_id)["name"] == ending
    page.goto(f"{stack.address}/v2/runs")
    for steps in ["0 to 8", "8 to 16", "16 to 20"]:
        expect(page.get_by_text(f"train nights, steps {steps}")).to_be_visible()
    page.screenshot(path=tmp_path / "nights.png")
    open_report(page, stack, run_id)
    page.screenshot(path=tmp_path / "nights-report.png", full_page=True)


def test_the_form_has_a_recipes_parameters_as_fields_near_the_top(stack, page, tmp_path):
    from PIL import Image

    Image.new("RGB", (8, 8)).save(tmp_path / "one.png")
    file = tmp_path / "job.json"
    job = {"kind": "train", "name": "formed", "store": "runs", "recipe": "diffusion"}
    file.write_text(json.dumps({**job, "parameters": {"data": ".", "resolution": 8}}))
    deployment = stack.deploy(file, "--pool", "stepsafe")["id"]
    page.goto(f"{stack.address}/v2/deployments/deployment/{deployment}/run")
    expect(page.get_by_text(DiffusionParameters.model_fields["total_steps"].description)).to_be_visible()
    fields = [page.locator("label", has_text=re.compile(f"^{key}")).first for key in ("name", "total_steps", "retries")]
    heights = [field.bounding_box()["y"] for field in fields]
    assert heights == sorted(heights)
    page.screenshot(path=tmp_path / "form.png")

    page.get_by_label(re.compile("^total_steps")).fill("3")
    with page.expect_response("**/create_flow_run") as submitted:
        page.get_by_role("button", name="Submit").click()
    run = submitted.value.json()
    stack.call("DELETE", f"/flow_runs/{run['id']}")
    stored = stack.call("GET", f"/deployments/{deployment}")["parameters"]["job"]["parameters"]
    given = DiffusionParameters.model_validate(run["parameters"]["job"]["parameters"])
    assert given == DiffusionParameters.model_validate({**stored, "total_steps": 3})


def press_run(stack, deployment, times):
    """Returns the answers' statuses. The runs are for a far day, so no worker starts them."""
    later = {"state": {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}}
    return [stack.http.post(f"/deployments/{deployment}/create_flow_run", json=later).status_code for _ in range(times)]


def test_writers_at_one_instant_are_all_served(stack, tmp_path):
    deployment = SteeredJob(tmp_path, "popular").deploy(stack)["id"]
    with ThreadPoolExecutor(8) as people:
        answers = people.map(press_run, [stack] * 8, [deployment] * 8, [8] * 8)
    assert {status for each in answers for status in each} == {201}


@pytest.mark.slow
def test_run_can_be_pressed_with_eight_runs_at_work(stack, tmp_path):
    endless = {"parameters": {"total_steps": 10**9, "device_seconds": 0.2}, "stall_timeout": "off"}
    jobs = [SteeredJob(tmp_path, f"busy-{number}", holds=[1], **endless) for number in range(8)]
    deployed = [job.deploy(stack, "--run") for job in jobs]
    for job in jobs:
        job.reach(1)
    for job in jobs:
        job.release(1)
    assert set(press_run(stack, deployed[0]["id"], 100)) == {201}
    for each in deployed:
        assert stack.run(each["flow_run_id"])["state"]["name"] == "Running"
        stack.set_state(each["flow_run_id"], "CANCELLING")
    assert {stack.ending(each["flow_run_id"])["name"] for each in deployed} == {"Cancelled"}
