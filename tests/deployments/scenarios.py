"""Faults on a real server and real workers. Each mostly waits, so the tests run several side by side."""

import http.server
import json
import os
import shlex
import signal
import sys
import threading
import time

import psutil

from stepsafe.deployments.recovery import silent_for
from tests.deployments.steered import SteeredJob
from tests.support.stack import alive, eventually, kill_tree

RARELY = "0 0 29 2 *"  # a schedule brings the concurrency limit with it


def _completes(stack, job, run_id):
    assert stack.ending(run_id)["name"] == "Completed", stack.logs(run_id)
    job.assert_same_as_undisturbed()


def _slots_taken(stack, deployed):
    return stack.call("GET", f"/deployments/{deployed['id']}")["global_concurrency_limit"]["active_slots"]


def _back_at(job, place, fault_at):
    job.reach(place)
    return job.reached_at(place) - fault_at


def flow_killed_then_terminated(stack, folder):
    """Returns the seconds from each signal until the job computed again."""
    job = SteeredJob(folder, "killed", holds=[7, 12, 17], retries=0)
    run_id = job.deploy(stack, "--run")["flow_run_id"]

    os.killpg(job.reach(7, saved=5)["flow"], signal.SIGKILL)
    job.release(7)
    seconds = {"SIGKILL of the flow": _back_at(job, 5, time.time())}

    os.kill(job.reach(12, saved=10)["flow"], signal.SIGTERM)
    seconds["SIGTERM of the flow"] = _back_at(job, 13, time.time())

    os.kill(job.reach(17, saved=15)["child"], signal.SIGKILL)
    job.release(17)

    _completes(stack, job, run_id)
    assert job.resumed_from() == [0, 5, 13, 15]
    assert job.steps_computed() == [*range(8), *range(5, 18), *range(15, 20)]
    assert stack.run(run_id)["run_count"] == 3, "one process for each crash, and none for the child's death"
    assert stack.run(run_id)["name"] == "train killed, steps 0 to 20"
    assert stack.artifact(run_id, "progress") == 100
    report = stack.artifact(run_id, "markdown")
    assert all(
        part in report
        for part in ("Resumed from step 15", "| killed |", "| stopped by a signal |", "![loss curve](data:")
    )
    for told in (report, stack.logs(run_id)):
        assert told.count("was killed, with no time to save") == told.count("was told to stop by a signal") == 1
    assert "Stopped by a signal; saved step 13." in stack.logs(run_id)
    assert "Traceback" not in stack.logs(run_id)
    return seconds


def worker_terminated_then_machine_lost(stack, folder, s3_url):
    job = SteeredJob(folder, "moved", store=s3_url, holds=[7, 12], retries=0)
    first = stack.start_worker("moving", "first")
    deployed = job.deploy(stack, "--run", "--pool", "moving", "--cron", RARELY)
    job.recipe.unlink()  # workers share no disk with whoever deploys

    job.reach(7, saved=5)
    second = stack.start_worker("moving", "second")
    first.terminate()
    seconds = {"SIGTERM of the worker": _back_at(job, 8, time.time())}
    first.wait(60)

    job.reach(12, saved=10)
    third = stack.start_worker("moving", "third")
    assert _slots_taken(stack, deployed) == 1
    kill_tree(second)
    job.release(12)
    seconds["SIGKILL of worker and flow"] = _back_at(job, 10, time.time())

    _completes(stack, job, deployed["flow_run_id"])
    kill_tree(third)
    assert job.resumed_from() == [0, 8, 10]
    assert _slots_taken(stack, deployed) == 0
    return seconds


def frozen_run_wakes_after_its_replacement(stack, folder):
    job = SteeredJob(folder, "frozen", holds=[7, 12], retries=0)
    run_id = job.deploy(stack, "--run")["flow_run_id"]
    sleeper = job.reach(7, saved=5)
    os.killpg(sleeper["flow"], signal.SIGSTOP)
    job.release(7)
    assert job.reach(12, saved=10)["flow"] != sleeper["flow"]
    states = stack.state_names(run_id)

    os.killpg(sleeper["flow"], signal.SIGCONT)
    eventually(lambda: not alive(sleeper["flow"]) and not alive(sleeper["child"]), what="the sleeper to stop")
    assert stack.state_names(run_id) == states
    job.release(12)

    _completes(stack, job, run_id)
    assert stack.state_names(run_id) == [*states, "Completed"]
    assert [attempt.ended for attempt in job.status().attempts] == ["superseded", "finished"]


