"""What goes wrong on the clouds' stores: refusals, narrow rights, bills for deleted files, and mounts."""

import contextlib
import http.server
import json
import os
import re
import subprocess
import threading
import uuid

import botocore.session
import pytest
from azure.storage.blob import BlobServiceClient, RetentionPolicy

from stepsafe import StoreError, StoreUnavailable
from stepsafe.storage import CheckpointStore
from stepsafe.storage.backends import open_files
from stepsafe.storage.backends.health import check_store
from stepsafe.storage.collector import collect_garbage
from stepsafe.storage.job import Job
from stepsafe.storage.removal import remove_job
from tests.storage.helpers import save_steps
from tests.support import s3, stores
from tests.support.command import ROOT
from tests.support.link import distant
from tests.support.processes import free_port, wait_until


def problems(url, options=None):
    checks = check_store(open_files(url, options))
    return {check.name: check.detail for check in checks if check.result != "ok" and check.name != "speed"}


@contextlib.contextmanager
def google(status, reply):
    """The emulator checks no credentials and has no bucket settings, so this gives one answer to everything."""

    class Answer(http.server.BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response_only(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield stores.gcs_options(f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def assert_refused(url, options, fix):
    for operation in (lambda job: job.probe(), lambda job: CheckpointStore(job).writer()):
        with pytest.raises(StoreError, match=fix) as caught:
            operation(Job(url, options))
        assert not caught.value.retryable


def test_a_wrong_key_is_a_refusal(minio_url, azure_url, azure_endpoint):
    assert_refused(minio_url, {"key": s3.KEY, "secret": "wrong"}, "credentials")
    assert_refused(azure_url, stores.azure_options(azure_endpoint, key="d3Jvbmc="), "credentials")
    with google(403, {"error": {"message": "no storage.objects.create access"}}) as options:
        assert_refused("gs://box/job", options, "credentials")


def test_a_missing_bucket_is_a_refusal(any_url):
    assert_refused(re.sub("//[^/]*", "//missing", any_url), None, 'Create .*"missing"')


def test_a_dead_server_is_an_outage(any_url, monkeypatch):
    monkeypatch.setenv("STEPSAFE_STORE_TIMEOUT", "0.5")
    dead = f"http://127.0.0.1:{free_port()}"
    options = {"s3": {"endpoint_url": dead}, "az": stores.azure_options(dead), "gs": stores.gcs_options(dead)}
    with pytest.raises(StoreUnavailable, match="Check that the store is up") as caught:
        CheckpointStore(any_url, storage_options=options[any_url[:2]]).load()
    assert caught.value.retryable


def test_a_server_that_ignores_the_condition_is_found_at_the_start(any_url, caplog):
    save_steps(any_url, [1])
    assert ("fencing is weaker" in caplog.text) == any_url.startswith("gs:")
    assert list(problems(any_url)) == (["exclusive create", "deleted files"] if any_url.startswith("gs:") else [])


def limit_to(policy, endpoint, monkeypatch):
    root = {"aws_access_key_id": s3.KEY, "aws_secret_access_key": s3.SECRET}
    sts = botocore.session.Session().create_client("sts", "us-east-1", endpoint_url=endpoint, **root)
    role = sts.assume_role(RoleArn="arn:minio:iam:::role/test", RoleSessionName="test", Policy=json.dumps(policy))
    names = {"ACCESS_KEY_ID": "AccessKeyId", "SECRET_ACCESS_KEY": "SecretAccessKey", "SESSION_TOKEN": "SessionToken"}
    for variable, field in names.items():
        monkeypatch.setenv(f"AWS_{variable}", role["Credentials"][field])


def documented_policy(url, without=""):
    text = re.search(r"```json\n(.*?s3:ListBucket.*?)```", (ROOT / "docs/storage.md").read_text(), re.DOTALL)[1]
    policy = json.loads(text.replace("BUCKET", s3.BUCKET).replace("FOLDER", url.rpartition("/")[2]))
    for statement in policy["Statement"]:
        statement["Action"] = [action for action in statement["Action"] if action != without]
    return policy | {"Statement": [each for each in policy["Statement"] if each["Action"]]}


def test_the_documented_policy_is_enough_for_a_jobs_whole_life(minio_url, minio_endpoint, monkeypatch, caplog):
    limit_to(documented_policy(minio_url), minio_endpoint, monkeypatch)
    assert list(problems(minio_url)) == ["deleted files"], "it may not look at the bucket's settings"
    store = save_steps(f"{minio_url}/job", [1, 2, 3], keep_last=1)
    assert store.steps() == [3]
    collect_garbage(store.job)
    assert remove_job(store.job) == []
    assert open_files(minio_url).walk() == {}
    assert "s3:ListBucketMultipartUploads" in caplog.text


@pytest.mark.parametrize(
    ("right", "check"), [("DeleteObject", "delete"), ("ListBucket", "list"), ("PutObject", "write")]
)
def test_doctor_names_a_missing_right(minio_url, minio_endpoint, monkeypatch, right, check):
    limit_to(documented_policy(minio_url, without=f"s3:{right}"), minio_endpoint, monkeypatch)
    assert "what they may do in this bucket" in problems(minio_url)[check]


def test_doctor_gives_the_lifecycle_rule_that_a_versioned_bucket_needs(minio_url, minio_endpoint):
    client, bucket = s3.client(minio_endpoint), {"Bucket": uuid.uuid4().hex}
    client.create_bucket(**bucket)
    client.put_bucket_versioning(**bucket, VersioningConfiguration={"Status": "Enabled"})
    url = f"s3://{bucket['Bucket']}"
    rule = json.loads(re.search("{.*}", problems(f"{url}/runs")["deleted files"])[0])
    client.put_bucket_lifecycle_configuration(**bucket, LifecycleConfiguration={"Rules": [rule]})
    assert (problems(f"{url}/runs"), list(problems(f"{url}/other"))) == ({}, ["deleted files"])


def test_doctor_finds_soft_delete_on_azure(azure_url, azure_endpoint):
    service = BlobServiceClient.from_connection_string(stores.azure_options(azure_endpoint)["connection_string"])
    service.set_service_properties(delete_retention_policy=RetentionPolicy(enabled=True, days=7))
    try:
        assert "7 more days" in problems(azure_url)["deleted files"]
    finally:
        service.set_service_properties(delete_retention_policy=RetentionPolicy(enabled=False))


EXPIRY = {"rule": [{"action": {"type": "Delete"}, "condition": {"daysSinceNoncurrentTime": 1}}]}


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"softDeletePolicy": {"retentionDurationSeconds": "604800"}}, "--clear-soft-delete"),
        ({"versioning": {"enabled": True}}, "--no-versioning"),
        ({"versioning": {"enabled": True}, "lifecycle": EXPIRY}, None),
        ({"softDeletePolicy": {"retentionDurationSeconds": "0"}}, None),
    ],
)
def test_what_google_bills_for(settings, fix):
    with google(200, settings) as options:
        cost = open_files("gs://box/runs", options).why_deleted_files_cost()
    assert (cost and cost.split()[-1]) == fix


