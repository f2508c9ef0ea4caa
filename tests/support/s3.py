"""A real S3 server on loopback: SeaweedFS."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import uuid
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

from tests.support.processes import wait_until

BUCKET = "stepsafe"
KEY, READ_ONLY_KEY, SECRET = "writer", "reader", "not-a-secret"
HOW_TO_INSTALL = "no SeaweedFS: install micromamba and run `make test` again, or put `weed` on PATH"


def find_weed():
    local = Path(__file__).parents[2] / ".tools/seaweedfs/bin/weed"
    return str(local) if local.exists() else shutil.which("weed")


def environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def fresh_url(endpoint, monkeypatch):
    """An unused prefix on that server, with its credentials in the environment."""
    for name, value in environment(endpoint).items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


def client(endpoint):
    """A plain botocore client, independent of the code under test."""
    config = botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=30)
    return botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET, config=config
    )


def free_ports():
    """SeaweedFS also takes each port's number plus 10,000. Both stay below the ephemeral range."""
    ports = set()
    while len(ports) < 4:
        port = random.SystemRandom().randrange(12_000, 22_000)
        with socket.socket() as first, socket.socket() as second, contextlib.suppress(OSError):
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 10_000))
            ports.add(port)
    return list(ports)


def _takes_writes(s3):
    try:
        with contextlib.suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket=BUCKET)
        s3.put_object(Bucket=BUCKET, Key="ready", Body=bytes(100_000))
        # A new server holds its next write for about 15 s, which no test's timeout should meet.
        s3.put_object(Bucket=BUCKET, Key="ready-too/file", Body=b"ready")
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        return False
    return True


def await_bucket(endpoint, folder):
    """Wait until the server takes writes to the bucket BUCKET. That is about 20 s after its start."""
    s3 = client(endpoint)
    try:
        wait_until(lambda: _takes_writes(s3), what="the S3 server")
    except AssertionError as error:
        error.add_note((Path(folder) / "server.log").read_text()[-2000:])
        raise


@contextlib.contextmanager
def s3_server(folder, ports=None):
    """Yields the endpoint of a server that has the bucket BUCKET."""
    with starting_server(folder, ports) as endpoint:
        await_bucket(endpoint, folder)
        yield endpoint


@contextlib.contextmanager
def starting_server(folder, ports=None):
    """Yields the endpoint at once, so that the caller can do something else before `await_bucket`."""
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in [(KEY, ["Admin", "Read", "Write", "List"]), (READ_ONLY_KEY, ["Read", "List"])]
    ]
    config = Path(folder) / "s3.json"
    config.write_text(json.dumps({"identities": identities}))
    ports = dict(zip(["master", "volume", "filer", "s3"], ports or free_ports(), strict=True))
    command = [
        *[find_weed(), "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"],
        *["-master.telemetry=false", "-s3.port.iceberg=0", f"-s3.config={config}"],
        *["-master.volumeSizeLimitMB=1024", "-volume.max=100"],
        *[f"-{part}.port={port}" for part, port in ports.items()],
    ]
    with open(Path(folder) / "server.log", "wb") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, start_new_session=True)
    try:
        yield f"http://127.0.0.1:{ports['s3']}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