def child_killed_then_hung(stack, folder):
    """Returns the seconds from each fault until the job computed again."""
    killed, hung = SteeredJob(folder, "shot", holds=[7]), SteeredJob(folder, "hung", holds=[7], stall_timeout="5s")
    run_id = killed.deploy(stack, "--run")["flow_run_id"]
    running = killed.reach(7, saved=5)

    def spare_is_ready():
        spares = [each for each in psutil.Process(running["flow"]).children() if each.pid != running["child"]]
        return spares and spares[0].cpu_times().user > 0.5 and spares[0].cpu_percent(1) == 0

    eventually(spare_is_ready)
    os.kill(running["child"], signal.SIGKILL)
    killed.release(7)
    seconds = {"SIGKILL of the child": _back_at(killed, 5, time.time())}
    _completes(stack, killed, run_id)

    run_id = hung.deploy(stack, "--run")["flow_run_id"]
    os.kill(hung.reach(7, saved=5)["child"], signal.SIGSTOP)
    hung_at = hung.reached_at(7)
    hung.release(7)
    seconds["a hang"] = _back_at(hung, 5, hung_at)
    _completes(stack, hung, run_id)
    assert [attempt.ended for attempt in hung.status().attempts] == ["stalled", "finished"]
    return seconds


def cancel_ends_a_frozen_job(stack, folder):
    job = SteeredJob(folder, "stuck", holds=[7], grace="3s")
    run_id = job.deploy(stack, "--run")["flow_run_id"]
    running = job.reach(7, saved=5)
    os.kill(running["child"], signal.SIGSTOP)
    stack.set_state(run_id, "CANCELLING")
    assert stack.ending(run_id)["type"] == "CANCELLED"
    eventually(lambda: not alive(running["flow"]) and not alive(running["child"]), timeout=20)


def a_run_that_starts_twice_ends_once(stack, folder):
    """The first process is slow to load, and claims the job after the second has."""
    job = SteeredJob(folder, "doubled", holds=["load", 7], retries=0)
    run_id = job.deploy(stack, "--run")["flow_run_id"]
    first = job.reach("load")
    os.killpg(first["flow"], signal.SIGSTOP)
    job.release("load")
    rival = stack.start_worker("stepsafe", "rival")  # a pool worker does not start a run that it has already
    stack.set_state(run_id, "SCHEDULED", "AwaitingRetry")
    second = job.reach(7, saved=5)
    os.kill(first["child"], signal.SIGCONT)
    assert job.reach(7)["child"] == first["child"]
    os.killpg(first["flow"], signal.SIGCONT)
    eventually(lambda: not alive(first["flow"]), what="the first process to give way")
    job.release(7)
    _completes(stack, job, run_id)
    assert {visit["flow"] for visit in job.trace() if visit["place"] == 19} == {second["flow"]}
    assert stack.run(run_id)["run_count"] == 2
    kill_tree(rival)


def a_living_run_that_was_taken_for_lost_goes_on(stack, folder):
    job = SteeredJob(folder, "slandered", holds=[7])
    run_id = job.deploy(stack, "--run")["flow_run_id"]
    job.reach(7, saved=5)
    stack.call("POST", f"/flow_runs/{run_id}/set_state", {"state": {"type": "CRASHED", "message": silent_for(90)}})
    eventually(lambda: stack.state_names(run_id)[-2:] == ["Crashed", "Running"])
    job.release(7)
    _completes(stack, job, run_id)
    assert job.resumed_from() == [0]


def a_second_run_takes_the_job_over(stack, folder):
    job = SteeredJob(folder, "contested", holds=[7], stall_timeout="off")  # the second run may be minutes late
    first = job.deploy(stack, "--run")["flow_run_id"]
    job.reach(7, saved=5)
    second = job.deploy(stack, "--run")["flow_run_id"]
    job.reach(7)
    job.release(7)
    ending = stack.ending(first)
    assert (ending["type"], ending["name"]) == ("CANCELLED", "Superseded")
    _completes(stack, job, second)