def test_doctor_finds_a_slow_link(minio_url, minio_endpoint):
    with distant(minio_endpoint, bytes_per_second=3e6) as slow:
        checks = {check.name: check for check in check_store(open_files(minio_url, {"endpoint_url": slow}))}
    assert checks["speed"].result == "warning"
    assert "Mbit/s" in checks["speed"].detail


def test_a_mounted_bucket_works_and_warns(minio_url, minio_endpoint, tmp_path, caplog):
    account = {"PROVIDER": "Minio", "ENDPOINT": minio_endpoint, "ACCESS_KEY_ID": s3.KEY, "SECRET_ACCESS_KEY": s3.SECRET}
    environment = os.environ | {f"RCLONE_S3_{name}": value for name, value in account.items()}
    environment.pop("AWS_CA_BUNDLE", None)  # rclone cannot start with one
    (folder := tmp_path / "mount").mkdir()
    cache = ["--vfs-cache-mode", "writes", "--cache-dir", tmp_path / "cache"]
    command = [stores.TOOLS / "minio/bin/rclone", "mount", f":s3:{minio_url[5:]}", folder, *cache]
    with subprocess.Popen(command, env=environment, start_new_session=True) as mount:
        try:
            wait_until(lambda: mount.poll() is not None or os.path.ismount(folder))
            assert save_steps(str(folder / "job"), [1, 2]).steps() == [1, 2]
            assert re.search("cannot fence.*s3://", caplog.text)
            assert "its own URL" in problems(folder)["exclusive create"]
        finally:
            mount.terminate()
