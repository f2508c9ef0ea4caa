"""Stores that fail, refuse or fall silent."""

import itertools
import os
import random
import resource

import pytest
import torch

from stepsafe import BadInput, StoreError, StoreUnavailable
from stepsafe.storage import CheckpointStore
from stepsafe.storage.backends import open_files
from stepsafe.storage.backends import s3 as s3_files
from stepsafe.storage.backends.files import TRIES
from stepsafe.storage.backends.patience import Patience
from stepsafe.storage.collector import collect_garbage
from stepsafe.storage.job import Job
from stepsafe.storage.verification import verify_job
from tests.storage.helpers import assert_same, once, save_steps, state_of
from tests.support import s3
from tests.support.link import distant
from tests.support.processes import start


@pytest.mark.parametrize("fault", [500, 503, 409, 429, "reset", "lost reply", "cut short"])
def test_saves_and_loads_get_through_when_every_third_request_fails(s3_url, proxy, fault, caplog):
    count = itertools.count()
    proxy.fault = lambda method, path: None if next(count) % 3 else fault
    store = save_steps(s3_url, [1, 2, 3], keep_last=2)
    assert [(entry.claim_number, entry.sequence) for entry in store.history()] == [(1, 2), (1, 3)]
    assert_same(store.load().state, state_of(3))
    assert not caplog.records


@pytest.mark.e2e
def test_a_silent_request_times_out_and_is_sent_again(s3_url, proxy, monkeypatch):
    monkeypatch.setenv("STEPSAFE_STORE_TIMEOUT", "3")
    faults = iter(["silence"])
    proxy.fault = lambda method, path: next(faults, None) if method == "PUT" and "/data/" in path else None
    assert_same(save_steps(s3_url, [1]).load().state, state_of(1))
    assert sum(method == "PUT" and "/data/" in path for method, path in proxy.requests) == 2


@pytest.mark.parametrize("fault", [500, "reset", "silence"])
@pytest.mark.parametrize("failing", ["job.json", "manifests", "-step-2", ".safetensors"])
def test_an_unreachable_store_is_neither_empty_nor_damaged(s3_url, proxy, fault, failing, monkeypatch, caplog):
    save_steps(s3_url, [1, 2])
    store = CheckpointStore(s3_url)
    # Only the failing request gets a short timeout: the others must get through on a busy machine.
    once(store, "", failing, before=lambda: monkeypatch.setenv("STEPSAFE_STORE_TIMEOUT", "0.1"))
    proxy.fault = lambda method, path: fault if failing in path else None
    with pytest.raises(StoreUnavailable, match=f"after {TRIES} tries") as caught:
        store.load()
    assert caught.value.retryable
    assert not caplog.records


def test_a_failed_background_save_surfaces_at_the_next_call_and_on_leaving(s3_url, proxy):
    writer = CheckpointStore(s3_url).writer()
    writer.save(1, state_of(1)).result()
    proxy.fault, proxy.requests = lambda method, path: 503, []
    writer.save(2, state_of(2))
    with pytest.raises(StoreUnavailable):
        writer.save(3, state_of(3))
    assert len(proxy.requests) == TRIES
    proxy.fault = lambda method, path: None
    with pytest.raises(StoreUnavailable):
        writer.close()
    assert CheckpointStore(s3_url).steps() == [1]


def test_a_create_is_sent_once_and_then_read_back(s3_url, proxy):
    proxy.fault = lambda method, path: "lost reply" if method == "PUT" else None
    assert open_files(s3_url).create("file", b"mine")
    assert [method for method, _ in proxy.requests] == ["PUT", "GET"]


def test_retries_leave_the_global_generator_alone(s3_url, proxy):
    count, before = itertools.count(), random.getstate()
    proxy.fault = lambda method, path: None if next(count) % 2 else 503
    open_files(s3_url).publish("file", b"data")
    assert random.getstate() == before


def test_a_server_without_conditional_writes_works_with_a_warning(s3_url, proxy, caplog):
    faults, first_exclusive_create = iter([501]), ("PUT", f"{s3_url.removeprefix('s3:/')}/job.json")
    proxy.fault = lambda *request: next(faults, None) if request == first_exclusive_create else None
    assert save_steps(s3_url, [1, 2]).steps() == [1, 2]
    assert caplog.text.count("fencing is weaker") == 1


def test_a_missing_bucket_is_not_an_empty_store(s3_url, proxy):
    with pytest.raises(StoreError, match='Create the bucket "no-such-bucket"') as caught:
        CheckpointStore("s3://no-such-bucket/job").load()
    assert (caught.value.retryable, len(proxy.requests)) == (False, 1)


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_no_permission_is_not_retried_and_shows_no_secret(s3_url, proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, s3.READ_ONLY_KEY)
    with pytest.raises(StoreError, match="Check the S3 credentials") as caught:
        Job(s3_url).probe()
    assert (caught.value.retryable, len(proxy.requests)) == (False, 1)
    assert s3.SECRET not in str(caught.value)


def test_a_server_that_rejects_upload_checksums_is_told_from_a_wrong_key(s3_url, proxy):
    proxy.fault, proxy.code = lambda method, path: 403 if method == "PUT" else None, "SignatureDoesNotMatch"
    with pytest.raises(StoreError, match=r"AWS_REQUEST_CHECKSUM_CALCULATION=when_required.*gs://"):
        Job(s3_url).probe()


