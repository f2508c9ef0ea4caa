"""`stepsafe deploy` against a stock server, and what its UI then shows. One test, since they share that server."""

import datetime
import json
import shutil
import subprocess
import uuid
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.deployments import scenarios
from tests.deployments.steered import SteeredJob
from tests.support.browser import browser_page
from tests.support.command import ROOT
from tests.support.processes import start
from tests.support.stack import PREFECT, Stack, eventually

pytestmark = pytest.mark.e2e


def test_on_a_stock_server(tmp_path, subtests):
    with Stack(tmp_path) as stack:
        stack.start_server()
        for check in (deploying_twice_changes_nothing, mistakes_create_nothing, container_pools, stock_prefect_deploy):
            with subtests.test(check.__name__):
                check(stack, tmp_path)
        stack.start_worker()
        for check in (rescue_finds_what_automations_miss, retry_in_the_browser, scenarios.server_restarts):
            with subtests.test(check.__name__):
                check(stack, tmp_path)


def everything(stack):
    deployments = stack.call("POST", "/deployments/filter", {"sort": "NAME_ASC"})
    return deployments, stack.call("POST", "/automations/filter")


def deploying_twice_changes_nothing(stack, folder):
    job = SteeredJob(folder, "twice", budget={"stop_at": "7am"})
    stack.create_block("custom-webhook", "ops", {"name": "ops", "url": f"{stack.address}/nowhere"})
    options = ["--cron", scenarios.RARELY, "--timezone", "Europe/Paris", "--notify", "ops"]
    first = job.deploy(stack, *options)
    before = everything(stack)
    assert job.deploy(stack, *options) == {**first, "changed": False}
    assert everything(stack) == before

    deployment = stack.call("GET", "/deployments/name/train/twice")
    assert deployment["parameters"]["job"]["store"] == str(job.folder / "runs")
    assert deployment["parameters"]["job"]["budget"] == {"stop_at": "07:00 Europe/Paris"}
    assert deployment["concurrency_options"]["collision_strategy"] == "CANCEL_NEW"

    assert job.deploy(stack)["changed"]
    deployment = stack.call("GET", "/deployments/name/train/twice")
    assert (deployment["schedules"], deployment["global_concurrency_limit"]) == ([], None)
    assert len(everything(stack)[1]) == len(before[1]) - 1


def mistakes_create_nothing(stack, folder):
    job, before = SteeredJob(folder, "mistaken"), everything(stack)
    for options, words in [
        (["--pool", "stepsaf"], 'Did you mean "stepsafe"?'),
        (["--cron", "nightly"], "is not a cron line"),
        (["--cron", "0 0 * * *", "--timezone", "Mars/Base"], "is not a time zone"),
        (["--secret", "HF_TOKEN=hf_hunter2"], "no block of that name"),
        (["--secret", "hf_hunter2"], "--secret takes NAME=VALUE"),
        (["--notify", "slack-webhook/absent"], "no block of that name"),
        (["--image", "mine:1"], 'has no job variable "image"'),
        (["--set", "recipe=absent.py:train"], "absent.py"),
    ]:
        result = stack.command("deploy", job.file, *options)
        assert (result.returncode, result.stdout) == (2, ""), result.stderr
        assert words in result.stderr
        assert "hunter2" not in result.stderr
    assert everything(stack) == before


def container_pools(stack, folder):
    template = json.loads((ROOT / "deployments/kubernetes-job-template.json").read_text())
    stack.call("POST", "/work_pools/", {"name": "gpus", "type": "kubernetes", "base_job_template": template})
    options = ["--pool", "gpus", "--image", "mine:1", "--job-variable", "gpus=2", "--set", "resources.workers=3"]
    result = stack.command("deploy", ROOT / "examples/generate-cifar.yaml", "--store", folder, *options)
    assert result.returncode == 0, result.stderr
    assert "is a folder on this machine" in result.stderr
    for name, gpus in [("generate/cifar.workers", 2), ("generate/cifar", 0), ("rescue/gpus", 0)]:
        variables = stack.call("GET", f"/deployments/name/{name}")["job_variables"]
        assert (variables["image"], variables["gpus"]) == ("mine:1", gpus)


