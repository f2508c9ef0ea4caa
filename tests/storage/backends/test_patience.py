"""Waiting for a store that is down."""

import itertools
import logging

import pytest

from stepsafe import StoreError, StoreUnavailable
from stepsafe.storage.backends import open_files
from stepsafe.storage.backends.files import TRIES
from stepsafe.storage.backends.patience import Patience
from tests.support import s3


@pytest.mark.parametrize(("fault", "code"), [("reset", ""), (503, "SlowDown"), (400, "Throttling")])
def test_a_request_outlasts_an_outage_and_says_so_once(s3_url, proxy, fault, code, caplog, monkeypatch):
    monkeypatch.setattr("stepsafe.storage.backends.patience._DOWN_AFTER_SECONDS", 0)
    count, proxy.code = itertools.count(), code
    proxy.fault = lambda method, path: fault if next(count) < 4 * TRIES else None
    with caplog.at_level(logging.INFO, "stepsafe"), Patience(s3_url, 600) as patience:
        open_files(f"{s3_url}/job").publish("file", b"bytes")
    assert open_files(s3_url).read("job/file") == b"bytes"
    assert (patience.outages, patience.is_down) == (1, False)
    down, back = caplog.messages
    assert ("is down" in down, "up to 10 min" in down, "is back" in back) == (True, True, True)


def test_once_it_is_spent_every_request_fails_at_once_and_for_good(s3_url, proxy):
    proxy.fault = lambda method, path: 500
    with Patience(s3_url, 0.3):
        with pytest.raises(StoreUnavailable, match=r"after 0.3 s \(store_patience\)") as caught:
            open_files(s3_url).list()
        assert not caught.value.retryable
        proxy.requests.clear()
        with pytest.raises(StoreUnavailable):
            open_files(s3_url).list()
    assert len(proxy.requests) == 1


@pytest.mark.parametrize(
    ("place", "options"), [("/job", {"has_answered": False}), ("/job", {"gives_up": lambda: True}), ("/jo", {})]
)
def test_nothing_waits_for_a_store_that_never_answered_or_after_a_stop_or_elsewhere(s3_url, proxy, place, options):
    proxy.fault = lambda method, path: 500
    with Patience(s3_url + place, 600, **options), pytest.raises(StoreUnavailable, match=f"after {TRIES} tries"):
        open_files(f"{s3_url}/job").list()


def test_a_refusal_is_no_outage(s3_url, proxy):
    proxy.fault = lambda method, path: 403
    with Patience(s3_url, 600), pytest.raises(StoreError, match="credentials"):
        open_files(s3_url).list()
    assert len(proxy.requests) == 1


def test_expired_credentials_are_read_again_until_someone_renews_them(s3_url, proxy, tmp_path, monkeypatch):
    def give(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={s3.SECRET}\n")

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    give("old")
    proxy.expired_key = "old"
    with Patience(s3_url, 0.1), pytest.raises(StoreUnavailable, match="credentials have expired"):
        open_files(s3_url).list()
    with Patience(s3_url, 600, on_activity=lambda _: give(s3.KEY)):
        assert open_files(s3_url).list() == {}