def kills_without_progress_are_bounded(stack, folder):
    """Two real restarts, with 24 between them that only the server knows of."""
    job = SteeredJob(folder, "doomed", holds=["load"])
    deployment = job.deploy(stack)["id"]
    run_id = stack.call("POST", f"/deployments/{deployment}/create_flow_run", {"state": {"type": "PENDING"}})["id"]
    stack.set_state(run_id, "RUNNING")
    stack.set_state(run_id, "SCHEDULED", "AwaitingRetry")
    running = job.reach("load")
    os.killpg(running["flow"], signal.SIGSTOP)  # awake, it would give way to the starts that follow
    for _ in range(24):
        stack.set_state(run_id, "RUNNING")
    os.killpg(running["flow"], signal.SIGKILL)
    failure = stack.ending(run_id)
    assert failure["type"] == "FAILED"
    assert "restarted 25 times in a row without saving a step" in failure["message"]


def cancel_saves(stack, folder):
    """Returns a check to make once the other scenarios have outlasted every recovery window."""
    job = SteeredJob(folder, "cancelled", holds=[7])
    run_id = job.deploy(stack, "--run")["flow_run_id"]
    running = job.reach(7, saved=5)
    stack.set_state(run_id, "CANCELLING")
    assert stack.ending(run_id)["type"] == "CANCELLED"
    eventually(lambda: not alive(running["flow"]) and not alive(running["child"]))
    assert (job.status().step, job.status().state, job.status().preemptions) == (8, "paused", 0)

    def stayed_cancelled():
        assert stack.run(run_id)["run_count"] == 1
        assert "Crashed" not in stack.state_names(run_id)
        stack.set_state(run_id, "SCHEDULED", "AwaitingRetry")
        _completes(stack, job, run_id)
        assert job.steps_computed() == list(range(20))

    return stayed_cancelled


