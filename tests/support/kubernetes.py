"""A real API server, controller manager and scheduler on loopback, and nodes whose pods are processes."""

import contextlib
import json
import os
import signal
import ssl
import subprocess
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path

import httpx

from tests.support.processes import free_port, wait_until
from tests.support.stack import kill_tree
from tests.support.stores import TOOLS, serving

IMAGE = "stepsafe:test"
PODS, JOBS = "/api/v1/namespaces/default/pods", "/apis/batch/v1/namespaces/default/jobs"
_BIN = TOOLS / "kubernetes/bin"


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Cluster:
    def __init__(self, folder, address):
        self.folder, self.config = folder, folder / "config"
        authority = str(folder / "certs/apiserver.crt")
        options = {"headers": {"Authorization": "Bearer dummy"}, "timeout": 120, "trust_env": False}
        self.http = httpx.Client(base_url=address, verify=ssl.create_default_context(cafile=authority), **options)
        entries = {
            "cluster": {"server": address, "certificate-authority": authority},
            "user": {"token": "dummy"},
            "context": {"cluster": "test", "user": "test"},
        }
        config = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
        self.config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **config}))

    def create(self, path, name, **body):
        self.http.post(path, json={"metadata": {"name": name}, **body}).raise_for_status()

    def set_status(self, path, **status):
        headers = {"Content-Type": "application/merge-patch+json"}
        self.http.patch(f"{path}/status", json={"status": status}, headers=headers)

    def of_run(self, path, run_id):
        return self.http.get(path, params={"labelSelector": f"prefect.io/flow-run-id={run_id}"}).json()["items"]

    def live_jobs(self, run_id):
        ended = ("failed", "succeeded")
        return [job for job in self.of_run(JOBS, run_id) if not any(map(job["status"].get, ended))]


class Node:
    """Stands in for a kubelet. It knows one image, and runs its `args` with the tests' own Python."""

    def __init__(self, cluster, name, gpus=1):
        self.cluster, self.name, self.gpus = cluster, name, gpus
        self.processes, self._terminated, self._gone = {}, {}, threading.Event()
        cluster.create("/api/v1/nodes", name)
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def vanish(self):
        self._gone.set()
        self._thread.join()
        for process in self.processes.values():
            kill_tree(process)

    def _work(self):
        while not self._gone.wait(1):
            room = {"cpu": "64", "memory": "256Gi", "pods": "100", "nvidia.com/gpu": str(self.gpus)}
            ready = [{"type": "Ready", "status": "True", "lastHeartbeatTime": _now()}]
            self.cluster.set_status(f"/api/v1/nodes/{self.name}", conditions=ready, capacity=room, allocatable=room)
            here = {"fieldSelector": f"spec.nodeName={self.name}"}
            for pod in self.cluster.http.get(PODS, params=here).json()["items"]:
                self._tend(pod["metadata"], pod["spec"]["containers"][0], pod["status"]["phase"])

    def _tend(self, metadata, container, phase):
        name = metadata["name"]
        process = self.processes.get(name)

        def report(phase, **state):
            status = {"name": container["name"], "image": container["image"], "ready": True, "restartCount": 0}
            self.cluster.set_status(f"{PODS}/{name}", phase=phase, containerStatuses=[{**status, "state": state}])

        if phase == "Running" and (status := process.poll()) is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            reason = "OOMKilled" if status == -signal.SIGKILL else "Error" if status else "Completed"
            ending = {"exitCode": 128 - status if status < 0 else status, "reason": reason, "finishedAt": _now()}
            report("Failed" if status else "Succeeded", terminated=ending)
        elif deadline := metadata.get("deletionTimestamp"):
            if phase != "Running":
                self.cluster.http.delete(f"{PODS}/{name}", params={"gracePeriodSeconds": 0})
            elif name not in self._terminated:
                self._terminated[name] = process.terminate()
            elif _now() > deadline:
                kill_tree(process)
        elif phase == "Pending" and container["image"] != IMAGE:
            report("Pending", waiting={"reason": "ImagePullBackOff", "message": "no such image"})
        elif phase == "Pending" and process is None:
            self.processes[name] = self._start(name, container)
            report("Running", running={"startedAt": _now()})

    def _start(self, name, container):
        (home := self.cluster.folder / name).mkdir()
        given = {each["name"]: each["value"] for each in container["env"] if "value" in each}
        own = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PREFECT_HOME": home, "HF_HOME": home}
        with open(home / "log", "wb") as log:
            options = {"env": os.environ | given | own, "cwd": home, "stdout": log, "stderr": log}
            return subprocess.Popen(container["args"], stdin=subprocess.DEVNULL, start_new_session=True, **options)


@contextlib.contextmanager
def running(folder):
    folder.mkdir()
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text("dummy,admin,1,system:masters\n")
    etcd, peers, api = free_port(), free_port(), free_port()
    store = f"http://127.0.0.1:{etcd}"
    database = [_BIN / "etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}", "--unsafe-no-fsync"]
    flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": api,
        "endpoint-reconciler-type": "none",
        "cert-dir": folder / "certs",
        "token-auth-file": folder / "tokens",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "service-account-issuer": "test",
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    with contextlib.ExitStack() as servers:
        servers.enter_context(serving([*database, f"--listen-peer-urls=http://127.0.0.1:{peers}"], etcd))
        servers.enter_context(serving([_BIN / "kube-apiserver", *(f"--{k}={v}" for k, v in flags.items())], api))
        cluster = Cluster(folder, f"https://127.0.0.1:{api}")
        wait_until(lambda: cluster.http.get("/readyz").is_success)
        for program in ("kube-controller-manager", "kube-scheduler"):
            command = [_BIN / program, f"--kubeconfig={cluster.config}", "--secure-port=0", "--leader-elect=false"]
            servers.enter_context(serving(command, lambda: True))
        wait_until(lambda: cluster.http.get("/api/v1/namespaces/default/serviceaccounts/default").is_success)
        shared, size = {"accessModes": ["ReadWriteMany"]}, {"storage": "1Gi"}
        volume = {**shared, "capacity": size, "hostPath": {"path": str(folder)}}
        cluster.create("/api/v1/persistentvolumes", "models", spec=volume)
        claim = {**shared, "resources": {"requests": size}}
        cluster.create("/api/v1/namespaces/default/persistentvolumeclaims", "stepsafe-models", spec=claim)
        yield cluster
