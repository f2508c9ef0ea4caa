"""A stock Prefect server and pool workers on loopback, each with a home folder of its own, read through plain HTTP."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import psutil

from tests.support.command import COMMAND, invoke
from tests.support.processes import free_port

PREFECT = str(Path(sys.executable).with_name("prefect"))
STOCK_WORKER, OUR_WORKER = (PREFECT, "worker", "start", "--type", "process"), (COMMAND, "worker")
SHORT_WINDOWS = {"STEPSAFE_SILENCE_SECONDS": "50", "STEPSAFE_RESTART_SECONDS": "20"}
QUICK_POLLING = {
    "PREFECT_WORKER_QUERY_SECONDS": "2",
    "PREFECT_WORKER_PREFETCH_SECONDS": "1",
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "5",
    "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": "PT2S",
}


def eventually(condition, timeout=420, what=None):
    """Like `wait_until`, at a pace that a dozen threads can keep up against one server."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what or condition}"
        time.sleep(1)
    return value


def outwait_cancel(cancelled_at):
    """For a minute the pool worker may act on a Cancel once more, which would undo a Retry. See docs/retry.md."""
    eventually(lambda: time.time() > cancelled_at + 60, what="a minute")


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def kill_tree(process):
    """A worker's flows are in sessions of their own."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            root = psutil.Process(process.pid)
            for member in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
    process.wait()


class Stack:
    """`with Stack(folder) as stack: stack.start_server(); stack.start_worker(); stack.deploy(file, "--run")`"""

    def __init__(self, folder, settings=QUICK_POLLING, worker=STOCK_WORKER):
        self.worker = worker
        self.folder, self.port, self._settings = Path(folder), free_port(), settings
        self.address = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=f"{self.address}/api", timeout=120, trust_env=False)
        self.server = None
        self._processes = []
        self._deploying = threading.Lock()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            kill_tree(process)
        self.http.close()

    def environment(self, home):
        return {
            **os.environ,
            **self._settings,
            "PREFECT_API_URL": f"{self.address}/api",
            "PREFECT_HOME": str(self.folder / home),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_UI_STATIC_DIRECTORY": str(self.folder / "ui"),
        }

    def launch(self, name, *command, **environment):
        (self.folder / name).mkdir(exist_ok=True)
        with open(self.folder / f"{name}.log", "ab") as log:
            process = subprocess.Popen(
                command,
                env={**self.environment(name), **environment},
                cwd=self.folder / name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def start_server(self, postgres=None):
        """SQLite answers 503 for up to a minute when many runs write at once, so give those tests Postgres."""
        database = {"PREFECT_API_DATABASE_CONNECTION_URL": postgres.replace("://", "+asyncpg://")} if postgres else {}
        command = [PREFECT, "server", "start", "--host", "127.0.0.1", "--port", str(self.port)]
        self.server = self.launch("server", *command, **database)

        def answers():
            assert self.server.poll() is None, "the server ended"
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health").is_success

        eventually(answers, what="the server")

    def start_up(self):
        """`stepsafe up`: a server on SQLite, and a pool worker."""
        self.server = self.launch("up", "env", "-u", "PREFECT_API_URL", COMMAND, "up", "--port", str(self.port))
        eventually(lambda: (self.folder / "up/stepsafe-up.address").exists() or self.server.poll() is not None)
        assert self.server.poll() is None, (self.folder / "up.log").read_text()

    def start_worker(self, pool="stepsafe", name="worker", **environment):
        worker = self.launch(name, *self.worker, "--pool", pool, "--name", name, **environment)

        def is_online():
            found = self.http.post(f"/work_pools/{pool}/workers/filter", json={})
            return found.is_success and name in [each["name"] for each in found.json()]

        eventually(is_online, what=f"the pool worker {name}")
        return worker

    def command(self, *arguments):
        """Run a stepsafe command against this server, in this process."""
        from prefect.settings import temporary_settings

        with self._deploying, temporary_settings({"PREFECT_API_URL": f"{self.address}/api"}):
            return invoke(*arguments)

    def deploy(self, file, *options):
        result = self.command("deploy", file, "--json", *options)
        assert result.returncode == 0, result.stderr
        return result.json()

    def call(self, method, path, body=None):
        """SQLite answers 503 when busy, and a kept-alive connection may close just as it is used."""

        def answer():
            with contextlib.suppress(httpx.TransportError):
                response = self.http.request(method, path, json=body)
                return response.status_code != 503 and response

        response = eventually(answer, timeout=120, what=path)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def run(self, run_id):
        return self.call("GET", f"/flow_runs/{run_id}")

    def states(self, run_id):
        return sorted(self.call("GET", f"/flow_run_states/?flow_run_id={run_id}"), key=lambda state: state["timestamp"])

    def state_names(self, run_id):
        return [state["name"] for state in self.states(run_id)]

    def set_state(self, run_id, kind, name=None):
        return self.call("POST", f"/flow_runs/{run_id}/set_state", {"state": {"type": kind, "name": name}})

    def ending(self, run_id):
        """Wait for a state that nothing restarts, and return it."""

        def ended():
            state = self.run(run_id)["state"]
            return state["type"] in ("COMPLETED", "FAILED", "CANCELLED") and state

        return eventually(ended, what=lambda: f"the end of a run: {self.state_names(run_id)}\n{self.logs(run_id)}")

    def logs(self, run_id):
        rows = self.call("POST", "/logs/filter", {"logs": {"flow_run_id": {"any_": [run_id]}}})
        return "\n".join(row["message"] for row in rows)

    def task_states(self, run_id):
        tasks = self.call("POST", "/task_runs/filter", {"flow_runs": {"id": {"any_": [run_id]}}})
        return [task["state"]["name"] for task in sorted(tasks, key=lambda task: task["created"])]

    def artifact(self, run_id, kind):
        wanted = {"flow_run_id": {"any_": [run_id]}, "type": {"any_": [kind]}}
        (found,) = self.call("POST", "/artifacts/filter", {"artifacts": wanted})
        return found["data"]

    def create_block(self, slug, name, data):
        block_type = self.call("GET", f"/block_types/slug/{slug}")["id"]
        schemas = self.call(
            "POST", "/block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [block_type]}}}
        )
        document = {"name": name, "data": data, "block_type_id": block_type, "block_schema_id": schemas[0]["id"]}
        self.call("POST", "/block_documents/", document)
