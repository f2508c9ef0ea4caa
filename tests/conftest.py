import os
import signal
import tempfile
import uuid

import pytest
from hypothesis import HealthCheck, settings

from tests.support import processes, s3

pytest.register_assert_rewrite("tests.support.stack")

# Before anything imports a library that reads them: no usage reports, and no cloud metadata look-ups.
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_ASSETS_CACHE=tempfile.mkdtemp(prefix="stepsafe-assets-"),
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    # Spinning OpenMP threads starve the other test processes on a small machine.
    OMP_WAIT_POLICY="PASSIVE",
)
for name in ("STEPSAFE_STORE", "PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_PROFILE", "AWS_PROFILE"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _own_prefect_home(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))


@pytest.fixture(autouse=True)
def _no_process_outlives_its_test():
    yield
    processes.kill_leftovers()


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    if s3.find_weed() is None:
        (pytest.fail if os.environ.get("STEPSAFE_TESTS_SKIP_NOTHING") else pytest.skip)(s3.HOW_TO_INSTALL)
    with s3.s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3_url(s3_endpoint, monkeypatch):
    """A fresh prefix on a real S3 server, with its credentials in the environment."""
    for name, value in s3.environment(s3_endpoint).items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(params=["disk", "memory", "s3"])
def any_url(request, tmp_path):
    """A fresh folder on each kind of store."""
    if request.param == "s3":
        return request.getfixturevalue("s3_url")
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