class _Inbox(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()


def failure_is_bounded_told_and_mended(stack, folder):
    job = SteeredJob(folder, "failing", holds=[7], retries=1)
    mended = job.recipe.read_text()
    job.recipe.write_text(
        mended.replace("        inputs = ", "        assert step.index < 7, 'a bug'\n        inputs = ")
    )
    with http.server.HTTPServer(("127.0.0.1", 0), _Inbox) as inbox:
        inbox.received = []
        threading.Thread(target=inbox.serve_forever, daemon=True).start()
        hook = {"name": "test", "url": f"http://127.0.0.1:{inbox.server_port}", "json_data": {"text": "{{body}}"}}
        stack.create_block("custom-webhook", "inbox", hook)
        stack.create_block("secret", "token", {"value": "swordfish"})
        options = ["--notify", "custom-webhook/inbox", "--secret", "TOKEN=token"]
        deployed = job.deploy(stack, "--run", *options)
        run_id, running = deployed["flow_run_id"], job.reach(7, saved=5)
        assert psutil.Process(running["child"]).environ()["TOKEN"] == "swordfish"
        assert "swordfish" not in str(psutil.Process(running["flow"]).environ())
        job.release(7)

        failure = stack.ending(run_id)
        (told,) = eventually(lambda: inbox.received, what="the notification")
        inbox.shutdown()
    assert failure["type"] == "FAILED"
    assert "2 times in a row with no progress" in failure["message"]
    assert "a bug" in failure["message"]
    assert "a bug" in told["text"]
    assert job.resumed_from() == [0, 5, 5]

    job.recipe.write_text(mended)
    job.deploy(stack, *options)
    stack.set_state(run_id, "SCHEDULED", "AwaitingRetry")
    _completes(stack, job, run_id)
    eventually(lambda: "token: ***" in stack.logs(run_id), what="the child's output in the run's logs")
    assert "swordfish" not in stack.logs(run_id) + str(stack.call("GET", f"/deployments/{deployed['id']}"))


def crash_at_start_up_is_bounded(stack, folder):
    job = SteeredJob(folder, "stillborn")
    command = shlex.join([sys.executable, "-c", "raise SystemExit(3)"])
    run_id = job.deploy(stack, "--run", "--job-variable", f"command={command}")["flow_run_id"]
    failure = stack.ending(run_id)
    assert failure["type"] == "FAILED"
    assert "crashed 5 times in a row before its flow could start" in failure["message"]
    assert "status code: 3" in stack.states(run_id)[-2]["message"]

    def stayed_failed():
        assert stack.state_names(run_id).count("Crashed") == 5
        assert stack.state_names(run_id)[-1] == "Failed"

    return stayed_failed


def preemption_while_loading_is_no_failure(stack, folder):
    job = SteeredJob(folder, "unlucky", holds=["load"], retries=0)
    run_id = job.deploy(stack, "--run")["flow_run_id"]
    os.killpg(job.reach("load")["flow"], signal.SIGTERM)
    os.killpg(job.reach("load")["flow"], signal.SIGKILL)
    job.release("load")
    _completes(stack, job, run_id)
    assert stack.state_names(run_id).count("Crashed") == 2


def schedule_carries_a_job_over_three_budgets(stack, folder):
    job = SteeredJob(folder, "nightly", holds=[6], budget={"max_steps": 8})
    deployment = job.deploy(stack, "--cron", "* * * * * */20", "--timezone", "Europe/Paris")["id"]
    (schedule,) = stack.call("GET", f"/deployments/{deployment}/schedules")

    def runs(*names):
        wanted = {"deployments": {"id": {"any_": [deployment]}}, "flow_runs": {"state": {"name": {"any_": names}}}}
        return stack.call("POST", "/flow_runs/filter", {**wanted, "sort": "START_TIME_ASC"})

    def set_ticking(active):
        stack.call("PATCH", f"/deployments/{deployment}/schedules/{schedule['id']}", {"active": active})

    def with_no_ticks(*names):
        """A pass of the scheduler that overlaps switching the schedule off still leaves its ticks behind."""
        if ticks := runs("Scheduled"):
            stack.call("POST", "/flow_runs/bulk_delete", {"flow_runs": {"id": {"any_": [t["id"] for t in ticks[:50]]}}})
        return runs(*names)

    first_night = job.reach(6, saved=5)
    dropped = eventually(lambda: runs("Cancelled"), what="an overlapping tick")[0]
    assert dropped["run_count"] == 0
    assert "concurrency limit" in dropped["state"]["message"]

    # Ticks this close together would take the free slot before the restart does.
    set_ticking(False)
    eventually(lambda: not with_no_ticks("Scheduled", "Late", "Pending"), what="the last tick to be dropped")
    os.killpg(first_night["flow"], signal.SIGKILL)
    job.release(6)
    (first,) = eventually(lambda: with_no_ticks("BudgetSpent"), what="the first budget's end")
    assert (first["run_count"], job.status().step, job.status().state) == (2, 8, "paused")

    set_ticking(True)
    eventually(lambda: len(runs("Completed")) >= 2, what="the last night, and a tick after it")
    set_ticking(False)
    assert len(runs("BudgetSpent")) == 2
    assert job.resumed_from() == [0, 5, 8, 16]
    assert [visit["place"] for visit in job.trace()].count("load") == 4, "the tick after the end ran no recipe"
    job.assert_same_as_undisturbed()


def server_restarts(stack, folder, outlast_lease=False):
    job = SteeredJob(folder, "outlasting", holds=[7, 17], retries=0)
    run_id = job.deploy(stack, "--run", "--cron", RARELY)["flow_run_id"]
    job.reach(7, saved=5)
    kill_tree(stack.server)
    job.release(7)
    job.reach(17, saved=15)
    stack.start_server()
    if outlast_lease:  # a stock server keeps leases in memory
        eventually(lambda: "Going on without it" in stack.logs(run_id), what="the lease's renewal to fail")
    job.release(17)
    _completes(stack, job, run_id)


def server_is_away_for_long(stack, folder, seconds):
    job = SteeredJob(folder, f"alone-{seconds}", holds=[7], retries=0, stall_timeout="off")
    run_id = job.deploy(stack, "--run")["flow_run_id"]
    job.reach(7, saved=5)
    kill_tree(stack.server)
    time.sleep(seconds)
    stack.start_server()

    def beats():
        return int(stack.run(run_id)["labels"].get("stepsafe.heartbeat", "0").split()[-1])

    back = beats()
    eventually(lambda: beats() > back + 10, what="every window to pass")
    job.release(7)
    _completes(stack, job, run_id)
    assert job.resumed_from() == [0]
    return stack.state_names(run_id)
