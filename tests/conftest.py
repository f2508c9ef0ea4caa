import contextlib
import os
import signal
import sys
import tempfile
import uuid

import pytest
from hypothesis import HealthCheck, settings

from stepsafe.tasks.process.child import starting_up
from tests.support import processes, s3, stores
from tests.support.proxy import FaultyProxy

pytest.register_assert_rewrite("tests.support.stack")
pytest_plugins = ["tests.support.stores"]
collect_ignore = [] if stores.WANTED else ["clusters"]

# Before anything imports a library that reads them: no usage reports, and no cloud metadata look-ups.
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    HF_ASSETS_CACHE=tempfile.mkdtemp(prefix="stepsafe-assets-"),
    STEPSAFE_NOTICE_URL="http://127.0.0.1:9",
    # A spare would add seconds of imports to every job. The tests of recovery turn it on.
    STEPSAFE_SPARE="off",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    # Tiny models run fastest on one thread. Where a test asks for more, they must not spin and starve other tests.
    OMP_NUM_THREADS="1",
    OMP_WAIT_POLICY="PASSIVE",
)
for name in ("STEPSAFE_STORE", "PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_PROFILE", "AWS_PROFILE", "SLURM_JOB_ID"):
    os.environ.pop(name, None)
# Some container images set this, and then every process that a test starts would compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# Parallel runs hand these out first and in this order, so that no worker is left alone with a long one at the end.
LONGEST_FIRST = [
    "deployments/test_recovery.py",
    "deployments/test_chaining.py",
    "drill/test_drill.py::test_soak",
    "deployments/test_page.py",
    "deployments/test_deployments.py",
    "generation/test_scale_out.py",
    "programs/test_frameworks.py",
    "cli/test_run.py",
    "programs/test_loops.py",
    "programs/test_exec.py",
    "drill/test_drill.py",
    "training/test_flow.py",
    "replay/test_pipelines.py",
    "recipes/test_examples.py",
    "generation/test_grid.py",
    "storage/test_crashes.py",
    "deployments/test_up.py",
]
_S3_SERVER = pytest.StashKey()


def _s3_server_of(config):
    """The endpoint and the folder of the run's one S3 server, which starts when it is first asked for."""
    if hasattr(config, "workerinput"):
        return config.workerinput["s3_server"]
    if _S3_SERVER not in config.stash and s3.find_weed():
        cleanup = contextlib.ExitStack()
        config.add_cleanup(cleanup.close)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stepsafe-s3-"))
        config.stash[_S3_SERVER] = cleanup.enter_context(s3.starting_server(folder)), folder
    return config.stash.get(_S3_SERVER, None)


def pytest_configure_node(node):
    """In a parallel run, the S3 server starts while the workers import."""
    node.workerinput["s3_server"] = _s3_server_of(node.config)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with starting_up():
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    with_processes = {item.path for item in items if item.get_closest_marker("e2e")}

    def place(item):
        listed = [index for index, name in enumerate(LONGEST_FIRST) if name in item.nodeid]
        return min(listed, default=len(LONGEST_FIRST)), item.path not in with_processes

    items.sort(key=place)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _environment_of_started_processes(tmp_path_factory):
    child_site = os.path.join(os.path.dirname(__file__), "support", "child_site")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [child_site, os.environ.get("PYTHONPATH")]))
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))


@pytest.fixture(autouse=True)
def _no_process_outlives_its_test():
    yield
    processes.kill_leftovers()


@pytest.fixture(scope="session")
def s3_endpoint(pytestconfig):
    if (server := _s3_server_of(pytestconfig)) is None:
        (pytest.fail if os.environ.get("STEPSAFE_TESTS_SKIP_NOTHING") else pytest.skip)(s3.HOW_TO_INSTALL)
    endpoint, folder = server
    s3.await_bucket(endpoint, folder)
    return endpoint


@pytest.fixture
def s3_url(s3_endpoint, monkeypatch):
    """A fresh prefix on a real S3 server, with its credentials in the environment."""
    return s3.fresh_url(s3_endpoint, monkeypatch)


@pytest.fixture
def proxy(s3_url, s3_endpoint, monkeypatch):
    """All requests to `s3_url` go through it, also those of processes that the test starts."""
    with FaultyProxy(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture(
    params=stores.NAMES if stores.WANTED else ["disk", "memory", pytest.param("s3", marks=pytest.mark.sweep)]
)
def any_url(request, tmp_path):
    """A fresh folder on each kind of store."""
    if request.param not in ("disk", "memory"):
        return request.getfixturevalue(f"{request.param}_url")
    return str(tmp_path / "store") if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


@pytest.fixture(autouse=True)
def _commands_hear_ctrl_c():
    """A shell that starts the tests in the background has them ignore SIGINT, and every process would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points the real client at a stand-in, with a token that is good only there."""
    from huggingface_hub import HfFileSystem, constants

    from tests.support import hub as stand_in

    with stand_in.serving() as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", stand_in.TOKEN)
        HfFileSystem.clear_instance_cache()
        yield server
        HfFileSystem.clear_instance_cache()


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "job")


@pytest.fixture
def memory_url():
    return f"memory://{uuid.uuid4().hex}"
