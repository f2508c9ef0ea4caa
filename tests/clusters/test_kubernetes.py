"""Our template on a real control plane, with Prefect's own Kubernetes worker and with ours."""

import contextlib
import json
import threading

import pytest
from prefect.settings import temporary_settings

from stepsafe.deployments.rescue import rescue
from tests.deployments.conftest import postgres  # noqa: F401
from tests.deployments.steered import SteeredJob
from tests.support import kubernetes
from tests.support.command import ROOT
from tests.support.kubernetes import IMAGE, JOBS, PODS, Node
from tests.support.stack import OUR_WORKER, PREFECT, Stack, eventually, kill_tree

WORKERS = {
    "stock": (PREFECT, "worker", "start", "--type", "kubernetes", "--install-policy", "never"),
    "ours": (*OUR_WORKER, "--stuck-after", "15s"),
}
each_worker = pytest.mark.parametrize("pool", WORKERS, indirect=True)


class Pool:
    def __init__(self, stack, cluster):
        self.stack, self.cluster = stack, cluster
        self.nodes = [Node(cluster, name) for name in ("first", "second")]

    def deploy(self, job, *options, image=IMAGE):
        deployed = job.deploy(self.stack, "--pool", "gpus", "--image", image, *options)
        # Its runs would only take processor time. One test calls it when it is wanted.
        self.stack.call("POST", f"/deployments/{self.rescue()['id']}/pause_deployment")
        return deployed.get("flow_run_id")

    def rescue(self):
        return self.stack.call("GET", "/deployments/name/rescue/gpus")

    def working(self, run_id):
        """The node and the name of the run's newest pod."""
        pod = max(self.cluster.of_run(PODS, run_id), key=lambda pod: pod["metadata"]["creationTimestamp"])
        return next(node for node in self.nodes if node.name == pod["spec"]["nodeName"]), pod["metadata"]["name"]

    @contextlib.contextmanager
    def never_two_jobs(self, run_id):
        counts, ended = set(), threading.Event()

        def count():
            while not ended.wait(0.5):
                counts.add(len(self.cluster.live_jobs(run_id)))

        threading.Thread(target=count, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
        assert max(counts) == 1


@pytest.fixture
def pool(request, tmp_path, postgres):  # noqa: F811
    template = json.loads((ROOT / "deployments/kubernetes-job-template.json").read_text())
    with kubernetes.running(tmp_path / "cluster") as cluster, Stack(tmp_path, worker=WORKERS[request.param]) as stack:
        stack.start_server(postgres)
        stack.call("POST", "/work_pools/", {"name": "gpus", "type": "kubernetes", "base_job_template": template})
        stack.start_worker("gpus", KUBECONFIG=str(cluster.config))
        pool = Pool(stack, cluster)
        try:
            yield pool
        finally:
            for node in pool.nodes:
                node.vanish()


@each_worker
def test_a_job_waits_for_a_gpu_and_outlives_an_eviction_a_kill_and_its_node(pool, tmp_path):
    stack, cluster, job = pool.stack, pool.cluster, SteeredJob(tmp_path, "hunted", holds=[7, 12, 17])
    run_id = pool.deploy(job, "--run", "--job-variable", "gpus=2")
    with pool.never_two_jobs(run_id):
        eventually(lambda: "Insufficient nvidia.com/gpu" in stack.logs(run_id), what=lambda: stack.logs(run_id))
        with temporary_settings({"api.url": f"{stack.address}/api"}):
            assert rescue("gpus", overdue_seconds=3600, pending_seconds=0) == 0
        for node in pool.nodes:
            node.gpus = 2

        job.reach(7, saved=5)
        name = pool.working(run_id)[1]
        cluster.create(f"{PODS}/{name}/eviction", name, apiVersion="policy/v1", kind="Eviction")

        job.reach(12, saved=10)
        node, name = pool.working(run_id)
        kill_tree(node.processes[name])
        job.release(12)

        job.reach(17, saved=15)
        pool.working(run_id)[0].vanish()
        job.release(17)
        assert stack.ending(run_id)["name"] == "Completed", stack.logs(run_id)
    assert (job.resumed_from(), stack.run(run_id)["run_count"]) == ([0, 8, 10, 15], 4)
    assert sum(len(node.processes) for node in pool.nodes) == 4
    job.assert_same_as_undisturbed()


@pytest.mark.parametrize("pool", ["ours"], indirect=True)
def test_a_wrong_image_fails_the_run_and_a_deleted_job_restarts_it(pool, tmp_path):
    stack, cluster, job = pool.stack, pool.cluster, SteeredJob(tmp_path, "mistyped")
    run_id = pool.deploy(job, "--run", image="stepsaf:test")
    ending = stack.ending(run_id)
    assert ending["name"] == "Failed"
    assert "stepsaf:test: ImagePullBackOff, no such image" in ending["message"]
    eventually(lambda: not cluster.of_run(JOBS, run_id) and not cluster.of_run(PODS, run_id))

    for node in pool.nodes:
        node.gpus = 0
    pool.deploy(job)
    assert pool.rescue()["job_variables"]["image"] == IMAGE
    stack.set_state(run_id, "SCHEDULED", "AwaitingRetry")
    (waiting,) = eventually(lambda: cluster.live_jobs(run_id))
    cluster.http.delete(f"{JOBS}/{waiting['metadata']['name']}", params={"propagationPolicy": "Background"})
    for node in pool.nodes:
        node.gpus = 1
    assert stack.ending(run_id)["name"] == "Completed", stack.logs(run_id)
    job.assert_same_as_undisturbed()