def test_a_file_in_the_way_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="A file is where a folder should be"):
        save_steps(str(tmp_path / "file" / "job"), [1])


@pytest.mark.parametrize(
    ("url", "fix"), [("nope://x", "Check the URL"), ("s3:/bucket/x", "lost a slash"), ("", "Give a path")]
)
def test_a_bad_url_is_bad_input(url, fix):
    with pytest.raises(BadInput, match=fix):
        CheckpointStore(url)


def save_until_the_disk_is_full(url):
    with CheckpointStore(url).writer(keep_last=1) as writer:
        writer.save(1, state_of(1)).result()
        # The kernel refuses the write part-way, as it does on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        writer.save(2, torch.ones(1_000_000))


@pytest.mark.e2e
def test_a_full_disk_keeps_the_earlier_checkpoints(url):
    with pytest.raises(StoreError, match="Free some space") as caught:
        start(save_until_the_disk_is_full, url).result()
    assert not caught.value.retryable
    assert_same(CheckpointStore(url).load().state, state_of(1))
    assert verify_job(Job(url)).ok


def test_a_listing_of_several_pages_is_whole_even_if_one_page_fails(s3_url, proxy):
    files = open_files(s3_url)
    for name in "abcde":
        files.publish(f"folder/{name}", b"data")
    for_each_request = files._session().for_each_request
    faults = iter([503])
    proxy.fault, proxy.requests = lambda method, path: next(faults, None) if "continuation" in path else None, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(for_each_request, "MaxKeys", 2)
        assert files.list("folder") == dict.fromkeys("abcde", 4)
    assert len(proxy.requests) == 2 + 3


@pytest.mark.e2e
def test_on_a_slow_link_a_file_takes_longer_than_the_timeout_and_arrives(s3_url, s3_endpoint, monkeypatch, caplog):
    """At 2 MB/s each way takes 8 s. The timeout for so large a file is 6 s."""
    data, signs = random.Random(0).randbytes(16 << 20), []
    with distant(s3_endpoint, bytes_per_second=2e6) as slow, Patience(s3_url, on_activity=signs.append):
        monkeypatch.setenv("AWS_ENDPOINT_URL", slow)
        monkeypatch.setenv("STEPSAFE_STORE_TIMEOUT", "3")
        open_files(s3_url).publish("file", data)
        assert len(signs) > 1, "a watchdog would take the upload for a hang"
        assert open_files(s3_url).read("file") == data
    assert set(signs) == {0}, "a request failed"
    assert not caplog.records


def test_storage_options_mean_what_they_mean_to_s3fs(s3_url, s3_endpoint, monkeypatch):
    given = {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": os.environ["AWS_SECRET_ACCESS_KEY"]}
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    at = {"client_kwargs": {"endpoint_url": s3_endpoint}, "config_kwargs": {"connector_args": {"force_close": True}}}
    open_files(s3_url, given | at | {"s3_additional_kwargs": {"ContentType": "text/csv"}}).publish("file", b"data")
    key = f"{s3_url.split('/', 3)[3]}/file"
    assert s3.client(s3_endpoint).head_object(Bucket=s3.BUCKET, Key=key)["ContentType"] == "text/csv"
    assert open_files(s3_url, given | {"endpoint_url": s3_endpoint}).read("file") == b"data"
    with pytest.raises(StoreError, match="Check the S3 credentials"):
        open_files(s3_url, given | at | {"anon": True}).publish("file", b"other")


def test_a_body_that_is_damaged_on_the_way_is_refused_and_sent_again(s3_url, proxy):
    faults = iter(["flipped bit"])
    proxy.fault = lambda method, path: next(faults, None)
    open_files(s3_url).publish("file", b"data")
    assert [method for method, _ in proxy.requests] == ["PUT", "PUT"]
    assert open_files(s3_url).read("file") == b"data"


def test_a_large_file_goes_to_s3_in_parts(s3_url, s3_endpoint, monkeypatch):
    monkeypatch.setattr(s3_files, "PART_BYTES", 5 << 20)
    data = random.Random(0).randbytes((10 << 20) + 7)
    open_files(s3_url).publish("model.safetensors", data)
    stored = s3.client(s3_endpoint).get_object(Bucket=s3.BUCKET, Key=f"{s3_url.split('/', 3)[3]}/model.safetensors")
    assert stored["ETag"].endswith('-3"')
    assert stored["Body"].read() == data


def test_gc_aborts_only_this_jobs_multipart_uploads(s3_url, s3_endpoint):
    client, prefix = s3.client(s3_endpoint), s3_url.split("/", 3)[3]
    save_steps(f"{s3_url}/job", [1])
    for key in ("job/outputs/big.mp4", "job-2/outputs/big.mp4"):
        client.create_multipart_upload(Bucket=s3.BUCKET, Key=f"{prefix}/{key}")
    assert collect_garbage(Job(f"{s3_url}/job"), dry_run=True).files == ["outputs/big.mp4"]
    collect_garbage(Job(f"{s3_url}/job"))
    left = client.list_multipart_uploads(Bucket=s3.BUCKET, Prefix=prefix)["Uploads"]
    assert [upload["Key"] for upload in left] == [f"{prefix}/job-2/outputs/big.mp4"]