def stock_prefect_deploy(stack, folder):
    from stepsafe.tasks.specs.job_file import spec_class

    (project := folder / "project").mkdir()
    shutil.copy(ROOT / "deployments/prefect.yaml", project)
    command = [PREFECT, "--no-prompt", "deploy", "--all"]
    done = subprocess.run(command, cwd=project, env=stack.environment("cli"), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for kind, name in [("generate", "cifar"), ("train", "nightly")]:
        deployment = stack.call("GET", f"/deployments/name/{kind}/{name}")
        assert (deployment["work_pool_name"], deployment["tags"]) == ("stepsafe", ["stepsafe"])
        spec_class(kind).model_validate(deployment["parameters"]["job"])


def rescue_finds_what_automations_miss(stack, _folder):
    """On the pool that has no worker, with the automations deleted as if their events were lost."""
    for automation in stack.call("POST", "/automations/filter"):
        stack.call("DELETE", f"/automations/{automation['id']}")
    job, rescue = (
        stack.call("GET", f"/deployments/name/{name}")["id"] for name in ("generate/cifar.workers", "rescue/stepsafe")
    )

    def run_in(state):
        return stack.call("POST", f"/deployments/{job}/create_flow_run", {"state": {"type": state}})["id"]

    remedies = {"PENDING": "AwaitingRetry", "CRASHED": "AwaitingRetry", "RUNNING": "Crashed", "CANCELLING": "Cancelled"}
    expected = {run_in(state): remedy for state, remedy in (remedies | {"FAILED": "Failed"}).items()}
    healthy, now = run_in("RUNNING"), datetime.datetime.now(datetime.UTC)
    heartbeat = {
        "event": "prefect.flow-run.heartbeat",
        "resource": {"prefect.resource.id": f"prefect.flow-run.{healthy}"},
    }
    moments = ((now + datetime.timedelta(seconds=second)).isoformat() for second in range(0, 420, 2))
    stack.call("POST", "/events", [{**heartbeat, "id": str(uuid.uuid4()), "occurred": moment} for moment in moments])
    recorded = {"filter": {"event": {"name": [heartbeat["event"]]}}}
    eventually(lambda: stack.call("POST", "/events/filter", recorded)["events"])

    parameters = {"pool": "gpus", "overdue_seconds": 2, "pending_seconds": 2}
    rescuer = stack.call("POST", f"/deployments/{rescue}/create_flow_run", {"parameters": parameters})["id"]
    assert stack.ending(rescuer)["name"] == "Completed", stack.logs(rescuer)
    assert {run: stack.state_names(run)[1:2] or stack.state_names(run) for run in [*expected, healthy]} == {
        run: [state] for run, state in (expected | {healthy: "Running"}).items()
    }


def plain_diffusers():
    import torch

    from tests.deployments.flaky_pipeline import build

    pipe = build()
    batches = [[torch.Generator("cpu").manual_seed(first + i) for i in range(2)] for first in (0, 2, 4)]
    images = [image for each in batches for image in pipe(2, generator=each, num_inference_steps=10).images]
    return [np.asarray(image).tobytes() for image in images]


def retry_in_the_browser(stack, folder):
    from playwright.sync_api import expect

    calls, limit, file = folder / "calls", folder / "limit", folder / "tiles.json"
    calls.touch()
    limit.write_text("26")
    pipeline = f"{Path(__file__).with_name('flaky_pipeline.py')}:build"
    job = {"kind": "generate", "name": "tiles", "store": "runs", "pipeline": pipeline, "retries": 0}
    file.write_text(json.dumps({**job, "count": 6, "batch_size": 2, "steps": 10}))
    deployed = stack.deploy(file, "--run", "--job-variable", f"env.CONTROL={folder}")
    run_id = deployed["flow_run_id"]
    assert stack.ending(run_id)["type"] == "FAILED"
    assert len(calls.read_text()) == 26
    limit.unlink()

    with browser_page(stack.address) as page:
        assert deployed["page"] == f"{stack.address}/v2/runs/flow-run/{run_id}"
        page.goto(deployed["page"])
        page.get_by_role("button", name="Open menu").click()
        page.get_by_role("menuitem", name="Retry").click()
        page.screenshot(path=folder / "retry.png")
        page.get_by_role("button", name="Retry").click()
        eventually(lambda: stack.run(run_id)["run_count"] == 2, what="the retry to start")
        assert stack.ending(run_id)["name"] == "Completed", stack.logs(run_id)

        page.reload()
        expect(page.get_by_text("resuming at step 6 of 10").first).to_be_visible()
        page.screenshot(path=folder / "resumed.png")

        (report,) = stack.call("POST", "/artifacts/filter", {"artifacts": {"key": {"any_": ["tiles-report"]}}})
        page.goto(f"{stack.address}/v2/artifacts/artifact/{report['id']}")
        shown = page.get_by_test_id("markdown-display")
        expect(shown.get_by_text("Resumed from step 26")).to_be_visible()
        expect(shown.get_by_text("<b>launch</b> *failure*").first).to_be_visible()
        expect(shown.get_by_alt_text("samples")).not_to_have_js_property("naturalWidth", 0)
        page.screenshot(path=folder / "report.png")

        page.goto(f"{stack.address}/v2/deployments/deployment/{deployed['id']}/run")
        expect(page.get_by_text("Denoising steps. Default: the pipeline's.")).to_be_visible()
        page.screenshot(path=folder / "form.png")

        def submit():
            """Again if SQLite is busy, as a user would."""
            with page.expect_response("**/create_flow_run") as submitted:
                page.get_by_role("button", name="Submit").click()
            return submitted.value.status != 503 and submitted.value

        answer = eventually(submit, what="the server to take the form")
        assert answer.ok, answer.text()
        assert stack.ending(answer.json()["id"])["name"] == "Completed", "the form gives the same job"

    assert len(calls.read_text()) == 30, "only the last batch's four missing steps were computed"
    pixels = [np.asarray(Image.open(folder / f"runs/tiles/outputs/{i:05}.png")).tobytes() for i in range(6)]
    assert pixels == start(plain_diffusers).result()
