"""MinIO, Azurite and a GCS emulator on loopback, with dummy credentials. `make test-clusters` installs them."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import fsspec
import pytest

from tests.support import s3
from tests.support.processes import free_port, listens, wait_until

TOOLS = Path(__file__).parents[2] / ".tools"
WANTED = bool(os.environ.get("STEPSAFE_TESTS_CLUSTERS"))
NAMES = ["minio", "azure", "gcs"]


@contextlib.contextmanager
def serving(command, port, **environment):
    """For a server with no port, give in its place a function that says whether it is up."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "wb") as log:
        options = {"cwd": folder, "env": os.environ | environment, "stdout": log, "stderr": log}
        server = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)

        def is_up():
            assert server.poll() is None, Path(log.name).read_text()
            return port() if callable(port) else listens(port)

        try:
            wait_until(is_up)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@pytest.fixture(scope="session")
def minio_endpoint():
    port, root = free_port(), {"MINIO_ROOT_USER": s3.KEY, "MINIO_ROOT_PASSWORD": s3.SECRET}
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    command = [TOOLS / "minio/bin/minio", "server", "data", "--address", f"127.0.0.1:{port}"]
    with serving(command, port, **root, **quiet) as endpoint:
        client = s3.client(endpoint)

        def has_bucket():
            with contextlib.suppress(client.exceptions.ClientError):
                return client.create_bucket(Bucket=s3.BUCKET)

        wait_until(has_bucket)
        yield endpoint


@pytest.fixture
def minio_url(minio_endpoint, monkeypatch):
    return s3.fresh_url(minio_endpoint, monkeypatch)


def azure_options(endpoint, key="ZHVtbXk="):
    account = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={key};BlobEndpoint={endpoint}/test;"
    return {"connection_string": account}


@pytest.fixture(scope="session")
def azure_endpoint():
    port, flags = free_port(), ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    command = [TOOLS / "azurite/node_modules/.bin/azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port, *flags]
    with serving(command, port, AZURITE_ACCOUNTS="test:ZHVtbXk=") as endpoint:
        fsspec.filesystem("az", **azure_options(endpoint)).mkdir("box")
        yield endpoint


@pytest.fixture
def azure_url(azure_endpoint, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "abfs", azure_options(azure_endpoint))
    return f"az://box/{uuid.uuid4().hex}"


def gcs_options(endpoint):
    return {"token": "anon", "endpoint_url": endpoint, "project": "test"}


@pytest.fixture(scope="session")
def gcs_endpoint():
    port, program = free_port(), Path(sys.executable).with_name("gcp-storage-emulator")
    command = [program, "start", "--host", "127.0.0.1", "--port", port, "--in-memory", "--default-bucket", "box"]
    with serving(command, port) as endpoint:
        yield endpoint


@pytest.fixture
def gcs_url(gcs_endpoint, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "gcs", gcs_options(gcs_endpoint))
    return f"gs://box/{uuid.uuid4().hex}"
